"""The benchmark's arithmetic, its table and its inputs. No trainer runs here."""

import dataclasses
import importlib
import re
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "experiments" / "benchmarks"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def run(trainer, seconds, dtype=""):
    steps = [
        {"step_seconds": s, "collect_seconds": s / 4, "update_seconds": 3 * s / 4}
        | {"total_tokens": 16 * number, "model_flops": 600}
        for number, s in enumerate(seconds, 1)
    ]
    times = {"wall_seconds": sum(seconds), "first_step_seconds": seconds[0]}
    return {"trainer": trainer, "dtype": dtype, "peak_bytes": 2e9, "steps": steps} | times


def work(load, name, *runs):
    workload = dataclasses.replace(load("workloads").WORKLOADS[name].shrunk(), steps=4)
    return {"workload": dataclasses.asdict(workload), "runs": runs}


@pytest.mark.parametrize(("name", "seconds"), [("W1", 2), ("W3", 3), ("W4", 109)])
def test_each_workload_is_timed_in_its_own_way(load, name, seconds):
    rows = load("summary").workload_figures(work(load, name, run("ours", [100, 1, 2, 6])), 1.0)
    assert rows["ours", ""]["seconds"] == seconds
    assert "ratio" not in rows["ours", ""]


def test_the_table_compares_with_the_fastest_peer_and_names_failures(load):
    w1 = work(
        load,
        "W1",
        *(run("ours", [9, s, s, s]) for s in (1, 2, 7)),
        run("trl", [9, 8, 8, 8], "float32"),
        run("trl", [9, 6, 6, 6], "bfloat16"),
        {"trainer": "tunix", "dtype": "float32", "error": "exit status 1"},
    )
    results = {"machine": "A", "matrix_speed": {"float32": 1200.0}, "workloads": [w1]}
    lines = [" ".join(line.split()) for line in load("summary").table(results).splitlines()]
    assert "ours 2.000 3.00× 0.500 1.500 16 9.0 - 2.00 25%" in lines
    assert "trl float32 8.000 0.75× 2.000 6.000 16 9.0 - 2.00 -" in lines
    assert "tunix float32 failed, and is not in the ratios" in lines


def test_the_peers_get_distinct_prompts_of_twelve_tokens(load, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    job = load("prepare").make_job(load("workloads").WORKLOADS["W4"], {})
    assert job.rows[0] == job.rows[3] != job.rows[1]  # the order depends on the seed alone
    assert len({row["prompt"] for row in job.rows[0]}) == 50 * 32
    assert {row["length"] for row in job.rows[0]} == {12}


def test_the_records_benchmark_writes_an_audit(load, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["records.py", "--steps=2", "--slices=2"])
    load("records").main()
    assert re.search(r"[1-9]\d* kB of audit", capsys.readouterr().out)


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs on Linux")
def test_a_process_is_measured_or_its_failure_kept(load, tmp_path):
    code = (
        f"import sys, pathlib; sys.path.append({str(FOLDER)!r}); import job; "
        "job.StepLog(pathlib.Path(sys.argv[1])).end_step()"
    )
    measure = load("processes").measure
    done = measure([sys.executable, "-c", code, tmp_path / "a"], tmp_path / "a", {})
    assert len(done["steps"]) == 1
    assert 0 < done["first_step_seconds"] <= done["wall_seconds"]
    failed = measure([sys.executable, "-c", "exit('no memory')"], tmp_path / "b", {})
    assert failed == {"error": "exit status 1\nno memory\n"}
