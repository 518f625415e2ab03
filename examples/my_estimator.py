"""Your own advantage, with a swept exponent: 0 is Dr. GRPO, and 1 is MaxRL.

grpo-jax sweep --config=quickstart --workdir=runs/power \
    --config.advantage.estimator=examples/my_estimator.py:power \
    --vary advantage.options.alpha=0,0.5,1
"""

import jax.numpy as jnp


def power(rewards, *, alpha=0.5):
    """Takes rewards [groups, rollouts], where NaN is unscored, and returns their advantages."""
    mean = jnp.nanmean(rewards, axis=-1, keepdims=True)
    return (rewards - mean) / (mean + 1e-6) ** alpha
