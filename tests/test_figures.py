"""The figures' harness, each experiment's design, its published tables, and the config files."""

import csv
import dataclasses
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

import grpo_jax
from experiments.figures import NAMES, methods, script
from experiments.figures.__main__ import main
from experiments.figures.harness import measures, plots, publication, study
from experiments.figures.harness.claims import Claim, Mechanism, judge
from experiments.figures.harness.session import Session
from experiments.figures.harness.starts import FromStarts, as_started
from experiments.figures.harness.study import SMOKE, Study, run_study
from grpo_jax import presets, terminal
from grpo_jax.cli import options
from grpo_jax.config import changed, idle, make_config, resolve, to_dict
from grpo_jax.records.sweep import SweepDirectory
from grpo_jax.study.analysis.runs import read_runs
from grpo_jax.study.sweeps import sweep, sweep_design
from grpo_jax.training.sharing import start_of
from tests.study.synthetic import NORM, RATE, write_prompts, write_run
from tests.support import TINY

ROOT = Path(__file__).parents[1]
CONFIGS = sorted(str(p.relative_to(ROOT / "configs")) for p in ROOT.glob("configs/**/*.py"))
FULL_SCALE = ("maxrl_maze", "maxrl_gsm8k", "dr_grpo", "dapo", "grpo_gsm8k")
STUDIES = {name: script(name).STUDY for name in NAMES if hasattr(script(name), "STUDY")}


# Claims


@pytest.mark.parametrize(
    ("differences", "bounds", "verdict"),
    [
        ([1, 2, 3, 4, 5], {}, "holds"),
        ([1, 2, 3, 4, 5], {"margin": 9}, "holds"),
        ([-1, -2, -3, -4, -5], {}, "fails"),
        ([-1, 0, 1, 2, 3], {}, "inconclusive"),
        ([-1, 0, 1, 2, 3], {"margin": 2}, "inconclusive"),
        ([-1, 0, 1, 2, 3], {"margin": 3}, "equivalent"),
        ([-1, 0, 1, 2, 3], {"above": -1}, "holds"),
        ([1, 2, 3, 4, 5], {"above": 5}, "fails"),
        ([0, 0, 0, 0, 0], {}, "inconclusive"),
        ([1], {}, "inconclusive"),
        ([1, 2, 3, 4, math.nan], {}, "untested"),
        ([1, 2, 3, 4, 5], {"needs": Mechanism("", lambda d: d, 3)}, "holds"),
        ([1, 2, 3, 4, 5], {"needs": Mechanism("", lambda d: d, 3.1)}, "untested"),
        ([1, 2, 3, 4, 5], {"needs": Mechanism("", lambda _: math.nan, 1)}, "untested"),
    ],
)
def test_verdicts(differences, bounds, verdict):
    (row,) = judge([Claim("", lambda d: d, lambda _: 0, **bounds)], differences)
    assert row["verdict"] == verdict


def test_the_interval_is_paired_and_widens_for_looks_and_for_prompts():
    claim = Claim("", lambda u: u[0], lambda u: u[1], above=-7)
    units = [(100 * i + i, 100 * i) for i in range(1, 6)]
    (row,), (early,) = judge([claim], units), judge([claim], units, looks=(5, 10))
    half = 2.7764 * math.sqrt(2.5 / 5)
    assert (row["low"], row["difference"], row["high"]) == pytest.approx(
        (3 - half, 3, 3 + half), abs=1e-3
    )
    assert early["low"] < row["low"] - 0.5
    # Two prompts that differ by 2 in every seed: a standard error of 1, with one degree of freedom.
    by_prompt = [(left + np.array([-1, 1]), np.full(2, right)) for left, right in units]
    assert judge([claim], by_prompt)[0]["high"] == pytest.approx(3 + math.hypot(half, 12.706), 1e-3)


