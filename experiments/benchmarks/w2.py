"""W2: a four-layer random Llama, 32 prompts × 8 rollouts × exactly 8 tokens, with KL."""

from ml_collections import ConfigDict

from configs import workload_config


def get_config() -> ConfigDict:
    return workload_config("W2")
