"""Tree-structured sampling: rollouts share their first steps, and fork at the steps' ends.

A group's rollouts are the leaves of its trees, in order, so a leaf's place says who its siblings
are. A rollout that ends before a fork is copied to all of its leaves.
"""

import dataclasses

import numpy as np

from grpo_jax.rollout.samples import LENGTH, Samples
from grpo_jax.rollout.staged import StagedWave
from grpo_jax.rollout.steps import Steps
from grpo_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class TreeConfig(Settings):
    depth: int = setting(0, "Forks on the way to each rollout; 0 samples apart.", least=0, most=16)
    branches: int = setting(2, "Continuations at each fork.", least=2)
    fork_every: int = setting(1, "Steps before each fork.", least=1)

    def leaves(self, level: int = 0) -> int:
        """How many rollouts share a segment that comes after so many forks."""
        return self.branches ** (self.depth - level)


class Branching:
    """Directs the waves of one batch."""

    def __init__(self, config: TreeConfig, steps: Steps, rollouts: int) -> None:
        self.stride = config.leaves()
        self._config, self._steps = config, steps
        self._forks = np.zeros((rollouts, config.depth), np.int32)

    def direct(self, wave: StagedWave) -> None:
        config = self._config
        for level in range(config.depth):
            for _ in range(config.fork_every):
                self._sample_a_step(wave)
            leaves = wave.rollouts[:, None] + np.arange(config.leaves(level))
            self._forks[leaves, level] = wave.out.length[wave.rollouts, None]
            wave.fork(config.branches, config.leaves(level + 1))
        wave.run(_unfinished(wave.out, wave.rollouts), last=True)

    def _sample_a_step(self, wave: StagedWave) -> None:
        steps, rollouts = self._steps, wave.rollouts
        while len(rollouts := _unfinished(wave.out, rollouts)):
            starts = wave.out.length[rollouts]
            wave.run(rollouts, steps.most_tokens or None, steps.delimiters)
            texts = wave.out.texts(steps.tokenizer, rollouts, starts)
            rollouts = rollouts[np.array([steps.is_blank(text) for text in texts])]

    def levels(self, real: np.ndarray) -> np.ndarray:
        """[R, T] how many forks lie before each token."""
        passed = np.arange(real.shape[1])[:, None] >= self._forks[:, None]
        return np.where(real, passed.sum(axis=-1), 0).astype(np.int8)


def _unfinished(out: Samples, at: np.ndarray) -> np.ndarray:
    return at[(out.finish[at] == LENGTH) & (out.length[at] < out.tokens.shape[1])]
