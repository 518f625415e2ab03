"""Over several epochs of a small data set, does it pay to pass over prompts that teach nothing?

The warm start sees the same few prompts. They are enough to learn `search` from, but not `chain`.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.search()
    config.task.train_size = 2048
    config.warm_start.steps = 700
    config.task.eval_size = 256
    config.rollout.prompts_per_step, config.rollout.group_size = 32, 4
    config.steps = config.checkpoint.every = config.eval.every = 192  # three epochs
    config.eval.samples = 16
    config.eval.metric = "pass@1,pass@k"
    config.eval.margin = 0.03
    return config


def get_sweep() -> list[dict[str, object]]:
    ways: dict[str, dict[str, object]] = {
        "No curriculum": {},
        "Retire after 2": {"curriculum.retire_after": 2},
        "Favour the middle": {"curriculum.favor_middle": 1.0},
    }
    return [{"label": label, **ways[label], "seed": seed} for label in ways for seed in range(4)]
