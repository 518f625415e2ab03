"""Does a divisor still matter once each has its own best learning rate?

The report picks each divisor's rate on the validation prompts, and compares on the others.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.task.validation_size = 128
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {"advantage.normalization": divisor, "optimizer.learning_rate": rate, "seed": seed}
        for divisor in ("std", "none", "mean")
        for rate in (3e-5, 1e-4, 3e-4)
        for seed in range(5)
    ]