def test_measures_choose_slices_and_an_equal_budget(tmp_path):
    for name, rollouts in (("cheap", 4), ("dear", 8)):
        run = write_run(tmp_path / name, 0.8, rollouts=rollouts)
        write_prompts(run, 4, {"pass@1": [0.1, 0.2, 0.4]}, slice=["a", "b", "a"])
    seed = {name: read_runs(tmp_path / name)[0][0] for name in ("cheap", "dear")}
    assert measures.after("dear", "pass@1")(seed).tolist() == [0.1, 0.2, 0.4]
    assert measures.after("dear", "pass@1", ["a"])(seed).tolist() == [0.1, 0.4]
    assert np.isnan(measures.after("dear", "pass@1", ["c"])(seed)).all()
    assert measures.at_equal("total_rollouts", "dear", "cheap")(seed) == pytest.approx(0.4)
    assert measures.at_equal("total_rollouts", "cheap", "dear")(seed) == pytest.approx(0.8)


# Studies, with chosen scores in the place of training


@dataclasses.dataclass
class Scripted:
    """A launcher. `mean` gains 0.02 ± 0.01, and validates best at a rate beyond those tried."""

    best_rate: float = 3e-3
    trained: list = dataclasses.field(default_factory=list)

    def check(self, jobs):
        pass

    def train(self, directory, jobs):
        for job in jobs:
            self.trained.append(job.config)
            mean, rate = job.config.advantage.normalization == "mean", job.entry.settings[RATE]
            validation = 0.9 - abs(math.log(rate / (self.best_rate if mean else 3e-4))) / 100
            score = 0.3 + mean * (0.02 + 0.01 * (-1) ** job.config.seed)
            run = write_run(directory.run(job.entry).path, score, validation=validation)
            run.write_config({"config": to_dict(job.config), "fingerprints": {}, "code": {}})
            yield job, None


@pytest.fixture
def scripted(tmp_path, monkeypatch):
    """Runs a study of two variants, and returns its verdict file."""
    monkeypatch.setattr(sweep, "check_comparable", lambda *arguments: None)
    monkeypatch.setattr(study, "write_report", lambda path: None)
    claim = Claim("", *(lambda seed, v=v: seed[v].result["pass@1"] for v in ("new", "old")))
    config, variants = make_config({"steps": 4}), {"old": {}, "new": {NORM: "mean"}}

    def conduct(launcher, flags=(), **options):
        session = Session(tmp_path, overrides=dict(flags), launcher=launcher)
        run_study(session, Study(config, variants, [claim], **options))
        return json.loads((tmp_path / "verdicts.json").read_bytes())

    return conduct


def test_a_study_widens_its_search_stops_once_decided_and_resumes(scripted):
    found = scripted(launcher := Scripted(), own_rates=True)
    assert found["rates"] == {"old": 3e-4, "new": 3.33e-3}
    assert [(row["verdict"], row["units"]) for row in found["verdicts"]] == [("holds", 6)]
    validated = [run.seed for run in launcher.trained if run.task.validation_size]
    assert sorted(validated) == [100] * 8 + [101] * 8
    assert sorted(run.seed for run in launcher.trained[16:]) == sorted([*range(6)] * 2)
    assert (scripted(again := Scripted(), own_rates=True), again.trained) == (found, [])


def test_a_shared_rate_is_the_baselines(scripted):
    assert scripted(Scripted())["rates"] == {"old": 3e-4, "new": 3e-4}


def test_a_rate_at_an_edge_and_a_flag_that_merges_variants_are_refused(scripted):
    with pytest.raises(grpo_jax.UsageError, match=r"new is .* edge"):
        scripted(Scripted(best_rate=10), own_rates=True)
    with pytest.raises(grpo_jax.UsageError, match="fixes a setting"):
        scripted(Scripted(), {RATE: 1e-4, NORM: "std"})


def test_a_stored_start_trains_as_the_first_did_in_another_sweep(tmp_path, monkeypatch):
    def losses(name):
        directory = SweepDirectory(tmp_path / name)
        flags = TINY | {"steps": 1, "checkpoint.every": 0}
        runs = sweep_design.design(presets.quickstart(), None, flags, {}, 1)
        assert not sweep.run_sweep(directory, runs, FromStarts(folder=tmp_path / "starts"))
        (run,), _ = read_runs(directory.path)
        log = (run.directory.path / "warm_start.jsonl").read_text(encoding="utf-8")
        return log, [line["entropy"] for line in run.evaluations]

    first = losses("first")
    monkeypatch.setattr("experiments.figures.harness.starts.warm_start", pytest.fail)
    assert losses("second") == first
    assert first[0].count("\n") == TINY["warm_start.steps"]


# The experiments


