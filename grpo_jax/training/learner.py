"""The compiled programs of an update: a microbatch's loss and gradient, and their sum."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from grpo_jax import objective
from grpo_jax.errors import UsageError
from grpo_jax.models.packing import Packed
from grpo_jax.models.passes import completion_logp
from grpo_jax.models.sharding import constrained
from grpo_jax.models.transformer import Transformer, Weights
from grpo_jax.user_code import describe_error

LossFunction = Callable[..., Any]


class Targets(NamedTuple):
    """What the loss reads for R rollouts, or for a microbatch's [D, S] slots.

    Normalisation and aggregation arrive as numbers, so they do not change the program.
    """

    mask: Any  # [R, T]
    advantages: Any  # [R] or [R, T]
    weights: Any  # [R, T] each token's share of the update's loss
    sampler_logp: Any  # [R, T]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def microbatch_gradient(
    model: Transformer,
    mesh: Mesh,
    function: LossFunction | None,
    policy: Weights,
    base: Weights,
    packed: Packed,
    targets: Targets,
    old_logp: Any,
    on_policy: bool,
    ref_logp: jax.Array | None,
    loss: objective.LossConfig,
    temperature: float,
) -> tuple[Weights, jax.Array, dict[str, jax.Array]]:
    with_entropy = loss.uses_entropy or function is not None

    def total(policy: Weights) -> tuple[jax.Array, Any]:
        logp, entropy = completion_logp(model, base | policy, packed, temperature, with_entropy)
        old = jnp.where(on_policy, jax.lax.stop_gradient(logp), old_logp)
        slots = (logp, entropy if with_entropy else None, old, ref_logp, targets)
        rollouts = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), slots)
        value, sums = _losses(function, loss, *rollouts)
        return value, (logp, sums)

    grads, (logp, sums) = jax.grad(total, has_aux=True)(policy)
    return constrained(grads, mesh), logp, sums


def accumulated(total: Weights | None, grads: Weights) -> Weights:
    """Waiting keeps one microbatch's gradient and activations alive, not all of them."""
    return grads if total is None else jax.block_until_ready(_add(total, grads))


@functools.partial(jax.jit, static_argnums=0)
def zero_gradient(mesh: Mesh, like: Weights) -> Weights:
    return constrained(jax.tree.map(jnp.zeros_like, like), mesh)


def check_function(
    function: LossFunction, name: str, loss: objective.LossConfig, *, by_token: bool
) -> None:
    """Traces a user's loss on small shapes, so that its faults show before any training."""
    tokens = jax.ShapeDtypeStruct((2, 3), jnp.float32)
    advantages = tokens if by_token else jax.ShapeDtypeStruct((2,), jnp.float32)
    targets = Targets(jax.ShapeDtypeStruct((2, 3), bool), advantages, tokens, tokens)
    reference = tokens if loss.uses_reference else None
    try:
        jax.eval_shape(
            functools.partial(_losses, function), loss, tokens, tokens, tokens, reference, targets
        )
    except Exception as error:
        raise UsageError(f"loss.function={name} failed with {describe_error(error)}") from error


def _losses(
    function: LossFunction | None,
    loss: objective.LossConfig,
    logp: jax.Array,
    entropy: jax.Array | None,
    old_logp: jax.Array,
    ref_logp: jax.Array | None,
    targets: Targets,
) -> tuple[jax.Array, dict[str, jax.Array]]:
    """The weighted loss of rollouts[N, T], and the sum of each diagnostic over their tokens."""
    result = (function or objective.token_losses)(
        logp,
        old_logp,
        targets.advantages,
        targets.mask,
        loss,
        ref_logp=ref_logp,
        sampler_logp=targets.sampler_logp,
        entropy=entropy,
    )
    losses, diagnostics = result if isinstance(result, tuple) else (result, {})
    if jnp.shape(losses) != logp.shape:
        raise ValueError(f"expected a loss per token, {logp.shape}, got {jnp.shape(losses)}")
    per_token = {
        **{name: value for name, value in diagnostics.items() if name != "entropy"},
        "loss": losses * targets.weights,
        "sampler_gap": jnp.abs(old_logp - targets.sampler_logp),
        "computed_tokens": 1.0,
    }
    if ref_logp is not None and "kl" not in per_token:
        per_token["kl"] = objective.kl_estimate(logp, ref_logp, targets.mask)
    sums = {name: jnp.where(targets.mask, value, 0.0).sum() for name, value in per_token.items()}
    return sums["loss"], sums


@functools.partial(jax.jit, donate_argnums=0)
def _add(total: Weights, more: Weights) -> Weights:
    return jax.tree.map(jnp.add, total, more)
