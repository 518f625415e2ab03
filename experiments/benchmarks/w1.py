"""W1: SmolLM2-135M-Instruct on GSM8K, 2 prompts × 8 rollouts × exactly 64 tokens, with KL."""

from as_config import workload_config
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return workload_config("W1")
