"""Gives every variant the same search for a learning rate, then runs it on fresh seeds."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from experiments.figures.harness.session import Session


class Trial(NamedTuple):
    variant: str
    rate: float
    seed: int


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Attributes:
    search_seeds: Choose the rate, and are never reported.
    shared_rate: Gives all variants the rate with the best mean score. This is for claims about a
      side effect, such as entropy, that unequal rates would change by themselves.
    """

    rates: tuple[float, ...]
    search_seeds: tuple[int, ...] = (100,)
    seeds: tuple[int, ...] = (0, 1, 2, 3, 4)
    shared_rate: bool = False

    def __post_init__(self) -> None:
        if set(self.seeds) & set(self.search_seeds):
            raise ValueError("search_seeds: must differ from the reported seeds")


def tuned(
    session: Session,
    protocol: Protocol,
    variants: Sequence[str],
    train: Callable[[str, list[Trial]], Sequence[Any]],
    score: Callable[[Any], float],
) -> list[dict[str, Any]]:
    """Returns, for each reported seed, every variant's result at its chosen rate.

    Args:
      train: Takes the stage, "search" or "report", and returns a result for each trial.
      score: What the search maximises.
    """
    rates, search_seeds, seeds = protocol.rates, protocol.search_seeds, protocol.seeds
    if session.smoke:
        rates, search_seeds, seeds = rates[:1], search_seeds[:1], seeds[:2]

    trials = [Trial(v, rate, seed) for v in variants for rate in rates for seed in search_seeds]
    scores = np.reshape(
        [score(r) for r in train("search", trials)], (len(variants), len(rates), -1)
    )
    scores = scores.mean(axis=-1)
    judged = np.broadcast_to(scores.mean(axis=0), scores.shape) if protocol.shared_rate else scores
    chosen = {v: rates[best] for v, best in zip(variants, judged.argmax(axis=1), strict=True)}
    rows = [
        {"variant": variant}
        | {f"score at {rate:g}": float(value) for rate, value in zip(rates, row, strict=True)}
        | {"chosen": chosen[variant], "at an end": chosen[variant] in (min(rates), max(rates))}
        for variant, row in zip(variants, scores, strict=True)
    ]
    session.table("learning_rates", rows)

    trials = [Trial(variant, chosen[variant], seed) for variant in variants for seed in seeds]
    results = dict(zip(trials, train("report", trials), strict=True))
    return [{v: results[Trial(v, chosen[v], seed)] for v in variants} for seed in seeds]
