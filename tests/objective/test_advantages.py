"""Group advantages against hand calculations, and the invariances they must have."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

from grpo_jax import group_advantages, objective
from grpo_jax.objective.advantages import NORMALIZATIONS

NAN = np.nan
ROOT3 = np.sqrt(3)
each_normalization = pytest.mark.parametrize("normalization", NORMALIZATIONS)
# Quarters are exact in float32, so shifting and scaling cannot break a tie.
batches = arrays(np.float32, (3, 4), elements=st.sampled_from([NAN, 0, 0.25, 0.5, 1, 3]))


def row(*rewards):
    return np.array(rewards, np.float32)


@pytest.mark.parametrize(
    ("rewards", "options", "expected"),
    [
        ((1, 0, 0, 1), {"normalization": "none"}, (0.5, -0.5, -0.5, 0.5)),
        ((1, 0, 0, 1), {}, (1, -1, -1, 1)),
        ((1, 0, 0, 1), {"ddof": 1}, np.array([1, -1, -1, 1]) * ROOT3 / 2),
        ((1, 0, 0, 1), {"eps": 0.5}, (0.5, -0.5, -0.5, 0.5)),
        ((1, 0, 0, 0), {"normalization": "none"}, (0.75, -0.25, -0.25, -0.25)),
        ((1, 0, 0, 0), {}, np.array([3, -1, -1, -1]) / ROOT3),
        ((1, 0, 0, 0), {"normalization": "mean"}, (3, -1, -1, -1)),
        ((3, 0, 0, 0), {"normalization": "none", "baseline": "leave_one_out"}, (3, -1, -1, -1)),
        ((1, 0, NAN, 0), {"normalization": "mean", "baseline": "none"}, (3, 0, 0, 0)),
        ((1, 1, 1, 0.99), {}, np.array([1, 1, 1, -3]) / ROOT3),
        ((1, 1, 1, 0.99), {"min_std": 0.1}, (0.025, 0.025, 0.025, -0.075)),
        ((1, 0, 0, 1), {"min_std": 0.1}, (1, -1, -1, 1)),
    ],
)
def test_textbook_groups(rewards, options, expected):
    assert_allclose(group_advantages(row(*rewards), **options), expected, rtol=5e-4)


@each_normalization
@pytest.mark.parametrize("baseline", ["mean", "leave_one_out"])
@pytest.mark.usefixtures("optimised")
def test_flat_single_and_unscored_groups_are_exactly_zero(normalization, baseline):
    rewards = np.stack([row(*[value] * 8) for value in (0.35, 0.7, 0, NAN)] + [row(5, *[NAN] * 7)])
    for eps in (1e-6, 1e-8, 0.0):
        assert_array_equal(group_advantages(rewards, normalization, baseline, 1, eps), 0)


def test_a_group_of_one_gives_zero():
    assert_array_equal(group_advantages(row(1), ddof=1, eps=0.0), [0])


def test_without_a_baseline_flat_groups_keep_their_rewards_but_never_divide_by_zero():
    assert_array_equal(group_advantages(row(1, 1, 1, 1), "none", "none"), 1)
    assert_array_equal(group_advantages(row(1, 1, 1, 1), "std", "none"), 0)


@pytest.mark.parametrize(
    "rewards",
    [
        row(10000, 10000, 10000, 10001),
        row(0, 0, 0, 1e30),
        np.array([200, 200, 200, 201], np.uint8),
        np.array([-128, -128, -128, 127], np.int8),
        np.array([False, False, False, True]),
        np.array([2000, 2000, 2000, 2001], np.float16),
        np.array([200, 200, 200, 201], jnp.bfloat16),
    ],
)
@pytest.mark.usefixtures("optimised")
def test_statistics_stay_precise_for_offsets_extremes_and_narrow_types(rewards):
    advantages = group_advantages(rewards, ddof=1)
    assert advantages.dtype == jnp.float32
    assert_allclose(advantages, [-0.5, -0.5, -0.5, 1.5], rtol=1e-5)


def test_an_unscored_rollout_does_not_win():
    advantages = group_advantages(row(-1, NAN, -0.5), ddof=1)
    assert_allclose(advantages, [-0.70711, 0, 0.70711], rtol=1e-4)


@pytest.mark.parametrize(
    "rewards", [(0, 0, NAN, NAN), (1, -1, -1, -1), (1, -1, NAN, NAN), (0.3, 0.3, 0.3, -0.9)]
)
@pytest.mark.usefixtures("optimised")
def test_maxrl_gives_zeros_unless_the_mean_is_positive(rewards):
    assert_array_equal(group_advantages(row(*rewards), normalization="mean"), 0)


def test_groups_do_not_mix():
    advantages = group_advantages(np.array([[1, 0], [5, 5]]), ddof=1)
    assert_allclose(advantages, [[0.70711, -0.70711], [0, 0]], rtol=1e-4)


def test_batch_std_divides_by_the_spread_of_raw_rewards():
    advantages = group_advantages(np.array([[0, 2], [4, 6]]), "batch_std")
    assert_allclose(advantages, np.array([[-1, 1], [-1, 1]]) / np.sqrt(5), rtol=1e-5)


def test_informative_share_is_the_same_under_every_normalization():
    rewards = np.stack([row(1, 0, 0, 0), row(1, 1, 1, 1), row(0, 0, 0, 0), row(1, 1, 1, 0.99)])
    informative = objective.informative_groups(rewards)
    assert informative.mean() == 0.5
    for normalization in NORMALIZATIONS:
        assert_array_equal(np.any(group_advantages(rewards, normalization), -1), informative)


def test_a_group_with_one_score_is_neither_flat_nor_informative():
    rewards = np.stack([row(1, NAN), row(NAN, NAN), row(1, 1), row(1, 0)])
    assert_array_equal(objective.flat_groups(rewards), [0, 0, 1, 0])
    assert_array_equal(objective.informative_groups(rewards), [0, 0, 0, 1])


@pytest.mark.parametrize("normalization", ["none", "std", "batch_std"])
@given(rewards=batches, shift=st.integers(-1000, 1000))
def test_shifting_rewards_changes_nothing(normalization, rewards, shift):
    shifted = group_advantages(rewards + np.float32(shift), normalization)
    assert_allclose(shifted, group_advantages(rewards, normalization), atol=1e-6)


@each_normalization
@given(rewards=batches, scale=st.sampled_from([1e-3, 0.5, 7.0, 1e4]))
def test_scaling_rewards_matters_only_without_a_divisor(normalization, rewards, scale):
    scaled = group_advantages(rewards * np.float32(scale), normalization, eps=0.0)
    factor = scale if normalization == "none" else 1
    assert_allclose(scaled / factor, group_advantages(rewards, normalization, eps=0.0), atol=1e-5)


@each_normalization
@given(rewards=batches, rows=st.permutations(range(3)), columns=st.permutations(range(4)))
def test_permuting_and_padding_carry_advantages_along(normalization, rewards, rows, columns):
    def rearrange(values, fill):
        return np.pad(values[rows][:, columns], ((1, 1), (1, 3)), constant_values=fill)

    expected = rearrange(np.asarray(group_advantages(rewards, normalization)), 0)
    assert_allclose(group_advantages(rearrange(rewards, NAN), normalization), expected, atol=1e-5)


def test_gradients_are_finite_for_flat_and_unscored_groups():
    rewards = np.stack([row(1, 0, 0), row(1, 1, 1), row(NAN, NAN, NAN), row(0, 0, NAN)])
    grad = jax.jit(jax.grad(lambda r: group_advantages(r, eps=0.0)[:, 1].sum()))(rewards)
    # ∂Aᵢ/∂rⱼ = (δᵢⱼ − 1/n − AᵢAⱼ/n)/σ, with σ = √2/3.
    assert_allclose(grad[0], np.array([0, 0.5, -0.5]) * 3 / np.sqrt(2), atol=1e-5)
    assert_array_equal(grad[1:], 0)


@pytest.mark.usefixtures("optimised")
def test_length_weighted_baseline_favours_long_rollouts():
    rewards = np.stack([row(1, 0, NAN), row(0.7, 0.7, 0.7)])
    advantages = objective.length_weighted_advantages(rewards, np.array([[3, 1, 9], [1, 2, 4]]))
    assert_array_equal(advantages, [[0.25, -0.75, 0], [0, 0, 0]])


def test_best_of_group_credits_only_a_clear_winner():
    rewards = np.stack([row(1, 4, 3), row(2, 2, 0), row(NAN, -1, -3), row(NAN, 5, NAN)])
    expected = [[0, 1, 0], [0, 0, 0], [0, 2, 0], [0, 0, 0]]
    assert_array_equal(objective.best_of_group_advantages(rewards), expected)
    scaled = objective.best_of_group_advantages(row(0, 4), normalization="std")
    assert_allclose(scaled, [0, 2], rtol=1e-5)


@pytest.mark.parametrize(("k", "weight"), [(1, 1), (2, 2 / 3), (3, 1 / 3), (4, 0), (9, 0)])
def test_pass_at_k_weights_a_success_by_the_chance_that_its_siblings_fail(k, weight):
    advantages = objective.pass_at_k_advantages(row(1, 1, 0, 0, NAN), k, baseline="none")
    assert_allclose(advantages, [weight, weight, 0, 0, 0], rtol=1e-6)


@pytest.mark.usefixtures("optimised")
def test_whitening_counts_tokens_and_leaves_unscored_rollouts_at_zero():
    # Tokens hold (0.5, −0.5, −0.5, −0.5): mean −0.25, sample variance 0.25.
    advantages = objective.token_whitened_advantages(row(1, 0, NAN), np.array([1, 3, 5]))
    assert_allclose(advantages, [1.5, -0.5, 0], rtol=1e-5)
    assert_array_equal(objective.token_whitened_advantages(row(0.7, 0.7, 0.7), np.ones(3, int)), 0)


def test_gdpo_ignores_the_scale_of_a_component():
    components = np.array([[1, 0], [0, 1000], [0, 0], [1, 1000]], np.float32)
    assert_allclose(objective.gdpo_advantages(components), [0, 0, -(2**0.5), 2**0.5], atol=1e-5)
    # z = (0, 0, −2, 2), so the tokens hold (0, 0, 0, −2, 2): sample variance 2.
    by_token = objective.gdpo_advantages(components, lengths=np.array([2, 1, 1, 1]))
    assert_allclose(by_token, [0, 0, -(2**0.5), 2**0.5], atol=1e-5)
    by_token = objective.gdpo_advantages(components, lengths=np.array([4, 3, 1, 1]))
    assert_allclose(by_token, [0, 0, -2, 2], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("normalization", lambda r: group_advantages(r, normalization="sdt")),
        ("baseline", lambda r: group_advantages(r, baseline="median")),
        ("ddof", lambda r: group_advantages(r, ddof=2)),
        ("eps", lambda r: group_advantages(r, eps=r)),
        ("rewards", lambda r: group_advantages(1.0)),
        ("rewards", lambda r: group_advantages(r * 1j)),
        ("lengths", lambda r: objective.length_weighted_advantages(r, r[:1])),
        ("weights", lambda r: objective.gdpo_advantages(r[None], r[:1])),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises(ValueError, match=f"^{name}:"):
        call(row(1, 0))
