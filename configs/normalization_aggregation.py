"""Is Dr. GRPO's effect that of its divisor, or that of its average over tokens?"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    return presets.quickstart()


def get_sweep() -> list[dict[str, object]]:
    return [
        {"advantage.normalization": divisor, "loss.aggregation": average, "seed": seed}
        for divisor in ("std", "none", "mean")
        for average in ("sequence_mean", "token_mean", "constant")
        for seed in range(5)
    ]
