"""The objective, already mapped over devices.

Every array has a leading device axis D, no longer than `jax.local_device_count()`, and each
device holds whole groups. Settings have no such axis. Results equal those of the plain functions
on the whole batch. Inside your own `pmap` or `shard_map`, pass `axis_name` to those instead.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax import objective
from grpo_jax.objective import Denominators, LossConfig

__all__ = ["group_advantages", "policy_loss_and_grad"]

_AXIS = "devices"
_DEFAULT = LossConfig()


def group_advantages(
    rewards: ArrayLike,
    normalization: str = "std",
    baseline: str = "mean",
    ddof: int = 0,
    eps: float = 1e-6,
    min_std: float = 0.0,
) -> jax.Array:
    """Returns `objective.group_advantages` of rewards `[D, ..., G]`."""
    arrays = _per_device(rewards=rewards)
    return _mapped_advantages(normalization, baseline, ddof)(arrays["rewards"], eps, min_std)


def policy_loss_and_grad(
    logp: ArrayLike,
    old_logp: ArrayLike,
    advantages: ArrayLike,
    mask: ArrayLike,
    config: LossConfig = _DEFAULT,
    *,
    ref_logp: ArrayLike | None = None,
    sampler_logp: ArrayLike | None = None,
    entropy: ArrayLike | None = None,
    denominators: Denominators | None = None,
) -> tuple[tuple[jax.Array, dict[str, jax.Array]], jax.Array]:
    """Returns `jax.value_and_grad(objective.policy_loss, has_aux=True)` of the whole batch.

    Returns:
      `((loss, metrics), grad)`. The loss and each metric are `[D]`, the same on every device.
      `grad` is `[D, ..., T]`: the derivative of that loss by `logp`, ready for a model's
      `jax.vjp`, whose results are then summed over devices. `entropy` is a constant here.
    """
    arrays = _per_device(
        logp=logp,
        old_logp=old_logp,
        advantages=advantages,
        mask=mask,
        ref_logp=ref_logp,
        sampler_logp=sampler_logp,
        entropy=entropy,
    )
    return _mapped_loss()(arrays, config, denominators)


def _per_device(**given: ArrayLike | None) -> dict[str, jax.Array]:
    """Drops absent arguments, and checks the device axis of the rest against the first."""
    arrays: dict[str, Any] = {
        name: value if hasattr(value, "shape") else jnp.asarray(value)
        for name, value in given.items()
        if value is not None
    }
    first, *others = arrays
    shape, devices = arrays[first].shape, jax.local_device_count()
    if len(shape) < 2 or not 1 <= shape[0] <= devices:
        raise ValueError(
            f"{first}: expected a leading device axis of at most {devices} and at least one "
            f"more axis, got shape {shape}"
        )
    for name in others:
        if arrays[name].shape[:1] != shape[:1]:
            raise ValueError(
                f"{name}: expected a leading device axis of {shape[0]}, "
                f"got shape {arrays[name].shape}"
            )
    return arrays


@functools.cache
def _mapped_advantages(normalization: str, baseline: str, ddof: int) -> Callable[..., Any]:
    def on_device(rewards: jax.Array, eps: jax.Array, min_std: jax.Array) -> jax.Array:
        return objective.group_advantages(
            rewards, normalization, baseline, ddof, eps, min_std, _AXIS
        )

    return jax.pmap(on_device, _AXIS, in_axes=(0, None, None))


@functools.cache
def _mapped_loss() -> Callable[..., Any]:
    def on_device(
        arrays: dict[str, Any], config: LossConfig, denominators: Denominators | None
    ) -> Any:
        def loss(logp: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            return objective.policy_loss(
                **(arrays | {"logp": logp}),
                config=config,
                denominators=denominators,
                axis_name=_AXIS,
            )

        logp = arrays["logp"].astype(jnp.promote_types(arrays["logp"].dtype, jnp.float32))
        value, grad = jax.value_and_grad(loss, has_aux=True)(logp)
        # Every device's copy of the loss sends its cotangent back through the sum.
        return value, grad / jax.lax.axis_size(_AXIS)

    return jax.pmap(on_device, _AXIS, in_axes=(0, None, None))
