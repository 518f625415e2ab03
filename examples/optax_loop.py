"""The loss in a plain Optax loop: a table of logits learns each prompt's three-token code."""

import jax
import jax.numpy as jnp
import optax

from grpo_jax import LossConfig, group_advantages, policy_loss

PROMPTS, GROUP, TOKENS, VOCABULARY = 8, 32, 3, 4
CONFIG = LossConfig(clip_high=0.28)
OPTIMIZER = optax.adam(0.1)


def log_probabilities(logits, tokens):
    """Scores tokens `[B, G, T]` under logits `[B, T, V]`. Your model goes here."""
    return jnp.take_along_axis(jax.nn.log_softmax(logits)[:, None], tokens[..., None], -1)[..., 0]


@jax.jit
def step(logits, state, codes, key):
    tokens = jax.random.categorical(key, logits[:, None], shape=(PROMPTS, GROUP, TOKENS))
    mask = jnp.ones(tokens.shape, bool)
    rewards = (tokens == codes[:, None]).all(-1)
    advantages = group_advantages(rewards, normalization="std")
    old_logp = log_probabilities(logits, tokens)

    def loss(logits):
        return policy_loss(log_probabilities(logits, tokens), old_logp, advantages, mask, CONFIG)

    for _ in range(2):  # the second update is off-policy, so the clip comes into play
        grads, metrics = jax.grad(loss, has_aux=True)(logits)
        updates, state = OPTIMIZER.update(grads, state)
        logits = optax.apply_updates(logits, updates)
    return logits, state, metrics | {"reward": rewards.mean()}


def main(steps=60):
    codes = jnp.arange(PROMPTS * TOKENS).reshape(PROMPTS, TOKENS) % VOCABULARY
    logits = jnp.zeros((PROMPTS, TOKENS, VOCABULARY))
    state = OPTIMIZER.init(logits)
    rewards = []
    for i in range(steps):
        logits, state, metrics = step(logits, state, codes, jax.random.key(i))
        rewards.append(float(metrics["reward"]))
        if i % 10 == 0 or i == steps - 1:
            print(f"step {i:2}  reward {rewards[-1]:.2f}  clipped {metrics['clip_fraction']:.3f}")
    return rewards


if __name__ == "__main__":
    main()