def work(run, evaluations):
    """In sampled rollouts, of which an update costs about half as much again."""
    rounds = 2 if run.rollout.flat_groups == "resample" else 1
    batch = run.rollout.prompts_per_step * run.rollout.group_size
    return run.steps * batch * (rounds + run.update.epochs / 2) + evaluations * run.eval.samples


@pytest.mark.parametrize("name", STUDIES)
def test_a_studys_variants_resolve_share_a_start_and_fit_the_budget(name, monkeypatch):
    monkeypatch.setattr(terminal, "say_once", pytest.fail)
    own = STUDIES[name]
    points = own.points([(label, own.rates[0]) for label in own.variants], [0])
    designed = sweep_design.design(own.config, points, {}, {}, None)
    assert [run.label for run in designed] == list(own.variants)
    assert sweep_design.ineffective(designed, changed(own.config, {})) == []
    runs = {run.label: run.config for run in designed}

    first = designed[0].config
    preset = study.on_testbed(getattr(presets, first.task.name)(), {})
    usual = dataclasses.replace(resolve(preset), model=first.model)
    assert {start_of(as_started(run)) for run in runs.values()} == {start_of(as_started(usual))}

    searched = (len(own.rates) + 1) * len(study.SEARCH_SEEDS)
    total = searched * sum(work(runs[label], 2 * 384) for label in own.searched)
    for run in runs.values():
        total += own.most_seeds * work(run, 256 * (1 + run.steps // run.eval.every))
    assert total <= 45 * work(resolve(presets.chain()), 4 * 128)  # which takes a minute


@pytest.mark.parametrize("name", methods.SWEEPS)
def test_a_comparison_of_methods_starts_its_variants_from_one_model(name):
    config, points = options.load_config(str(ROOT / f"configs/{name}.py"))
    runs = sweep_design.design(config, points, {}, {}, 1)
    assert len({start_of(as_started(run.config)) for run in runs}) == 1 < len(runs)


def test_every_script_is_listed_and_documented(capsys):
    scripts = {path.stem for path in (ROOT / "experiments/figures").glob("[a-z]*.py")}
    assert main([]) == 0
    assert {line.split()[0] for line in capsys.readouterr().out.splitlines()} == scripts
    page = (ROOT / "docs/reproductions.md").read_text(encoding="utf-8")
    assert [name for name in NAMES if f"`{name}`" not in page] == []


def test_the_manuals_tables_are_those_of_the_stored_verdicts():
    for path, text in publication.pages().items():
        assert path.read_text(encoding="utf-8") == text, "run `make figure FLAGS=--publish`"


def test_a_published_verdict_reaches_the_table_unless_its_claim_has_changed(tmp_path):
    (docs := tmp_path / "docs").mkdir()
    for page in ("reproductions.md", "methods.md"):
        shutil.copy(ROOT / "docs" / page, docs)
    first, second, _ = script("pass_at_k").CLAIMS
    needs = dataclasses.replace(first.needs, measure=lambda _: 0.75)
    read = {"left": lambda d: d, "right": lambda _: 0, "needs": needs}
    claims = [dataclasses.replace(first, **read), dataclasses.replace(second, margin=9, **read)]
    Session(tmp_path / "pass_at_k").conclude(judge(claims, [-1, 0, 1, 2, 3]), rates={"GRPO": 3e-4})
    publication.publish(tmp_path / "pass_at_k", docs)
    publication.write_pages(docs)
    page = (docs / "reproductions.md").read_text(encoding="utf-8")
    # A t-test has 80% power for a mean of 1 and a variance of 2.5 with 21.6 seeds.
    assert (
        "| 1.000, 0.0000 | +1.000 [−0.963, +2.963] | inconclusive: needs about 22 seeds |" in page
    )
    assert f"| {second.text} | {second.paper} |  |  | not run |" in page
    assert f"| {needs.text} | 0.1 | 0.750 |" in page
    assert "It used 5 seeds. The learning rate was 0.0003." in page


def test_a_stored_result_is_reused_only_with_its_settings(tmp_path):
    session = Session(tmp_path)
    assert session.remembered("x", {"n": (1, 2)}, lambda: {"y": np.ones(1)}) == {"y": [1]}
    assert session.remembered("x", {"n": (1, 2)}, pytest.fail) == {"y": [1]}
    with pytest.raises(grpo_jax.UsageError, match="other settings"):
        session.remembered("x", {"n": 3}, pytest.fail)


def test_the_table_holds_the_plotted_intervals():
    curve = plots.mean_curve("c", [1, 2], [[0, 5], [2, math.nan]])
    both, one = plots.numbers([plots.Panel("p", "x", [curve])])
    assert (both["y"], both["high"]) == pytest.approx((1, 13.706), abs=1e-3)
    assert (one["y"], one["high"]) == (5, None)


def test_mistakes_are_refused(tmp_path):
    with pytest.raises(SystemExit, match="2"):
        main(["nothing"])
    with pytest.raises(SystemExit, match="2"):
        main(["theory", "--publish", "--smoke"])
    assert main(["theory", f"--workdir={tmp_path}", "--config.steps=3"]) == 2
    assert main(["gsm8k", "--smoke", f"--workdir={tmp_path}", "--config.eval.samples=4"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["theory", "maxrl_classification", "r1_zero", "dapo", "gsm8k"])
def test_an_experiment_draws_and_then_redraws_without_training(tmp_path, name):
    """`make figures FLAGS=--smoke` runs the others too."""

    def results():
        found = [*tmp_path.glob("*/*/*.json"), *tmp_path.rglob("metrics.jsonl")]
        return {path: path.stat().st_mtime_ns for path in found if path.name != "sweep.json"}

    command = [name, "--smoke", f"--workdir={tmp_path}"]
    assert main(command) == 0
    trained, pictures = results(), list((tmp_path / name).glob("*.png"))
    tables = {path: path.read_text(encoding="utf-8") for path in (tmp_path / name).glob("*.csv")}
    assert pictures
    for picture in pictures:
        assert picture.with_suffix(".pdf").read_bytes().startswith(b"%PDF")
        rows = csv.DictReader(tables[picture.with_suffix(".csv")].splitlines())
        assert any(math.isfinite(float(row["y"])) for row in rows)
    if name == "theory":  # it trains nothing
        return
    assert trained
    assert tmp_path / name / "verdicts.csv" in tables
    for path in tables:
        path.unlink()
    assert main(command) == 0
    assert results() == trained
    assert {path: path.read_text(encoding="utf-8") for path in tables} == tables


@pytest.mark.parametrize("file", CONFIGS)
def test_a_config_has_no_idle_setting_and_leaves_its_recipe_alone(file, monkeypatch):
    monkeypatch.setattr(terminal, "say_once", pytest.fail)
    config, points = options.load_config(str(ROOT / "configs" / file))
    runs = sweep_design.design(config, points, {}, {}, None)
    assert len(runs) == len(points or [{}])
    assert sweep_design.ineffective(runs, changed(config, {})) == []
    assert idle([resolve(config)], changed(config, {})) == []


@pytest.mark.parametrize(
    ("overrides", "train_file", "eval_file"),
    [
        ({"task.name": "maze"}, "", ""),
        ({"task.name": "gsm8k"}, "", ""),
        ({"task.name": "gsm8k", "task.eval_file": "hard.csv"}, "", "hard.csv"),
        ({"task.train_file": "mine.csv"}, "mine.csv", "hf:HuggingFaceH4/aime_2024"),
    ],
)
def test_another_task_replaces_the_data_that_a_config_names(overrides, train_file, eval_file):
    config, _ = options.load_config(str(ROOT / "configs/full_scale/dapo.py"))
    task = resolve(config, overrides).task
    assert (task.train_file, task.eval_file) == (train_file, eval_file)


@pytest.mark.slow
@pytest.mark.parametrize("name", FULL_SCALE)
def test_a_full_scale_config_trains_at_a_reduced_size(tmp_path, name):
    config, _ = options.load_config(str(ROOT / f"configs/full_scale/{name}.py"))
    reduced = SMOKE | {
        "model.name": "",
        "model.mlp_width": None,
        "model.kv_heads": None,
        "task.name": "maze",
        "task.maze_size": 4,
        "prompt.instruction": "",
        "rollout.prompts_per_step": 16,
        "rollout.group_size": 8,
        "rollout.max_new_tokens": 12,
        "eval.samples": 8,
        "checkpoint.every": 0,
    }
    assert grpo_jax.train(config, tmp_path, overrides=reduced)["status"] == "finished"
