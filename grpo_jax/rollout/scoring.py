"""Scores a batch's rollouts. Each host scores its share of the groups, and all get every score."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo_jax import hosts
from grpo_jax.records.batch import Rewards, objects
from grpo_jax.rollout.steps import Steps
from grpo_jax.tasks.process import StepScorer
from grpo_jax.tasks.scorer import Replies, Scorer
from grpo_jax.tasks.task import Task


def score(
    task: Task, scorer: Scorer, replies: Replies, size: int, *, twice: bool
) -> tuple[Rewards, dict[str, float]]:
    """Returns the rewards of groups of `size` rollouts, and what reward functions logged."""

    def own_share() -> dict[str, Any]:
        own = replies.take(_own_rows(replies, size))
        scores, *again = (scorer.score(own) for _ in range(1 + twice))
        columns, answers = dict(scores.extras), list(own.completions)
        if any(errors := [episode and episode.error for episode in own.episodes]):
            columns["error"] = errors
        for row, episode in enumerate(own.episodes):
            if episode and not task.stages[own.examples[row].task].tools:
                answers[row] = " ".join(episode.actions)  # the answer is all that was done
        extras = [
            json.dumps(dict(zip(columns, values, strict=True)), default=str)
            for values in zip(*columns.values(), strict=True)
        ]
        return {
            "rewards": scores.values.tolist(),
            "rescored": again[0].values.tolist() if again else [],
            "extra": extras or [None] * len(scores.values),
            "answer": list(map(task.vote_key, own.examples, answers)),
            "metrics": scores.metrics,
        }

    shares = hosts.from_all(own_share)

    def joined(name: str) -> list[Any]:
        return [item for share in shares for item in share[name]]

    asked = replies.examples[::size]
    rewards = Rewards(
        components=np.array(joined("rewards"), np.float32),
        weights=scorer.weights(asked).repeat(size, axis=0),
        correctness=scorer.correctness_columns(asked).repeat(size),
        answer=objects(joined("answer")),
        extra=objects(joined("extra")),
        rescored=np.array(joined("rescored"), np.float32) if twice else None,
    )
    logged = [share["metrics"] for share in shares]
    return rewards, {
        name: float(np.mean([part[name] for part in logged if name in part]))
        for name in dict.fromkeys(joined("metrics"))
    }


def score_steps(
    scorer: StepScorer,
    steps: Steps,
    replies: Replies,
    turn_ends: Sequence[list[int]],
    size: int,
    real: np.ndarray,
) -> np.ndarray:
    """Returns `Rewards.step_rewards`. An episode's steps are its turns."""
    episodes = replies.episodes or [None] * len(real)

    def own_share() -> list[tuple[int, list[int], list[float | None]]]:
        split = {
            row: (turn_ends[row], episode.actions)
            if (episode := episodes[row])
            else steps.split(replies.completion_ids[row])
            for row in _own_rows(replies, size)
            if not ((episode := episodes[row]) and episode.error)
        }
        own = dataclasses.replace(replies.take(list(split)), steps=[t for _, t in split.values()])
        scores = scorer.score_steps(own) if split else []
        return [(row, split[row][0], list(s)) for row, s in zip(split, scores, strict=True)]

    rewards = np.where(real, np.nan, 0).astype(np.float32)
    for share in hosts.from_all(own_share):
        for row, lasts, scores in share:
            rewards[row, lasts] = np.array(scores, float)
    return rewards


def _own_rows(replies: Replies, size: int) -> range:
    own = hosts.share(len(replies.examples) // size)
    return range(own.start * size, own.stop * size)
