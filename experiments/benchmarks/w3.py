"""W3: SmolLM2-135M-Instruct on GSM8K, 4 prompts × 8 rollouts × up to 256 tokens, verified."""

from ml_collections import ConfigDict

from configs import workload_config


def get_config() -> ConfigDict:
    return workload_config("W3")
