"""A wave that is decoded in stages: its rows pause, are given tokens or fork, and go on."""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from grpo_jax import hosts
from grpo_jax.engine import decoding
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.rollout import samples
from grpo_jax.rollout.samples import LENGTH, LOOK_EVERY, NARROW_FROM, STOP, Samples, Sampling

NO_PAUSES = np.zeros(0, np.int32)


class Director(Protocol):
    """Takes each wave of a batch to its end.

    Attributes:
      stride: A wave starts with every so many-th rollout. The others fork from those.
    """

    stride: int

    def direct(self, wave: "StagedWave") -> None: ...


class StagedWave:
    """The host's record, `out`, is the truth, and the device's cache follows it.

    A row goes on by feeding its last sampled token again, and then what it was given. So the host
    may cut a row back, as at a stop string, without the device having kept anything for that.
    """

    def __init__(
        self,
        decode: Callable[..., decoding.Wave],
        regroup: Callable[..., decoding.Wave],
        wave: decoding.Wave,
        ids: np.ndarray,
        uniforms: Callable[[np.ndarray], np.ndarray],
        tokenizer: Tokenizer,
        sampling: Sampling,
        out: Samples,
    ) -> None:
        """Takes `decoding.decode` and `.narrow` with their models bound, and rollouts ids[B, G]."""
        self.out = out
        self._decode, self._regroup, self._wave, self._ids = decode, regroup, wave, ids
        self._uniforms, self._tokenizer, self._sampling = uniforms, tokenizer, sampling
        # By rollout: tokens in the cache, tokens sampled, and where its last given tokens end.
        self._fed, self._sampled, self._own_from = np.zeros((3, len(out.length)), np.int32)

    @property
    def rollouts(self) -> np.ndarray:
        return self._ids[self._ids >= 0]

    def run(
        self,
        rollouts: np.ndarray,
        most: int | np.ndarray | None = None,
        pauses: np.ndarray = NO_PAUSES,
        *,
        last: bool = False,
    ) -> None:
        """Samples each rollout up to a stop, a token in `pauses`, or `most` more tokens.

        One that only paused has the finish LENGTH. With `last`, no row will go on afterwards.
        """
        out, sampling, span = self.out, self._sampling, self._sampling.max_new_tokens
        rule, strings = sampling.rule(self._tokenizer, pauses), sampling.searched_for
        piece = LOOK_EVERY if strings else NARROW_FROM if last else span
        limit = np.zeros_like(out.length)
        limit[rollouts] = np.minimum(out.length[rollouts] + (span if most is None else most), span)
        while len(rollouts):
            given = out.length[rollouts]
            entropy = self._advance(rollouts, np.minimum(limit, out.length + piece), rule)
            final = out.tokens[rollouts, out.length[rollouts] - 1]
            stopped = np.isin(final, sampling.stop_ids(self._tokenizer))
            out.finish[rollouts] = np.where(stopped, STOP, LENGTH)
            if strings:
                floor = self._own_from[rollouts]
                samples.cut_at_strings(out, rollouts, self._tokenizer, strings, given, floor)
            kept = out.length[rollouts] - given
            self._sampled[rollouts] += kept
            weight = kept / self._sampled[rollouts]
            out.entropy[rollouts] += weight * (entropy - out.entropy[rollouts])
            self._fed[rollouts] = out.length[rollouts] - 1
            going = (out.finish[rollouts] == LENGTH) & (out.length[rollouts] < limit[rollouts])
            rollouts = rollouts[going & ~np.isin(final, pauses)]
            if last:
                self.keep(rollouts)

    def gave(self, rollouts: np.ndarray) -> None:
        """Notes that the host has appended tokens to these rollouts in `out`."""
        self._own_from[rollouts] = self.out.length[rollouts]

    def keep(self, rollouts: np.ndarray) -> None:
        """Lets go of the other rows, and moves to a narrower program if these fit one."""
        self._ids = np.where(np.isin(self._ids, rollouts), self._ids, -1)
        rows = samples.narrower(self._ids, self._sampling.max_new_tokens)
        if len(rollouts) and samples.fits(self._ids, rows):
            block, row, self._ids = samples.reblock(self._ids, rows)
            self._wave = self._regroup(self._wave, block, row)

    def fork(self, branches: int, stride: int) -> None:
        """Copies each row, with its cache, to the rollouts that follow it `stride` apart."""
        blocks, rows = self._ids.shape
        parents = np.repeat(self._ids, branches, axis=1)
        self._ids = np.where(parents < 0, -1, parents + np.tile(np.arange(branches) * stride, rows))
        for values in (*self.out, self._fed, self._sampled):
            values[self.rollouts] = values[parents[parents >= 0]]
        row = np.tile(np.repeat(np.arange(rows, dtype=np.int32), branches), (blocks, 1))
        self._wave = self._regroup(self._wave, np.arange(blocks, dtype=np.int32), row)

    def _advance(self, rollouts: np.ndarray, limit: np.ndarray, rule: decoding.Rule) -> np.ndarray:
        """Decodes into `out`, and returns the mean entropy of each rollout's new tokens."""
        out, ids, span = self.out, self._ids, self._sampling.max_new_tokens
        live = np.isin(ids, rollouts)
        rows = self._wave.rows._replace(
            uniforms=self._uniforms(ids),
            length=np.where(ids < 0, 0, self._fed[ids]),
            done=~live,
            tokens=out.tokens[ids],
            logp=out.logp[ids],
            entropy=np.zeros(ids.shape, np.float32),
            given=out.length[ids],
            limit=limit[ids],
        )
        wave = self._wave._replace(step=np.int32(0), rows=rows)
        self._wave = self._decode(wave, rule, ~live, span, 0)
        rows, at = self._wave.rows, ids[live]
        tokens, logp, length, entropy = (
            x[live] for x in hosts.fetch((rows.tokens, rows.logp, rows.length, rows.entropy))
        )
        mean = np.zeros_like(out.entropy)
        mean[at] = entropy / (length - out.length[at])
        out.tokens[at], out.logp[at], out.length[at] = tokens, logp, length
        return mean[rollouts]
