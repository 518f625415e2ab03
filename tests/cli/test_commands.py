"""The commands, as a user types them."""

import json

import pytest

from grpo_jax.cli.main import main
from tests.support import logs, tiny_flags, write_checkpoint

REWARDS = """
def brevity(completions, completion_ids, level, **kwargs):
    assert all(value == "easy" for value in level)
    return [-sum(ids) / 1000 for ids in completion_ids]
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["train", "--config=quickstar"], "did you mean quickstart"),
        (["train", "--config=quickstart", "--config.stepz=1"], "stepz"),
        (["train", "--config=quickstart", "--config.rollout.group_size=1"], "rollout.group_size"),
        (["train", "--config=quickstart", "--config.mesh.fsdp=64"], "mesh.fsdp=64"),
        (["train", "--config=quickstart", "--config.model.name=./nowhere"], "./nowhere"),
        (["train", "--config=quickstart", "--config.prompt.max_tokens=5"], "prompt.max_tokens"),
        (["train", "--config=files", "--config.task.train_file=absent.csv"], "absent.csv"),
        (["train", "--config=quickstart", "--bogus"], "--bogus"),
        (["sweep", "--config=quickstart", "--vary", "loss.kl_cof=0,1"], "loss.kl_cof"),
        (["sweep", "--config=quickstart", "--vary", "rollout.group_size=4,1"], "group_size"),
        (["sweep", "--config=quickstart", "--config.model.name=./nowhere"], "./nowhere"),
        (["sweep", "--config=quickstart", "--seeds", "0"], "--seeds"),
        (["eval", "nothing"], "not a run directory"),
        (["export", "nothing", "--to=out"], "not a run directory"),
        (["report", ".", "--config.seed=1"], "--config.seed"),
    ],
)
def test_a_mistake_gives_one_message_and_writes_nothing(tmp_path, capsys, words, named):
    assert main(words) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert named in message
    assert not list(tmp_path.iterdir())


def test_a_config_file_that_fails_is_named_with_its_line(tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def get_config():\n    return 1 / 0\n")
    assert main(["train", "--config=mine.py"]) == 2
    assert "ZeroDivisionError: division by zero (mine.py, line 2)" in capsys.readouterr().err


def test_own_data_rewards_and_model_from_preview_to_export(tmp_path, capsys, monkeypatch):
    write_checkpoint(tmp_path / "base")
    rows = "".join(f"What is {n} + 1?;{n + 1:03};easy\r\n" for n in range(6))
    (tmp_path / "train.csv").write_bytes(f"\ufeffQuestion;Answer;level\r\n{rows}".encode())
    dev = [{"question": f"And {n}?", "answer": n, "level": "easy"} for n in range(3)]
    (tmp_path / "dev.jsonl").write_text("\n".join(map(json.dumps, dev)))
    more = [{"prompt": f"Or {n}?", "answer": n, "level": "easy"} for n in range(2)]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, more)))  # no demonstrations
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    settings = {
        "task.train_file": "train.csv",
        "task.eval_file": "dev.jsonl",
        "task.demonstration_column": "question",
        "task.rewards": "math,my_rewards.py:brevity",
        "model.name": "base",
        "steps": 2,
        "rollout.prompts_per_step": 2,
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 4,
        "mesh.fsdp": 1,
    }
    flags = ["--config=files", *(f"--config.{key}={value}" for key, value in settings.items())]

    assert main(["preview", *flags, "--json", "--limit", "2"]) == 0
    shown = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["prompt"], line["answer"]) for line in shown] == [
        (f"<s><user>What is {n} + 1?</s><assistant>", f"00{n + 1}") for n in range(2)
    ]

    assert main(["train", *flags, "--workdir=run"]) == 0
    assert all(line["grad_norm"] > 0 for line in logs("run"))
    assert main(["audit", "run", "--verify"]) == 0

    monkeypatch.chdir(tmp_path / "run")  # the run's relative paths still work from elsewhere
    capsys.readouterr()
    other = ["--config.task.eval_file=../more.jsonl", "--config.eval.samples=2"]
    assert main(["eval", ".", "--json", "--step=0", "--config.mesh.fsdp=1", *other]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["step"], line["count"], line["samples"]) == (0, 2, 2)
    assert main(["export", ".", "--to=../out"]) == 0
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {
        path.name for path in (tmp_path / "out").iterdir()
    }
    assert main(["export", ".", "--to=../out"]) == 2

    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.csv").write_text("question,answer,level\nOther?,1,easy\n")
    assert main(["train", *flags, "--config.steps=3", "--workdir=run"]) == 2
    assert "task.train_file" in capsys.readouterr().err


def test_preview_needs_no_weights(tmp_path, capsys):
    (write_checkpoint(tmp_path / "base") / "model.safetensors").unlink()
    assert main(["preview", "--config=arithmetic", "--config.model.name", "base"]) == 0
    assert "Reply with only the number.</s><assistant>" in capsys.readouterr().out


def test_a_full_disk_is_named_and_the_run_resumes(tmp_path, capsys):
    command = ["train", *tiny_flags(), "--workdir=run"]
    assert main([*command, "--config.steps=2"]) == 0
    log = tmp_path / "run" / "metrics.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        opened = type(log).open

        def full(path, mode="r", *args, **kwargs):
            if path == log and mode == "a":
                raise OSError(28, "No space left on device")
            return opened(path, mode, *args, **kwargs)

        patch.setattr(type(log), "open", full)
        assert main(command) == 2
    assert "metrics.jsonl: No space left on device" in capsys.readouterr().err
    assert main(command) == 0
    assert [line["step"] for line in logs("run")] == [1, 2, 3, 4]
    assert main(["audit", "run", "--verify"]) == 0
