"""Token-level credit against hand calculations."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from grpo_jax import objective

NAN = np.nan
MASK = np.array([1, 0, 1, 1, 0], bool)


def test_the_reward_lands_on_the_last_trained_token():
    mask = np.stack([MASK, MASK, np.zeros(5, bool)])
    rewards = objective.terminal_rewards(np.array([2, NAN, 3]), mask)
    assert_array_equal(rewards, [[0, 0, 0, 2, 0], [0] * 5, [0] * 5])


def test_masked_tokens_are_not_discounted():
    returns = objective.discounted_returns(np.array([1, NAN, 0, 4, np.inf]), MASK, gamma=0.5)
    assert_array_equal(returns, [2, 0, 2, 4, 0])


def test_gae_runs_from_one_step_errors_to_full_returns():
    rewards, values = np.array([0, NAN, 0, 1, NAN]), np.array([0.5, NAN, 0.25, 0.75, np.inf])
    one_step, _ = objective.gae(rewards, values, MASK, lam=0.0)
    assert_array_equal(one_step, [-0.25, 0, 0.5, 0.25, 0])
    full, targets = objective.gae(rewards, values, MASK, lam=1.0)
    assert_array_equal(full, [0.5, 0, 0.75, 0.25, 0])
    assert_array_equal(targets, MASK)


def test_process_supervision_sums_the_standardised_steps_ahead():
    steps = np.array([[NAN, 1, NAN, 1], [1, NAN, 0, 99]])
    mask = np.array([[1, 1, 1, 1], [1, 1, 1, 0]])
    expected = np.array([[2, 2, 1, 1], [-2, -3, -3, 0]]) / np.sqrt(3)
    batch = objective.process_advantages(np.stack([steps, steps * 0 + 0.7]), np.stack([mask] * 2))
    assert_allclose(batch[0], expected, rtol=1e-5)
    assert_array_equal(batch[1], 0)


def test_whitening_equal_single_or_no_tokens_gives_zeros():
    for mask in (MASK, np.arange(5) == 0, np.zeros(5, bool)):
        assert_array_equal(objective.whiten_tokens(np.full(5, 0.7), mask), 0)
