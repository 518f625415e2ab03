"""Does credit for single steps beat credit for the outcome, at the same number of rollouts?

Process supervision adds an exact score for each move. A tree needs no scorer: it forks after the
second and the fourth move, and compares each segment with its sibling.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.task.eval_size = 256
    config.eval.samples = 16
    config.steps = config.checkpoint.every = 160
    return config


def get_sweep() -> list[dict[str, object]]:
    keys = ("process.rewards", "tree.depth", "advantage.estimator")
    ways = (("", 0, "group"), ("maze", 0, "group"), ("", 2, "tree"))
    shared = {"rollout.step_tokens": 1, "tree.fork_every": 2}
    return [
        dict(zip(keys, way, strict=True)) | shared | {"seed": seed}
        for way in ways
        for seed in range(5)
    ]
