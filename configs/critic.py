"""What does dropping PPO's critic cost in score, and save in memory and time?

Every variant samples 128 rollouts a step. With a critic, they need not share prompts. The report's
budget table gives each variant's seconds and the size of its state.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.task.eval_size = 256
    config.eval.samples = 16
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {
            "recipe": recipe,
            "rollout.group_size": size,
            "rollout.prompts_per_step": 128 // size,
            "seed": seed,
        }
        for recipe, size in (("", 8), ("ppo", 8), ("ppo", 1))
        for seed in range(5)
    ]
