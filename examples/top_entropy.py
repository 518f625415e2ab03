"""Trains only on the batch's most uncertain tokens (arXiv:2506.01939).

grpo-jax train --config=quickstart --workdir=runs/top-entropy \
    --config.advantage.estimator=examples/top_entropy.py:top_entropy \
    --config.loss.drop_zero_advantage=true

An estimator sees the whole batch, so the threshold does not depend on the microbatches.
"""

import jax.numpy as jnp

from grpo_jax import group_advantages


def top_entropy(rewards, entropy, mask, *, share=0.2):
    """`entropy` and `mask` are [groups, rollouts, tokens], and so is the result."""
    threshold = jnp.nanquantile(jnp.where(mask, entropy, jnp.nan), 1 - share)
    return group_advantages(rewards)[..., None] * (entropy >= threshold)
