"""Advantages that compare the rollouts of one prompt. The last axis, G, is the group.

NaN marks an unscored rollout, which leaves every statistic and gets 0. Groups of different
sizes are therefore padded with NaN.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax.objective._arrays import (
    AxisName,
    Scalar,
    as_float,
    check_choice,
    check_scalars,
    divide,
    jitted,
    moments,
)

NORMALIZATIONS = ("none", "std", "mean", "batch_std", "batch_centered_std")
BASELINES = ("mean", "leave_one_out", "none")


@jitted("normalization", "baseline", "ddof", "axis_name")
def group_advantages(
    rewards: ArrayLike,
    normalization: str = "std",
    baseline: str = "mean",
    ddof: int = 0,
    eps: Scalar = 1e-6,
    min_std: Scalar = 0.0,
    axis_name: AxisName = None,
) -> jax.Array:
    """Returns A = (r − baseline) / divisor for each rollout.

    With the group's mean μ and standard deviation σ, the divisor is

    - `none`: 1 (Dr. GRPO, arXiv:2503.20783);
    - `std`: max(σ, min_std) + eps (GRPO, arXiv:2402.03300);
    - `mean`: μ + eps, and A = 0 unless μ > 0 (MaxRL, arXiv:2602.02710);
    - `batch_std`: as `std`, with σ over all the raw rewards of the batch (TRL's `batch` scaling);
    - `batch_centered_std`: the same, with σ over the batch's r − μ (ScaleRL, arXiv:2510.13786).

    Flat groups and groups of one get exact zeros. The exception is `baseline="none"`, where
    zeroing them would bias the gradient: they keep their rewards unless σ = 0 is the divisor.

    Args:
      rewards: `[..., G]`, of any real or boolean type. NaN means unscored.
      normalization: The divisor, as above.
      baseline: `mean`, `leave_one_out` (the others' mean; RLOO, arXiv:2402.14740) or `none`.
      ddof: 0 for the population standard deviation, 1 for the sample one.
      eps: Added to the divisor.
      min_std: Floor under σ, so that (1, 1, 1, 0.99) is not treated like (1, 1, 1, 0).
      axis_name: Mapped axis over which a batch's σ pools. Each device holds whole groups.

    Returns:
      `[..., G]`, float32 or wider.
    """
    check_choice("baseline", baseline, BASELINES)
    rewards = as_float("rewards", rewards, ndim=1)
    scored = ~jnp.isnan(rewards)
    group = moments(rewards, scored, axis=-1)
    if baseline == "none":
        gains = jnp.where(scored, rewards, 0.0)
    elif baseline == "leave_one_out":
        gains = group.centred * group.size / jnp.maximum(group.size - 1, 1)
    else:
        gains = group.centred
    return _normalize(gains, rewards, normalization, ddof, eps, min_std, axis_name)


@jitted("normalization", "ddof", "axis_name")
def length_weighted_advantages(
    rewards: ArrayLike,
    lengths: ArrayLike,
    *,
    normalization: str = "none",
    ddof: int = 0,
    eps: Scalar = 1e-6,
    min_std: Scalar = 0.0,
    axis_name: AxisName = None,
) -> jax.Array:
    """Returns A = r − Σ nⱼrⱼ / Σ nⱼ, where nⱼ counts trained tokens (OPO, arXiv:2505.23585).

    `rewards` and `lengths` are `[..., G]`. The options are those of `group_advantages`.
    """
    rewards = as_float("rewards", rewards, ndim=1)
    scored = ~jnp.isnan(rewards)
    lengths = jnp.where(scored, as_float("lengths", lengths, rewards.shape), 0.0)
    centred = moments(rewards, scored, axis=-1).centred
    total = lengths.sum(-1, keepdims=True)
    offset = divide((lengths * centred).sum(-1, keepdims=True), total, total > 0)
    gains = jnp.where(scored, centred - offset, 0.0)
    return _normalize(gains, rewards, normalization, ddof, eps, min_std, axis_name)


@jitted("normalization", "ddof", "axis_name")
def best_of_group_advantages(
    rewards: ArrayLike,
    *,
    normalization: str = "none",
    ddof: int = 0,
    eps: Scalar = 1e-6,
    min_std: Scalar = 0.0,
    axis_name: AxisName = None,
) -> jax.Array:
    """Gives the best rollout its lead over the runner-up, and the others 0 (arXiv:2503.19595).

    That is each rollout's contribution to the group's maximum, so a tie for best gives all
    zeros. `rewards` is `[..., G]`. The options are those of `group_advantages`.
    """
    rewards = as_float("rewards", rewards, ndim=1)
    ranked = jnp.where(jnp.isnan(rewards), -jnp.inf, rewards)
    best = jnp.arange(rewards.shape[-1]) == ranked.argmax(-1, keepdims=True)
    runner_up = jnp.where(best, -jnp.inf, ranked).max(-1, keepdims=True)
    gains = jnp.where(best & (runner_up > -jnp.inf), ranked - runner_up, 0.0)
    return _normalize(gains, rewards, normalization, ddof, eps, min_std, axis_name)


@jitted("baseline")
def pass_at_k_advantages(
    rewards: ArrayLike, k: Scalar, *, baseline: str = "leave_one_out"
) -> jax.Array:
    """Returns advantages that climb pass@k, as in the code of MaxRL (arXiv:2602.02710).

    With c successes among n scored rollouts, u = r·C(n−c, k−1) / C(n−1, k−1): a success counts
    by the chance that k−1 of its siblings all fail. A is u minus its baseline. Without one, the
    expected gradient is exactly ∇pass@k / k. A baseline built from u lowers the variance but
    adds bias, since the siblings' u depend on this rollout's reward.

    Args:
      rewards: `[..., G]`, each 0, 1 or NaN.
      k: Attempts allowed, from 1. A group with fewer than k scored rollouts uses k = n.
      baseline: As in `group_advantages`.
    """
    check_scalars(k=k)
    rewards = as_float("rewards", rewards, ndim=1)
    count = (~jnp.isnan(rewards)).sum(-1, keepdims=True)
    failures = (rewards <= 0).sum(-1, keepdims=True)
    draw = jnp.arange(rewards.shape[-1], dtype=rewards.dtype)
    fails = jnp.maximum(failures - draw, 0) / jnp.maximum(count - 1 - draw, 1)
    all_fail = jnp.where(draw < jnp.minimum(k, count) - 1, fails, 1.0).prod(-1, keepdims=True)
    return group_advantages(rewards * all_fail, "none", baseline)


@jitted()
def informative_groups(rewards: ArrayLike) -> jax.Array:
    """Returns `[...]`: whether each group's scored rewards `[..., G]` differ at all."""
    rewards = as_float("rewards", rewards, ndim=1)
    return moments(rewards, ~jnp.isnan(rewards), axis=-1).varies[..., 0]


@jitted()
def flat_groups(rewards: ArrayLike) -> jax.Array:
    """Returns `[...]`: whether each group has two or more scored rewards, all equal.

    Dynamic sampling (DAPO, arXiv:2503.14476) discards these. A group with fewer than two
    scored rollouts is neither flat nor informative.
    """
    rewards = as_float("rewards", rewards, ndim=1)
    group = moments(rewards, ~jnp.isnan(rewards), axis=-1)
    return ((group.size > 1) & ~group.varies)[..., 0]


def _normalize(
    gains: jax.Array,
    rewards: jax.Array,
    normalization: str,
    ddof: int,
    eps: Scalar,
    min_std: Scalar,
    axis_name: AxisName,
) -> jax.Array:
    """Divides `gains` by the chosen statistic of `rewards`."""
    check_choice("normalization", normalization, NORMALIZATIONS)
    check_choice("ddof", ddof, (0, 1))
    check_scalars(eps=eps, min_std=min_std)
    scored = ~jnp.isnan(rewards)
    if normalization == "none":
        return gains
    if normalization == "mean":
        rewards = jnp.where(scored, rewards, 0.0)
        total = rewards.sum(-1, keepdims=True)
        # (0.1, 0.2, −0.3) sums to a rounding error, which must not become the divisor.
        rounding = 4 * jnp.finfo(rewards.dtype).eps * jnp.abs(rewards).sum(-1, keepdims=True)
        mean = total / jnp.maximum(scored.sum(-1, keepdims=True), 1)
        return divide(gains, mean + eps, (total > rounding) | jnp.isinf(total))
    if normalization == "std":
        spread = moments(rewards, scored, axis=-1, ddof=ddof)
    else:
        if normalization == "batch_centered_std":
            rewards = moments(rewards, scored, axis=-1).centred
        spread = moments(rewards, scored, axis=None, ddof=ddof, axis_name=axis_name)
    return divide(gains, jnp.maximum(spread.std, min_std) + eps, spread.varies)
