"""Importance ratios: the policy against the old policy, and the old policy against the sampler."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax.objective._arrays import (
    Scalar,
    capped_exp,
    check_choice,
    check_scalars,
    jitted,
    leading,
    masked_constant,
    rollout_mean,
)

RATIO_LEVELS = ("token", "sequence", "sequence_token")
SAMPLER_CORRECTIONS = ("none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


@jitted("level")
def log_ratio(
    logp: ArrayLike, old_logp: ArrayLike, mask: ArrayLike, *, level: str = "token"
) -> jax.Array:
    """Returns log ρ for each token, 0 where masked. With d = logp − old_logp:

    - `token`: d (PPO, arXiv:1707.06347).
    - `sequence`: the rollout's mean of d (GSPO, arXiv:2507.18071).
    - `sequence_token`: that value, with the gradient of each token's own d (GSPO-token). The
      two differ once advantages vary within a rollout.

    All arrays are `[..., T]`. Only `logp` is differentiated.
    """
    check_choice("level", level, RATIO_LEVELS)
    logp, mask = leading("logp", logp, mask)
    difference = logp - masked_constant("old_logp", old_logp, mask)
    if level == "token":
        return difference
    mean = rollout_mean(difference, mask)
    if level == "sequence_token":
        mean = jax.lax.stop_gradient(mean) + (logp - jax.lax.stop_gradient(logp))
    return jnp.where(mask, mean, 0.0)


@jitted("level")
def importance_ratio(
    logp: ArrayLike, old_logp: ArrayLike, mask: ArrayLike, *, level: str = "token"
) -> jax.Array:
    """Returns ρ = exp(`log_ratio`): 1 where masked, and at most e²⁰ so that it cannot overflow."""
    return capped_exp(log_ratio(logp, old_logp, mask, level=level))


@jitted("correction")
def sampler_weights(
    old_logp: ArrayLike,
    sampler_logp: ArrayLike,
    mask: ArrayLike,
    *,
    correction: str = "token_truncate",
    low: Scalar | None = None,
    high: Scalar | None = 2.0,
) -> jax.Array:
    """Returns constant weights that correct for a sampler whose numerics are not the trainer's.

    With e = old_logp − sampler_logp, the weight is exp(e) for `token_*` and exp(Σₜ e) for
    `sequence_*`. `*_truncate` clips it to [low, high]; `*_mask` zeroes it outside them.

    All arrays are `[..., T]`. A NaN in `sampler_logp` means not recorded, and gives e = 0.
    """
    check_choice("correction", correction, SAMPLER_CORRECTIONS)
    check_scalars(low=low, high=high)
    old_logp, mask = leading("old_logp", old_logp, mask)
    sampler_logp = masked_constant("sampler_logp", sampler_logp, mask)
    if correction == "none":
        return mask.astype(old_logp.dtype)
    error = jnp.where(jnp.isnan(sampler_logp), 0.0, jax.lax.stop_gradient(old_logp) - sampler_logp)
    level, mode = correction.split("_")
    weights = capped_exp(error.sum(-1, keepdims=True) if level == "sequence" else error)
    bounded = jnp.clip(weights, low, high)
    if mode == "mask":
        bounded = jnp.where(outside(weights, low, high), 0.0, weights)
    return jnp.where(mask, bounded, 0.0)


def outside(values: jax.Array, low: Scalar | None, high: Scalar | None) -> jax.Array:
    """Returns where values lie beyond [low, high]. None leaves that side open."""
    return (values < (-jnp.inf if low is None else low)) | (
        values > (jnp.inf if high is None else high)
    )
