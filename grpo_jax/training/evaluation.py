"""Held-out evaluation: unbiased pass@k and majority vote, overall and by slice."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from grpo_jax.engine.engine import Engine
from grpo_jax.objective import theory
from grpo_jax.records.batch import Batch
from grpo_jax.rollout.collect import Collector
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.scorer import Scorer
from grpo_jax.training.config import EvalConfig

ROLLOUTS_AT_ONCE = 8192  # bounds the host's memory


def evaluate(
    collector: Collector,
    engine: Engine,
    examples: Sequence[Example],
    config: EvalConfig,
    stream: int,
    step: int,
    between_parts: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Scores every example, and returns a line of the evaluation log.

    The random numbers depend on the seed and not on the step, so that checkpoints and variants
    are compared on the same draws.
    """
    scores: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    slices: list[str] = []
    mixed = examples[0].task != examples[-1].task  # a mix lists its tasks one after another
    between_parts()
    for batch in sample_all(collector, engine, examples, config, stream, step):
        between_parts()
        slices += batch.prompts.slice_names(mixed=mixed).tolist()
        for name, values in _by_prompt(batch, config).items():
            scores[name].append(values)
    table = {name: np.concatenate(values) for name, values in scores.items()}

    def means(rows: np.ndarray) -> dict[str, Any]:
        return {"count": int(rows.sum())} | {name: _mean(v[rows]) for name, v in table.items()}

    names = np.array(slices, object)
    return {
        "step": step,
        **means(np.ones(len(names), bool)),
        "samples": config.samples,
        "slices": {name: means(names == name) for name in sorted(set(slices)) if name},
    }


def sample_all(
    collector: Collector,
    engine: Engine,
    examples: Sequence[Example],
    config: EvalConfig,
    stream: int,
    step: int,
    at_once: int = ROLLOUTS_AT_ONCE,
    scorer: Scorer | None = None,
) -> Iterator[Batch]:
    """Yields the examples' groups in equal parts, by default with evaluation's scorer."""
    sampling = config.sampling(collector.config.sampling)
    parts = -(-len(examples) * config.samples // at_once)
    size = -(-len(examples) // parts)
    for first in range(0, len(examples), size):
        yield collector.sample_groups(
            engine,
            collector.renderer.render(examples[first : first + size]),
            config.samples,
            sampling,
            scorer or collector.task.eval_scorer,
            key=(collector.seed, stream, first, 0),
            finished_steps=step,
        )[0]


def majority_vote(answers: Sequence[str | None], right: Sequence[bool]) -> float:
    """How often the commonest answer is right. Ties share the credit; no answer casts no vote."""
    votes: dict[str, list[bool]] = {}
    for answer, correct in zip(answers, right, strict=True):
        if answer is not None:
            votes.setdefault(answer, []).append(correct)
    most = max(map(len, votes.values()), default=0)
    winners = [sum(marks) / most for marks in votes.values() if len(marks) == most]
    return sum(winners) / len(winners) if winners else 0.0


def _by_prompt(batch: Batch, config: EvalConfig) -> dict[str, np.ndarray]:
    n, rollouts, rewards = config.samples, batch.rollouts, batch.rewards
    right = (rewards.score >= config.success).reshape(-1, n)
    table = {f"pass@{k}": theory.pass_at_k(n, right.sum(axis=1), k) for k in config.sizes()}
    rows = list(zip(rewards.answer.reshape(-1, n).tolist(), right.tolist(), strict=True))
    table["maj@1"] = table["pass@1"]
    for k in config.sizes()[1:]:
        # The mean over disjoint sets of k rollouts.
        starts = range(0, n - k + 1, k)
        votes = [[majority_vote(a[i : i + k], r[i : i + k]) for i in starts] for a, r in rows]
        table[f"maj@{k}"] = np.mean(votes, axis=1)
    unscored = np.isnan(rewards.components).all(axis=1)
    reward = np.where(unscored, np.nan, np.nansum(rewards.components * rewards.weights, 1))
    table["reward"] = reward.reshape(-1, n)
    table["completion_length"] = rollouts.output_tokens.reshape(-1, n)
    table["truncated_share"] = (rollouts.finish == "length").reshape(-1, n)
    table["unscored_share"] = unscored.reshape(-1, n)
    if rollouts.turns is not None:
        table["turns"] = rollouts.turns.reshape(-1, n)
    return table


def _mean(values: np.ndarray) -> float | None:
    values = values[~np.isnan(values)]
    return float(values.mean(dtype=np.float64)) if values.size else None
