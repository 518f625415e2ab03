"""Records the runs that every later release must open. Run it with the release to be recorded:

    PYTHONPATH=RELEASE python tests/released/record.py tests/released/format_N.tar.xz

Each run is stored after two steps. `next.json` holds what that release logged in the two after.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

CONFIG = """\
from grpo_jax import presets


def get_config():
    config = presets.quickstart()
    config.update_from_flattened_dict({values!r})
    return config
"""
SMALL = {
    "steps": 2,
    "task.maze_size": 3,
    "task.eval_size": 4,
    "model.width": 16,
    "model.heads": 2,
    "model.mlp_width": 16,
    "model.compute_dtype": "float32",
    "warm_start.steps": 40,
    "warm_start.batch_size": 8,
    "warm_start.learning_rate": 1e-2,
    "rollout.prompts_per_step": 4,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 8,
    "optimizer.learning_rate": 1e-3,
    "eval.every": 2,
    "eval.samples": 4,
    "checkpoint.every": 2,
    "logging.tensorboard": False,
    "mesh.fsdp": 1,
}
RUNS = {
    "plain": {
        "optimizer.schedule": "cosine",
        "optimizer.warmup_steps": 1,
        "optimizer.final_fraction": 0.5,
        "optimizer.weight_decay": 0.1,
        "update.minibatches": 2,
        "update.epochs": 2,
    },
    "lora": {"model.lora_rank": 2, "optimizer.name": "sgd", "optimizer.momentum": 0.9},
    # The recipe replaced this file's `token_mean`, and the run goes on as it was trained.
    "kl": {"recipe": "grpo", "loss.aggregation": "token_mean", "reference.refresh_every": 3},
    "critic": {"recipe": "ppo", "shaping.kl_coef": 0.05, "update.minibatches": 2},
    "stale": {"rollout.staleness": 2, "rollout.flat_groups": "extend"},
    "episodes": {
        "task.environment": "maze",
        "episode.turn_tokens": 1,
        "shaping.malformed": 0.1,
        "process.rewards": "environment",
    },
    "tree": {"tree.depth": 1, "advantage.estimator": "tree", "rollout.step_tokens": 2},
    "sweep": {},
}


def command(name):
    """The words that train a run, or resume it, in the folder that holds it."""
    words = [f"--config={name}.py", f"--workdir={name}"]
    return (
        ["sweep", *words, "--vary", "recipe=dapo,cispo"] if name == "sweep" else ["train", *words]
    )


def logged(folder):
    """The last two lines of each run's metrics."""
    return {
        path.parent.name: list(map(json.loads, path.read_text().splitlines()[-2:]))
        for path in sorted(folder.rglob("metrics.jsonl"))
    }


def record(archive):
    stored, later = Path("stored"), Path("later")
    stored.mkdir()
    run = [sys.executable, "-m", "grpo_jax"]
    for name, values in RUNS.items():
        (stored / f"{name}.py").write_text(CONFIG.format(values=SMALL | values))
        subprocess.run([*run, *command(name)], cwd=stored, check=True)
    shutil.copytree(stored, later)
    for name in RUNS:
        subprocess.run([*run, *command(name), "--config.steps=4"], cwd=later, check=True)
    (stored / "next.json").write_text(json.dumps(logged(later)))
    shutil.rmtree(stored / "sweep" / "figures")
    for path in stored.rglob("*"):
        if path.name in (".lock", "report.html"):
            path.unlink()
        elif path.name == "config.json":  # wherever the archive is unpacked
            path.write_text(path.read_text().replace(str(stored.resolve()), "."))

    def anonymous(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        tar.add(stored, ".", filter=anonymous)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(target)
