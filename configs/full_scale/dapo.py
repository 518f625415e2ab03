"""DAPO on Qwen2.5-32B, as in arXiv:2503.14476. Not run at full scale.

Give DAPO-Math-17K as `task.train_file`, and AIME 2024 as `task.eval_file`. The length of the run
and the limit on sampling rounds are our choices.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.files()
    config.recipe = "dapo"
    config.steps = 400
    config.model.name = "Qwen/Qwen2.5-32B"
    config.prompt.max_tokens = 2048
    config.rollout.prompts_per_step = 512
    config.rollout.group_size = 16
    config.rollout.max_new_tokens = 20_480
    config.rollout.max_rounds = 10
    config.update.minibatches = 16
    config.optimizer.learning_rate = 1e-6
    config.optimizer.warmup_steps = 20
    config.eval.every = 10
    config.eval.samples = 32
    config.eval.top_p = 0.7
    config.checkpoint.every = 10
    return config
