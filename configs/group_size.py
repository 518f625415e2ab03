"""For 128 rollouts a step, is it better to have more prompts or larger groups?"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    return presets.quickstart()


def get_sweep() -> list[dict[str, object]]:
    return [
        {"rollout.group_size": size, "rollout.prompts_per_step": 128 // size, "seed": seed}
        for size in (8, 2, 4, 32)
        for seed in range(5)
    ]
