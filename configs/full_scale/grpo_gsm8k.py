"""GRPO on GSM8K, with the settings of DeepSeekMath, arXiv:2402.03300. Not run at full scale.

The paper trains its own 7B model, on MATH too, against a learned reward model. This takes a small
public model and the maths verifier, for one epoch, and reads its batch of 1,024 as responses.
"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.gsm8k()
    config.recipe = "grpo"
    config.steps = 7473 // 16
    config.model.name = "Qwen/Qwen2.5-1.5B-Instruct"
    config.task.eval_size = None
    config.prompt.instruction = "Think step by step, then give the final answer in \\boxed{}."
    config.rollout.prompts_per_step = 16
    config.rollout.group_size = 64
    config.rollout.max_new_tokens = 1024
    config.optimizer.learning_rate = 1e-6
    config.eval.samples = 64
    config.eval.temperature = 0.7
    return config
