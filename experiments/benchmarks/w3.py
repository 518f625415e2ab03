"""W3: SmolLM2-135M-Instruct on GSM8K, 4 prompts × 8 rollouts × up to 256 tokens, verified."""

from as_config import workload_config
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return workload_config("W3")
