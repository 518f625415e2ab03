"""The compiled programs of sampling: prefill a wave, decode it, drop its finished rows.

A wave is B blocks of G rows. The rows of a block continue the same prompt and read one copy of
its keys and values. Axes: Y layers, K key heads, h query heads for each, P prompt positions,
T new tokens, d features.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from grpo_jax.engine.choice import choose
from grpo_jax.models import prefixes, sharding
from grpo_jax.models.attention import HIDDEN, Softmax, take_rows
from grpo_jax.models.passes import run_trees
from grpo_jax.models.precision import (
    FUSED_SUMS,
    batched_product,
    few_mixes,
    few_scores,
    product,
    row_major,
    thin_linear,
)
from grpo_jax.models.transformer import (
    FEW_ROWS,
    KeysValues,
    Transformer,
    Weights,
    forward,
    output_matrix,
)
from grpo_jax.programs import program


class Rows(NamedTuple):
    """Per-row state; every field starts with axes [B, G].

    Rows advance in step, unless they have a `limit`: then each is as far as its own `length`.
    """

    hidden: Any  # [width] from which the next token is predicted
    uniforms: Any  # [T, 2]
    length: Any
    done: Any
    tokens: Any  # [T]
    logp: Any  # [T]
    entropy: Any  # [T]
    given: Any = None  # so many of `tokens` are fed as they are, and not sampled
    limit: Any = None  # the length at which the row is done


class Wave(NamedTuple):
    step: Any
    prompt_length: jax.Array  # [B]
    prompt_cache: KeysValues  # [Y, B, K, P, d]
    cache: KeysValues  # [Y, B, G, K, T, d], with T padded to whole chunks
    rows: Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """How tokens are chosen, and which end a row. Numbers are traced; `top_p=None` is off."""

    temperature: float
    top_p: float | None
    stop_ids: Any  # [n]
    greedy: bool = dataclasses.field(metadata={"static": True})


def _chunk(span: int, mesh: Mesh) -> int:
    """How many cached positions are read at once. Chunks not yet written are skipped."""
    # A CPU pays for every position of a chunk, written or not, and gains nothing from longer ones.
    most = 32 if mesh.devices.flat[0].platform == "cpu" else 512
    return span if span <= 32 else min(max(32, prefixes.power_of_two(span) // 8), most)


def _placed(wave: Wave, mesh: Mesh) -> Wave:
    def place(tree: Any, *spec: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec(*spec)))

    blocks = ("data", "fsdp")
    return Wave(
        place(wave.step),
        place(wave.prompt_length, blocks),
        place(wave.prompt_cache, None, blocks, "tensor"),
        place(wave.cache, None, blocks, None, "tensor"),
        place(wave.rows, blocks),
    )


@program("prefill", static_argnames=("model", "mesh", "depth"))
def prefill(
    model: Transformer, mesh: Mesh, weights: Weights, nodes: Any, node_of: Any, depth: int
) -> tuple[KeysValues, jax.Array]:
    """Runs prompts that are packed as nodes[D, 3, L], where node_of[D, B / D, P] finds them.

    `node_of` repeats a prompt's last node to the end. Returns the prompts' cache, and their last
    hidden states[B, width].
    """
    hidden, cache = run_trees(model, weights, nodes, depth)

    def by_prompt(x: jax.Array) -> jax.Array:
        x = jax.vmap(take_rows, (0, None))(x, node_of)
        x = x.reshape(len(x), -1, *x.shape[3:]).swapaxes(2, 3)
        spec = PartitionSpec(None, ("data", "fsdp"), "tensor")
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    last = take_rows(hidden, node_of[..., -1]).reshape(-1, hidden.shape[-1])
    return (by_prompt(cache[0]), by_prompt(cache[1])), last


@program("start", static_argnames="mesh", donate_argnames="prompt_cache")
def start(
    mesh: Mesh, prompt_cache: KeysValues, hidden: jax.Array, length: Any, uniforms: Any, done: Any
) -> Wave:
    """A wave with nothing sampled yet. Rows that only pad it start as `done`."""
    blocks, group, span, _ = uniforms.shape
    layers, _, kv_heads, _, d = prompt_cache[0].shape
    shape = (layers, blocks, group, kv_heads, span + -span % _chunk(span, mesh), d)
    empty = jnp.zeros(shape, prompt_cache[0].dtype)
    rows = Rows(
        hidden=jnp.broadcast_to(hidden[:, None], (blocks, group, hidden.shape[-1])),
        uniforms=uniforms,
        length=jnp.zeros(done.shape, jnp.int32),
        done=done,
        tokens=jnp.zeros((blocks, group, span), jnp.int32),
        logp=jnp.zeros((blocks, group, span), jnp.float32),
        entropy=jnp.zeros((blocks, group, span), jnp.float32),
    )
    return _placed(Wave(jnp.int32(0), length, prompt_cache, (empty, empty), rows), mesh)


@program(
    "decode", static_argnames=("model", "mesh"), donate_argnames="wave", compiler_options=FUSED_SUMS
)
def decode(
    model: Transformer,
    mesh: Mesh,
    weights: Weights,
    wave: Wave,
    rule: Rule,
    ended: Any,
    until: int,
    narrower: int,
) -> Wave:
    """Marks the rows `ended`[B, G] as done, then samples up to step `until`.

    Stops early once every row is done, or the rest would fit B blocks of `narrower` rows.
    """
    span = wave.rows.tokens.shape[-1]
    # Weights are split over fsdp too, so every device there needs every row's activations.
    model = model.clone(
        activations=NamedSharding(mesh, PartitionSpec("data")), inner=sharding.by_feature(mesh, 3)
    )
    # For attention the new tokens go to where their cache is.
    by_cache = model.inner and NamedSharding(mesh, PartitionSpec(("data", "fsdp"), None, "tensor"))

    def unfinished(wave: Wave) -> jax.Array:
        alive = jnp.sum(~wave.rows.done, axis=1)
        needed = jnp.sum(-(-alive // jnp.maximum(narrower, 1)))
        return (wave.step < until) & (needed > jnp.where(narrower > 0, len(alive), 0))

    def advance(wave: Wave) -> Wave:
        at = wave.step if wave.rows.limit is None else wave.rows.length
        rows, token = _sample(model, weights, wave.rows, at, rule)

        def feed() -> tuple[jax.Array, KeysValues]:
            positions = jnp.broadcast_to(wave.prompt_length[:, None] + at, token.shape)

            def attend(q: jax.Array, k: jax.Array, v: jax.Array, layer: jax.Array) -> jax.Array:
                q, k, v = (sharding.pinned(x, by_cache) for x in (q, k, v))
                mixed = _attend(wave, at, model.dtype, _chunk(span, mesh), q, k, v, layer)
                return sharding.pinned(mixed, by_cache)

            return forward(model, weights, token, positions, attend)

        def skip() -> tuple[jax.Array, KeysValues]:
            nothing = jnp.zeros_like(wave.cache[0][..., 0, :])
            return rows.hidden, (nothing, nothing)

        hidden, new = jax.lax.cond((wave.step + 1 < span) & ~rows.done.all(), feed, skip)
        keys, values = (
            _written(old, entry, at) for old, entry in zip(wave.cache, new, strict=True)
        )
        rows = rows._replace(hidden=hidden)
        return _placed(wave._replace(step=wave.step + 1, cache=(keys, values), rows=rows), mesh)

    wave = wave._replace(rows=wave.rows._replace(done=wave.rows.done | ended))
    return _placed(jax.lax.while_loop(unfinished, advance, wave), mesh)


@program("narrow", static_argnames="mesh")
def narrow(mesh: Mesh, wave: Wave, block: Any, row: Any) -> Wave:
    """The wave whose block b holds rows row[b, :] of the old block block[b]."""

    def take(cache: KeysValues, *index: Any) -> Any:
        if sharding.row_shards(mesh) == 1:
            return tuple(x[:, *index] for x in cache)
        # Rows change devices, and on the way each device holds them all: so a layer at a time.
        spec = PartitionSpec(("data", "fsdp"), *[None] * (len(index) - 1), "tensor")
        where = NamedSharding(mesh, spec)
        return jax.lax.map(
            lambda pair: tuple(sharding.pinned(x[index], where) for x in pair), cache
        )

    wave = Wave(
        wave.step,
        wave.prompt_length[block],
        take(wave.prompt_cache, block),
        take(wave.cache, block[:, None], row),
        jax.tree.map(lambda x: x[block[:, None], row], wave.rows),
    )
    return _placed(wave, mesh)


def _written(cache: jax.Array, entry: jax.Array, at: jax.Array) -> jax.Array:
    """A row that is done writes too, in a place that it writes again before it reads it."""
    if at.ndim == 0:
        return jax.lax.dynamic_update_index_in_dim(cache, entry, at, 4)
    # With an index for every leading axis, XLA scatters in place and transposes nothing.
    leading = jnp.indices(entry.shape[:4], sparse=True)
    return cache.at[*leading, at[..., None]].set(entry, mode="drop", unique_indices=True)


def _sample(
    model: Transformer, weights: Weights, rows: Rows, at: jax.Array, rule: Rule
) -> tuple[Rows, jax.Array]:
    hidden = rows.hidden.reshape(-1, rows.hidden.shape[-1]) / rule.temperature
    if "unstacked" in weights and len(hidden) <= FEW_ROWS:
        logits = row_major(thin_linear(hidden, [output_matrix(weights)], 0, model.dtype))
    else:
        logits = product("nd,vd->nv", hidden, output_matrix(weights), model.dtype)
    if model.inner is not None:
        logits = sharding.pinned(logits, sharding.by_feature(model.inner.mesh, 2))
    here = (*jnp.indices(at.shape, sparse=True), at) if at.ndim else (slice(None), slice(None), at)
    uniforms = rows.uniforms[here].reshape(-1, 2)
    token, logp, entropy = (
        jnp.where(rows.done, 0, x.reshape(rows.done.shape))
        for x in choose(logits, uniforms, rule.top_p, greedy=rule.greedy)
    )
    ends = jnp.any(token[..., None] == rule.stop_ids, axis=-1)
    if rows.limit is not None:
        known = at < rows.given
        token = jnp.where(known, rows.tokens[here], token)
        logp = jnp.where(known, rows.logp[here], logp)
        entropy = jnp.where(known, rows.entropy[here], entropy)
        ends = (ends & ~known) | (at + 1 >= rows.limit)
    rows = rows._replace(
        length=rows.length + ~rows.done,
        done=rows.done | ends,
        tokens=rows.tokens.at[here].set(token),
        logp=rows.logp.at[here].set(logp),
        entropy=rows.entropy.at[here].set(entropy),
    )
    return rows, token


def _attend(
    wave: Wave, at: Any, dtype: str, size: int, q: jax.Array, k: jax.Array, v: jax.Array, layer: Any
) -> jax.Array:
    """Attends from each row's new token to its prompt, its `at` earlier tokens and itself.

    Earlier tokens are read `size` at a time.
    """
    blocks, group, kv_heads, d = k.shape
    shape, q = q.shape, q.reshape(blocks, group, kv_heads, -1, d)

    keys, values = (x[layer] for x in wave.prompt_cache)
    visible = jnp.arange(keys.shape[2]) < wave.prompt_length[:, None, None, None]
    together = q.swapaxes(1, 2).reshape(blocks, kv_heads, -1, d)
    scores = jnp.where(visible, batched_product(together, keys, dtype, (-1, -1)), HIDDEN)
    prompt = Softmax.over(scores, functools.partial(batched_product, b=values, dtype=dtype))
    by_row = (x.reshape(blocks, kv_heads, group, -1, x.shape[-1]).swapaxes(1, 2) for x in prompt)
    own_score = jnp.sum(q * k[:, :, :, None], axis=-1, keepdims=True)
    total = Softmax(*by_row).join(Softmax(own_score, jnp.ones_like(own_score), v[:, :, :, None]))

    def add_chunk(i: jax.Array | int, total: Softmax) -> Softmax:
        corner, extent = (layer, 0, 0, 0, i * size, 0), (1, blocks, group, kv_heads, size, d)
        keys, values = (jax.lax.dynamic_slice(x, corner, extent)[0] for x in wave.cache)
        visible = i * size + jnp.arange(size) < at[..., None, None, None]
        scores = jnp.where(visible, few_scores(q, keys, dtype), HIDDEN)
        return total.join(Softmax.over(scores, lambda p: few_mixes(p, values, dtype)))

    if size == wave.cache[0].shape[4]:
        total = add_chunk(0, total)
    else:
        total = jax.lax.fori_loop(0, -(-at.max() // size), add_chunk, total)
    return (total.mixed / total.mass).reshape(shape)
