"""Closed forms, and each estimator's expected gradient by enumerating every possible group."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from grpo_jax import group_advantages, objective, policy_loss
from grpo_jax.objective import theory

POLICY = np.array([0.1, 0.15, 0.3, 0.45])  # the first two actions pass
P = 0.25
GRAD_P = POLICY * ((np.arange(4) < 2) - P)


@jax.jit
def expected_gradient_of(logits, actions, advantages, chances):
    def objective_value(logits):
        logp = jax.nn.log_softmax(logits)[actions][..., None]
        losses = jax.vmap(lambda x, a: policy_loss(x, x, a, x < 0)[0])(logp, advantages)
        return -(chances * losses).sum()

    return jax.grad(objective_value)(logits)


def assert_weight(estimator, n, weight, atol=1e-12):
    """Checks that the gradient of the loss, averaged over all 4ⁿ groups, is −weight·∇p."""
    actions = np.array(list(itertools.product(range(4), repeat=n)))
    with jax.enable_x64():
        advantages = estimator(actions < 2)
        grad = expected_gradient_of(np.log(POLICY), actions, advantages, POLICY[actions].prod(-1))
    assert_allclose(grad, weight * GRAD_P, atol=atol, rtol=0)


def estimator(normalization, baseline="mean", ddof=0):
    return lambda rewards: group_advantages(rewards, normalization, baseline, ddof, 0.0)


def maxrl_weight(order):
    return (1 - (1 - P) ** order) / P


def grpo_weight(n):
    chances = [math.comb(n, c) * P**c * (1 - P) ** (n - c) for c in range(n + 1)]
    spread = sum(chance * math.sqrt(c * (n - c)) / n for c, chance in enumerate(chances))
    return spread / (P * (1 - P))


@pytest.mark.parametrize("n", [2, 4])
@pytest.mark.parametrize(
    ("normalization", "baseline", "ddof", "weight", "at_four"),
    [
        ("mean", "none", 0, maxrl_weight, 2.734375),
        ("mean", "mean", 0, lambda n: maxrl_weight(n - 1), 2.3125),
        ("none", "mean", 0, lambda n: (n - 1) / n, 0.75),
        ("none", "leave_one_out", 0, lambda n: 1, 1),
        ("none", "none", 0, lambda n: 1, 1),
        ("std", "mean", 0, grpo_weight, 1.645032),
        ("std", "mean", 1, lambda n: grpo_weight(n) * math.sqrt((n - 1) / n), 1.424639),
    ],
)
def test_expected_gradients(normalization, baseline, ddof, weight, at_four, n):
    assert weight(4) == pytest.approx(at_four, abs=1e-6)
    assert_weight(estimator(normalization, baseline, ddof), n, weight(n))
    closed_form = theory.expected_weight(P, n, normalization, baseline=baseline, ddof=ddof)
    assert closed_form == pytest.approx(weight(n), abs=1e-12)


def test_a_constant_baseline_keeps_the_order_of_maxrl():
    assert_weight(lambda rewards: estimator("mean", "none")(rewards) - 1, 4, 2.734375)


@pytest.mark.parametrize("k", [1, 2, 3, 4])
def test_pass_at_k_without_a_baseline_is_unbiased(k):
    unbiased = functools.partial(objective.pass_at_k_advantages, k=k, baseline="none")
    assert_weight(unbiased, 4, (1 - P) ** (k - 1))


def test_pass_at_k_with_its_baseline_is_biased_upwards():
    # u = (4 − c)/3, and the weight is E[u·m(1 − m)]·(4/3) / (p(1 − p)) = 5/6, against 3/4.
    assert_weight(functools.partial(objective.pass_at_k_advantages, k=2), 4, 5 / 6)


def test_best_of_group_climbs_pass_at_n():
    assert_weight(objective.best_of_group_advantages, 4, (1 - P) ** 3)


def test_equal_lengths_make_the_length_weighted_baseline_the_mean():
    assert_weight(lambda r: objective.length_weighted_advantages(r, np.ones(r.shape)), 4, 0.75)


@pytest.mark.parametrize(
    ("normalization", "success", "failure", "mass"),
    [("none", 15 / 16, -1 / 16, 0.12), ("std", 15**0.5, -(15**-0.5), 0.48), ("mean", 15, -1, 1.88)],
)
def test_one_success_in_sixteen(normalization, success, failure, mass):
    assert theory.success_advantage(1 / 16, normalization) == pytest.approx(success)
    assert theory.failure_advantage(1 / 16, normalization) == pytest.approx(failure)
    total = theory.advantage_mass(1 / 16, 16, normalization)
    assert total == pytest.approx(success - 15 * failure)
    assert round(total / 16, 2) == mass
    for form in (theory.success_advantage, theory.failure_advantage):
        assert form([0, 1], normalization).tolist() == [0, 0]


@pytest.mark.parametrize(("normalization", "limit"), [("none", 1), ("std", 2.5), ("mean", 5)])
def test_large_groups_approach_the_limiting_weight(normalization, limit):
    assert theory.limiting_weight(0.2, normalization) == pytest.approx(limit)
    assert theory.expected_weight(0.2, 4096, normalization) == pytest.approx(limit, rel=1e-3)


def test_finite_groups_have_finite_weight_at_the_ends():
    assert_allclose(theory.expected_weight([0, 1], 5, "mean"), [4, 1])
    assert_allclose(theory.expected_weight([0, 1], 5, "std"), [2, 2])


def test_hard_prompts_mostly_give_flat_groups():
    assert round(theory.flat_probability(0.02, 16), 2) == 0.72
    assert_allclose(theory.flat_probability([0, 0.5, 1], 3), [1, 0.25, 1])


def test_pass_at_k_is_the_unbiased_estimate():
    assert_allclose(theory.pass_at_k(4, [0, 1, 2, 3, 4], 2), [0, 0.5, 5 / 6, 1, 1])
    assert theory.pass_at_k(5000, 1, 1000) == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("p", "share", "size"),
    [(0.5, 0.5, 2), (0.5, 0.75, 3), (0.02, 0.5, 35), ([0, 0.5], 0.45, 5), (1e-6, 0.5, 693147)],
)
def test_the_smallest_informative_group(p, share, size):
    assert theory.smallest_group(p, share) == size


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("p", lambda: theory.flat_probability(1.5, 4)),
        ("group_size", lambda: theory.expected_weight(0.5, 0)),
        ("normalization", lambda: theory.success_advantage(0.5, "batch_std")),
        ("k", lambda: theory.pass_at_k(4, 1, 5)),
        ("successes", lambda: theory.pass_at_k(4, 5, 1)),
        ("informative_share", lambda: theory.smallest_group([0, 0.5], 0.5)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=f"^{name}:"):
        call()
