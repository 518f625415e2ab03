"""MaxRL, GRPO and RLOO on large mazes, as in arXiv:2602.02710, Fig. 3. Not run at full scale.

The paper's 17×17 grid of walls and paths is 8×8 cells. It spends 310 tokens on a maze and two moves
on going from cell to cell; the built-in task spends 65 and one, so scores are not comparable.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.steps = 9000
    config.model.layers = 4
    config.model.width = 256
    config.model.mlp_width = 1024
    config.model.heads = 4
    config.model.kv_heads = 2
    config.task.maze_size = 8
    config.task.train_size = 1_000_000
    config.task.eval_size = 256
    config.warm_start.steps = 1500
    config.warm_start.batch_size = 32
    config.warm_start.learning_rate = 5e-4
    config.rollout.prompts_per_step = 256
    config.rollout.group_size = 128
    config.rollout.max_new_tokens = 90  # the paper's 180, at one move a cell
    config.advantage.normalization = "mean"
    config.advantage.ddof = 1
    config.optimizer.learning_rate = 1e-4
    config.eval.every = 1000
    config.eval.samples = 2048
    config.checkpoint.every = 250
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {
            "advantage.normalization": divisor,
            "advantage.baseline": baseline,
            "rollout.group_size": size,
        }
        for divisor, baseline in (("mean", "mean"), ("std", "mean"), ("none", "leave_one_out"))
        for size in (4, 8, 16, 32, 64, 128)
    ]
