"""Reward shaping against hand calculations."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from grpo_jax import objective

NAN = np.nan


def test_a_missing_component_adds_nothing_and_all_missing_stays_unscored():
    components = np.array([[1, 2], [NAN, 2], [NAN, NAN]])
    assert_array_equal(objective.combine_rewards(components, np.array([1, 0.5])), [2, 1, NAN])
    per_rollout = np.array([[2, 0], [NAN, 3], [1, 1]])
    assert_array_equal(objective.combine_rewards(components, per_rollout), [2, 6, NAN])


def test_clipping_keeps_unscored_rollouts_unscored():
    rewards = np.array([-3, 0.5, 3, NAN])
    assert_array_equal(objective.clip_rewards(rewards, 0, 1), [0, 0.5, 1, NAN])
    assert_array_equal(objective.clip_rewards(rewards, high=1), [-3, 0.5, 1, NAN])


def test_the_length_penalty_scales_with_the_mean_reward_of_scored_rollouts():
    rewards = np.array([[1, 0, NAN], [0, 0, 0], [1, 1, 1]])
    lengths = np.array([[10, 5, 1000], [1, 2, 3], [0, 0, 0]])
    penalty = objective.length_penalty(rewards, lengths, output_weight=0.5)
    assert_array_equal(penalty, [[-0.25, -0.125, 0], [0, 0, 0], [0, 0, 0]])


def test_the_overlong_penalty_ramps_over_the_buffer():
    lengths = np.array([3, 6, 8, 10, 12], np.uint8)
    assert_array_equal(objective.overlong_penalty(lengths, 10, 4, factor=2), [0, 0, -1, -2, -2])
    unbounded = objective.overlong_penalty(lengths, 10, 4, floor=False)
    assert_array_equal(unbounded, [0, 0, -0.5, -1, -1.5])
    assert_array_equal(objective.overlong_penalty(lengths, 10, 0), [0, 0, 0, 0, -1])


def test_truncated_rollouts_leave_the_mask():
    mask = objective.mask_truncated(np.array([[1, 0], [1, 1]]), np.array([False, True]))
    assert_array_equal(mask, [[1, 0], [0, 0]])


def test_kl_in_the_reward_charges_trained_tokens_only():
    old, ref, mask = np.array([-1, -2, NAN]), np.array([-2, -1, NAN]), np.array([1, 1, 0])
    rewards = objective.kl_in_reward(np.array([0, 1, NAN]), old, ref, mask, 0.1)
    assert_allclose(rewards, [-0.1, 1.1, 0], rtol=1e-6)
