"""Causal attention over trees of tokens, packed in depth-first order.

A row holds any number of trees. Token i sees token j exactly when j <= i < end[j], where end[j]
is one past j's last descendant. In that order, all that a block of consecutive queries can see is
the block itself and the ancestors of its first token. So each block gathers only those keys, a
chunk at a time with a running softmax: work follows the trees' real depth, memory is linear in the
row's length, and no mask or shape depends on how the trees branch.

Axes: R rows, L tokens, n blocks, K key heads, m queries of a block that share a key head, c keys
of a chunk, d features.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax.models.precision import batched_product

BLOCK = 64  # rows are padded to a multiple of this
HIDDEN = -1e30  # score of a key that cannot be seen; finite, so that no row gives NaN


class Softmax(NamedTuple):
    """Attention over some of the keys, in a form that can be joined with the rest."""

    peak: jax.Array  # [..., 1] largest score
    mass: jax.Array  # [..., 1] sum of exp(score - peak)
    mixed: jax.Array  # [..., d] sum of exp(score - peak) * value

    @classmethod
    def over(cls, scores: jax.Array, mix: Callable[[jax.Array], jax.Array]) -> "Softmax":
        peak = scores.max(-1, keepdims=True)
        weights = jnp.exp(scores - peak)
        return cls(peak, weights.sum(-1, keepdims=True), mix(weights))

    @classmethod
    def empty(cls, q: jax.Array) -> "Softmax":
        zero = jnp.zeros_like(q[..., :1])
        return cls(zero + HIDDEN, zero, jnp.zeros_like(q))

    def join(self, other: "Softmax") -> "Softmax":
        peak = jnp.maximum(self.peak, other.peak)
        mine, theirs = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        return Softmax(
            peak, mine * self.mass + theirs * other.mass, mine * self.mixed + theirs * other.mixed
        )


class Plan(NamedTuple):
    """Which keys each block of queries reads. The same for every layer."""

    keys: jax.Array  # [chunks, R, n, c] token indices
    ends: jax.Array  # [chunks, R, n, c] their subtrees' ends; 0 in unused slots
    used: jax.Array  # how many of the chunks hold any key


def plan(positions: jax.Array, end: jax.Array, max_depth: int) -> Plan:
    """Lists each block's keys, given tokens' depths[R, L], which are all below `max_depth`."""
    rows, length = positions.shape
    shallow = max_depth <= BLOCK
    block = BLOCK // (4 if shallow else 2 if max_depth <= 32 * BLOCK else 1)
    chunk = block + -(-max_depth // 8) * 8 if shallow else 2 * BLOCK
    slots = -(-(block + max_depth) // chunk) * chunk
    index = jnp.arange(length)
    own = index.reshape(-1, block)

    def keys_of(depth: jax.Array, end: jax.Array, own: jax.Array) -> jax.Array:
        slot = jnp.where((index < own[0]) & (end > own[0]), block + depth, slots)
        return jnp.full(slots, -1).at[:block].set(own).at[slot].set(index, mode="drop")

    keys = jax.vmap(jax.vmap(keys_of, (None, None, 0)), (0, 0, None))(positions, end, own)
    ends = jnp.where(keys < 0, 0, take_rows(end, jnp.maximum(keys, 0)))

    def chunked(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(rows, len(own), -1, chunk), 2, 0)

    used = (block + positions[:, ::block].max() + chunk - 1) // chunk
    return Plan(chunked(jnp.maximum(keys, 0)), chunked(ends), used)


def take_rows(x: jax.Array, index: jax.Array | np.ndarray) -> jax.Array:
    """x[D, N, ...] at index[D, ...], each row from its own."""
    return jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds"))(x, index)


def _blocked(q: jax.Array, blocks: int, kv_heads: int) -> jax.Array:
    """[R, L, heads, d] -> [R, n, K, m, d]."""
    rows, length, _, d = q.shape
    q = q.reshape(rows, blocks, length // blocks, kv_heads, -1, d)
    return q.transpose(0, 1, 3, 4, 2, 5).reshape(rows, blocks, kv_heads, -1, d)


def _unblocked(x: jax.Array, length: int) -> jax.Array:
    rows, blocks, kv_heads, _, d = x.shape
    x = x.reshape(rows, blocks, kv_heads, -1, length // blocks, d)
    return x.transpose(0, 1, 4, 2, 3, 5).reshape(rows, length, -1, d)


def _chunk(
    q: jax.Array, k: jax.Array, v: jax.Array, where: Plan, i: jax.Array | int, dtype: str
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns chunk i's scores[R, n, K, m, c], and its keys and values[R, n, K, c, d]."""
    keys, ends = where.keys[i], where.ends[i]
    queries = jnp.arange(k.shape[1]).reshape(q.shape[1], -1)
    queries = jnp.tile(queries, (1, q.shape[3] // queries.shape[1]))[:, None, :, None]
    k, v = take_rows(k, keys).swapaxes(2, 3), take_rows(v, keys).swapaxes(2, 3)
    visible = (keys[:, :, None, None] <= queries) & (queries < ends[:, :, None, None])
    return jnp.where(visible, batched_product(q, k, dtype, (-1, -1)), HIDDEN), k, v


def _over_chunks(where: Plan, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if len(where.keys) == 1:
        return step(0, state)
    return jax.lax.fori_loop(0, where.used, step, state)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def tree_attention(q: jax.Array, k: jax.Array, v: jax.Array, where: Plan, dtype: str) -> jax.Array:
    """Attends from scaled queries[R, L, heads, d] to keys and values[R, L, K, d]."""
    return _forward(q, k, v, where, dtype)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, where: Plan, dtype: str
) -> tuple[jax.Array, tuple[Any, ...]]:
    q = _blocked(q, where.keys.shape[2], k.shape[2])

    def step(i: jax.Array, so_far: Softmax) -> Softmax:
        scores, _, values = _chunk(q, k, v, where, i, dtype)
        part = Softmax.over(scores, lambda p: batched_product(p, values, dtype))
        return so_far.join(part)

    total = _over_chunks(where, step, Softmax.empty(q))
    out = total.mixed / total.mass
    return _unblocked(out, k.shape[1]), (q, k, v, where, out, total.peak + jnp.log(total.mass))


def _backward(
    dtype: str, saved: tuple[Any, ...], d_out: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    q, k, v, where, out, log_mass = saved
    d_out = _blocked(d_out, q.shape[1], q.shape[2])
    centre = jnp.sum(d_out * out, axis=-1, keepdims=True)

    # Transposed for real: a CPU has no fast kernel for a product that contracts both row axes.
    q_t, d_out_t = jax.lax.optimization_barrier((q.swapaxes(3, 4), d_out.swapaxes(3, 4)))

    def scatter(total: jax.Array, i: jax.Array, weights: jax.Array, x_t: jax.Array) -> jax.Array:
        part = batched_product(x_t, weights, dtype).transpose(0, 1, 4, 2, 3)
        add = jax.vmap(lambda row, at, new: row.at[at].add(new, mode="promise_in_bounds"))
        return add(total, where.keys[i], part)

    def step(i: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        dq, dk, dv = sums
        scores, keys, values = _chunk(q, k, v, where, i, dtype)
        p = jnp.exp(scores - log_mass)
        d_scores = p * (batched_product(d_out, values, dtype, (-1, -1)) - centre)
        dq += batched_product(d_scores, keys, dtype)
        return dq, scatter(dk, i, d_scores, q_t), scatter(dv, i, p, d_out_t)

    dq, dk, dv = _over_chunks(where, step, tuple(map(jnp.zeros_like, (q, k, v))))
    return _unblocked(dq, k.shape[1]), dk, dv, None


tree_attention.defvjp(_forward, _backward)
