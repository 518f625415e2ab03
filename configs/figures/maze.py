"""The model and 4×4 mazes that the figures share, so that they also share compiled programs."""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.warm_start.steps = 120
    config.task.eval_size = 128
    config.rollout.max_new_tokens = 12
    config.eval.samples = 8
    config.checkpoint.every = 0  # a run takes seconds, and still saves if it is interrupted
    config.logging.tensorboard = False
    return config
