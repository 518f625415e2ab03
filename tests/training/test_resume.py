import json
import signal
import time

import numpy as np
import pytest

from grpo_jax import UsageError
from grpo_jax.records import files
from grpo_jax.training.checkpoints import saved_steps
from tests.support import (
    contents,
    history,
    logs,
    records,
    start_command,
    tiny_flags,
    train_tiny,
    varied,
)

# Everything that has state: moments, a schedule, a reference, and several updates of a batch.
STATEFUL = {
    "steps": 40,
    "loss.kl_coef": 0.04,
    "update.minibatches": 2,
    "optimizer.schedule": "cosine",
    "rollout.flat_groups": "resample",
    "eval.every": 10,
    "checkpoint.every": 7,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("unbroken")
    train_tiny(workdir, STATEFUL)
    return history(workdir)


def stop_after(workdir, step, number):
    process = start_command(
        "train", *tiny_flags(STATEFUL), f"--workdir={workdir.name}", cwd=workdir.parent
    )
    while len(logs(workdir)) < step:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)
    process.send_signal(number)
    _, errors = process.communicate()
    return process.returncode, errors


@pytest.mark.slow
def test_a_killed_run_ends_as_an_unbroken_one(tmp_path, unbroken):
    for step in (7, 19):  # while a checkpoint is being written, and between two
        assert stop_after(tmp_path / "run", step, signal.SIGKILL)[0] == -signal.SIGKILL
    with (tmp_path / "run" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2')
    train_tiny(tmp_path / "run", STATEFUL)
    assert history(tmp_path / "run") == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(tmp_path, unbroken, number):
    status, errors = stop_after(tmp_path / "run", 9, number)
    assert status == 128 + number
    assert "Traceback" not in errors
    assert saved_steps(tmp_path / "run" / "checkpoints") == [0, len(logs(tmp_path / "run"))]
    train_tiny(tmp_path / "run", STATEFUL)
    assert history(tmp_path / "run") == unbroken


@pytest.mark.parametrize(
    "settings",
    [{"warm_start.steps": 0}, {"model.lora_rank": 2, "model.compute_dtype": "bfloat16"}],
    ids=["reference read again", "reference adapter saved"],
)
def test_three_steps_and_three_more_are_six(tmp_path, settings):
    settings = settings | {"loss.kl_coef": 0.04, "eval.every": 3}
    for name, steps in [("whole", 6), ("parts", 3), ("parts", 6)]:
        train_tiny(tmp_path / name, settings | {"steps": steps}, rewards=[varied])
    assert history(tmp_path / "parts") == history(tmp_path / "whole")


def test_a_schedule_keeps_its_horizon_when_steps_grow(tmp_path):
    settings = {"optimizer.schedule": "linear", "optimizer.final_fraction": 0.5}
    train_tiny(tmp_path, settings | {"steps": 2})
    train_tiny(tmp_path, settings | {"steps": 4})
    rates = [line["learning_rate"] for line in logs(tmp_path)]
    assert rates == pytest.approx([1e-3, 7.5e-4, 5e-4, 5e-4])


@pytest.mark.slow
def test_four_devices_hold_a_quarter_each_and_resume_on_one(tmp_path):
    settings = {"loss.kl_coef": 0.04, "eval.every": 0, "warm_start.steps": 2}
    settings |= {"optimizer.eps": 1e-4}  # or Adam would magnify the rounding of tiny gradients
    one = train_tiny(tmp_path / "one", settings, rewards=[varied])
    four = train_tiny(tmp_path / "moved", settings | {"steps": 2, "mesh.fsdp": 4}, rewards=[varied])
    for part in ("policy", "reference", "optimizer"):
        assert four["bytes_per_device"][part] == pytest.approx(
            one["bytes_per_device"][part] / 4, 0.01
        )
    moved = train_tiny(tmp_path / "moved", settings, rewards=[varied])
    assert moved["bytes_per_device"] == one["bytes_per_device"]
    for a, b in zip(records(tmp_path / "moved"), records(tmp_path / "one"), strict=True):
        np.testing.assert_array_equal(a.batch.rollouts.tokens, b.batch.rollouts.tokens)
        np.testing.assert_allclose(
            a.batch.rollouts.sampler_logp, b.batch.rollouts.sampler_logp, atol=1e-3
        )


def test_a_run_resumes_once_its_reward_is_mended_and_records_the_change(tmp_path):
    file = tmp_path / "reward.py"
    code = "def score(completions, trainer_state, **_):\n    return [{} for c in completions]\n"
    settings = {"task.rewards": f"{file}:score", "checkpoint.every": 10, "eval.every": 0}
    file.write_text(code.format("len(c) + 0 / (trainer_state.global_step - 3)"))
    with pytest.raises(UsageError, match=r"score.*ZeroDivisionError"):
        train_tiny(tmp_path / "run", settings)
    assert saved_steps(tmp_path / "run" / "checkpoints") == [0, 3]
    file.write_text(code.format("len(c)"))
    train_tiny(tmp_path / "run", settings)
    train_tiny(tmp_path / "whole", settings)
    assert history(tmp_path / "run") == history(tmp_path / "whole")
    (change,) = json.loads((tmp_path / "run" / "config.json").read_text())["changes"]
    assert (change["after_step"], change["what"]) == (3, "code")


def test_another_config_or_a_live_run_is_refused_and_nothing_changes(tmp_path):
    summary = train_tiny(tmp_path)
    before = contents(tmp_path)
    for key, value in [("seed", 1), ("loss.clip_high", 0.3), ("task.maze_size", 4), ("steps", 3)]:
        with pytest.raises(UsageError, match=key):
            train_tiny(tmp_path, {key: value})
    with files.claimed(tmp_path), pytest.raises(UsageError, match="in use"):
        train_tiny(tmp_path, {"steps": 9})
    assert train_tiny(tmp_path) == summary
    assert contents(tmp_path) == before


def test_a_folder_with_other_results_is_left_alone(tmp_path):
    (tmp_path / "metrics.jsonl").write_text("mine")
    with pytest.raises(UsageError, match=r"metrics\.jsonl"):
        train_tiny(tmp_path)
    assert contents(tmp_path) == {tmp_path / "metrics.jsonl": b"mine"}
