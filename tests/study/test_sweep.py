import csv
import os
from pathlib import Path

import pytest

from grpo_jax import UsageError, presets, terminal
from grpo_jax.cli import options
from grpo_jax.cli.main import main
from grpo_jax.config import to_dict
from grpo_jax.records.sweep import SweepDirectory
from grpo_jax.study.sweeps import launch, sweep
from grpo_jax.study.sweeps.sweep_design import design, ineffective
from grpo_jax.training.setup import prepare
from tests.support import TINY, history, logs, tiny_flags, train_tiny

CONFIGS = sorted((Path(__file__).parents[2] / "configs").glob("[a-z]*.py"))


def points(own=None, flags=None, axes=None, seeds=None, **options):
    runs = design(presets.quickstart(), own, flags or {}, axes or {}, seeds, **options)
    return [(*run.values(run.keys).values(), run.config.seed) for run in runs]


def test_an_axis_or_flag_replaces_the_same_key_and_others_are_crossed():
    own = presets.quickstart_sweep()
    assert len(points(own)) == 12
    assert points(own, axes={"advantage.normalization": ["mean"]}, seeds=2) == [
        ("mean", 0),
        ("mean", 1),
    ]
    assert points(own, flags={"seed": "7"}) == [("std", 7), ("none", 7), ("mean", 7)]
    assert len(points(own, axes={"loss.kl_coef": ["0", "0.1", "1e-1"]})) == 24


def test_a_configs_own_sweep_that_replaces_part_of_a_varied_recipe_is_pointed_out(capsys):
    terminal.say_once.cache_clear()
    points = [{"advantage.normalization": "std", "loss.entropy_coef": 0.1}]
    design(presets.quickstart(), points, {}, {"recipe": ["grpo", "dr_grpo"]}, None)
    (warning,) = capsys.readouterr().err.splitlines()
    assert "sets advantage.normalization, which replaces recipe=dr_grpo's 'none'" in warning


def test_one_at_a_time_starts_from_the_baseline():
    axes = {"loss.kl_coef": [0.1], "rollout.group_size": [4, 8]}
    assert points(axes=axes, one_at_a_time=True) == [(0.0, 8, 0), (0.1, 8, 0), (0.0, 4, 0)]


def test_a_setting_that_can_have_no_effect_is_pointed_out():
    def warnings(flags):
        axes = {"loss.clip_high": [0.2, 0.28], "loss.kl_coef": [0, 0.1]}
        return ineffective(design(presets.quickstart(), None, flags, axes, None))

    (warning,) = warnings({})
    assert "loss.clip_high" in warning
    assert "one update per batch" in warning
    assert warnings({"update.epochs": 2}) == []


@pytest.mark.parametrize(("rewards", "warnings"), [("", 1), ("maze", 0)])
def test_step_scores_use_the_std_whatever_the_normalization(rewards, warnings):
    flags = {"advantage.normalization": "none", "process.rewards": rewards}
    runs = design(presets.quickstart(), None, flags, {"advantage.ddof": [0, 1]}, None)
    assert len(ineffective(runs)) == warnings


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_shipped_sweeps_are_sound(path):
    config, own = options.load_config(str(path))
    runs = design(config, own, {}, {}, None)
    assert len(runs) == len(own)
    assert ineffective(runs) == []
    assert len(prepare(runs[-1].config)[1].task.test) > 0


def test_every_run_gets_its_own_safe_directory(tmp_path):
    axes = {"prompt.system": ["a/b", "a_b", "A_b", "../" * 99], "seed": [0, 1]}
    jobs, _ = sweep.plan(SweepDirectory(tmp_path), design(presets.files(), None, {}, axes, None))
    names = [job.entry.name for job in jobs]
    assert len({name.lower() for name in names}) == 8
    assert all("/" not in name and len(name) < 200 for name in names)


def test_a_setting_that_a_stored_run_predates_had_its_default(tmp_path):
    def plan(flags, axes):
        return sweep.plan(directory, design(presets.quickstart(), None, flags, axes, None))[0]

    directory = SweepDirectory(tmp_path)
    (job,) = plan({}, {})
    stored = to_dict(job.config)
    del stored["loss"]["entropy_coef"], stored["curriculum"], stored["max_rollouts"]
    directory.write([job.entry])
    directory.run(job.entry).path.mkdir()
    directory.run(job.entry).write_config({"config": stored})
    jobs = plan({}, {"loss.entropy_coef": [0, 0.1]})
    assert [job.entry.name for job in jobs] == ["seed=0", "entropy_coef=0.1,seed=0"]
    with pytest.raises(UsageError, match=r"loss\.entropy_coef was 0\.0 and is now 0\.1"):
        plan({"loss.entropy_coef": 0.1}, {})


