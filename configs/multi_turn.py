"""Is a maze learned better in one answer, or move by move?

As an episode, each move is answered with the cell it leads to, and a wall wastes a turn instead of
ending the attempt. That is an easier task, so the comparison is of ways to play. One variant
also charges for turns, and the last hides the map.
"""

from ml_collections import ConfigDict

from grpo_jax import presets

_TURNS = 10


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.rollout.max_new_tokens = 2 * _TURNS - 1  # moves, with a cell after all but the last
    config.steps = config.checkpoint.every = 80
    config.task.eval_size = 128
    config.eval.samples = 16
    return config


def get_sweep() -> list[dict[str, object]]:
    keys = ("task.environment", "task.maze_hidden", "shaping.length_turns")
    ways = (("", False, 0.0), ("maze", False, 0.0), ("maze", False, 0.5), ("maze", True, 0.0))
    shared = {"episode.max_turns": _TURNS, "episode.turn_tokens": 1}
    return [
        dict(zip(keys, way, strict=True)) | shared | {"seed": seed}
        for way in ways
        for seed in range(5)
    ]
