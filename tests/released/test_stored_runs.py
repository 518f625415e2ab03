"""Runs stored by each released format open, verify and go on as that release would have."""

import contextlib
import json
import shutil
from pathlib import Path
from unittest import mock

import pytest
from safetensors.numpy import load_file

import grpo_jax
from grpo_jax import presets
from grpo_jax.cli.main import main
from grpo_jax.models.weight_files import Files
from grpo_jax.settings import flatten
from tests.released.record import RUNS, command, logged
from tests.support import TINY, train_tiny, write_checkpoint

ARCHIVES = sorted(Path(__file__).parent.glob("format_*.tar.xz"))
SINGLE = [name for name in RUNS if name != "sweep"]


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name.partition(".")[0])
def stored(request, tmp_path):
    shutil.unpack_archive(request.param, tmp_path, filter="data")
    with contextlib.chdir(tmp_path):
        yield tmp_path


def settings(run):
    return json.loads((run / "config.json").read_text())["config"]


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_verifies_and_resumes_to_the_released_losses_and_gradients(stored, name):
    runs = [path.parent for path in (stored / name).rglob("config.json")]
    before = list(map(settings, runs))
    assert [main(["audit", str(run), "--verify"]) for run in runs] == [0] * len(runs)
    for steps in (3, 4):
        assert main([*command(name), f"--config.steps={steps}"]) == 0
    expected = json.loads((stored / "next.json").read_text())
    for run, old in zip(runs, before, strict=True):
        assert main(["audit", str(run), "--verify"]) == 0
        for section, values in old.items():
            if isinstance(values, dict):
                assert {key: settings(run)[section][key] for key in values} == values
        for line, theirs in zip(logged(run)[run.name], expected[run.name], strict=True):
            numbers = {k: v for k, v in theirs.items() if isinstance(v, int | float)}
            numbers = {k: v for k, v in numbers.items() if not k.endswith(("_seconds", "_flops"))}
            assert {k: line[k] for k in numbers} == pytest.approx(numbers, rel=1e-3, abs=2e-5)


@pytest.mark.parametrize("name", SINGLE)
def test_a_stored_run_evaluates_as_it_did_and_exports(stored, name, capsys):
    assert main(["eval", name, "--json"]) == 0
    line = json.loads(capsys.readouterr().out)
    theirs = json.loads((stored / name / "eval.jsonl").read_text().splitlines()[-1])
    old = {key: value for key, value in flatten(theirs).items() if not key.startswith("total_")}
    assert old.items() <= flatten(line).items()
    assert grpo_jax.export(name, "exported") == 2
    assert main(["audit", name, "--json"]) == 0


def test_a_stored_sweep_reports(stored):
    assert main(["report", "sweep"]) == 0
    table = grpo_jax.load_sweep("sweep").to_pydict()
    assert (table["recipe"], table["status"]) == (["dapo", "cispo"], ["finished"] * 2)


def test_only_a_run_of_format_1_goes_on_without_a_tied_output_matrix_that_differs(tmp_path):
    def edit(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + 1

    model = write_checkpoint(tmp_path / "model", {"tie_word_embeddings": True}, edit)
    run, brief = tmp_path / "seed=0", {"model.name": str(model), "warm_start.steps": 0}

    def swept(steps):
        settings = TINY | brief | {"eval.every": 0, "steps": steps}
        return grpo_jax.sweep(presets.quickstart(), tmp_path, seeds=1, overrides=settings)

    with mock.patch.object(Files, "_equal", return_value=True):  # format 1 did not compare them
        swept(1)
    with pytest.raises(grpo_jax.UsageError, match="the two differ"):
        grpo_jax.export(run, tmp_path / "refused")
    document = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(document | {"first_format": 1}))
    assert train_tiny(run, brief | {"eval.every": 0, "steps": 2})["step"] == 2
    assert swept(3)["status"].to_pylist() == ["finished"]
    assert grpo_jax.export(run, tmp_path / "exported") == 3
    assert "lm_head.weight" not in load_file(tmp_path / "exported" / "model.safetensors")
