"""With one task scored 0–1 and another 0–10, does the larger scale take over without a divisor?

The report's table by slice has each task's pass rate.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.task.eval_size = 64
    config.task.mix = (
        {"name": "maze", "label": "4x4, 0-1", "maze_size": 4},
        {"name": "maze", "label": "3x3, 0-10", "maze_size": 3, "reward_weights": "10"},
    )
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {"advantage.normalization": divisor, "seed": seed}
        for divisor in ("std", "none", "mean")
        for seed in range(5)
    ]
