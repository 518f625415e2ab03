"""Closed forms for pass/fail rewards, where p is a prompt's pass rate and n the group size.

These are for plots, plans and tests. They run on the host in NumPy float64, take numbers or
arrays, and leave out `eps` and `min_std`.
"""

import math
import numbers

import numpy as np
from numpy.typing import ArrayLike, NDArray

from grpo_jax.objective._arrays import check_choice
from grpo_jax.objective.advantages import BASELINES

__all__ = [
    "advantage_mass",
    "expected_weight",
    "failure_advantage",
    "flat_probability",
    "limiting_weight",
    "pass_at_k",
    "smallest_group",
    "success_advantage",
]

Floats = NDArray[np.float64]


def success_advantage(p: ArrayLike, normalization: str = "std") -> Floats:
    """Returns a success's advantage in a group whose mean reward is p, and 0 if it is flat.

    That is 1 − p (`none`), √((1 − p)/p) (`std`) or (1 − p)/p (`mean`).
    """
    p = _probability("p", p)
    return _quotient(np.where(p > 0, 1 - p, 0.0), _divisor(p, normalization))


def failure_advantage(p: ArrayLike, normalization: str = "std") -> Floats:
    """Returns −p (`none`), −√(p/(1 − p)) (`std`) or −1 (`mean`), and 0 in a flat group."""
    p = _probability("p", p)
    return _quotient(np.where(p < 1, -p, 0.0), _divisor(p, normalization))


def advantage_mass(p: ArrayLike, group_size: int = 1, normalization: str = "std") -> Floats:
    """Returns Σ|A| over a group whose mean reward is p.

    That is 2np(1 − p) (`none`), 2n√(p(1 − p)) (`std`) or 2n(1 − p) (`mean`), and 0 if flat.
    """
    p = _probability("p", p)
    return 2 * _size(group_size) * p * success_advantage(p, normalization)


def flat_probability(p: ArrayLike, group_size: int) -> Floats:
    """Returns pⁿ + (1 − p)ⁿ: the chance that a group is all passes or all failures."""
    p, n = _probability("p", p), _size(group_size)
    return p**n + (1 - p) ** n


def limiting_weight(p: ArrayLike, normalization: str = "std") -> Floats:
    """Returns `expected_weight` as n grows: 1, 1/√(p(1 − p)) or 1/p (arXiv:2602.02710)."""
    with np.errstate(divide="ignore"):
        return 1 / _divisor(_probability("p", p), normalization)


def expected_weight(
    p: ArrayLike,
    group_size: int,
    normalization: str = "std",
    *,
    baseline: str = "mean",
    ddof: int = 0,
) -> Floats:
    """Returns w(p), where E[(1/n)·Σ Aᵢ∇log π(yᵢ)] = w(p)·∇p, with A from `group_advantages`.

    w is the expected difference between a rollout's advantage if it passes and if it fails,
    over its n − 1 siblings. With the mean as baseline it is (n − 1)/n for `none` and
    (1 − (1 − p)ⁿ⁻¹)/p for `mean`: the order n − 1 weight of MaxRL (arXiv:2602.02710). With no
    baseline, `mean` has order n.
    """
    check_choice("baseline", baseline, BASELINES)
    check_choice("ddof", ddof, (0, 1))
    p, n = _probability("p", p), _size(group_size)
    mean = np.arange(n + 1) / n
    divisor = _divisor(mean, normalization)
    if normalization == "std":
        divisor = divisor * math.sqrt(n / max(n - ddof, 1))
    centre = np.zeros_like(mean) if baseline == "none" else mean
    scale = n / max(n - 1, 1) if baseline == "leave_one_out" else 1.0
    passed, failed = _quotient(1 - centre, divisor), _quotient(-centre, divisor)
    return scale * (_binomial(n - 1, p) @ (passed[1:] - failed[:-1]))


def pass_at_k(samples: ArrayLike, successes: ArrayLike, k: int) -> Floats:
    """Returns 1 − C(n − c, k)/C(n, k), the unbiased estimate from c successes in n samples."""
    n, c = np.broadcast_arrays(np.asarray(samples, float), np.asarray(successes, float))
    if np.any(n < _size(k, "k")):
        raise ValueError(f"k: expected at most the {n.min():g} samples, got {k}")
    if not np.all((c >= 0) & (c <= n) & (c == np.floor(c))):
        raise ValueError("successes: expected whole numbers from 0 to samples")
    draw = np.arange(k)
    return 1 - np.prod(np.maximum((n - c)[..., None] - draw, 0) / (n[..., None] - draw), axis=-1)


def smallest_group(p: ArrayLike, informative_share: float) -> int:
    """Returns the least n at which that share of groups is expected not to be flat.

    `p` is one pass rate, or those of a set of prompts drawn equally often.
    """
    p = _probability("p", p)
    reachable = float(np.mean((p > 0) & (p < 1))) if p.size else 0.0
    if not 0 < informative_share < reachable:
        raise ValueError(
            f"informative_share: expected above 0 and below {reachable:g}, the share of prompts "
            f"that can both pass and fail; got {informative_share}"
        )

    def enough(n: int) -> bool:
        with np.errstate(divide="ignore"):
            some_pass = -np.expm1(n * np.log1p(-p))  # exact where 1 − p would round to 1
        return bool(np.mean(some_pass - p ** float(n)) >= informative_share * (1 - 1e-12))

    low, high = 1, 2
    while not enough(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


def _probability(name: str, value: ArrayLike) -> Floats:
    array = np.asarray(value, np.float64)
    if not np.all((array >= 0) & (array <= 1)):
        raise ValueError(f"{name}: expected values from 0 to 1, got {array}")
    return array


def _size(value: int, name: str = "group_size") -> int:
    if not isinstance(value, numbers.Integral) or value < 1:
        raise ValueError(f"{name}: expected a whole number from 1, got {value!r}")
    return int(value)


def _divisor(mean: Floats, normalization: str) -> Floats:
    check_choice("normalization", normalization, ("none", "std", "mean"))
    if normalization == "std":
        return np.sqrt(mean * (1 - mean))
    return mean if normalization == "mean" else np.ones_like(mean)


def _quotient(numerator: Floats, divisor: Floats) -> Floats:
    return np.where(divisor > 0, numerator, 0.0) / np.where(divisor > 0, divisor, 1.0)


def _binomial(trials: int, p: Floats) -> Floats:
    """Returns the chance of 0 … trials successes, on a new last axis."""
    count = np.arange(trials + 1)
    log_factorial = np.array([math.lgamma(i + 1) for i in count])
    with np.errstate(divide="ignore", invalid="ignore"):
        passes = np.where(count > 0, count * np.log(p)[..., None], 0.0)
        fails = np.where(count < trials, (trials - count) * np.log1p(-p)[..., None], 0.0)
    return np.exp(log_factorial[-1] - log_factorial - log_factorial[::-1] + passes + fails)
