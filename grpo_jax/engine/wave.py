"""The host's side of a wave: B blocks of G rows, where a block's rows share one prompt.

The host's arrays are the truth, and the device's KV cache follows them. A row goes on by feeding
its last token again, and then those it was given. So the host may cut a row back, as at a stop
string, without the device having kept anything for that.
"""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from grpo_jax import hosts
from grpo_jax.engine import decoding
from grpo_jax.engine.requests import Key, Request, Sample, stacked
from grpo_jax.models import prefixes, sharding
from grpo_jax.models.model import Model
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.models.transformer import KeysValues, Weights

LOOK_EVERY = 16  # steps between searches for stop strings
NARROW_FROM = 64  # shorter completions end before a narrower program pays for its compilation


class Wave:
    """Samples are numbered in their requests' order. `_ids`[B, G] places them, with -1 to pad."""

    def __init__(
        self, model: Model, weights: Weights, requests: list[Request], blocks: int, rows: int
    ) -> None:
        """Runs the prompts, one request to a block."""
        self._model, self._weights = model, weights
        self._returned: dict[int, tuple[Sample, int]] = {}  # by id(), each with its number
        self._load(requests)
        used = np.arange(rows) < np.array([len(r.keys) for r in requests])[:, None]
        self._ids = np.full((blocks, rows), -1)
        self._ids[: len(requests)][used] = np.arange(len(self._keys))
        self._fed = np.zeros(len(self._keys), np.int32)  # tokens that are in the cache
        prompts = [request.start.prompt for request in requests]
        prompts += prompts[:1] * (blocks - len(prompts))
        cache, hidden, lengths = _prefill(model, weights, prompts)
        uniforms = _uniforms(self._keys, self._span)[self._ids]
        self._device = decoding.start(model.mesh, cache, hidden, lengths, uniforms, self._ids < 0)
        # Otherwise all rows advance in step, which is a faster program.
        if any(r.parent or r.continuations or r.pause_after is not None for r in requests):
            self._upload()

    def holds(self, request: Request) -> bool:
        """Whether a request continues a sample that `decode` just returned, in the room for it."""
        fits = request.sampling == self._sampling and len(request.keys) <= self._continuations
        return fits and id(request.parent) in self._returned

    def resume(self, requests: list[Request]) -> None:
        """Gives each request its parent's row, or copies of it, and lets go of the other rows."""
        parents = np.array([self._returned[id(r.parent)][1] for r in requests for _ in r.keys])
        children = np.full((len(self._keys) + 1, np.bincount(parents).max()), -1)
        order = np.argsort(parents, kind="stable")
        place = np.arange(len(parents)) - np.searchsorted(parents[order], parents[order])
        children[parents[order], place] = order
        (blocks, rows), branches = self._ids.shape, children.shape[1]
        self._ids, self._fed = children[self._ids].reshape(blocks, -1), self._fed[parents]
        self._load(requests)
        if branches > 1:
            row = np.tile(np.arange(rows, dtype=np.int32).repeat(branches), (blocks, 1))
            block = np.arange(blocks, dtype=np.int32)
            self._device = decoding.narrow(self._model.mesh, self._device, block, row)
        elif self._continuations < 2:
            self._narrow(self._narrower())
        self._upload()

    def decode(self) -> list[Sample]:
        """Samples until every row has finished or paused."""
        model, sampling = self._model, self._sampling
        stop_ids = () if sampling.ignore_stop else model.source.tokenizer.stop_ids
        strings = () if sampling.ignore_stop else sampling.stop_strings
        rule = decoding.Rule(
            temperature=sampling.temperature or 1.0,
            top_p=sampling.top_p if sampling.top_p < 1 else None,
            stop_ids=np.array([*stop_ids, *self._pause_at], np.int32),
            greedy=sampling.temperature == 0,
        )
        given, step = self._length.copy(), 0
        going, matched = self._length < self._limit, np.zeros(len(given), bool)
        while going.any():
            live, narrower = (self._ids >= 0) & going[self._ids], 0
            if not self._continuations:  # finished rows may leave
                self._ids = np.where(live, self._ids, -1)
                self._narrow(self._narrower())
                live, narrower = self._ids >= 0, self._narrower()
            until = min(step + LOOK_EVERY, self._span) if strings else self._span
            self._device = decoding.decode(
                model.network, model.mesh, self._weights, self._device, rule, ~live, until, narrower
            )
            at, searched = self._ids[live], self._length.copy()
            step, going[at] = self._download(live)
            if strings:
                matched[at] = self._cut_at_strings(at, searched[at], strings)
                going &= ~matched
        return self._samples(given, matched, stop_ids)

    def _load(self, requests: list[Request]) -> None:
        first = requests[0]
        self._sampling, self._span = first.sampling, first.sampling.max_new_tokens
        self._pause_at, self._continuations = first.pause_at, first.continuations
        starts, counts = [r.start for r in requests], [len(r.keys) for r in requests]
        self._keys = [key for request in requests for key in request.keys]
        self._prompts = [request.start.prompt for request in requests for _ in request.keys]
        self._tokens, self._logp, self._entropy, self._sampled = (
            stacked(starts, field, self._span).repeat(counts, axis=0)
            for field in ("tokens", "logp", "entropy", "sampled")
        )
        self._length = np.array([len(start.tokens) for start in starts], np.int32).repeat(counts)
        more = [self._span if r.pause_after is None else r.pause_after for r in requests]
        self._limit = np.minimum(self._length + np.repeat(more, counts), self._span).astype(
            np.int32
        )
        self._sampled |= np.arange(self._span) >= self._length[:, None]

    def _upload(self) -> None:
        """Lets each row go at its own pace, from the end of its cache."""
        ids = self._ids
        rows = self._device.rows._replace(
            uniforms=_uniforms(self._keys, self._span)[ids],
            length=np.where(ids < 0, 0, self._fed[ids]),
            done=ids < 0,
            tokens=self._tokens[ids],
            logp=self._logp[ids],
            entropy=self._entropy[ids],
            given=self._length[ids],
            limit=self._limit[ids],
        )
        self._device = self._device._replace(step=np.int32(0), rows=rows)

    def _download(self, live: np.ndarray) -> tuple[int, np.ndarray]:
        """Copies the live rows to the host. Returns the step, and which of them go on."""
        rows, at = self._device.rows, self._ids[live]
        step, tokens, logp, entropy, length, done = hosts.fetch(
            (self._device.step, rows.tokens, rows.logp, rows.entropy, rows.length, rows.done)
        )
        self._tokens[at], self._logp[at], self._entropy[at] = (
            tokens[live],
            logp[live],
            entropy[live],
        )
        self._length[at] = np.maximum(self._length[at], length[live])  # given ones may be unfed
        return int(step), ~done[live] & (length[live] < self._span)

    def _cut_at_strings(
        self, at: np.ndarray, searched: np.ndarray, strings: Sequence[str]
    ) -> np.ndarray:
        """Ends each row with the token that completes a stop string. Returns which rows did.

        One that is whole before `searched` does not count, nor do given tokens.
        """
        own_from = (~self._sampled[at] * np.arange(1, self._span + 1)).max(axis=1)
        # A token is at least a byte, so a new match starts no further back than this.
        starts = np.maximum(own_from, searched - max(len(s.encode()) for s in strings) - 1)
        pairs = zip(at, starts, strict=True)
        tails = [self._tokens[i, start : self._length[i]].tolist() for i, start in pairs]
        tokenizer = self._model.source.tokenizer
        hits = np.zeros(len(at), bool)
        for row in np.flatnonzero(_matches(tokenizer, tails, strings)):
            ends = range(searched[row] - starts[row], len(tails[row]) + 1)
            found = _matches(tokenizer, [tails[row][:end] for end in ends], strings)
            if (more := found > found[0]).any():
                hits[row], self._length[at[row]] = True, searched[row] + more.argmax()
        return hits

    def _samples(
        self, given: np.ndarray, matched: np.ndarray, stop_ids: Sequence[int]
    ) -> list[Sample]:
        length, grew = self._length, self._length > given
        self._fed = np.where(grew, length - 1, self._fed)
        stopped = grew & np.isin(self._tokens[np.arange(len(length)), length - 1], stop_ids)
        reasons = [matched, stopped, length == self._span]
        finish = np.select(reasons, ["stop_string", "stop", "length"], "paused").tolist()
        arrays = self._tokens, self._logp, self._entropy, self._sampled
        rows = zip(self._keys, self._prompts, length.tolist(), finish, *arrays, strict=True)
        samples = [
            Sample(key, prompt, tokens[:n], logp[:n], entropy[:n], sampled[:n], why)
            for key, prompt, n, why, tokens, logp, entropy, sampled in rows
        ]
        kept = samples if self._continuations else []
        # A row without tokens has none to feed again, so it has to start from its prompt.
        self._returned = {id(s): (s, number) for number, s in enumerate(kept) if len(s.tokens)}
        return samples

    def _narrower(self) -> int:
        """The rows of a block in the next narrower program, or 0 if there is none.

        A quarter as many. On one CPU it is half, since time there follows the rows down to about
        16, and there is the memory to copy half a wave.
        """
        by_halves = sharding.is_one_cpu(self._model.mesh) and not self._continuations
        divisor = 2 if by_halves and self._ids.size > 16 else 4
        return self._ids.shape[1] // divisor if self._span >= NARROW_FROM else 0

    def _narrow(self, rows: int) -> None:
        """Regroups the rows that are in use as blocks of `rows`, if they fit."""
        ids = self._ids
        if not rows or np.sum(-(-(ids >= 0).sum(axis=1) // rows)) > len(ids):
            return
        block, row = np.zeros(len(ids), np.int32), np.zeros((len(ids), rows), np.int32)
        self._ids = np.full((len(ids), rows), -1)
        parts = (
            (old, used[first : first + rows])
            for old, used in enumerate(np.flatnonzero(line >= 0) for line in ids)
            for first in range(0, len(used), rows)
        )
        for new, (old, used) in enumerate(parts):
            block[new], row[new, : len(used)], self._ids[new, : len(used)] = (
                old,
                used,
                ids[old, used],
            )
        self._device = decoding.narrow(self._model.mesh, self._device, block, row)


def prompt_width(longest: int) -> int:
    return -(-longest // 8) * 8 if longest <= 32 else prefixes.power_of_two(longest)


def _prefill(
    model: Model, weights: Weights, prompts: Sequence[np.ndarray]
) -> tuple[KeysValues, jax.Array, np.ndarray]:
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    longest = prompt_width(int(lengths.max()))
    shards = np.split(prefixes.padded(prompts, longest), sharding.row_shards(model.mesh))
    parts = [prefixes.sort(shard) for shard in shards]
    width = prefixes.row_width(max(part.size() for part in parts))
    nodes, node_of = [], []
    for part in parts:
        flat, index = part.flatten(width)
        columns = np.minimum(np.arange(longest), part.length[:, None] - 1)
        nodes.append(flat)
        node_of.append(np.take_along_axis(index, columns, 1)[np.argsort(part.order)])
    packed = np.stack(nodes), np.stack(node_of).astype(np.int32)
    depth = prefixes.depth_bound(longest, width)
    return *decoding.prefill(model.network, model.mesh, weights, *packed, depth), lengths


def _uniforms(keys: Sequence[Key], span: int) -> np.ndarray:
    """[n, span, 2] random numbers. A key's last number picks a stretch of the others' stream."""
    parts = []
    for (stream, _), together in itertools.groupby(keys, lambda key: (key[:-1], key[-1] // 256)):
        stretches = np.array([key[-1] for key in together])
        # NumPy pads a seed to four numbers with zeros, so a short one needs its length too. Its
        # larger pool keeps it apart from the long seed that ends in that number.
        if len(stream) <= 4:
            seed = np.random.SeedSequence(stream, spawn_key=[len(stream)], pool_size=8)
        else:
            seed = np.random.SeedSequence(stream)
        first, bits = int(stretches.min()), np.random.PCG64(seed)
        shape = (stretches.max() - first + 1, span, 2)
        drawn = np.random.Generator(bits.advance(first * span)).random(shape, np.float32)
        parts.append(drawn[stretches - first])
    return np.concatenate(parts)


def _matches(tokenizer: Tokenizer, tokens: list[list[int]], strings: Sequence[str]) -> np.ndarray:
    return np.array([sum(map(text.count, strings)) for text in tokenizer.decode(tokens)])
