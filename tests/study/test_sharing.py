"""A sweep does shared work once, and no run can tell."""

import collections
import errno
import gc
import os
import weakref

import numpy as np
import pytest

from grpo_jax import presets
from grpo_jax.config import fields, resolve
from grpo_jax.records.sweep import SweepDirectory
from grpo_jax.rollout import prompts
from grpo_jax.study.sweeps import launch, sweep
from grpo_jax.study.sweeps.sweep_design import design
from grpo_jax.training import loop, setup, sharing
from tests.support import TINY, history, logs, train_tiny, write_checkpoint

SHORT = TINY | {"steps": 2}
# A change in each section, and of most single settings, that is said not to matter before step 1.
LATER = {
    "steps": 3,
    "max_rollouts": 1000,
    "checkpoint.keep": 2,
    "logging.tensorboard": False,
    "curriculum.retire_after": 1,
    "process.rewards": "maze",
    "shaping.length_output": 0.1,
    "advantage.normalization": "mean",
    "loss.kl_coef": 0.1,
    "reference.refresh_every": 2,
    "optimizer.learning_rate": 1e-2,
    "update.epochs": 2,
    "rollout.temperature": 0.7,
    "rollout.top_p": 0.9,
    "rollout.staleness": 1,
    "rollout.score_twice": True,
    "rollout.flat_groups": "resample",
    "rollout.step_tokens": 2,
    "eval.every": 3,
    "eval.metric": "pass@2",
}


@pytest.fixture
def done(monkeypatch):
    """Counts the work that could be shared."""
    counts = collections.Counter()

    def count(module, name, matters=lambda *_: True):
        def counted(*args, **kwargs):
            counts[name] += matters(*args)
            return function(*args, **kwargs)

        function = getattr(module, name)
        monkeypatch.setattr(module, name, counted)

    count(sharing, "warm_start")
    count(loop, "evaluate", lambda *args: args[5] == 0)
    count(setup, "load_task")
    count(setup, "open_model")
    return counts


def runs_of(points):
    return design(presets.quickstart(), [SHORT | point for point in points], {}, {}, None)


def swept(path, points, launcher=None):
    """The directory of each point's run."""
    directory, runs = SweepDirectory(path / "sweep"), runs_of(points)
    assert sweep.run_sweep(directory, runs, launcher or launch.InProcess()) == 0
    return [directory.run(job.entry).path for job in sweep.plan(directory, runs)[0]]


def assert_as_if_alone(run, point):
    alone = run.parents[1] / "alone" / run.name
    train_tiny(alone, SHORT | point)
    assert history(run) == history(alone)
    for log in ("warm_start", "validation"):
        assert logs(run, log) == logs(alone, log)


def test_the_lists_name_real_settings():
    known = {*fields(), *(key.partition(".")[0] for key in fields())}
    assert set(sharing._NOT_IN_WARM_START) <= known


def test_variants_share_a_seeds_start_and_equal_runs_trained_alone(tmp_path, done):
    points = [
        {"seed": seed, "task.validation_size": 4} | more for more in ({}, LATER) for seed in (0, 1)
    ]
    runs = swept(tmp_path, points)
    assert done == {"warm_start": 2, "evaluate": 4, "load_task": 1, "open_model": 1}
    assert_as_if_alone(runs[3], points[3])
    assert {path.name for path in runs[0].parent.iterdir() if path.is_file()} <= {
        "sweep.json",
        ".lock",
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "warm_starts"),
    [
        ({"eval.temperature": 0.5, "rollout.ignore_stop": True}, 1),
        ({"task.rewards": "exact"}, 1),
        ({"rollout.max_lag": 2}, 1),
        ({"warm_start.learning_rate": 3e-3}, 2),
        ({"eval.every": 0}, 2),
        ({"task.eval_share": 0.3}, 2),
        ({"prompt.prefill": " path:"}, 2),
    ],
    ids=str,
)
def test_a_setting_that_matters_gets_its_own_result(tmp_path, done, change, warm_starts):
    *_, run = swept(tmp_path, [{}, {"optimizer.learning_rate": 1e-2}, change])
    assert done["warm_start"] == warm_starts
    assert_as_if_alone(run, change)


@pytest.mark.slow
def test_adapters_are_shared_over_a_base_that_is_read_again(tmp_path, done):
    model = {"model.name": str(write_checkpoint(tmp_path / "model")), "model.lora_rank": 2}
    points = [model | {"warm_start.steps": 2, "optimizer.b1": b1} for b1 in (0.9, 0.5)]
    _, run = swept(tmp_path, points)
    assert done == {"warm_start": 1, "evaluate": 1, "load_task": 1, "open_model": 1}
    assert_as_if_alone(run, points[1])


