"""Advantages standardised over the whole batch. Flat groups can come out non-zero."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax.objective._arrays import AxisName, Scalar, as_float, divide, jitted, leading, moments
from grpo_jax.objective.advantages import group_advantages
from grpo_jax.objective.shaping import combine_rewards

_VARIANCE_EPS = 1e-8


@jitted("axis_name")
def whiten_tokens(values: ArrayLike, mask: ArrayLike, *, axis_name: AxisName = None) -> jax.Array:
    """Returns W(x) = (x − mean) / √(variance + 1e-8) over the batch's N trained tokens.

    The variance has divisor N − 1. `values`, `mask` and the result are `[..., T]`.
    """
    return _whiten(*leading("values", values, mask), axis_name)


@jitted("normalization", "baseline", "ddof", "axis_name")
def token_whitened_advantages(
    rewards: ArrayLike,
    lengths: ArrayLike,
    *,
    normalization: str = "none",
    baseline: str = "mean",
    ddof: int = 0,
    eps: Scalar = 1e-6,
    min_std: Scalar = 0.0,
    axis_name: AxisName = None,
) -> jax.Array:
    """Returns A = W(r − μ), each rollout counted once per token (arXiv:2501.03262).

    This is REINFORCE++ with a baseline; W is `whiten_tokens`. `rewards`, `lengths` (trained
    tokens) and the result are `[..., G]`. The options go to `group_advantages`, for r − μ.
    """
    rewards = as_float("rewards", rewards, ndim=1)
    gains = group_advantages(rewards, normalization, baseline, ddof, eps, min_std, axis_name)
    return _whiten_by_length(gains, ~jnp.isnan(rewards), lengths, axis_name)


@jitted("normalization", "baseline", "ddof", "axis_name")
def gdpo_advantages(
    components: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    lengths: ArrayLike | None = None,
    normalization: str = "std",
    baseline: str = "mean",
    ddof: int = 0,
    eps: Scalar = 1e-6,
    min_std: Scalar = 0.0,
    axis_name: AxisName = None,
) -> jax.Array:
    """Normalises each reward component within its group, sums, then standardises (GDPO).

    z = Σ wₖ·group_advantages(rₖ), and A = (z − mean z) / (std z + eps) over the batch
    (arXiv:2601.05242). No component drowns the others by its scale. The remaining options go to
    `group_advantages`.

    Args:
      components: `[..., G, K]`. A NaN leaves that component's statistics.
      weights: `[K]` or `[..., G, K]`; all 1 by default.
      lengths: `[..., G]` trained tokens. If given, A = W(z) over tokens, as `whiten_tokens`.

    Returns:
      `[..., G]`, zero where no component is scored.
    """
    components = as_float("components", components, ndim=2)
    separate = jax.vmap(
        lambda r: group_advantages(r, normalization, baseline, ddof, eps, min_std, axis_name),
        in_axes=-1,
        out_axes=-1,
    )(components)
    gains = combine_rewards(jnp.where(jnp.isnan(components), jnp.nan, separate), weights)
    if lengths is not None:
        return _whiten_by_length(gains, ~jnp.isnan(gains), lengths, axis_name)
    batch = moments(gains, ~jnp.isnan(gains), axis=None, ddof=ddof, axis_name=axis_name)
    return divide(batch.centred, batch.std + eps, batch.varies)


def _whiten_by_length(
    gains: jax.Array, scored: jax.Array, lengths: ArrayLike, axis_name: AxisName
) -> jax.Array:
    """Returns `whiten_tokens` of per-rollout values, without spreading them over tokens."""
    lengths = jnp.where(scored, as_float("lengths", lengths, gains.shape), 0.0)
    return _whiten(gains, lengths, axis_name)


def _whiten(values: jax.Array, counts: jax.Array, axis_name: AxisName) -> jax.Array:
    batch = moments(values, counts, axis=None, ddof=1, axis_name=axis_name)
    return batch.centred / jnp.sqrt(jnp.square(batch.std) + _VARIANCE_EPS)
