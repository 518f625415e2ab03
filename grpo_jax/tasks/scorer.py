"""Scores completions with each reward component of their task."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from grpo_jax.tasks.config import unused_name
from grpo_jax.tasks.environment import Episode
from grpo_jax.tasks.example import Example


@dataclasses.dataclass(frozen=True)
class TrainerState:
    """The fields of TRL's `trainer_state` that a reward function can use."""

    global_step: int  # steps finished so far
    max_steps: int


@dataclasses.dataclass(frozen=True)
class Replies:
    """Completions, with the example of each.

    Attributes:
      completions: Text without the prompt or the stop token; of an episode, the model's last turn.
      completion_ids: With the stop token.
      episodes: Empty, unless some of the replies are episodes.
      steps: For a step scorer, the text of each rollout's steps.
    """

    examples: Sequence[Example]
    completions: Sequence[str]
    completion_ids: Sequence[Sequence[int]]
    state: TrainerState
    episodes: Sequence[Episode | None] = ()
    steps: Sequence[Sequence[str]] = ()

    def take(self, rows: Sequence[int]) -> "Replies":
        lists = {name: values for name, values in vars(self).items() if name != "state" and values}
        taken: dict[str, Any] = {name: [v[row] for row in rows] for name, v in lists.items()}
        return dataclasses.replace(self, **taken)

    def messages(self, row: int) -> list[dict[str, str]]:
        """All that follows a rollout's prompt, as new chat messages."""
        if self.episodes and (episode := self.episodes[row]):
            return list(map(dict, episode.messages))
        return [{"role": "assistant", "content": self.completions[row]}]


@dataclasses.dataclass
class Outcome:
    """One component's rewards for some rollouts, and what it logged."""

    values: Sequence[float | None] = ()
    metrics: list[tuple[str, float]] = dataclasses.field(default_factory=list)
    extras: dict[str, list[Any]] = dataclasses.field(default_factory=dict)


class Reward(Protocol):
    """A reward component."""

    name: str
    version: str

    def check(self, example: Example) -> None:
        """Raises `UsageError` if examples like this one cannot be scored."""

    def start(self, replies: Replies) -> Callable[[], Outcome]:
        """Begins scoring, and returns a function that waits for the outcome."""


@dataclasses.dataclass(frozen=True)
class Scores:
    """The rewards of R rollouts.

    Attributes:
      values: Raw rewards, [R, K] in the order of `Scorer.names`. NaN means unscored.
      metrics: The mean of what was passed to `log_metric`, by name.
      extras: What was passed to `log_extra`: R values by name, None where nothing was logged.
    """

    values: np.ndarray
    metrics: dict[str, float]
    extras: dict[str, list[Any]]


class Scorer:
    """The weighted reward components of one task, or of each task in a mix.

    Attributes:
      names: The K components.
      versions: A fingerprint of each component's code.
    """

    def __init__(self, rewards: Mapping[str, Sequence[tuple[Reward, float]]]) -> None:
        """Takes each task's components with their weights. Tasks share a component they repeat."""
        self.versions: dict[str, str] = {}
        self._rewards: dict[str, dict[int, Reward]] = {task: {} for task in rewards}
        columns: dict[tuple[str, str, int], int] = {}
        for task, own in self._rewards.items():
            for reward, _ in rewards[task]:
                code = reward.name, reward.version
                repeats = sum((other.name, other.version) == code for other in own.values())
                if (*code, repeats) not in columns:
                    columns[*code, repeats] = len(columns)
                    self.versions[unused_name(reward.name, self.versions)] = reward.version
                own[columns[*code, repeats]] = reward
        self.names = tuple(self.versions)
        self._tasks = {task: index for index, task in enumerate(rewards)}
        self._weights = np.zeros((len(rewards), len(self.names)), np.float32)
        for task, index in self._tasks.items():
            self._weights[index, list(self._rewards[task])] = [w for _, w in rewards[task]]

    def weights(self, examples: Sequence[Example]) -> np.ndarray:
        """Returns float32 weights, [len(examples), K], with 0 for other tasks' components."""
        return self._weights[[self._tasks[example.task] for example in examples]]

    def correctness_columns(self, examples: Sequence[Example]) -> np.ndarray:
        """Returns the column of each example's first component, which differs across a mix."""
        return np.array([next(iter(self._rewards[example.task])) for example in examples], int)

    def score(self, replies: Replies) -> Scores:
        """Scores each completion. An episode that ended in an error stays unscored."""
        examples, episodes = replies.examples, replies.episodes
        failed = {row for row, episode in enumerate(episodes) if episode and episode.error}
        pending = []
        for task in dict.fromkeys(example.task for example in examples):
            rows = [row for row, example in enumerate(examples) if example.task == task]
            if not (rows := [row for row in rows if row not in failed]):
                continue
            own = replies if len(rows) == len(examples) else replies.take(rows)
            pending += [(rows, k, r.start(own)) for k, r in self._rewards[task].items()]

        values = np.full((len(examples), len(self.names)), np.nan)
        metrics: dict[str, list[float]] = {}
        extras: dict[str, list[Any]] = {}
        for rows, column, wait in pending:
            outcome = wait()
            values[rows, column] = np.array(outcome.values, float)
            for name, value in outcome.metrics:
                metrics.setdefault(name, []).append(value)
            for name, logged in outcome.extras.items():
                extra = extras.setdefault(name, [None] * len(examples))
                for row, value in zip(rows, logged, strict=True):
                    extra[row] = value
        return Scores(values, {name: sum(v) / len(v) for name, v in metrics.items()}, extras)
