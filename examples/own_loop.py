"""Your own training loop: a small random model learns to answer a digit with the next one."""

import numpy as np
import optax

import grpo_jax

DIGITS, GROUP = "0123456789", 16


def main(steps=60):
    model = grpo_jax.load_model(vocabulary=list(DIGITS))  # or a Hugging Face name
    engine, sampling = grpo_jax.Engine(model), grpo_jax.Sampling(max_new_tokens=1)
    learner = grpo_jax.PolicyLearner(model, optax.adam(3e-4), grpo_jax.LossConfig(entropy_coef=0.1))
    for step in range(steps):
        engine.set_weights(learner.weights)
        for i, digit in enumerate(DIGITS):
            engine.submit(model.encode(digit), [(step, i, j) for j in range(GROUP)], sampling)
        samples = []
        while finished := engine.run():
            samples += finished
        samples.sort(key=lambda sample: sample.key)
        rewards = np.array([model.decode(s.tokens) == str((s.key[1] + 1) % 10) for s in samples])
        advantages = grpo_jax.group_advantages(rewards.reshape(-1, GROUP))
        metrics = learner.update(samples, advantages.ravel())
        if step % 10 == 0 or step == steps - 1:
            print(
                f"step {step:2}  reward {rewards.mean():.2f}  grad norm {metrics['grad_norm']:.2f}"
            )
    return rewards.mean()


if __name__ == "__main__":
    main()
