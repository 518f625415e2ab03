"""Tree-structured sampling: rollouts share their first steps, and fork at the steps' ends.

A group's rollouts are the leaves of its trees, in order, so a leaf's place says who its siblings
are. A rollout that ends before a fork is copied to all of its leaves.
"""

import dataclasses

import numpy as np

from grpo_jax.rollout.samples import LENGTH
from grpo_jax.rollout.staged import StagedWave
from grpo_jax.rollout.steps import Steps
from grpo_jax.settings import check, setting


@dataclasses.dataclass(frozen=True)
class TreeConfig:
    depth: int = setting(0, "Forks on the way to each rollout; 0 samples apart.", least=0, most=16)
    branches: int = setting(2, "Continuations at each fork.", least=2)
    fork_every: int = setting(1, "Steps before each fork.", least=1)

    def __post_init__(self) -> None:
        check(self)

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
        config, out = self._config, wave.out

        def unfinished() -> np.ndarray:
            at = wave.rollouts
            return at[(out.finish[at] == LENGTH) & (out.length[at] < out.tokens.shape[1])]

        for level in range(config.depth):
            for _ in range(config.fork_every):
                wave.run(unfinished(), self._steps.most_tokens or None, self._steps.delimiters)
            leaves = wave.rollouts[:, None] + np.arange(config.leaves(level))
            self._forks[leaves, level] = out.length[wave.rollouts, None]
            wave.fork(config.branches, config.leaves(level + 1))
        wave.run(unfinished(), last=True)

    def levels(self, real: np.ndarray) -> np.ndarray:
        """[R, T] how many forks lie before each token."""
        passed = np.arange(real.shape[1])[:, None] >= self._forks[:, None]
        return np.where(real, passed.sum(axis=-1), 0).astype(np.int8)
