"""W1: SmolLM2-135M-Instruct on GSM8K, 2 prompts × 8 rollouts × exactly 64 tokens, with KL."""

from ml_collections import ConfigDict

from configs import workload_config


def get_config() -> ConfigDict:
    return workload_config("W1")
