"""When `search` is played move by move, does it help to charge for turns, or to credit each one?

Each move is answered with the cell that it leads to, marked if it is a wall. The variants play the
same game from the same starting model, and differ only in how they train.
"""

from ml_collections import ConfigDict

from grpo_jax import presets

_TURNS = 16


def get_config() -> ConfigDict:
    config = presets.search()
    config.task.environment = "search"
    config.task.options.cells = False
    config.task.eval_size = 256
    config.warm_start.steps = 300  # the model need not learn where a move leads
    config.episode.max_turns, config.episode.turn_tokens = _TURNS, 1
    config.rollout.max_new_tokens = 2 * _TURNS - 1  # moves, with a cell after all but the last
    config.steps = config.checkpoint.every = config.eval.every = 40
    config.eval.samples = 16
    config.eval.metric = "pass@1,pass@k"
    config.eval.margin = 0.03
    return config


def get_sweep() -> list[dict[str, object]]:
    ways: dict[str, dict[str, object]] = {
        "Outcome": {},
        "Charged for turns": {"shaping.length_turns": 0.5},
        "Tree of turns": {"advantage.estimator": "tree", "tree.depth": 2, "tree.fork_every": 4},
    }
    return [{"label": label, **ways[label], "seed": seed} for label in ways for seed in range(4)]
