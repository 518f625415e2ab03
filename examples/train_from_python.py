"""Trains a small model on prompts in a list, with a reward defined in place, and exports it."""

import grpo_jax


def brevity(completions: list[str], **_: object) -> list[float]:
    return [-len(text) / 100 for text in completions]


examples = [{"prompt": f"What is {n} + 7?", "answer": n + 7} for n in range(40)]
config = grpo_jax.presets.files()
config.steps = 3
config.rollout.prompts_per_step = 2
config.rollout.max_new_tokens = 16
config.optimizer.learning_rate = 1e-5
summary = grpo_jax.train(config, "runs/sums", examples=examples, rewards=["last_number", brevity])
print("held-out pass@1:", summary["eval"]["pass@1"])
grpo_jax.export("runs/sums", "runs/sums-model")
