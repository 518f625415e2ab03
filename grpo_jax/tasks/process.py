"""Scores for each step of a rollout."""

from collections.abc import Callable, Sequence
from typing import Protocol

from grpo_jax.errors import UsageError
from grpo_jax.tasks import maze
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.rewards import MODEL_PREFIX
from grpo_jax.tasks.scoring import Rollouts
from grpo_jax.tasks.user_rewards import UserStepReward
from grpo_jax.user_code import find as load_function
from grpo_jax.user_code import source_fingerprint

StepScores = Sequence[Sequence[float | None]]


class StepScorer(Protocol):
    version: str

    def check(self, example: Example) -> None:
        """Raises `UsageError` if examples like this one cannot be scored."""

    def score_steps(self, rollouts: Rollouts) -> StepScores:
        """Returns a score, or None, for each of `rollouts.steps`."""


class _MazeSteps:
    def __init__(self) -> None:
        self.version = source_fingerprint(maze.step_rewards)

    def check(self, example: Example) -> None:
        maze.step_rewards(example, [])

    def score_steps(self, rollouts: Rollouts) -> StepScores:
        return list(map(maze.step_rewards, rollouts.examples, rollouts.steps))


class _EnvironmentSteps:
    version = "environment"

    def check(self, example: Example) -> None:
        pass

    def score_steps(self, rollouts: Rollouts) -> StepScores:
        given = [episode.rewards if episode else [] for episode in rollouts.episodes]
        pairs = zip(given, rollouts.steps, strict=True)
        return [[*rewards, *[None] * (len(steps) - len(rewards))] for rewards, steps in pairs]


def load_step_scorer(spec: str, open_model: Callable[[str], StepScorer]) -> StepScorer:
    if spec.startswith(MODEL_PREFIX):
        return open_model(spec.removeprefix(MODEL_PREFIX))
    if spec in ("maze", "environment"):
        return _MazeSteps() if spec == "maze" else _EnvironmentSteps()
    if ":" not in spec:
        raise UsageError(
            f"process.rewards: {spec!r} is none of maze, environment, model:NAME and "
            "file.py:function."
        )
    try:
        return UserStepReward(load_function(spec))
    except UsageError as error:
        raise UsageError(f"process.rewards: {error}") from error
