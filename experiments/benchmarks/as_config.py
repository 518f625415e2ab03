"""grpo-jax's config for a workload: defaults, but for the work itself and no evaluation."""

import random_llama
import workloads
from ml_collections import ConfigDict

from grpo_jax.config import make_config


def workload_config(name: str) -> ConfigDict:
    workload = workloads.WORKLOADS[name]
    values: dict[str, object] = {
        **workload.settings(),
        "loss.kl_coef": workload.kl,
        "optimizer.learning_rate": workloads.LEARNING_RATE,
        "eval.every": 0,
        "checkpoint.every": 0,
        "task.rewards": "math" if workload.natural else f"{workloads.__file__}:checksum",
        "rollout.ignore_stop": not workload.natural,
    }
    if workload.pretrained:
        values |= {"model.name": "HuggingFaceTB/SmolLM2-135M-Instruct", "task.name": "gsm8k"}
    else:
        folder = random_llama.folder()
        values |= {"model.name": folder, "task.train_file": folder / random_llama.PROMPTS}
    return make_config(values)
