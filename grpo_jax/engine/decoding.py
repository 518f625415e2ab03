"""The compiled programs of sampling: prefill a wave, decode it, drop its finished rows.

A wave is B blocks of G rows. The rows of a block continue the same prompt and read one copy of
its keys and values. Axes: Y layers, K key heads, P prompt positions, T new tokens, d features.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from grpo_jax.engine.choice import choose
from grpo_jax.kernels import cache_attention, placement
from grpo_jax.kernels.blockwise_attention import take_rows
from grpo_jax.kernels.logits import next_logits
from grpo_jax.kernels.matmul import FUSED_SUMS
from grpo_jax.models import sharding
from grpo_jax.models.passes import run_trees
from grpo_jax.models.transformer import KeysValues, Transformer, Weights, forward, output_matrix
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


def _placed(wave: Wave, mesh: Mesh) -> Wave:
    def place(tree: Any, *axes: placement.Axes) -> Any:
        return jax.tree.map(lambda x: placement.pinned(x, mesh, *axes), tree)

    blocks = placement.BATCH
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
        return placement.pinned(x, mesh, None, placement.BATCH, "tensor")

    last = take_rows(hidden, node_of[..., -1]).reshape(-1, hidden.shape[-1])
    return (by_prompt(cache[0]), by_prompt(cache[1])), last


@program("start", static_argnames="mesh", donate_argnames="prompt_cache")
def start(
    mesh: Mesh, prompt_cache: KeysValues, hidden: jax.Array, length: Any, uniforms: Any, done: Any
) -> Wave:
    """A wave with nothing sampled yet. Rows that only pad it start as `done`."""
    blocks, group, span, _ = uniforms.shape
    layers, _, kv_heads, _, d = prompt_cache[0].shape
    shape = (
        layers,
        blocks,
        group,
        kv_heads,
        span + -span % cache_attention.chunk_size(span, mesh),
        d,
    )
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
    model = model.clone(mesh=mesh, decoding=True)

    def unfinished(wave: Wave) -> jax.Array:
        alive = jnp.sum(~wave.rows.done, axis=1)
        needed = jnp.sum(-(-alive // jnp.maximum(narrower, 1)))
        return (wave.step < until) & (needed > jnp.where(narrower > 0, len(alive), 0))

    def advance(wave: Wave) -> Wave:
        at = wave.step if wave.rows.limit is None else wave.rows.length
        rows, token = _sample(model, mesh, weights, wave.rows, at, rule)

        def feed() -> tuple[jax.Array, KeysValues]:
            positions = jnp.broadcast_to(wave.prompt_length[:, None] + at, token.shape)
            context = cache_attention.Context(wave.prompt_cache, wave.prompt_length, wave.cache, at)
            attend = functools.partial(
                cache_attention.attend,
                context=context,
                kernel=model.attention,
                dtype=model.dtype,
                mesh=mesh,
            )
            return forward(model, weights, token, positions, attend)

        def skip() -> tuple[jax.Array, KeysValues]:
            nothing = jnp.zeros_like(wave.cache[0][..., 0, :])
            return rows.hidden, (nothing, nothing)

        if placement.platform(mesh) == "gpu":
            hidden, new = feed()  # a branch would make the GPU wait for the host at every token
        else:
            hidden, new = jax.lax.cond((wave.step + 1 < span) & ~rows.done.all(), feed, skip)
        # A row that is done writes too, in a place that it writes again before it reads it.
        cache = jax.tree.map(functools.partial(cache_attention.written, at=at), wave.cache, new)
        rows = rows._replace(hidden=hidden)
        return _placed(wave._replace(step=wave.step + 1, cache=cache, rows=rows), mesh)

    wave = wave._replace(rows=wave.rows._replace(done=wave.rows.done | ended))
    return _placed(jax.lax.while_loop(unfinished, advance, wave), mesh)


@program("narrow", static_argnames="mesh")
def narrow(mesh: Mesh, wave: Wave, block: Any, row: Any) -> Wave:
    """The wave whose block b holds rows row[b, :] of the old block block[b]."""

    def take(cache: KeysValues, *index: Any) -> Any:
        if sharding.row_shards(mesh) == 1:
            return tuple(x[:, *index] for x in cache)
        # Rows that change devices are all gathered on the way, so move one layer at a time.
        axes = (placement.BATCH, *[None] * (len(index) - 1), "tensor")
        return jax.lax.map(
            lambda pair: tuple(placement.pinned(x[index], mesh, *axes) for x in pair), cache
        )

    wave = Wave(
        wave.step,
        wave.prompt_length[block],
        take(wave.prompt_cache, block),
        take(wave.cache, block[:, None], row),
        jax.tree.map(lambda x: x[block[:, None], row], wave.rows),
    )
    return _placed(wave, mesh)


def _sample(
    model: Transformer, mesh: Mesh, weights: Weights, rows: Rows, at: jax.Array, rule: Rule
) -> tuple[Rows, jax.Array]:
    hidden = rows.hidden.reshape(-1, rows.hidden.shape[-1]) / rule.temperature
    logits = next_logits(hidden, output_matrix(weights), model.dtype, mesh)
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