OWN = """
import random

def length_of_run(completions, trainer_state):
    return [trainer_state.max_steps] * len(completions)

def interrupting(completions, trainer_state, *, _once=[]):
    if (trainer_state.max_steps, trainer_state.global_step) == (3, 2) and not _once:
        _once.append(True)
        raise KeyboardInterrupt
    return [len(text) % 3 for text in completions]

class Dice:
    def step(self, action):
        return random.choice(["up", "down"]), 0.0, False
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    return f"{tmp_path / 'own.py'}:"


def test_a_users_reward_is_asked_for_each_runs_first_evaluation(tmp_path, done, own):
    runs = swept(tmp_path, [{"task.rewards": own + "length_of_run", "steps": n} for n in (1, 2)])
    assert [logs(run, "eval")[0]["reward"] for run in runs] == [1, 2]
    assert done["warm_start"] == 1


def test_a_users_environment_is_played_in_each_runs_warm_start(tmp_path, done, own):
    point = {"task.environment": own + "Dice", "warm_start.steps": 1, "episode.turn_tokens": 2}
    swept(tmp_path, [point | {"steps": 0, "optimizer.b1": b1} for b1 in (0.9, 0.5)])
    assert (done["warm_start"], done["evaluate"]) == (2, 2)


def test_an_interrupted_sweep_ends_as_if_each_run_were_alone(tmp_path, done, own):
    rewards = {"task.rewards": own + "interrupting", "task.eval_rewards": "maze"}
    points = [rewards | {"steps": steps} for steps in (2, 3, 4, 5)]
    with pytest.raises(KeyboardInterrupt):
        swept(tmp_path, points)
    runs = swept(tmp_path, points)
    assert (done["warm_start"], done["evaluate"]) == (2, 2)  # once before, and once after
    for run, point in list(zip(runs, points, strict=True))[1::2]:
        assert_as_if_alone(run, point)


def test_without_room_on_disk_each_run_makes_its_own_warm_start(tmp_path, done, monkeypatch):
    def full(**_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sharing.tempfile, "TemporaryFile", full)
    first, second = swept(tmp_path, [{"steps": 1}, {"steps": 2}])
    assert done["warm_start"] == 2
    assert logs(first, "warm_start") == logs(second, "warm_start")


def test_only_the_last_task_stays_in_memory():
    loaded = setup.Loaded()
    configs = [resolve(presets.quickstart(), TINY | {"task.maze_size": n}) for n in (3, 4)]
    tasks = [weakref.ref(setup.prepare(config, loaded)[1].task) for config in configs]
    gc.collect()
    assert [task() is not None for task in tasks] == [False, True]


def test_prompts_are_tokenised_once_and_only_so_many_are_kept(monkeypatch):
    collector = setup.prepare(resolve(presets.quickstart(), TINY))[1]
    examples, renderer = collector.task.train[:50], collector.renderer
    first, again = renderer.render(examples), renderer.render(examples)
    assert all(a.tokens is b.tokens for a, b in zip(first, again, strict=True))
    assert [prompt.example.where for prompt in again] == [example.where for example in examples]
    monkeypatch.setattr(prompts, "_REMEMBERED_TOKENS", 4 * renderer.config.max_tokens)
    renderer.render(collector.task.train[50:200])
    assert len(renderer._rendered) <= 5
    np.testing.assert_array_equal(renderer.render(examples)[7].tokens, first[7].tokens)


def test_runs_with_one_start_train_in_a_row_and_on_one_worker(tmp_path):
    points = [
        {"steps": steps, "warm_start.steps": warm, "seed": seed}
        for steps in (1, 2)
        for warm in (3, 4)
        for seed in (0, 1)
    ]
    jobs, _ = sweep.plan(SweepDirectory(tmp_path), runs_of(points))
    assert [[*map(jobs.index, group)] for group in launch.by_start(jobs)] == [
        [0, 4], [2, 6], [1, 5], [3, 7]
    ]  # fmt: skip
    assert [[*map(jobs.index, queue)] for queue in launch._queues(jobs, 2)] == [
        [0, 4, 1, 5, 7, 3, 6, 2],
        [2, 6, 3, 7, 5, 1, 4, 0],
    ]


@pytest.mark.slow
@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs a core for each worker")
def test_workers_share_within_their_own_runs(tmp_path):
    points = [{"seed": seed, "optimizer.b1": b1} for b1 in (0.9, 0.5) for seed in (0, 1)]
    runs = swept(tmp_path, points, launch.SideBySide(2))
    train_tiny(tmp_path / "alone", SHORT | points[3])
    found, expected = history(runs[3]), history(tmp_path / "alone")
    for line in (*found["metrics"], *expected["metrics"]):  # a worker has fewer cores to fill
        del line["decoded_slots"], line["slot_occupancy"]
    assert found == expected
    assert logs(runs[3], "warm_start") == logs(tmp_path / "alone", "warm_start")
