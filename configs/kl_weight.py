"""How much pass@1 does a KL term cost, and how much pass@64 does it keep?"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    return presets.quickstart()


def get_sweep() -> list[dict[str, object]]:
    return [
        {"loss.kl_coef": weight, "seed": seed}
        for weight in (0.0, 0.01, 0.04, 0.2)
        for seed in range(5)
    ]
