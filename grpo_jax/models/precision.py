"""Matrix products in the compute type over float32 weights and activations.

A bfloat16 array that is kept (frozen weights, the KV cache, residuals) is stored as its uint16
bits. XLA's CPU backend widens a whole bfloat16 array in order to slice it, which makes a scan
over layers six times slower; integers are sliced as they are. Elsewhere the cast is free.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint

# Compiler options for a program. XLA's CPU backend otherwise writes out all the terms of a long
# sum, to add them 32 at a time. The accelerators' backends have no pass of this name.
FUSED_SUMS = {"xla_disable_hlo_passes": "tree_reduction_rewriter"}
# On a CPU, the casts around narrower products cost more than they save. Up to this width, a
# float32 weight's gradient also gains from `outer_sum`'s transposes.
_NARROWEST = 128


def resolve_dtype(name: str, width: int) -> str:
    """Turns `auto` into bfloat16 where the hardware runs a model of this width faster in it."""
    if name != "auto":
        return name
    device = jax.local_devices()[0]
    if device.platform == "gpu":
        fast = float(getattr(device, "compute_capability", 0)) >= 8
    elif device.platform == "cpu":
        cpuinfo = Path("/proc/cpuinfo")
        flags = cpuinfo.read_text().split() if cpuinfo.exists() else []
        fast = width >= _NARROWEST and ("avx512_bf16" in flags or "amx_bf16" in flags)
    else:
        fast = True
    return "bfloat16" if fast else "float32"


def stored(x: jax.Array, dtype: str) -> jax.Array:
    """Rounds to the compute type, in the form in which it is kept."""
    if dtype == "float32" or x.dtype == jnp.uint16:
        return x
    return jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)


def operand(x: jax.Array, dtype: str) -> jax.Array:
    """Returns a float array, or one made by `stored`, in the compute type."""
    if x.dtype == jnp.uint16:
        x = jax.lax.bitcast_convert_type(x, jnp.bfloat16)
    return x.astype(dtype)


def product(subscripts: str, a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
    """An einsum with operands in the compute type and a float32 result."""
    return jnp.einsum(
        subscripts,
        operand(a, dtype),
        operand(b, dtype),
        preferred_element_type=jnp.float32,
        precision=_precision(dtype),
    )


def batched_product(
    a: jax.Array, b: jax.Array, dtype: str, contract: tuple[int, int] = (-1, -2)
) -> jax.Array:
    """Products of attention's many small matrices, which a CPU multiplies only in float32.

    All but the last two axes are batch axes. Unlike an einsum, this never swaps its operands,
    which would leave them in an order that has no fast kernel.
    """
    batch = tuple(range(a.ndim - 2))
    axes = ((a.ndim + contract[0],), (b.ndim + contract[1],)), (batch, batch)

    def multiply(a: jax.Array, b: jax.Array, dtype: str) -> jax.Array:
        a, b = operand(a, dtype), operand(b, dtype)
        return jax.lax.dot_general(
            a, b, axes, _precision(dtype), preferred_element_type=jnp.float32
        )

    if dtype == "float32":
        return multiply(a, b, dtype)
    return jax.lax.platform_dependent(
        a,
        b,
        cpu=functools.partial(multiply, dtype="float32"),
        default=functools.partial(multiply, dtype=dtype),
    )


def few_scores(q: jax.Array, keys: jax.Array, dtype: str) -> jax.Array:
    """q[..., h, d] times keys[..., c, d] transposed, for a small h and keys sliced from a cache.

    A CPU's matrix kernels would copy the slice, and then use one core. A sum of elementwise
    products reads it in place, on all of them.
    """

    def summed(q: jax.Array, keys: jax.Array) -> jax.Array:
        terms = operand(keys, "float32")[..., None, :] * q[..., None, :, :]
        return terms.sum(axis=-1).swapaxes(-1, -2)

    default = functools.partial(batched_product, dtype=dtype, contract=(-1, -1))
    return jax.lax.platform_dependent(q, keys, cpu=summed, default=default)


def few_mixes(p: jax.Array, values: jax.Array, dtype: str) -> jax.Array:
    """p[..., h, c] times values[..., c, d], in the manner of `few_scores`."""

    def summed(p: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.sum(p[..., None] * operand(values, "float32")[..., None, :, :], axis=-2)

    default = functools.partial(batched_product, dtype=dtype)
    return jax.lax.platform_dependent(p, values, cpu=summed, default=default)


def _precision(dtype: str) -> str | None:
    """Accelerators round float32 operands to fewer bits unless told not to."""
    return "highest" if dtype == "float32" else None


def row_major(x: jax.Array) -> jax.Array:
    return with_layout_constraint(x, Layout((0, 1)))


def thin_linear(
    x: jax.Array, weights: Sequence[jax.Array], index: jax.Array | int, dtype: str
) -> jax.Array:
    """Returns a few rows x[N, in] times weights[index][out, in] transposed, as a CPU does it best.

    With few rows, reading the weight is the cost. So it is the left operand, which the kernels do
    not repack, and is chosen by a branch, since a slice of a stack would be a copy.
    """

    def times(weight: jax.Array, columns: jax.Array) -> jax.Array:
        a, b = operand(weight, dtype), operand(columns, dtype)
        return row_major(jnp.dot(a, b, preferred_element_type=jnp.float32))

    branches = [functools.partial(times, weight) for weight in weights]
    return jax.lax.switch(index, branches, row_major(stored(x, dtype).T)).T


def outer_sum(dy: jax.Array, x: jax.Array, dtype: str) -> jax.Array:
    """A weight's gradient[out, in], from dy[N, out] and x[N, in].

    A CPU's best kernels need the left operand contiguous in N. Left to itself, XLA folds the
    transpose into a float32 product. That takes three times as long as a bfloat16 one, and for a
    narrow matrix it is slower than transposing first in float32 too.
    """

    def transposed_first(dy: jax.Array, x: jax.Array) -> jax.Array:
        (rows, outputs), inputs = dy.shape, x.shape[1]
        if rows * outputs <= (rows + 2 * outputs) * inputs:
            return product("on,ni->oi", row_major(stored(dy, dtype).T), x, dtype)
        # Fewer bytes move if x and the result are transposed instead.
        flipped = product("in,no->io", row_major(stored(x, dtype).T), dy, dtype)
        return row_major(flipped).T

    direct = functools.partial(product, "no,ni->oi", dtype=dtype)
    if dtype == "float32" and min(dy.shape[1], x.shape[1]) > _NARROWEST:
        return direct(dy, x)
    return jax.lax.platform_dependent(dy, x, cpu=transposed_first, default=direct)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def linear(x: jax.Array, weight: jax.Array, dtype: str) -> jax.Array:
    """Returns x[N, in] times weight[out, in] transposed, with float32 gradients.

    Differentiating through the casts would round each weight gradient to bfloat16, and leave
    the backward products in float32.
    """
    return product("ni,oi->no", x, weight, dtype)


def _forward(
    x: jax.Array, weight: jax.Array, dtype: str
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return product("ni,oi->no", x, weight, dtype), (stored(x, dtype), weight)


def _backward(
    dtype: str, saved: tuple[jax.Array, jax.Array], dy: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    x, weight = saved
    dx = product("no,oi->ni", dy, weight, dtype)
    return dx, None if weight.dtype == jnp.uint16 else outer_sum(dy, x, dtype)


linear.defvjp(_forward, _backward)
