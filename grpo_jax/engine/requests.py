"""What is asked of the sampler, and the host's record of what it has sampled."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grpo_jax.engine.decoding import Rule
from grpo_jax.models.tokenizer import Tokenizer

FINISHES = ("stop", "length", "stop_string", "done", "turns", "error")
STOP, LENGTH, STOP_STRING, DONE, TURNS, ERROR = range(len(FINISHES))

LOOK_EVERY = 16  # steps between searches for stop strings
NARROW_FROM = 64  # shorter completions end before a narrower program pays for its compilation


@dataclasses.dataclass(frozen=True)
class Sampling:
    """What is sampled. A temperature of 0 is greedy."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    ignore_stop: bool = False
    stop_strings: tuple[str, ...] = ()

    @property
    def searched_for(self) -> tuple[str, ...]:
        return () if self.ignore_stop else self.stop_strings

    def stop_ids(self, tokenizer: Tokenizer) -> tuple[int, ...]:
        return () if self.ignore_stop else tokenizer.stop_ids

    def rule(self, tokenizer: Tokenizer, pauses: Sequence[int] | np.ndarray = ()) -> Rule:
        return Rule(
            temperature=float(self.temperature or 1),
            top_p=float(self.top_p) if self.top_p < 1 else None,
            stop_ids=np.append(self.stop_ids(tokenizer), pauses).astype(np.int32),
            greedy=self.temperature == 0,
        )


class Samples(NamedTuple):
    """R rollouts, those of a prompt side by side. Entries past a rollout's length are zero."""

    tokens: np.ndarray  # [R, T], with the stop token
    logp: np.ndarray  # [R, T]
    length: np.ndarray  # [R]
    entropy: np.ndarray  # [R] mean over the sampled tokens
    finish: np.ndarray  # [R] index into FINISHES

    @classmethod
    def empty(cls, rollouts: int, span: int) -> "Samples":
        return cls(
            np.zeros((rollouts, span), np.int32),
            np.zeros((rollouts, span), np.float32),
            np.zeros(rollouts, np.int32),
            np.zeros(rollouts, np.float32),
            np.full(rollouts, LENGTH, np.int8),
        )

    def append(self, rollout: int, tokens: Sequence[int]) -> None:
        """Adds as many of the tokens as there is room for."""
        room = self.tokens[rollout, self.length[rollout] :][: len(tokens)]
        room[:] = tokens[: len(room)]
        self.length[rollout] += len(room)

    def texts(self, tokenizer: Tokenizer, rollouts: np.ndarray, starts: np.ndarray) -> list[str]:
        """Each rollout from its start on, without the stop token."""
        ends = self.length[rollouts] - (self.finish[rollouts] == STOP)
        rows = zip(self.tokens[rollouts].tolist(), starts.tolist(), ends.tolist(), strict=True)
        return tokenizer.decode([tokens[start:end] for tokens, start, end in rows])


def cut_at_strings(
    out: Samples,
    rollouts: np.ndarray,
    tokenizer: Tokenizer,
    strings: tuple[str, ...],
    searched: int | np.ndarray,
    floor: int | np.ndarray = 0,
) -> None:
    """Ends each rollout with the token that completes a stop string, if one has appeared.

    The tokens before `searched` hold no whole one, and those before `floor` do not count.
    """
    # A token is at least a byte, so a new match starts no further back than this.
    earliest = np.maximum(floor, searched - max(len(s.encode()) for s in strings) - 1)
    starts = np.broadcast_to(earliest, len(rollouts))

    def found(sequences: list[list[int]]) -> list[bool]:
        return [any(s in text for s in strings) for text in tokenizer.decode(sequences)]

    pairs = list(zip(rollouts, starts, strict=True))
    tails = [out.tokens[i, start : out.length[i]].tolist() for i, start in pairs]
    for (i, start), tail, hit in zip(pairs, tails, found(tails), strict=True):
        if hit:
            length = start + 1 + found([tail[: n + 1] for n in range(len(tail))]).index(True)
            out.length[i], out.finish[i] = length, STOP_STRING
            out.tokens[i, length:], out.logp[i, length:] = 0, 0


def narrower(ids: np.ndarray, span: int, *, by_halves: bool = False) -> int:
    """The rows of a block in the next narrower program for a wave's rollouts ids[B, G]; or 0.

    A quarter as many, unless `by_halves`. That suits a CPU, whose time follows the rows down to
    about 16, and which has the memory to copy half a wave.
    """
    divisor = 2 if by_halves and ids.size > 16 else 4
    return ids.shape[1] // divisor if span >= NARROW_FROM else 0


def fits(ids: np.ndarray, rows: int) -> bool:
    return rows > 0 and np.sum(-(-(ids >= 0).sum(axis=1) // rows)) <= len(ids)


def reblock(ids: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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
