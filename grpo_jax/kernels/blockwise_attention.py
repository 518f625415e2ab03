"""The portable kernel for `tree_attention`: plain XLA operations, on any device.

In depth-first order, all that a block of consecutive queries can see is the block itself and the
ancestors of its first token. So each block gathers only those keys, a chunk at a time with an
online softmax, as in FlashAttention. Work follows the trees' real depth, memory is linear in the
row's length, and no shape depends on how the trees branch.

Axes: R rows, L tokens, n blocks, K key heads, m queries of a block that share a key head, c keys
of a chunk, d features.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax.kernels import matmul
from grpo_jax.kernels.layer_stack import kept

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
    shallow = max_depth <= BLOCK
    block = BLOCK // (4 if shallow else 2 if max_depth <= 32 * BLOCK else 1)
    chunk = block + -(-max_depth // 8) * 8 if shallow else 2 * BLOCK
    slots = -(-(block + max_depth) // chunk) * chunk
    keys, ends = block_keys(positions, end, block, slots)

    def chunked(x: jax.Array) -> jax.Array:
        return jnp.moveaxis(x.reshape(*x.shape[:2], -1, chunk), 2, 0)

    used = (block + positions[:, ::block].max() + chunk - 1) // chunk
    return Plan(chunked(keys), chunked(ends), used)


def block_keys(
    positions: jax.Array, end: jax.Array, block: int, slots: int
) -> tuple[jax.Array, jax.Array]:
    """The tokens[R, n, slots] that each block can see: its own, then its first one's ancestors.

    Also returns their subtrees' ends, which are 0 in unused slots.
    """
    index = jnp.arange(positions.shape[1])

    def keys_of(depth: jax.Array, end: jax.Array, own: jax.Array) -> jax.Array:
        slot = jnp.where((index < own[0]) & (end > own[0]), block + depth, slots)
        return jnp.full(slots, -1).at[:block].set(own).at[slot].set(index, mode="drop")

    own = index.reshape(-1, block)
    keys = jax.vmap(jax.vmap(keys_of, (None, None, 0)), (0, 0, None))(positions, end, own)
    return jnp.maximum(keys, 0), jnp.where(keys < 0, 0, take_rows(end, jnp.maximum(keys, 0)))


def take_rows(x: jax.Array, index: jax.Array | np.ndarray) -> jax.Array:
    """x[D, N, ...] at index[D, ...], each row from its own."""
    return jax.vmap(lambda row, i: row.at[i].get(mode="promise_in_bounds"))(x, index)


def _split(x: jax.Array, kv_heads: int, lanes: int) -> list[jax.Array]:
    """[R, L, heads, d] -> for each lane, [R, K, L times the heads that share a key head, d]."""
    rows, length, _, d = x.shape
    parts = jnp.array_split(x.reshape(rows, length, kv_heads, -1, d), lanes, axis=2)
    return [part.swapaxes(1, 2).reshape(rows, part.shape[2], -1, d) for part in parts]


def _joined(parts: Sequence[jax.Array], length: int) -> jax.Array:
    """Undoes `_split`, and `_blocked` too."""
    rows, d = len(parts[0]), parts[0].shape[-1]
    by_head = [x.reshape(*x.shape[:2], length, -1, d).swapaxes(1, 2) for x in parts]
    return jnp.concatenate(by_head, axis=2).reshape(rows, length, -1, d)


def _blocked(parts: Sequence[jax.Array], where: Plan) -> list[jax.Array]:
    """Queries from `_split` as [R, K, n, m, d]."""
    return [x.reshape(*x.shape[:2], where.keys.shape[2], -1, x.shape[-1]) for x in parts]


def _visible(where: Plan, i: jax.Array | int, q: jax.Array, length: int) -> jax.Array:
    """Which of chunk i's keys each query sees, [R, 1, n, m, c]."""
    blocks, size = q.shape[2:4]
    queries = jnp.arange(blocks * size).reshape(blocks, size, 1) // (blocks * size // length)
    keys, ends = (x[i][:, None, :, None] for x in (where.keys, where.ends))
    return (keys <= queries) & (queries < ends)


@jax.vmap
def _take(x: jax.Array, keys: jax.Array) -> jax.Array:
    """x[R, K, L, d] at keys[R, n, c], as [R, K, n, c, d]."""
    return x.at[:, keys].get(mode="promise_in_bounds")


