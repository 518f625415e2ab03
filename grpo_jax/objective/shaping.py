"""Reward shaping: what happens between scoring and advantages. Unscored (NaN) stays unscored."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax.objective._arrays import (
    Scalar,
    as_float,
    as_mask,
    check_scalars,
    jitted,
    leading,
    masked,
)
from grpo_jax.objective.kl import kl_estimate


@jitted()
def combine_rewards(components: ArrayLike, weights: ArrayLike | None = None) -> jax.Array:
    """Returns r = Σ wₖrₖ. A NaN component adds 0; a rollout with only NaN stays NaN.

    Args:
      components: `[..., K]`.
      weights: `[K]` or `[..., K]`; all 1 by default.
    """
    components = as_float("components", components, ndim=1)
    scored = ~jnp.isnan(components)
    terms = jnp.where(scored, components, 0.0)
    if weights is not None:
        weights = as_float("weights", weights)
        if weights.shape not in (components.shape[-1:], components.shape):
            raise ValueError(
                f"weights: expected shape {components.shape[-1:]} or {components.shape}, "
                f"got {weights.shape}"
            )
        terms *= jnp.where(scored, weights, 0.0)
    return jnp.where(scored.any(-1), terms.sum(-1), jnp.nan)


@jitted()
def clip_rewards(
    rewards: ArrayLike, low: Scalar | None = None, high: Scalar | None = None
) -> jax.Array:
    """Confines rewards to [low, high]. None leaves that side open."""
    check_scalars(low=low, high=high)
    return jnp.clip(as_float("rewards", rewards), low, high)


@jitted()
def length_penalty(
    rewards: ArrayLike,
    output_tokens: ArrayLike,
    input_tokens: ArrayLike | None = None,
    turns: ArrayLike | None = None,
    *,
    output_weight: Scalar = 0.25,
    input_weight: Scalar = 0.1,
    turn_weight: Scalar = 0.1,
) -> jax.Array:
    """Returns prime-rl's linear length penalty, to add to the rewards.

    It is −μ·(w_o·o / max o + w_q·q / max q + w_u·u / max u) for output tokens o, input tokens q
    and turns u, with the group's mean reward μ and maxima (at least 1). A group that always
    fails is not pushed to give up sooner, and a negative μ turns the penalty into a bonus.

    All arrays are `[..., G]`. A count left as None costs nothing.
    """
    check_scalars(output_weight=output_weight, input_weight=input_weight, turn_weight=turn_weight)
    rewards = as_float("rewards", rewards, ndim=1)
    scored = ~jnp.isnan(rewards)
    total = jnp.where(scored, rewards, 0.0).sum(-1, keepdims=True)
    mean = total / jnp.maximum(scored.sum(-1, keepdims=True), 1)
    cost = jnp.zeros_like(rewards)
    for name, counts, weight in (
        ("output_tokens", output_tokens, output_weight),
        ("input_tokens", input_tokens, input_weight),
        ("turns", turns, turn_weight),
    ):
        if counts is not None:
            counts = masked(name, counts, scored)
            cost += weight * (counts / counts.max(-1, keepdims=True, initial=1.0))
    return -mean * cost


@jitted("floor")
def overlong_penalty(
    lengths: ArrayLike,
    max_length: Scalar,
    buffer: Scalar,
    *,
    factor: Scalar = 1.0,
    floor: bool = True,
) -> jax.Array:
    """Returns −factor·max(0, length − (max_length − buffer)) / buffer, to add to the rewards.

    This is the soft overlong punishment of DAPO (arXiv:2503.14476). Lengths are in tokens. With
    `floor` it stops at −factor. A buffer of 0 charges `factor` for any excess over the limit.
    """
    check_scalars(max_length=max_length, buffer=buffer, factor=factor)
    excess = jnp.maximum(as_float("lengths", lengths) - (max_length - buffer), 0.0)
    ramps = jnp.asarray(buffer) > 0
    share = jnp.where(ramps, excess / jnp.where(ramps, buffer, 1), jnp.sign(excess))
    return -factor * (jnp.minimum(share, 1.0) if floor else share)


@jitted()
def mask_truncated(mask: ArrayLike, truncated: ArrayLike) -> jax.Array:
    """Returns `mask` `[..., T]` without the rollouts that hit the length limit, `[...]`.

    This is the overlong filtering of DAPO (arXiv:2503.14476). Their rewards still enter the
    baseline unless the caller sets them to NaN.
    """
    mask = as_mask(mask)
    return mask & (as_float("truncated", truncated, mask.shape[:-1]) == 0)[..., None]


@jitted("estimator")
def kl_in_reward(
    token_rewards: ArrayLike,
    old_logp: ArrayLike,
    ref_logp: ArrayLike,
    mask: ArrayLike,
    kl_coef: Scalar,
    *,
    estimator: str = "k1",
) -> jax.Array:
    """Returns rₜ − β·KL(old_logp, ref_logp) on trained tokens. All arrays are `[..., T]`.

    Unlike a KL term in the loss, this reaches the policy through the advantages, so `k1` works.
    """
    check_scalars(kl_coef=kl_coef)
    token_rewards, mask = leading("token_rewards", token_rewards, mask)
    old_logp = masked("old_logp", old_logp, mask)
    return token_rewards - kl_coef * kl_estimate(old_logp, ref_logp, mask, estimator=estimator)
