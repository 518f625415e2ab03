"""What a step's batch says about training. docs/diagnostics.md defines each figure.

These are functions of the batch alone, over every sampled group, so that an audit can replay them.
"""

import itertools
from typing import Any

import numpy as np

from grpo_jax.records.batch import Batch

# Groups with no rollout right, then fifths of the pass rate, then groups with every rollout right.
PASS_RATE_BINS = ("0%", "≤20%", "≤40%", "≤60%", "≤80%", "<100%", "100%")
_SLICE_DECIMALS = 4  # keeps a line of the log short

# Every mean is a sum [B] over a count [B], so that any set of groups can be pooled.
_Ratios = dict[str, tuple[np.ndarray, np.ndarray]]


def batch_statistics(batch: Batch, success: float, *, mixed: bool = False) -> dict[str, Any]:
    """Returns plain numbers, with None where one is undefined.

    Args:
      batch: Shaped, judged and credited.
      success: A rollout is right when its raw correctness component is at least this.
      mixed: Whether the run mixes tasks, whose names then start those of the slices.
    """
    groups = _Groups(batch)
    score = batch.score
    right, graded = score >= success, ~np.isnan(score)
    by_slice = _outcomes(batch, groups, right, graded)
    ratios = by_slice | _rewards(batch, groups) | _of_methods(batch, groups)
    table = np.array(list(ratios.values()), np.float64)  # [figure, sum or count, B]
    line: dict[str, Any] = dict(zip(ratios, _divide(table.sum(axis=-1)), strict=True))

    accepted = int(batch.accepted.sum())
    line["groups_accepted"], line["groups_discarded"] = accepted, len(batch.outcome) - accepted
    line["rounds"] = int(batch.round.max()) + 1
    line |= _prompt_rewards(*ratios["reward"])
    line |= _advantage_mass(batch, groups, *ratios["pass_rate"])
    if batch.rescored is not None:
        line["judge_variance_share"] = _judge_variance_share(batch, batch.rescored, groups)
    if batch.values is not None:
        line["value_explained"] = _explained_variance(batch, batch.values)
    line["slices"] = _slices(batch.slice_names(mixed=mixed), list(by_slice), table[: len(by_slice)])
    return line


def pass_rate_bins(solved: np.ndarray, tried: np.ndarray) -> np.ndarray:
    """Indices into PASS_RATE_BINS."""
    return np.ceil((len(PASS_RATE_BINS) - 2) * solved / tried).astype(int) + (solved == tried)


