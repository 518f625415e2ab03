"""A user's own task, learned from random weights."""

import json
import shlex
from pathlib import Path

import pytest

from grpo_jax import presets, train
from grpo_jax.cli.main import main
from grpo_jax.models.source import ModelConfig, open_model
from grpo_jax.records.run import RunDirectory

ROOT = Path(__file__).parents[2]
ONE_DEVICE = {"mesh.data": 1, "mesh.fsdp": 1}


def pass_rates(run):
    return [line["pass@1"] for line in RunDirectory(run).read("eval")]


@pytest.mark.slow
def test_the_example_learns_by_the_command_in_its_docstring(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    command = (ROOT / "examples/my_task.py").read_text().split("\n\n")[1]
    _, *words = shlex.split(command.replace("\\\n", ""))
    short = {"steps": 40, "eval.samples": 8, **ONE_DEVICE}
    flags = [f"--config.{key}={value}" for key, value in short.items()]
    assert main([*words[:-1], f"--workdir={tmp_path}", *flags]) == 0
    first, *_, last = pass_rates(tmp_path)
    assert last > first + 0.1
    document = json.loads((tmp_path / "config.json").read_text())
    assert document["config"]["task"]["options"] == {"length": 4}


def test_a_csv_file_trains_by_characters_and_exports_its_tokenizer(tmp_path):
    from transformers import AutoTokenizer

    rows = [f"{a}{b}→,{b}" for a in "abcdefgh" for b in "wxyz"]
    (tmp_path / "last.csv").write_text("\n".join(["prompt,answer", *rows]), encoding="utf-8")
    task = {"task.name": "files", "task.train_file": tmp_path / "last.csv", "task.rewards": "exact"}
    short = {"steps": 2, "rollout.prompts_per_step": 4, "eval.samples": 8, **ONE_DEVICE}
    train(presets.quickstart(), run := tmp_path / "run", overrides=task | short)
    assert pass_rates(run)[-1] > 0.5

    vocabulary = json.loads((run / "config.json").read_text(encoding="utf-8"))["vocabulary"]
    ours = open_model(ModelConfig(), vocabulary).tokenizer.encode(["ax→"], add_special=True)
    assert main(["export", str(run), f"--to={tmp_path / 'model'}", "--adapter"]) == 2  # it has none
    assert main(["export", str(run), f"--to={tmp_path / 'model'}"]) == 0
    assert AutoTokenizer.from_pretrained(tmp_path / "model")(["ax→"])["input_ids"] == ours
    assert len(ours[0]) == 3
