import sys
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from grpo_jax.errors import UsageError
from grpo_jax.records import dashboards


def line(step, reward):
    slices = {"easy": {"count": 2, "reward": 1.0}}
    return {"step": step, "reward": reward, "kl": None, "bins": [1], "slices": slices}


def read(events):
    tags = events.Reload().Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def test_tensorboard_reads_a_live_run_and_sees_no_step_twice_after_resuming(tmp_path):
    board = dashboards.TensorBoard(tmp_path, {})
    for step in (1, 2, 3):
        board.write("metrics", line(step, 0.5))
    already_open = EventAccumulator(str(tmp_path))
    assert read(already_open) == {
        "train/reward": [(1, 0.5), (2, 0.5), (3, 0.5)],
        "train_by_slice/reward/easy": [(1, 1), (2, 1), (3, 1)],
    }
    board.close()

    history = {"metrics": [line(1, 0.5)], "eval": [{"step": 0, "pass@1": 0.125}]}
    board = dashboards.TensorBoard(tmp_path, history)
    board.write("metrics", line(2, 0.25))
    board.close()
    for events in (already_open, EventAccumulator(str(tmp_path))):
        assert read(events)["train/reward"] == [(1, 0.5), (2, 0.25)]
        assert read(events)["eval/pass@1"] == [(0, 0.125)]


@pytest.fixture
def wandb(monkeypatch):
    module = mock.Mock()
    module.init.return_value.step = 0
    monkeypatch.setitem(sys.modules, "wandb", module)
    return module


def test_wandb_resumes_one_run_and_gets_only_the_steps_it_lacks(tmp_path, wandb):
    run = wandb.init.return_value
    dashboards.WeightsAndBiases(tmp_path, "mazes", {"seed": 0}, {}).close()
    run.step = 2
    history = {"metrics": [line(1, 0.5), line(2, 0.25)]}
    dashboards.WeightsAndBiases(tmp_path, "mazes", {"seed": 0}, history).close()
    assert wandb.init.call_args_list[0] == wandb.init.call_args_list[1]
    run.log.assert_called_once_with({"train/reward": 0.25, "train_by_slice/reward/easy": 1}, step=2)
    assert run.finish.call_args_list == [mock.call(exit_code=0)] * 2


def test_a_fault_of_wandb_is_told_once_and_training_goes_on(tmp_path, wandb, capsys):
    wandb.init.return_value.log.side_effect = ConnectionError("gone")
    board = dashboards.WeightsAndBiases(tmp_path, "mazes", {}, {})
    board.write("metrics", line(1, 0.5))
    board.write("metrics", line(2, 0.5))
    assert capsys.readouterr().err.count("gone") == 1


def test_wandb_that_is_missing_or_not_logged_in_is_a_message(tmp_path, wandb, monkeypatch):
    wandb.init.side_effect = RuntimeError("no API key")
    with pytest.raises(UsageError, match=r"no API key.*wandb login"):
        dashboards.WeightsAndBiases(tmp_path, "mazes", {}, {})
    monkeypatch.delitem(sys.modules, "wandb")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"grpo_jax\[wandb\]"):
        dashboards.require_wandb()
