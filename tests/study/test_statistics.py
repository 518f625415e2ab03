"""Intervals and verdicts, against SciPy's tests and against simulations with a known truth."""

import numpy as np
import pytest
from scipy import stats

from grpo_jax.records.run import RunDirectory
from grpo_jax.study.comparison import RATE, compare
from grpo_jax.study.runs import Run
from grpo_jax.study.statistics import estimate, paired_difference

NOWHERE = RunDirectory("unused")


def test_interval_by_hand():
    found = estimate([1.0, 2.0, np.nan, 3.0])  # s = 1, and t(0.975, 2) = 4.3027
    assert (found.mean, found.seeds) == (2.0, 3)
    assert found.margin == pytest.approx(4.3027 / 3**0.5, abs=1e-4)


def test_one_seed_has_no_interval_and_no_verdict():
    assert estimate([0.5]).bounds == (None, None)
    assert estimate([np.nan]) is estimate([]) is None
    difference = paired_difference([0.9], family=1, resolution=0.01)
    assert (difference.verdict, difference.p_value) == ("inconclusive", None)


def test_intervals_cover_the_truth_95_times_in_100():
    found = map(estimate, np.random.default_rng(0).normal(size=(5000, 3)))
    assert np.mean([abs(e.mean) <= e.margin for e in found]) == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("family", [1, 4])
def test_paired_difference_matches_scipy(family):
    ours, theirs = [0.31, 0.52, 0.44, 0.29, 0.61], [0.25, 0.50, 0.37, 0.26, 0.52]
    expected = stats.ttest_rel(ours, theirs)
    found = paired_difference(np.subtract(ours, theirs), family=family, resolution=0.01)
    assert found.p_value == pytest.approx(family * expected.pvalue)
    assert found.bounds == pytest.approx(tuple(expected.confidence_interval(1 - 0.05 / family)))
    assert found.verdict == ("better" if family == 1 else "inconclusive")


@pytest.mark.parametrize(
    ("differences", "verdict"),
    [
        ([0.0, 0.0, 0.0], "inconclusive"),
        ([0.3 - 0.2, 0.2 - 0.1, 0.1], "inconclusive"),  # one prompt in ten, equal but for rounding
        ([-1.0, -1.0, -1.0], "worse"),
    ],
)
def test_equal_differences_are_not_certain(differences, verdict):
    assert paired_difference(differences, family=1, resolution=0.1).verdict == verdict


def simulated_verdicts(rng, effects, *, seeds, prompts=128, rates=1):
    """Seeds differ by much more than variants do, and scores count solved prompts."""
    luck, runs = rng.normal(0, 0.08, seeds), []
    for method, effect in enumerate(effects):
        for rate in range(rates):
            truth = np.clip(0.4 + effect + luck + rng.normal(0, 0.02, seeds), 0, 1)
            for seed, scores in enumerate(rng.binomial(prompts, truth, (2, seeds)).T / prompts):
                test, validation = (
                    [{"step": 1, "count": prompts, "pass@1": s}] for s in scores.tolist()
                )
                run = Run(NOWHERE, "", {"method": method, RATE: rate}, seed, "finished")
                run.summary, run.evaluations, run.validations = (
                    {"selected_step": 1},
                    test,
                    validation,
                )
                runs.append(run)
    return [variant.difference.verdict for variant in compare(runs, True).variants[1:]]


@pytest.mark.parametrize(
    ("variants", "options"),
    [
        (3, {"seeds": 3}),
        (6, {"seeds": 5}),
        (2, {"seeds": 2, "prompts": 8}),  # many ties
        (2, {"seeds": 3, "rates": 3}),
    ],
)
def test_no_true_difference_gives_a_verdict_in_at_most_one_sweep_in_twenty(variants, options):
    rng, sweeps = np.random.default_rng(1), 2000
    verdicts = [simulated_verdicts(rng, [0] * variants, **options) for _ in range(sweeps)]
    share = np.mean([set(sweep) != {"inconclusive"} for sweep in verdicts])
    print(f"false verdicts: {share:.1%}")
    assert share <= 0.05 + 2 * (0.05 * 0.95 / sweeps) ** 0.5


def test_planted_differences_are_found():
    rng = np.random.default_rng(2)
    verdicts = np.array([simulated_verdicts(rng, [0, 0.2, -0.2, 0], seeds=5) for _ in range(500)])
    found = np.mean(verdicts == ["better", "worse", "inconclusive"], axis=0)
    print(f"right verdicts: {found}")
    assert found.min() > 0.9
