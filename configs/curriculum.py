"""Over many epochs of a small data set, does it pay to pass over the prompts that teach nothing?"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    config.task.train_size = 512
    config.task.eval_size = 256
    config.steps = config.checkpoint.every = 240
    config.eval.every = 80
    config.eval.samples = 16
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {"curriculum.retire_after": after, "curriculum.favor_middle": favor, "seed": seed}
        for after, favor in ((0, 0.0), (2, 0.0), (0, 1.0))
        for seed in range(5)
    ]
