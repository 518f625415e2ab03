import json

import numpy as np
import pytest

from grpo_jax.rollout.diagnostics import PASS_RATE_BINS, batch_statistics
from tests.records.batches import credited, make_record

NAN = float("nan")


def assert_holds(line, expected):
    assert {key: line[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_a_batch_worked_by_hand():
    record = make_record(
        [[1, 0, 0, 0], [0, 0], [1, 1], [NAN, NAN]],
        length=[2, 4, 4, 1, 3, 3, 1, 1, 4, 2],
        entropy=[1, 1, 1, 1, 0, 0, 0, 0, 0, 2],
        finish=["stop", "length", "length", *["stop"] * 7],
        text=["a", "b", "b", "", "b", "b", "c", "d", "e", "f"],
        answer=["1", None, None, None, "2", "2", "3", "3", "4", "5"],
        outcome=["accepted", "flat", "flat", "flat"],
        round=[0, 0, 1, 1, 0, 0, 0, 0, 0, 0],
        advantage=[0.75, -0.25, -0.25, -0.25, 0, 0, 0, 0, 0, 0],
        prompt_slice=["hard", "hard", "easy", ""],
    )
    line = batch_statistics(record, 1.0)
    expected = {
        "reward": 3 / 8,
        "pass_rate": 3 / 8,
        "informative_share": 1 / 4,
        "all_failed_share": 1 / 4,
        "all_solved_share": 1 / 4,
        "completion_length": 2.5,
        "length_right": 4 / 3,
        "length_wrong": 3,
        "entropy": 15 / 25,
        "truncated_share": 0.2,
        "invalid_share": 0.1,
        "unscored_share": 0.2,
        "duplicate_share": 0.2,
        "answer_diversity": 5 / 7,
        "groups_accepted": 1,
        "groups_discarded": 3,
        "rounds": 2,
        "prompt_reward_min": 0,
        "prompt_reward_max": 1,
        "prompt_reward_std": np.std([0.25, 0, 1]),
    }
    assert_holds(line, expected)
    assert line["pass_rate_groups"] == [1, 0, 1, 0, 0, 0, 1]
    assert line["advantage_mass"] == [0, 0, 0.375, 0, 0, 0, 0]
    assert list(line["slices"]) == ["easy", "hard"]
    assert_holds(line["slices"]["hard"], {"count": 2, "reward": 1 / 6, "informative_share": 0.5})
    assert line["slices"]["easy"]["length_wrong"] is None
    assert list(batch_statistics(record, 1.0, mixed=True)["slices"])[:2] == ["task", "task/easy"]


def test_shaped_components_and_shaping_add_up_to_the_reward():
    record = make_record(
        [[1.4, 0]],  # the first rollout lost 0.1 to a penalty
        reward_names=("right", "tidy"),
        components=[[1, 1], [0, NAN]],
        weights=[[1, 0.5]] * 2,
    )
    expected = {"reward/tidy": 1, "shaped/tidy": 0.25, "shaped/right": 0.5, "shaping": -0.05}
    assert_holds(batch_statistics(record, 1.0), expected | {"reward": 0.7})


def test_success_is_a_threshold_on_each_tasks_own_component():
    record = make_record(
        [[5, 3], [9, 0]],
        reward_names=("a", "b"),
        components=[[5, NAN], [3, NAN], [NAN, 9], [NAN, 0]],
        weights=np.eye(2).repeat(2, axis=0),
        correctness=[0, 0, 1, 1],
    )
    assert_holds(batch_statistics(record, 3.0), {"pass_rate": 0.75, "all_solved_share": 0.5})


def test_pass_rate_bins_include_their_upper_edge():
    record = make_record([[1] * solved + [0] * (10 - solved) for solved in range(11)])
    counts = batch_statistics(record, 1.0)["pass_rate_groups"]
    assert list(zip(PASS_RATE_BINS, counts, strict=True)) == [
        ("0%", 1), ("≤20%", 2), ("≤40%", 2), ("≤60%", 2), ("≤80%", 2), ("<100%", 1), ("100%", 1)
    ]  # fmt: skip


def test_advantage_mass_averages_tokens_and_leaves_out_masked_rollouts():
    record = make_record(
        [[1, 0]], width=2, length=[2, 2], advantage=[[1, 3], [-5, -5]], mask=[[1, 1], [0, 0]]
    )
    assert sum(batch_statistics(record, 1.0)["advantage_mass"]) == 1


@pytest.mark.parametrize("normalization", ["none", "std", "mean", "batch_std"])
def test_the_informative_share_does_not_depend_on_the_normalisation(normalization):
    record = make_record([[1, 0], [0.7, 0.7], [0, 0], [0.2, 0.3]])
    record = record._replace(credit=credited(record, {"advantage.normalization": normalization}))
    assert batch_statistics(record, 1.0)["informative_share"] == 0.5


@pytest.mark.parametrize(("noise", "share"), [(0, 0), (1, 0.5), (2, 0.8)])
def test_the_judges_share_of_the_variance(noise, share):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(500, 8)) + rng.normal(0, 5, (500, 1))
    first, second = truth + rng.normal(0, noise, (2, 500, 8))
    line = batch_statistics(make_record(first, rescored=second.reshape(-1, 1)), 1.0)
    assert line["judge_variance_share"] == pytest.approx(share, abs=0.04)


@pytest.mark.filterwarnings("error")
def test_what_is_undefined_is_none():
    record = make_record([[NAN, NAN]], answer=[None, None], rescored=[[NAN], [NAN]])
    line = batch_statistics(record, 1.0)
    json.dumps(line, allow_nan=False)
    undefined = ("reward", "pass_rate", "answer_diversity", "judge_variance_share", "shaping")
    assert [line[key] for key in undefined] == [None] * 5
    assert "judge_variance_share" not in batch_statistics(make_record([[0, 1]]), 1.0)