def statuses(directory):
    with (directory / "results.csv").open(encoding="utf-8-sig") as file:
        return [row["status"] for row in csv.DictReader(file)]


def test_only_missing_runs_are_trained(tmp_path, capsys, monkeypatch):
    trained, attempt = [], launch.attempt
    monkeypatch.setattr(
        launch, "attempt", lambda c, r, s: trained.append(r.path.name) or attempt(c, r, s)
    )
    command = ["sweep", *tiny_flags(), f"--workdir={tmp_path / 'sweep'}"]
    command += ["--vary", "advantage.normalization=std,mean"]
    assert main([*command, "--seeds=1", "--dry-run"]) == 0
    assert capsys.readouterr().out.split() == [
        *("new", "normalization=std,seed=0", "new", "normalization=mean,seed=0")
    ]
    assert not (tmp_path / "sweep").exists()
    assert main([*command, "--seeds=1"]) == 0
    assert main([*command, "--seeds=1", "--vary", "advantage.ddof=0,1"]) == 0
    assert trained == [
        "normalization=std,seed=0",
        "normalization=mean,seed=0",
        "normalization=std,ddof=1,seed=0",
        "normalization=mean,ddof=1,seed=0",
    ]
    assert statuses(tmp_path / "sweep") == ["finished"] * 4
    assert (tmp_path / "sweep" / "report.html").exists()
    assert main([*command, "--seeds=2", "--config.loss.kl_coef=0.1"]) == 2
    assert "loss.kl_coef" in capsys.readouterr().err
    assert len(trained) == 4


def test_a_failed_run_is_reported_and_the_rest_go_on(tmp_path, capsys):
    (tmp_path / "r.py").write_text("def broken(**_):\n    raise KeyError('judge')\n")
    rewards = f"task.rewards={tmp_path / 'r.py'}:broken,maze"
    flags = [*tiny_flags(), "--config.advantage.normalization=std", "--config.seed=0"]
    assert main(["sweep", *flags, "--vary", rewards, f"--workdir={tmp_path / 's'}"]) == 1
    assert "judge" in capsys.readouterr().err
    assert statuses(tmp_path / "s") == ["failed", "finished"]


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs a core for each worker")
@pytest.mark.slow
def test_runs_side_by_side_equal_runs_in_turn(tmp_path):
    directory = SweepDirectory(tmp_path / "sweep")
    (tmp_path / "judge.py").write_text("def score(completions):\n    raise OSError('absent')\n")
    rewards = ["maze", f"{tmp_path / 'judge.py'}:score"]
    runs = design(presets.quickstart(), None, TINY, {"task.rewards": rewards}, 2)
    assert sweep.run_sweep(directory, runs, launch.SideBySide(2)) == 2
    assert ["absent" in (entry.error or "") for entry in directory.read()] == [0, 0, 1, 1]
    train_tiny(tmp_path / "alone", {"seed": 1})
    assert logs(directory.run(directory.read()[1]).path, "eval") == logs(tmp_path / "alone", "eval")


PREEMPTED = """
import os, pathlib, signal, time

def score(completions, trainer_state, **_):
    once = pathlib.Path(__file__).with_suffix(".sent")
    if trainer_state.global_step == 1 and not once.exists():
        once.touch()
        os.kill(os.getppid(), signal.SIGUSR2)  # as Slurm warns submitit's process
        time.sleep(600)
    return [len(text) for text in completions]
"""


@pytest.mark.slow
def test_a_preempted_job_saves_is_queued_again_and_resumes(tmp_path):
    (tmp_path / "reward.py").write_text(PREEMPTED)
    settings = TINY | {"task.rewards": f"{tmp_path / 'reward.py'}:score", "checkpoint.every": 9}
    directory = SweepDirectory(tmp_path / "sweep")
    runs = design(presets.quickstart(), None, settings, {}, 1)
    assert sweep.run_sweep(directory, runs, launch.Slurm({"timeout_min": "5"}, "local")) == 0
    (log,) = (directory.path / "jobs" / "logs").glob("*.err")
    assert "resuming after step 1" in log.read_text()
    train_tiny(tmp_path / "unbroken", settings)
    assert history(directory.path / "seed=0") == history(tmp_path / "unbroken")
