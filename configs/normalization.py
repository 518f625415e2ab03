"""Does the advantage's divisor change which prompts get learned?"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    return presets.quickstart()


def get_sweep() -> list[dict[str, object]]:
    return [
        {"advantage.normalization": divisor, "seed": seed}
        for divisor in ("std", "none", "mean")
        for seed in range(5)
    ]
