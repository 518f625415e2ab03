"""Shaping and selection on flat, uneven groups, against hand calculations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from grpo_jax.rollout import selection
from grpo_jax.rollout.config import RolloutConfig
from grpo_jax.rollout.selection import ShapingConfig, select, shaped_rewards
from tests.records.batches import make_record

NAN = np.nan
LENGTHS = np.array([1, 3, 2, 2, 4])


def shape(scores, sizes=(2, 3), lengths=LENGTHS, weights=(1,), **settings):
    components = np.reshape(scores, (len(lengths), -1))
    record = make_record(
        [[0] * size for size in sizes],
        components=components,
        weights=np.broadcast_to(weights, components.shape),
        length=lengths,
        prompt_tokens=[np.arange(10)] * len(sizes),
        turns=np.minimum(lengths, 2),
    )
    return shaped_rewards(record.batch, ShapingConfig(**settings))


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
    alone = shape(scores[2:], [3], LENGTHS[2:], length_output=0.3)
    assert_array_equal(shape(scores, length_output=0.3)[2:], alone)


def test_turns_observations_and_malformed_calls_are_charged():
    played = {"turns": [2, 1], "malformed": [1, 0], "observed": [[0, 1, 1, 0], [0] * 4]}
    batch = make_record([[1, 1]], length=[4, 2], **played).batch
    shaping = ShapingConfig(length_output=0.1, length_input=0.3, length_turns=0.2, malformed=0.5)
    # Both wrote 2 tokens. With the prompt's 1, they read 3 and 1.
    expected = [1 - 0.1 - 0.3 - 0.2 - 0.5, 1 - 0.1 - 0.3 / 3 - 0.2 / 2]
    assert shaped_rewards(batch, shaping) == pytest.approx(expected)
    overlong = ShapingConfig(overlong_factor=1.0, overlong_buffer=0.5)
    assert shaped_rewards(batch, overlong).tolist() == [0, 1]


def test_a_relative_overlong_penalty_scales_with_the_first_rewards_weight():
    rewards = shape([1] * 5, weights=[2], overlong_factor=1, overlong_relative=True)
    assert_allclose(rewards, [2, 2, 2, 2, 0], atol=1e-6)


def test_varying_batches_share_one_compilation():
    sizes = set()
    for groups, factor in ((3, 0.5), (4, 2.0)):
        shape(np.arange(4 * groups), [4] * groups, np.ones(4 * groups, int), overlong_factor=factor)
        sizes.add(selection._shaped._cache_size())
    assert len(sizes) == 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, "accepted accepted surplus surplus"),
        ({"flat_groups": "resample"}, "flat accepted accepted surplus"),
        ({"flat_groups": "resample", "flat_on": "correctness"}, "flat flat accepted accepted"),
    ],
)
def test_the_first_groups_that_can_teach_are_accepted(settings, expected):
    batch = make_record([[1, 1], [0, 0], [1, 0], [0, 1]], length=[1, 1, 1, 4, 1, 1, 1, 1]).batch
    config = RolloutConfig(prompts_per_step=2, **settings)
    chosen = select(batch, ShapingConfig(overlong_factor=1.0), config)
    assert chosen.outcome.tolist() == expected.split()
