"""When most groups are flat, which remedy learns most from the same number of rollouts?

Larger mazes, a short warm start and groups of four make over 80% of groups start flat. Resampling
and extending spend the budget in fewer steps, each with a fuller batch.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.task.maze_size = 5
    config.task.eval_size = 256
    config.rollout.max_new_tokens = 19
    config.rollout.group_size = 4
    config.steps = config.checkpoint.every = config.eval.every = 240
    config.max_rollouts = 240 * 16 * 4
    config.optimizer.learning_rate = 2e-4
    config.eval.samples = 16
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {"rollout.flat_groups": policy, "rollout.max_rounds": 24, "seed": seed}
        for policy in ("keep", "skip", "resample", "extend")
        for seed in range(5)
    ]
