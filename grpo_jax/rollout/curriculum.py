"""Chooses which prompts of the training order to take, by how their groups have scored."""

import dataclasses
import random

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.records.batch import Batch
from grpo_jax.settings import Settings, setting
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.task import Task

# By prompt id: its estimated pass rate, and its run of all-solved (+) or all-failed (-) groups.
History = dict[str, list[float]]

_LATEST = 0.5  # weight of the latest group in the estimate, which has to follow the policy


@dataclasses.dataclass(frozen=True)
class CurriculumConfig(Settings):
    retire_after: int = setting(
        0, "Retire a prompt after so many all-solved, or all-failed, groups in a row.", least=0
    )
    favor_middle: float = setting(
        0.0, "At 1, a prompt of pass rate p is taken with chance 4p(1 − p).", least=0, most=1
    )
    revisit: float = setting(
        0.1,
        "The least chance that a prompt is taken when its turn comes.",
        least=0,
        most=1,
        needs=(
            lambda run: run.curriculum.retire_after or run.curriculum.favor_middle,
            "without curriculum.retire_after or favor_middle",
        ),
    )
    retire_above: float | None = setting(
        None, "A prompt whose pass rate reaches this never returns.", above=0, most=1
    )

    @property
    def active(self) -> bool:
        return bool(self.retire_after or self.favor_middle or self.retire_above)


@dataclasses.dataclass(frozen=True)
class Curriculum:
    """Attributes:
    history: The run's own, which `observe` changes in place.
    """

    config: CurriculumConfig
    history: History

    def draw(self, task: Task, seed: int, position: int, count: int) -> tuple[list[Example], int]:
        """Returns `count` examples from `position` on, and the position after the last."""
        if not self.config.active:
            return task.draw(seed, position, count), position + count
        taken: list[Example] = []
        passed, patience = 0, max(10_000, 2 * len(task.train))
        while len(taken) < count:
            (example,) = task.draw(seed, position, 1)
            if random.Random(f"{seed} {position}").random() < self.chance(example.id):
                taken.append(example)
                passed = 0
            elif (passed := passed + 1) > patience:
                raise UsageError(
                    f"the curriculum has run out of prompts: each of the {len(self.history):,} "
                    "is always solved or never solved. Set a higher curriculum.revisit, or "
                    "unset curriculum.retire_above"
                )
            position += 1
        return taken, position

    def chance(self, prompt_id: str) -> float:
        if prompt_id not in self.history:
            return 1.0
        rate, streak = self.history[prompt_id]
        if rate >= (self.config.retire_above or np.inf):
            return 0.0
        wanted = 1 - self.config.favor_middle * (1 - 4 * rate * (1 - rate))
        return max(self.config.revisit, 0.0 if self._retires(streak) else wanted)

    def observe(self, batch: Batch, success: float) -> dict[str, int]:
        """Learns from every sampled group, and returns figures for the step's log."""
        if not self.config.active:
            return {}
        group, score = batch.rollouts.group, batch.rewards.score
        solved = np.bincount(group, score >= success).tolist()
        tried = np.bincount(group, ~np.isnan(score)).tolist()
        flat = (~batch.rollouts.varies(score)).tolist()  # graded failures can still teach
        for prompt_id, right, count, same in zip(
            batch.prompts.id, solved, tried, flat, strict=True
        ):
            if count:
                rate, streak = self.history.get(prompt_id, (right / count, 0))
                sign = same * (1 if right else -1)
                streak = sign + (streak if sign * streak > 0 else 0)
                self.history[prompt_id] = [rate + _LATEST * (right / count - rate), streak]
        rates, streaks = np.array(list(self.history.values())).reshape(-1, 2).T
        retired, mastered = self._retires(streaks), rates >= (self.config.retire_above or np.inf)
        return {
            "prompts_seen": len(streaks),
            "retired_solved": int(np.sum(mastered | retired & (streaks > 0))),
            "retired_failed": int(np.sum(~mastered & retired & (streaks < 0))),
        }

    def _retires(self, streak: float | np.ndarray) -> np.ndarray:
        return np.abs(streak) >= (self.config.retire_after or np.inf)
