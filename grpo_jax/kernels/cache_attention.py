"""Attention for decoding: from each row's new token to its prompt, its earlier tokens and itself.

A batch is B blocks of G rows, and the rows of a block read one copy of their prompt's keys and
values. Axes: Y layers, K key heads, h query heads for each, P prompt positions, T new tokens,
c positions of a chunk, d features.
"""

import functools
import importlib.util
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from grpo_jax.kernels import matmul, placement
from grpo_jax.kernels.blockwise_attention import HIDDEN, Softmax

KeysValues = tuple[jax.Array, jax.Array]


class Context(NamedTuple):
    """What the new tokens attend to. Keys and values are in `matmul.stored` form."""

    prompt_cache: KeysValues  # [Y, B, K, P, d]
    prompt_length: jax.Array  # [B]
    cache: KeysValues  # [Y, B, G, K, T, d], with T a multiple of `chunk_size`
    length: jax.Array  # [B, G], or one for all rows: how much of the cache is written


def chunk_size(span: int, mesh: Mesh) -> int:
    """How many of `span` cached positions are read at once. Chunks not yet written are skipped."""
    # A CPU pays for every position of a chunk, written or not, and gains nothing from longer ones.
    most = 32 if placement.platform(mesh) == "cpu" else 512
    return span if span <= 32 else min(max(32, 2 ** (span - 1).bit_length() // 8), most)


def _is_fused(kernel: str, head_size: int, dtype: str, mesh: Mesh) -> bool:
    """Whether decoding uses `gpu_decoding`, given `tree_attention.choose_kernel`'s choice."""
    return (
        (placement.platform(mesh), kernel, dtype) == ("gpu", "cudnn", "bfloat16")
        and head_size in (16, 32, 64, 128)
        # JAX has deprecated this backend of Pallas, so a later release may not have it.
        and importlib.util.find_spec("jax.experimental.pallas.triton") is not None
    )


def attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    layer: jax.Array,
    *,
    context: Context,
    kernel: str,
    dtype: str,
    mesh: Mesh,
) -> jax.Array:
    """Attends from scaled queries[B, G, heads, d], whose own keys and values are [B, G, K, d]."""

    def beside_cache(x: jax.Array) -> jax.Array:
        moves = placement.has_fsdp(mesh)
        return placement.pinned(x, mesh, placement.BATCH, None, "tensor") if moves else x

    q, k, v = map(beside_cache, (q, k, v))
    shape, q = q.shape, q.reshape(*k.shape[:3], -1, k.shape[3])
    if _is_fused(kernel, shape[-1], dtype, mesh):
        return beside_cache(_fused(q, k, v, layer, context, mesh).reshape(shape))
    own_score = jnp.sum(q * k[:, :, :, None], axis=-1, keepdims=True)
    own = Softmax(own_score, jnp.ones_like(own_score), v[:, :, :, None])
    total = _over_prompt(q, context, layer, dtype).join(own)
    total = _with_cache(total, q, context, layer, dtype, mesh)
    return beside_cache((total.mixed / total.mass).reshape(shape))


def written(cache: jax.Array, entry: jax.Array, at: jax.Array) -> jax.Array:
    """The cache with entry[Y, B, G, K, d] at each row's position `at`, as `Context.length`."""
    if at.ndim == 0:
        return jax.lax.dynamic_update_index_in_dim(cache, entry, at, 4)
    # With an index for every leading axis, XLA scatters in place and transposes nothing.
    leading = jnp.indices(entry.shape[:4], sparse=True)
    return cache.at[*leading, at[..., None]].set(entry, mode="drop", unique_indices=True)


def _fused(
    q: jax.Array, k: jax.Array, v: jax.Array, layer: jax.Array, context: Context, mesh: Mesh
) -> jax.Array:
    """Runs the GPU's kernel on each device's own blocks and key heads."""
    from grpo_jax.kernels import gpu_decoding  # Pallas is slow to import

    blocks, heads = PartitionSpec(placement.BATCH), PartitionSpec(placement.BATCH, None, "tensor")
    prompts, rows = PartitionSpec(None, placement.BATCH, "tensor"), PartitionSpec(None, *heads)
    specs = (heads, heads, heads, PartitionSpec(), prompts, blocks, rows, blocks)
    context = context._replace(length=jnp.broadcast_to(context.length, q.shape[:2]))
    return jax.shard_map(
        gpu_decoding.attend, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False
    )(q, k, v, layer, *context)


def _over_prompt(q: jax.Array, context: Context, layer: jax.Array, dtype: str) -> Softmax:
    """All the queries[B, G, K, h, d] of a block meet its prompt in one matmul."""
    blocks, group, kv_heads, _, d = q.shape
    keys, values = (x[layer] for x in context.prompt_cache)
    visible = jnp.arange(keys.shape[2]) < context.prompt_length[:, None, None, None]
    together = q.swapaxes(1, 2).reshape(blocks, kv_heads, -1, d)
    scores = jnp.where(visible, matmul.batched(together, keys, dtype, (-1, -1)), HIDDEN)
    prompt = Softmax.over(scores, functools.partial(matmul.batched, b=values, dtype=dtype))
    return Softmax(
        *(x.reshape(blocks, kv_heads, group, -1, x.shape[-1]).swapaxes(1, 2) for x in prompt)
    )


def _with_cache(
    total: Softmax, q: jax.Array, context: Context, layer: jax.Array, dtype: str, mesh: Mesh
) -> Softmax:
    """Joins in the rows' own earlier tokens, a chunk at a time."""
    _, *rows, span, d = context.cache[0].shape
    size = chunk_size(span, mesh)

    def add_chunk(i: jax.Array | int, total: Softmax) -> Softmax:
        corner, extent = (layer, 0, 0, 0, i * size, 0), (1, *rows, size, d)
        keys, values = (jax.lax.dynamic_slice(x, corner, extent)[0] for x in context.cache)
        visible = i * size + jnp.arange(size) < context.length[..., None, None, None]
        scores = jnp.where(visible, _scores(q, keys, dtype), HIDDEN)
        return total.join(Softmax.over(scores, lambda p: _mixed(p, values, dtype)))

    if size == span:
        return add_chunk(0, total)
    return jax.lax.fori_loop(0, -(-context.length.max() // size), add_chunk, total)


def _scores(q: jax.Array, keys: jax.Array, dtype: str) -> jax.Array:
    """q[..., h, d] times keys[..., c, d] transposed, for a small h and keys sliced from a cache.

    A CPU's matmul would copy the slice, and then use one core. A sum of elementwise products
    reads it in place, on all of them.
    """

    def summed(q: jax.Array, keys: jax.Array) -> jax.Array:
        terms = matmul.operand(keys, "float32")[..., None, :] * q[..., None, :, :]
        return terms.sum(axis=-1).swapaxes(-1, -2)

    default = functools.partial(matmul.batched, dtype=dtype, contract=(-1, -1))
    return jax.lax.platform_dependent(q, keys, cpu=summed, default=default)


def _mixed(p: jax.Array, values: jax.Array, dtype: str) -> jax.Array:
    """p[..., h, c] times values[..., c, d], in the manner of `_scores`."""

    def summed(p: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.sum(p[..., None] * matmul.operand(values, "float32")[..., None, :, :], axis=-2)

    default = functools.partial(matmul.batched, dtype=dtype)
    return jax.lax.platform_dependent(p, values, cpu=summed, default=default)
