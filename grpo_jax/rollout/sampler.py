"""Samples groups of completions, in waves that fit memory."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from grpo_jax import hosts
from grpo_jax.models import sharding
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.models.transformer import KeysValues, Transformer, Weights
from grpo_jax.rollout import decoding, trees

FINISHES = ("stop", "length", "stop_string")
STOP, LENGTH, STOP_STRING = range(len(FINISHES))

_LOOK_EVERY = 16  # steps between searches for stop strings
NARROW_FROM = 64  # shorter completions end before a narrower program pays for its compilation


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What is sampled. A temperature of 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    ignore_stop: bool = False
    stop_strings: tuple[str, ...] = ()


class Samples(NamedTuple):
    """R rollouts, those of a prompt side by side. Entries past a rollout's length are zero."""

    tokens: np.ndarray  # [R, T], with the stop token
    logp: np.ndarray  # [R, T]
    length: np.ndarray  # [R]
    entropy: np.ndarray  # [R] mean over the rollout's tokens
    finish: np.ndarray  # [R] index into FINISHES


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Attributes:
    wave_rows: The most rollouts decoded at once; None fits them to `memory` bytes a device.
    """

    model: Transformer
    mesh: Mesh
    tokenizer: Tokenizer
    memory: int = 2**30
    wave_rows: int | None = None

    def sample(
        self,
        weights: Weights,
        prompts: Sequence[np.ndarray],
        group_size: int,
        sampling: Sampling,
        key: Sequence[int],
        *,
        pad_to: int = 0,
    ) -> Samples:
        """Samples `group_size` completions of each prompt.

        A token's random numbers depend on `key`, its rollout and its position, and not on the
        waves or the devices. `weights` are laid out for decoding. With `pad_to`, fewer prompts
        than that reuse the programs of that many.
        """
        span, total = sampling.max_new_tokens, len(prompts) * group_size
        blocks, rows = self.wave_shape(
            max(len(prompts), pad_to), group_size, max(map(len, prompts)), span
        )
        # Rollout indices as blocks of one prompt each, with -1 for padding.
        ids = np.arange(total).reshape(-1, group_size)
        ids = np.pad(ids, ((0, 0), (0, -group_size % rows)), constant_values=-1).reshape(-1, rows)
        ids = np.pad(ids, ((0, -len(ids) % blocks), (0, 0)), constant_values=-1)
        out = Samples(
            np.zeros((total, span), np.int32),
            np.zeros((total, span), np.float32),
            np.zeros(total, np.int32),
            np.zeros(total, np.float32),
            np.full(total, LENGTH, np.int8),
        )
        for wave_ids in ids.reshape(-1, blocks, rows):
            owners = np.where(wave_ids[:, 0] < 0, wave_ids[0, 0], wave_ids[:, 0]) // group_size
            first, count = owners[0], owners.max() - owners[0] + 1
            uniforms = np.concatenate(
                [
                    np.random.default_rng([*key, i]).random((group_size, span, 2), np.float32)
                    for i in range(first, first + count)
                ]
            )[np.maximum(wave_ids - first * group_size, 0)]
            cache, hidden, lengths = self._prefill(weights, [prompts[i] for i in owners])
            wave = decoding.start(self.mesh, cache, hidden, lengths, uniforms, wave_ids < 0)
            self._decode(weights, wave, wave_ids, sampling, out)
        return out

    def wave_shape(self, prompts: int, group: int, longest: int, span: int) -> tuple[int, int]:
        """Blocks and rows of a wave: as few waves as fit, all of one shape."""
        a, shards = self.model.architecture, sharding.row_shards(self.mesh)
        cached = (
            2 * a.layers * a.kv_heads * a.head_size * (4 if self.model.dtype == "float32" else 2)
        )
        per_row = cached * span + 12 * a.vocab_size
        per_prompt = prompt_width(longest) * (2 * cached + 12 * a.mlp_width)
        fitting = self.memory * self.mesh.size // (per_row + per_prompt // group)
        # On a CPU, wider waves only fall out of the processor's cache.
        cap = 1024 if self.mesh.devices.flat[0].platform == "cpu" else 4096
        limit = max(self.wave_rows or min(fitting, cap * shards), shards)
        blocks_a_prompt = -(-group // (limit // shards))
        rows = -(-group // blocks_a_prompt)
        needed = -(-prompts * blocks_a_prompt // shards)
        waves = -(-needed // (limit // shards // rows))
        return shards * -(-needed // waves), rows

    def _prefill(
        self, weights: Weights, prompts: Sequence[np.ndarray]
    ) -> tuple[KeysValues, jax.Array, np.ndarray]:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        longest = prompt_width(int(lengths.max()))
        shards = np.split(trees.padded(prompts, longest), sharding.row_shards(self.mesh))
        parts = [trees.sort(shard) for shard in shards]
        width = trees.row_width(max(part.size() for part in parts))
        nodes, node_of = [], []
        for part in parts:
            flat, index = part.flatten(width)
            columns = np.minimum(np.arange(longest), part.length[:, None] - 1)
            nodes.append(flat)
            node_of.append(np.take_along_axis(index, columns, 1)[np.argsort(part.order)])
        cache, hidden = decoding.prefill(
            self.model,
            self.mesh,
            weights,
            np.stack(nodes),
            np.stack(node_of).astype(np.int32),
            trees.depth_bound(longest, width),
        )
        return cache, hidden, lengths

    def _decode(
        self,
        weights: Weights,
        wave: decoding.Wave,
        ids: np.ndarray,
        sampling: Sampling,
        out: Samples,
    ) -> None:
        """Decodes a wave to its end, and writes its rollouts `ids`[B, G] into `out`."""
        span = sampling.max_new_tokens
        stop_ids = np.array(() if sampling.ignore_stop else self.tokenizer.stop_ids, np.int32)
        strings = () if sampling.ignore_stop else sampling.stop_strings
        rule = decoding.Rule(
            temperature=float(sampling.temperature or 1),
            top_p=float(sampling.top_p) if sampling.top_p < 1 else None,
            stop_ids=stop_ids,
            greedy=sampling.temperature == 0,
        )
        step = 0
        while True:
            narrower = ids.shape[1] // 4 if span >= NARROW_FROM else 0
            until = min(step + _LOOK_EVERY, span) if strings else span
            wave = decoding.decode(
                self.model, self.mesh, weights, wave, rule, ids < 0, until, narrower
            )
            rows, live, searched = wave.rows, ids >= 0, step
            reached, tokens, logp, length, entropy, done = hosts.fetch(
                (wave.step, rows.tokens, rows.logp, rows.length, rows.entropy, rows.done)
            )
            step, at = int(reached), ids[live]
            out.tokens[at], out.logp[at], out.length[at] = tokens[live], logp[live], length[live]
            out.entropy[at] = entropy[live] / length[live]
            out.finish[at] = np.where(done[live], STOP, LENGTH)
            if strings:
                self._cut_at_strings(out, at, strings, searched)
            ids = np.where(live & (out.finish[ids] == LENGTH), ids, -1)
            if step == span or (ids < 0).all():
                return
            if narrower and np.sum(-(-(ids >= 0).sum(axis=1) // narrower)) <= len(ids):
                block, row, ids = _reblock(ids, narrower)
                wave = decoding.narrow(self.mesh, wave, block, row)

    def _cut_at_strings(
        self, out: Samples, rollouts: np.ndarray, strings: tuple[str, ...], searched: int
    ) -> None:
        """Ends each rollout with the token that completes a stop string, if one has appeared."""
        # A token is at least a byte, so a new match starts no further back than this.
        start = max(0, searched - max(len(s.encode()) for s in strings) - 1)

        def found(sequences: list[list[int]]) -> list[bool]:
            return [any(s in text for s in strings) for text in self.tokenizer.decode(sequences)]

        tails = [out.tokens[i, start : out.length[i]].tolist() for i in rollouts]
        for i, tail, hit in zip(rollouts, tails, found(tails), strict=True):
            if hit:
                length = start + 1 + found([tail[: n + 1] for n in range(len(tail))]).index(True)
                out.length[i], out.finish[i] = length, STOP_STRING
                out.tokens[i, length:], out.logp[i, length:] = 0, 0


def prompt_width(longest: int) -> int:
    return -(-longest // 8) * 8 if longest <= 32 else trees.power_of_two(longest)


def _reblock(ids: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Regroups the live rows as blocks of `rows`: their old block, old row and rollout."""
    block = np.zeros(len(ids), np.int32)
    row = np.zeros((len(ids), rows), np.int32)
    kept = np.full((len(ids), rows), -1)
    parts = (
        (old, live[first : first + rows])
        for old, live in enumerate(np.flatnonzero(line >= 0) for line in ids)
        for first in range(0, len(live), rows)
    )
    for new, (old, live) in enumerate(parts):
        block[new], row[new, : len(live)], kept[new, : len(live)] = old, live, ids[old, live]
    return block, row, kept
