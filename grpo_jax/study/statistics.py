"""Student's t intervals over seeds, and paired comparisons with a family-wise error rate."""

import dataclasses
import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from scipy import special  # scipy.stats takes several times as long to import

ALPHA = 0.05
Verdict = Literal["better", "worse", "inconclusive"]


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A mean over seeds. With one seed, the interval's `margin` is None."""

    mean: float
    margin: float | None
    seeds: int

    @property
    def bounds(self) -> tuple[float, float] | tuple[None, None]:
        if self.margin is None:
            return None, None
        return self.mean - self.margin, self.mean + self.margin


@dataclasses.dataclass(frozen=True)
class Difference(Estimate):
    """A mean paired difference. Its interval and p-value are corrected for its family."""

    p_value: float | None

    @property
    def verdict(self) -> Verdict:
        if self.margin is not None and abs(self.mean) > self.margin:  # never so for a NaN
            return "better" if self.mean > 0 else "worse"
        return "inconclusive"


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means over the first axis, leaving out NaN, and their standard errors: NaN for one value."""
    count = np.sum(~np.isnan(values), axis=0)
    with np.errstate(all="ignore"):
        mean = np.nansum(values, axis=0) / count
        variance = np.nansum((values - mean) ** 2, axis=0) / (count - 1)
        return mean, np.where(count > 1, np.sqrt(variance / count), np.nan)


def estimate(values: ArrayLike) -> Estimate | None:
    """The mean of one value per seed, or None if all are missing."""
    array = np.asarray(values, float)
    if not (count := int(np.sum(~np.isnan(array)))):
        return None
    mean, error = mean_and_error(array)
    margin = special.stdtrit(count - 1, 1 - ALPHA / 2) * error
    return Estimate(float(mean), float(margin) if count > 1 else None, count)


def paired_difference(differences: ArrayLike, *, family: int, resolution: float) -> Difference:
    """A two-sided paired t-test with Bonferroni's correction.

    Holm's correction has no matching intervals; with this one, a verdict is inconclusive exactly
    when its interval holds zero.

    Args:
      differences: Variant minus baseline, for each seed that both have.
      family: How many comparisons share the 5% chance of a false verdict.
      resolution: Stands in for the standard deviation when all the differences are equal. Scores
        on few prompts tie by chance, and a spread of zero would make any difference certain.
    """
    array = np.asarray(differences, float)
    count, mean = len(array), float(array.mean())
    if count == 1:
        return Difference(mean, None, 1, None)
    spread = float(array.std(ddof=1))
    error = (spread if spread > 1e-9 * resolution else resolution) / math.sqrt(count)
    margin = special.stdtrit(count - 1, 1 - ALPHA / family / 2) * error
    p_value = 2 * special.stdtr(count - 1, -abs(mean) / error)
    return Difference(mean, float(margin), count, min(1.0, family * float(p_value)))
