"""The optimizer's step. Its numbers are traced, so that a sweep over them compiles once."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from grpo_jax.kernels.matmul import FUSED_SUMS
from grpo_jax.models.sharding import constrained
from grpo_jax.settings import check, setting


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: str = setting("adamw", "The optimizer.", choices=("adamw", "sgd"))
    learning_rate: float = setting(1e-6, "The peak rate.", least=0)
    schedule: str = setting(
        "constant",
        "How the rate falls after warm-up, over the steps that the run was started with.",
        choices=("constant", "linear", "cosine"),
    )
    warmup_steps: int = setting(0, "Steps over which the rate rises to its peak.", least=0)
    final_fraction: float = setting(0.0, "Share of the peak at a schedule's end.", least=0, most=1)
    weight_decay: float = setting(0.0, "Decoupled decay of the matrices.", least=0)
    max_grad_norm: float = setting(1.0, "Clip the gradient to this norm; 0 does not.", least=0)
    b1: float = setting(0.9, "Decay of AdamW's first moment.", least=0, below=1)
    b2: float = setting(0.999, "Decay of AdamW's second moment.", least=0, below=1)
    eps: float = setting(1e-8, "Added to AdamW's divisor.", least=1e-30)
    momentum: float = setting(0.0, "Of SGD.", least=0, below=1)

    def __post_init__(self) -> None:
        check(self)

    def rate(self, step: int, horizon: int) -> float:
        """The learning rate of a step, counted from 1. Past the horizon it stays at its end."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = min(1.0, (step - 1 - self.warmup_steps) / max(1, horizon - self.warmup_steps))
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * (1 - (1 - self.final_fraction) * (1 - left[self.schedule]))


@dataclasses.dataclass(frozen=True)
class Optimizer:
    config: OptimizerConfig
    mesh: Mesh

    def init(self, params: Any) -> Any:
        return _init(self.config.name, self.mesh, params, self.numbers(0.0))

    def apply(self, params: Any, state: Any, grads: Any, rate: float) -> tuple[Any, Any, jax.Array]:
        """Returns new parameters and state, and the gradient's norm before clipping.

        The arguments are donated. If the norm is not finite, nothing changes.
        """
        return take_step(self.config.name, self.mesh, params, state, grads, self.numbers(rate))

    def numbers(self, rate: float) -> dict[str, float | None]:
        c = self.config
        numbers = {"rate": rate, "decay": c.weight_decay, "b1": c.b1, "b2": c.b2, "eps": c.eps}
        return numbers | {"momentum": c.momentum or None, "clip": c.max_grad_norm or math.inf}


def _is_matrix(params: Any) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key not in ("scale", "bias"), params)


def _transformation(name: str, numbers: dict[str, Any]) -> optax.GradientTransformation:
    if name == "adamw":
        direction = optax.scale_by_adam(numbers["b1"], numbers["b2"], numbers["eps"])
    else:
        momentum = numbers["momentum"]
        direction = optax.identity() if momentum is None else optax.trace(momentum)
    return optax.chain(
        direction,
        optax.add_decayed_weights(numbers["decay"], _is_matrix),
        optax.scale(-numbers["rate"]),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _init(name: str, mesh: Mesh, params: Any, numbers: dict[str, Any]) -> Any:
    return constrained(_transformation(name, numbers).init(params), mesh)


@functools.partial(
    jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3), compiler_options=FUSED_SUMS
)
def take_step(
    name: str, mesh: Mesh, params: Any, state: Any, grads: Any, numbers: dict[str, Any]
) -> tuple[Any, Any, jax.Array]:
    # A row at a time, since one running sum over a whole matrix would lose precision.
    by_row = jax.tree.map(lambda x: jnp.sum(x * x, axis=-1 if x.ndim else None), grads)
    norm = jnp.sqrt(optax.tree.sum(jax.lax.optimization_barrier(by_row)))
    # Optax's clipping divides each entry, which XLA does in a pass over memory of its own.
    factor = jnp.where(norm > numbers["clip"], numbers["clip"] / norm, 1.0)

    def step(params: Any, state: Any) -> tuple[Any, Any]:
        clipped = optax.tree.scale(factor, grads)
        updates, state = _transformation(name, numbers).update(clipped, state, params)
        return optax.apply_updates(params, updates), state

    params, state = jax.lax.cond(jnp.isfinite(norm), step, lambda *same: same, params, state)
    return constrained(params, mesh), constrained(state, mesh), norm