@jax.vmap
def _add(x: jax.Array, keys: jax.Array, more: jax.Array) -> jax.Array:
    return x.at[:, keys].add(more, mode="promise_in_bounds")


def _over_chunks(where: Plan, step: Callable[..., Any], states: list[Any], *inputs: Any) -> Any:
    """Runs state = step(chunk, state, *inputs) for every lane, all in one loop."""

    def every_lane(i: jax.Array | int, states: list[Any]) -> list[Any]:
        return [step(i, *lane) for lane in zip(states, *inputs, strict=True)]

    if len(where.keys) == 1:
        return every_lane(0, states)
    return jax.lax.fori_loop(0, where.used, every_lane, states)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, where: Plan, dtype: str, lanes: int = 1
) -> jax.Array:
    """Attends from scaled queries[R, L, heads, d] to keys and values[R, L, K, d].

    The key heads are split into `lanes` groups, each with operations of its own. A CPU runs one
    batched matmul of small matrices on one core, but runs independent operations in parallel.
    """
    return _forward(q, k, v, where, dtype, lanes)[0]


def _forward(
    q: jax.Array, k: jax.Array, v: jax.Array, where: Plan, dtype: str, lanes: int
) -> tuple[jax.Array, tuple[Any, ...]]:
    length, kv_heads = k.shape[1:3]
    qs, ks, vs = (_split(x, kv_heads, lanes) for x in (q, k, v))
    qs = _blocked(qs, where)

    def step(i: jax.Array, so_far: Softmax, q: jax.Array, k: jax.Array, v: jax.Array) -> Softmax:
        keys, values = _take(k, where.keys[i]), _take(v, where.keys[i])
        scores = matmul.batched(q, keys, dtype, (-1, -1))
        scores = jnp.where(_visible(where, i, q, length), scores, HIDDEN)
        return so_far.join(Softmax.over(scores, lambda p: matmul.batched(p, values, dtype)))

    totals = _over_chunks(where, step, [Softmax.empty(x) for x in qs], qs, ks, vs)
    out = _joined([total.mixed / total.mass for total in totals], length)
    log_mass = [(total.peak + jnp.log(total.mass)).swapaxes(3, 4) for total in totals]
    qs, ks, vs, out, log_mass = kept((qs, ks, vs, out, log_mass))
    return out, (qs, ks, vs, where, out, log_mass)


def _backward(
    dtype: str, lanes: int, saved: tuple[Any, ...], d_out: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, None]:
    """Scores are transposed here, [c, m], so that the keys' gradients need no transpose."""
    qs, ks, vs, where, out, log_masses = saved
    length, kv_heads = out.shape[1], sum(k.shape[1] for k in ks)
    d_outs, centres = (
        _blocked(_split(x, kv_heads, lanes), where)
        for x in (d_out, jnp.sum(d_out * out, axis=-1, keepdims=True))
    )

    def step(i: jax.Array, sums: Sequence[jax.Array], *lane: jax.Array) -> tuple[jax.Array, ...]:
        (dq, dk, dv), (q, k, v, d_out, log_mass, centre), at = sums, lane, where.keys[i]
        keys, values = _take(k, at), _take(v, at)
        visible = _visible(where, i, q, length).swapaxes(3, 4)
        scores = jnp.where(visible, matmul.batched(keys, q, dtype, (-1, -1)), HIDDEN)
        p = jnp.exp(scores - log_mass)
        d_scores = p * (matmul.batched(values, d_out, dtype, (-1, -1)) - centre.swapaxes(3, 4))
        return (
            dq + matmul.batched(d_scores, keys, dtype, (-2, -2)),
            _add(dk, at, matmul.batched(d_scores, q, dtype)),
            _add(dv, at, matmul.batched(p, d_out, dtype)),
        )

    zeros = [tuple(map(jnp.zeros_like, lane)) for lane in zip(qs, ks, vs, strict=True)]
    sums = _over_chunks(where, step, zeros, qs, ks, vs, d_outs, log_masses, centres)
    dq, dk, dv = (_joined(parts, length) for parts in zip(*sums, strict=True))
    return dq, dk, dv, None


attend.defvjp(_forward, _backward)
