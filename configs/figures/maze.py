"""The set-up that the trained figures share, so that they also share compiled programs."""

from typing import Any

from ml_collections import ConfigDict

from grpo_jax import presets

# GRPO without its KL term, which is the baseline of the later papers.
GRPO = {"advantage.normalization": "std", "loss.aggregation": "sequence_mean"}


def maze_config(changes: dict[str, Any]) -> ConfigDict:
    """The quickstart's model and 4×4 mazes, with changes by dotted key."""
    config = presets.quickstart()
    config.warm_start.steps = 120
    config.task.eval_size = 128
    config.rollout.max_new_tokens = 12
    config.eval.samples = 8
    config.checkpoint.every = 0  # a run takes seconds, and still saves if it is interrupted
    config.logging.tensorboard = False
    config.update_from_flattened_dict(changes)
    return config
