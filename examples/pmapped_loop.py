"""The loss under `jax.pmap`: each device samples its own groups, of uneven lengths.

To try it on a CPU: JAX_NUM_CPU_DEVICES=4 python examples/pmapped_loop.py
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from grpo_jax import LossConfig, group_advantages, policy_loss

PROMPTS, GROUP, TOKENS, VOCABULARY = 8, 16, 3, 4
CONFIG = LossConfig(aggregation="token_mean")
OPTIMIZER = optax.adam(0.1)


def log_probabilities(logits, tokens):
    """Scores tokens `[B, G, T]` under logits `[B, T, V]`. Your model goes here."""
    return jnp.take_along_axis(jax.nn.log_softmax(logits)[:, None], tokens[..., None], -1)[..., 0]


@functools.partial(jax.pmap, axis_name="devices", in_axes=(0, 0, 0, None))
def step(logits, state, prompts, seed):
    key = jax.random.fold_in(jax.random.key(seed), jax.lax.axis_index("devices"))
    tokens = jax.random.categorical(key, logits[prompts, None], shape=(len(prompts), GROUP, TOKENS))
    # Prompt p must count upwards from p, for one to three tokens.
    position, prompt = jnp.arange(TOKENS), prompts[:, None, None]
    mask = jnp.broadcast_to(position <= prompt % TOKENS, tokens.shape)
    rewards = (tokens == (prompt + position) % VOCABULARY).all(-1, where=mask)
    advantages = group_advantages(rewards, normalization="batch_std", axis_name="devices")

    def loss(logits):
        logp = log_probabilities(logits[prompts], tokens)
        # With one update per batch, logp serves as old_logp, which is never differentiated.
        return policy_loss(logp, logp, advantages, mask, CONFIG, axis_name="devices")[0]

    grads = jax.lax.pmean(jax.grad(loss)(logits), "devices")
    updates, state = OPTIMIZER.update(grads, state)
    return optax.apply_updates(logits, updates), state, jax.lax.pmean(rewards.mean(), "devices")


def main(steps=80):
    devices = jax.local_device_count()
    prompts = np.arange(devices * PROMPTS).reshape(devices, PROMPTS)
    logits = np.zeros((devices, devices * PROMPTS, TOKENS, VOCABULARY), np.float32)
    state = jax.pmap(OPTIMIZER.init)(logits)
    rewards = []
    for i in range(steps):
        logits, state, reward = step(logits, state, prompts, i)
        rewards.append(float(np.asarray(reward)[0]))
        if i % 10 == 0 or i == steps - 1:
            print(f"step {i:2}  reward {rewards[-1]:.2f}  on {devices} devices")
    return rewards


if __name__ == "__main__":
    main()
