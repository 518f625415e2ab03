"""`cache_attention` as one Pallas kernel, for NVIDIA GPUs.

XLA would copy each layer's slice of the cache before multiplying by it, and would ask the host
whether to go on after each chunk. Here each row and key head reads its cache in place, and only as
far as it is written. The axes are those of `cache_attention`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from grpo_jax.kernels.blockwise_attention import HIDDEN, Softmax

_CHUNK = 64


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array,
    prompt_cache: tuple[jax.Array, jax.Array],
    prompt_length: jax.Array,
    cache: tuple[jax.Array, jax.Array],
    length: jax.Array,
) -> jax.Array:
    """Attends from q[B, G, K, h, d], given each row's length[B, G] and caches of bfloat16 bits."""
    blocks, group, kv_heads, heads, d = q.shape
    layers, positions, span = len(cache[0]), prompt_cache[0].shape[3], cache[0].shape[4]
    queries = pl.BlockSpec((None, None, None, heads, d), lambda g, k, b: (b, g, k, 0, 0))
    new = pl.BlockSpec((None, None, None, d), lambda g, k, b: (b, g, k, 0))
    prompt = pl.BlockSpec((layers, None, None, positions, d), lambda g, k, b: (0, b, k, 0, 0))
    own = pl.BlockSpec((layers, None, None, None, span, d), lambda g, k, b: (0, b, g, k, 0, 0))
    numbers = [
        pl.BlockSpec((), lambda g, k, b: ()),
        pl.BlockSpec((None,), lambda g, k, b: (b,)),
        pl.BlockSpec((None, None), lambda g, k, b: (b, g)),
    ]
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct(q.shape, jnp.float32),
        grid=(group, kv_heads, blocks),  # a block's rows run together, and share its prompt in L2
        in_specs=[*numbers, queries, new, new, prompt, prompt, own, own],
        out_specs=queries,
        compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
        name="cache_attention",
    )(jnp.asarray(layer), prompt_length, length, q, k, v, *prompt_cache, *cache)


def _kernel(*refs: Any) -> None:
    layer, prompt_length, length, queries, k, v, prompt_keys, prompt_values, keys, values, out = (
        refs
    )
    rows = max(16, pl.next_power_of_2(queries.shape[0]))  # the tensor cores' smallest matmul
    real = jnp.arange(rows)[:, None] < queries.shape[0]
    q = triton.load(queries.at[pl.ds(0, rows)], mask=real, other=0.0)
    own_score = jnp.sum(q * k[...][None], axis=1, keepdims=True)
    total = Softmax(own_score, jnp.ones_like(own_score), jnp.broadcast_to(v[...][None], q.shape))
    q = q.astype(jnp.bfloat16)
    total = _join(total, q, prompt_keys, prompt_values, layer[()], prompt_length[()])
    total = _join(total, q, keys, values, layer[()], length[()])
    triton.store(out.at[pl.ds(0, rows)], total.mixed / total.mass, mask=real)


def _join(
    total: Softmax, q: jax.Array, keys: Any, values: Any, layer: jax.Array, length: jax.Array
) -> Softmax:
    """Joins in the first `length` positions of keys[layer] and values[layer]."""

    def add_chunk(i: jax.Array, total: Softmax) -> Softmax:
        visible = i * _CHUNK + jnp.arange(_CHUNK) < length

        def read(ref: Any) -> jax.Array:
            chunk = ref.at[layer, pl.ds(i * _CHUNK, _CHUNK)]
            bits = triton.load(chunk, mask=visible[:, None], other=0)
            return jax.lax.bitcast_convert_type(bits, jnp.bfloat16)

        def dot(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
            axes = (((1,), (b_axis,)), ((), ()))
            return jax.lax.dot_general(a, b, axes, preferred_element_type=jnp.float32)

        scores = jnp.where(visible[None], dot(q, read(keys), 1), HIDDEN)
        peak = jnp.maximum(total.peak, scores.max(axis=1, keepdims=True))
        decay, p = jnp.exp(total.peak - peak), jnp.exp(scores - peak)
        mixed = decay * total.mixed + dot(p.astype(jnp.bfloat16), read(values), 0)
        return Softmax(peak, decay * total.mass + p.sum(axis=1, keepdims=True), mixed)

    return jax.lax.fori_loop(0, jax.lax.div(length + _CHUNK - 1, _CHUNK), add_chunk, total)
