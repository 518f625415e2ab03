"""Is a maze learned better in one answer, or move by move?

As an episode, each move is answered with the cell it leads to, and a wall wastes a turn instead of
ending the attempt. That is an easier task, so the comparison is of ways to play. The last two
variants hide the map, and the last also charges for turns.
"""

from ml_collections import ConfigDict

from grpo_jax import presets

_TURNS = 10


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.episode.max_turns = _TURNS
    config.episode.turn_tokens = 1
    config.rollout.max_new_tokens = 2 * _TURNS - 1  # moves, with a cell after all but the last
    config.task.eval_size = 128
    config.eval.samples = 16
    return config


def get_sweep() -> list[dict[str, object]]:
    keys = ("task.environment", "task.maze_hidden", "shaping.length_turns")
    ways = (("", False, 0.0), ("maze", False, 0.0), ("maze", True, 0.0), ("maze", True, 0.5))
    return [dict(zip(keys, way, strict=True)) | {"seed": seed} for way in ways for seed in range(5)]