class _Groups:
    """Reduces values [R] to [B]."""

    def __init__(self, batch: Batch) -> None:
        self.size = np.bincount(batch.group)
        self._ends = np.cumsum(self.size)
        self._starts = self._ends - self.size

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self._starts, dtype=np.float64)

    def mean(self, values: np.ndarray, where: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.sum(np.where(where, values, 0)), self.sum(where)

    def distinct(self, values: np.ndarray) -> np.ndarray:
        """How many different values each group has, None aside."""
        items, bounds = values.tolist(), itertools.pairwise([0, *self._ends.tolist()])
        return np.array([len(set(items[start:end]) - {None}) for start, end in bounds])


def _outcomes(batch: Batch, groups: _Groups, right: np.ndarray, graded: np.ndarray) -> _Ratios:
    """The figures that are also given by slice."""
    size, each = groups.size, np.ones_like(groups.size)
    length = batch.output_tokens
    solved, tried, tokens = groups.sum(right), groups.sum(graded), groups.sum(length)
    truncated, answered = batch.finish == "length", np.not_equal(batch.answer, np.array(None))
    return {
        "reward": groups.mean(batch.reward, ~np.isnan(batch.reward)),
        "informative_share": (batch.varies(batch.reward), each),
        "all_failed_share": ((solved == 0) & (tried > 0), each),
        "all_solved_share": ((solved == tried) & (tried > 0), each),
        "pass_rate": (solved, tried),
        "completion_length": (tokens, size),
        "length_right": groups.mean(length, right),
        "length_wrong": groups.mean(length, graded & ~right),
        "entropy": (groups.sum(batch.entropy * length), tokens),
        "truncated_share": (groups.sum(truncated), size),
        "invalid_share": (groups.sum(~truncated & ~answered), size),
        "duplicate_share": (size - groups.distinct(batch.text), size),
        "answer_diversity": (groups.distinct(batch.answer), groups.sum(answered)),
    }


def _rewards(batch: Batch, groups: _Groups) -> _Ratios:
    """The `shaped/` components and `shaping` add up to `reward`."""
    scored, given = ~np.isnan(batch.reward), ~np.isnan(batch.rewards)
    weighted = np.where(given, batch.rewards * batch.weights[batch.group], 0)
    ratios = {"unscored_share": (groups.sum(~scored), groups.size)}
    for k, name in enumerate(batch.components):
        ratios[f"reward/{name}"] = groups.mean(batch.rewards[:, k], given[:, k])
        ratios[f"shaped/{name}"] = groups.mean(weighted[:, k], scored)
    return ratios | {"shaping": groups.mean(batch.reward - weighted.sum(axis=1), scored)}


def _of_methods(batch: Batch, groups: _Groups) -> _Ratios:
    ratios: _Ratios = {}
    if batch.turns is not None and batch.malformed is not None:
        ratios["turns"] = groups.sum(batch.turns), groups.size
        ratios["malformed_share"] = groups.sum(batch.malformed), groups.sum(batch.turns)
        ratios["error_share"] = groups.sum(batch.finish == "error"), groups.size
        ratios["observed_tokens"] = groups.sum(batch.length - batch.output_tokens), groups.size
    if batch.step_rewards is not None:
        scored = batch.sampled & ~np.isnan(batch.step_rewards)
        total = np.where(scored, batch.step_rewards, 0).sum(axis=1)
        ratios["step_reward"] = groups.sum(total), groups.sum(scored.sum(axis=1))
    return ratios


def _explained_variance(batch: Batch, values: np.ndarray) -> float | None:
    """How much of the returns' variance the critic foresaw."""
    known = batch.mask & (batch.accepted[batch.group] & ~np.isnan(batch.reward))[:, None]
    if batch.returns is None or not known.any():
        return None
    returns = batch.returns[known].astype(np.float64)
    return float(1 - np.var(returns - values[known]) / np.var(returns)) if np.ptp(returns) else None


def _prompt_rewards(total: np.ndarray, count: np.ndarray) -> dict[str, float | None]:
    means = total[count > 0] / count[count > 0]
    return {
        f"prompt_reward_{name}": float(getattr(means, name)()) if means.size else None
        for name in ("std", "min", "max")
    }


def _advantage_mass(
    batch: Batch, groups: _Groups, solved: np.ndarray, tried: np.ndarray
) -> dict[str, list[Any]]:
    """Each group adds its mean |advantage| to the bin of its pass rate."""
    size = np.abs(batch.advantage)
    if size.ndim == 2:
        size = (size * batch.mask).sum(axis=1) / np.maximum(batch.mask.sum(axis=1), 1)
    mass = groups.sum(size * batch.mask.any(axis=1)) / groups.size
    known, count = tried > 0, len(PASS_RATE_BINS)
    bins = pass_rate_bins(solved[known], tried[known])
    return {
        "advantage_mass": np.bincount(bins, mass[known], count).tolist(),
        "pass_rate_groups": np.bincount(bins, minlength=count).tolist(),
    }


def _judge_variance_share(batch: Batch, rescored: np.ndarray, groups: _Groups) -> float | None:
    """With independent noise, the difference of two scorings has twice the noise's variance."""
    both = ~np.isnan(batch.rewards) & ~np.isnan(rescored)
    scored, weights = both.any(axis=1), batch.weights[batch.group].astype(np.float64)
    first, second = (np.where(both, r * weights, 0).sum(axis=1) for r in (batch.rewards, rescored))

    def within(values: np.ndarray) -> float:
        total, count = groups.mean(values, scored)
        return float(np.square(values - (total / np.maximum(count, 1))[batch.group])[scored].sum())

    if not any(batch.varies(np.where(scored, values, np.nan)).any() for values in (first, second)):
        return None
    return within(first - second) / (within(first) + within(second))


def _slices(names: np.ndarray, figures: list[str], table: np.ndarray) -> dict[str, Any]:
    members: dict[str, list[int]] = {}
    for group, name in enumerate(names.tolist()):
        if name:
            members.setdefault(name, []).append(group)
    slices = {}
    for name, rows in sorted(members.items()):
        means = _divide(table[..., rows].sum(axis=-1), _SLICE_DECIMALS)
        slices[name] = {"count": len(rows)} | dict(zip(figures, means, strict=True))
    return slices


def _divide(pairs: np.ndarray, decimals: int | None = None) -> list[float | None]:
    means = pairs[:, 0] / np.maximum(pairs[:, 1], 1)
    means = means if decimals is None else means.round(decimals)
    return [
        mean if n else None for mean, n in zip(means.tolist(), pairs[:, 1].tolist(), strict=True)
    ]
