"""W2: a four-layer random Llama, 32 prompts × 8 rollouts × exactly 8 tokens, with KL."""

from as_config import workload_config
from ml_collections import ConfigDict


def get_config() -> ConfigDict:
    return workload_config("W2")
