"""From per-token losses to one number, whatever the split over microbatches and devices."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax.objective._arrays import (
    AxisName,
    across_devices,
    as_mask,
    check_scalars,
    jitted,
    leading,
    per_token,
)
from grpo_jax.objective.config import DEFAULT, LossConfig, check_config


class Denominators(NamedTuple):
    """The size of one optimizer update, over all its microbatches and devices."""

    sequences: ArrayLike
    """B: rollouts, the fully masked ones included."""
    tokens: ArrayLike
    """N: trained tokens."""


@jitted("axis_name")
def count_denominators(mask: ArrayLike, *, axis_name: AxisName = None) -> Denominators:
    """Counts the rollouts and trained tokens in `mask` `[..., T]`, and across `axis_name`."""
    mask = as_mask(mask)
    return Denominators(
        sequences=jnp.asarray(across_devices(math.prod(mask.shape[:-1]), axis_name), jnp.int32),
        tokens=across_devices(mask.sum(dtype=jnp.int32), axis_name),
    )


@jitted()
def trained_tokens(
    mask: ArrayLike, advantages: ArrayLike, config: LossConfig = DEFAULT
) -> jax.Array:
    """Returns the boolean mask, less the tokens that `config.drop_zero_advantage` removes.

    `policy_loss` and `token_losses` apply this themselves. `count_denominators`,
    `token_weights` and `aggregate` never see advantages, so give them this mask.
    """
    check_config(config)
    mask = as_mask(mask)
    return per_token(advantages, mask) != 0 if config.drop_zero_advantage else mask


@jitted("axis_name")
def token_weights(
    mask: ArrayLike,
    config: LossConfig = DEFAULT,
    *,
    denominators: Denominators | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """Returns each token's weight in the loss, which is Σ token_losses·token_weights.

    With B rollouts, nᵢ trained tokens in rollout i and N in all, `config.aggregation` gives

    - `token_mean`: 1/N (DAPO, arXiv:2503.14476);
    - `sequence_mean`: 1/(B·nᵢ) (GRPO, arXiv:2402.03300);
    - `constant`: 1/(B·length_constant) (Dr. GRPO, arXiv:2503.20783);
    - `prompt_mean`: 1/(P·mⱼ), for P groups with mⱼ tokens in group j (ScaleRL, arXiv:2510.13786).
      The mask must then be `[..., G, T]`, with every group whole.

    Args:
      mask: `[..., T]`. Under `config.drop_zero_advantage`, the result of `trained_tokens`.
      config: Supplies `aggregation` and `length_constant`.
      denominators: B and N of the whole update, when `mask` is one microbatch of it.
      axis_name: Mapped axis over which B and N are counted, if they are not given.
    """
    check_config(config)
    mask = as_mask(mask)
    if denominators is None:
        denominators = count_denominators(mask, axis_name=axis_name)
    elif not isinstance(denominators, Denominators):
        raise ValueError(f"denominators: expected Denominators, got {type(denominators).__name__}")
    for count in denominators:
        check_scalars(denominators=count)
    sequences, tokens = (jnp.maximum(jnp.asarray(count, float), 1) for count in denominators)
    if config.aggregation == "token_mean":
        return mask / tokens
    if config.aggregation == "sequence_mean":
        return mask / (sequences * jnp.maximum(mask.sum(-1, keepdims=True), 1))
    if config.aggregation == "prompt_mean":
        if mask.ndim < 2:
            raise ValueError(f"mask: aggregation='prompt_mean' needs [..., G, T], got {mask.shape}")
        in_group = jnp.maximum(mask.sum((-2, -1), keepdims=True), 1)
        return mask / (sequences / mask.shape[-2] * in_group)
    if config.length_constant is None:
        raise ValueError("length_constant: aggregation='constant' needs it; use the length limit")
    return mask / (sequences * config.length_constant)


@jitted("axis_name")
def aggregate(
    losses: ArrayLike,
    mask: ArrayLike,
    config: LossConfig = DEFAULT,
    *,
    denominators: Denominators | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """Returns Σ losses·`token_weights`, summed across `axis_name`: by default, the token mean."""
    losses, mask = leading("losses", losses, mask)
    weights = token_weights(mask, config, denominators=denominators, axis_name=axis_name)
    return across_devices((losses * weights.astype(losses.dtype)).sum(), axis_name)
