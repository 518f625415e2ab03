"""Shaping and credit on flat, uneven groups, against hand calculations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from grpo_jax.errors import UsageError
from grpo_jax.rollout import credit
from grpo_jax.rollout.credit import AdvantageConfig
from grpo_jax.rollout.shaping import ShapingConfig, _shape, shape_rewards

NAN = np.nan
GROUP = np.array([0, 0, 1, 1, 1])
LENGTHS = np.array([1, 3, 2, 2, 4])
MASK = np.arange(4) < LENGTHS[:, None]


def shape(scores, group=GROUP, lengths=LENGTHS, weights=(1,), **settings):
    return shape_rewards(
        ShapingConfig(**settings),
        components=np.array(scores, np.float32).reshape(len(group), -1),
        weights=np.array(weights),
        group=group,
        output_tokens=lengths,
        input_tokens=np.full(len(group), 10),
        turns=np.minimum(lengths, 2),
        max_new_tokens=4,
    )


def assign(rewards, shaping=None, arrays=None, **settings):
    rewards = np.array(rewards, np.float32)
    defaults = {
        "reward": rewards,
        "components": rewards[:, None],
        "weights": np.ones(1),
        "group": GROUP,
        "mask": MASK,
        "truncated": LENGTHS == 4,
    }
    return credit.assign_credit(
        AdvantageConfig(**settings), ShapingConfig(**shaping or {}), **defaults | (arrays or {})
    )


def whitened(values, mask):
    values = np.broadcast_to(values, mask.shape)
    return np.where(mask, (values - values[mask].mean()) / values[mask].std(ddof=1), 0)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [2, 0, -1, NAN, 3]),
        ({"reward_min": 0, "reward_max": 1}, [1, 0, 0, NAN, 1]),
        ({"length_output": 0.3}, [1.9, -0.3, -1.15, NAN, 2.7]),
        ({"length_input": 0.5}, [1.5, -0.5, -1.5, NAN, 2.5]),
        ({"length_turns": 0.5}, [1.75, -0.5, -1.5, NAN, 2.5]),
        ({"overlong_factor": 2, "overlong_buffer": 0.5}, [2, -1, -1, NAN, 1]),
        ({"reward_max": 1, "overlong_factor": 1}, [1, 0, -1, NAN, 0]),
    ],
)
def test_shaping(settings, expected):
    rewards = shape([2, 0, -1, NAN, 3], **settings)
    assert rewards.dtype == np.float32
    assert_allclose(rewards, expected, atol=1e-6)


def test_weights_may_differ_by_rollout():
    scores = [[1, 2], [1, NAN], [NAN, NAN], [0, 1], [1, 1]]
    assert_array_equal(shape(scores, weights=[1, 0.5]), [2, 1, NAN, 0.5, 1.5])
    assert_array_equal(shape(scores, weights=[[1, 0]] * 2 + [[0, 3]] * 3), [1, 1, NAN, 3, 3])


def test_a_group_is_shaped_alike_whatever_else_is_in_the_batch():
    scores = np.random.default_rng(0).random(5)
    alone = shape(scores[2:], GROUP[2:] - 1, LENGTHS[2:], length_output=0.3)
    assert_array_equal(shape(scores, length_output=0.3)[2:], alone)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, -1, 2**0.5, -(0.5**0.5), -(0.5**0.5)]),
        ({"min_std": 1}, [0.5, -0.5, 2 / 3, -1 / 3, -1 / 3]),
        ({"normalization": "mean"}, [1, -1, 2, -1, -1]),
        ({"normalization": "batch_std", "ddof": 1}, np.array([3, -3, 4, -2, -2]) / 6 / 0.3**0.5),
        ({"normalization": "none", "baseline": "leave_one_out"}, [1, -1, 1, -0.5, -0.5]),
        (
            {"normalization": "none", "estimator": "length_weighted"},
            np.array([3, -1, 3, -1, -1]) / 4,
        ),
        ({"normalization": "none", "estimator": "best_of_group"}, [1, 0, 1, 0, 0]),
        ({"normalization": "none", "estimator": "pass_at_k"}, [0.5, -0.5, 2 / 3, -1 / 3, -1 / 3]),
    ],
)
def test_estimators_on_uneven_groups(settings, expected):
    advantages, mask = assign([1, 0, 1, 0, 0], **settings)
    assert advantages.dtype == np.float32
    assert_allclose(advantages, expected, atol=1e-5)
    assert_array_equal(mask, MASK)


def test_k_reaches_the_pass_at_k_estimator():
    settings = {"estimator": "pass_at_k", "normalization": "none", "baseline": "none"}
    for k, weight in ((1, 1), (2, 0.5), (3, 0)):
        assert_allclose(assign([0, 0, 1, 1, 0], k=k, **settings)[0], [0, 0, weight, weight, 0])


@pytest.mark.parametrize("estimator", ["token_whitened", "discounted_return"])
def test_whitening_gives_one_number_per_rollout(estimator):
    advantages, _ = assign([1, 0, 1, 1, NAN], estimator=estimator, normalization="none")
    centred = np.array([0.5, -0.5, 0, 0, 0])[:, None]
    assert_allclose(advantages, whitened(centred, MASK & (LENGTHS < 4)[:, None])[:, 0], atol=1e-5)


def test_gdpo_reads_the_components():
    components = np.array([[1, 0], [0, 100], [0, NAN], [0, NAN], [0, NAN]])
    arrays = {"components": components, "weights": np.array([1, 0.5])}
    advantages, _ = assign([1, 50, 0, 0, 0], arrays=arrays, estimator="gdpo")
    assert_allclose(advantages, np.array([1, -1, 0, 0, 0]) * 2.5**0.5, atol=1e-4)
    advantages, _ = assign([1, 50, 0, 0, 0], arrays=arrays, estimator="gdpo", whiten_over="tokens")
    assert_allclose(advantages, whitened(np.array([[1, -1, 0, 0, 0]]).T, MASK)[:, 0], atol=1e-4)


def test_a_truncated_rollout_leaves_the_loss_but_not_the_baseline():
    advantages, mask = assign([1, 0, 1, 1, -2], {"mask_truncated": True}, normalization="none")
    assert_array_equal(advantages, [0.5, -0.5, 1, 1, -2])
    assert_array_equal(mask.sum(-1), [1, 3, 2, 2, 0])


LOGPS = {"old_logp": np.where(MASK, -1.0, NAN), "ref_logp": np.where(MASK, -2.0, NAN)}


def test_kl_in_the_reward_is_summed_before_the_baseline():
    advantages, _ = assign([1, 1, 0, 0, 0], {"kl_coef": 0.3}, LOGPS, normalization="none")
    assert_allclose(advantages, [0.3, -0.3, 0.2, 0.2, -0.4], atol=1e-6)


def test_discounted_returns_charge_kl_token_by_token():
    settings = {"estimator": "discounted_return", "normalization": "none", "baseline": "none"}
    advantages, _ = assign([2, 4, 0, 2, NAN], {"kl_coef": 1}, LOGPS, gamma=0.5, **settings)
    returns = [[1, 0, 0, 0], [-0.75, 0.5, 3, 0], [-1.5, -1, 0, 0], [-0.5, 1, 0, 0], [0] * 4]
    assert_allclose(advantages, whitened(returns, MASK & (LENGTHS < 4)[:, None]), atol=1e-5)


def test_varying_batches_share_one_compilation():
    sizes = set()
    for groups, size, width, eps in ((2, 2, 3, 1e-6), (3, 7, 9, 1e-4), (8, 4, 50, 1e-2)):
        group = np.repeat(np.arange(groups), size)
        rewards = shape(np.arange(group.size), group, group)
        mask = np.ones((group.size, width), bool)
        assign(rewards, arrays={"group": group, "mask": mask, "truncated": group < 0}, eps=eps)
        sizes.add((_shape._cache_size(), credit._advantages._cache_size()))
    assert len(sizes) == 1


def test_an_empty_batch_gives_empty_results():
    arrays = {"group": GROUP[:0], "mask": MASK[:0], "truncated": LENGTHS[:0]}
    advantages, mask = assign([], arrays=arrays)
    assert (advantages.shape, mask.shape) == ((0,), (0, 4))


def test_maxrl_refuses_negative_raw_rewards_but_not_penalties():
    with pytest.raises(UsageError, match="must not be negative; got -1"):
        assign([1, -1, 0, 0, 0], normalization="mean")
    raw = {"components": np.array([[1, 0, 0, 0, NAN]]).T}
    assert_allclose(assign([1, -0.5, 0, 0, NAN], arrays=raw, normalization="mean")[0][0], 3, 1e-4)
    raw = {"components": np.array([[1, -1, 0, 0, 0]]).T}
    assert assign([1, 0, 0, 0, 0], {"reward_min": 0}, raw, normalization="mean")[0][0] > 0


def test_pass_at_k_refuses_graded_rewards_and_too_few_rollouts():
    settings = {"estimator": "pass_at_k", "normalization": "none"}
    with pytest.raises(UsageError, match=r"0 or 1, got 0\.5"):
        assign([1, 0.5, 0, 0, NAN], **settings)
    with pytest.raises(UsageError, match=r"^advantage\.k:"):
        credit.check_credit(AdvantageConfig(k=5, **settings), ShapingConfig(), group_size=4)


@pytest.mark.parametrize(
    ("name", "advantage", "shaping"),
    [
        ("estimator", {"estimator": "gae"}, {}),
        ("ddof", {"ddof": 2}, {}),
        ("k", {"k": 4}, {}),
        ("k", {"k": 2.5, "estimator": "pass_at_k", "normalization": "none"}, {}),
        ("gamma", {"gamma": 0.9}, {}),
        ("whiten_over", {"whiten_over": "tokens"}, {}),
        ("min_std", {"min_std": 0.1, "normalization": "none"}, {}),
        ("baseline", {"baseline": "none", "estimator": "length_weighted"}, {}),
        ("normalization", {"estimator": "pass_at_k"}, {}),
        ("reward_min", {}, {"reward_min": 1, "reward_max": 0}),
        ("overlong_buffer", {}, {"overlong_buffer": 0.5}),
        ("overlong_buffer", {}, {"overlong_buffer": 64, "overlong_factor": 1}),
        ("kl_estimator", {}, {"kl_estimator": "k3"}),
        ("shaping.length_output", {"estimator": "gdpo"}, {"length_output": 0.1}),
        ("old_logp", {}, {"kl_coef": 0.1}),
    ],
)
def test_bad_or_ineffective_settings_are_refused_by_name(name, advantage, shaping):
    with pytest.raises(ValueError, match=f"^{name}:"):
        assign([1, 0, 1, 0, 0], shaping, **advantage)


def test_unsorted_groups_are_refused():
    with pytest.raises(ValueError, match=r"^group:"):
        shape([1, 0, 1, 0, 0], GROUP[::-1])
