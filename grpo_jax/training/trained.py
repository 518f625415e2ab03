"""Using a run's checkpoints after training: scoring them, and exporting them."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors
from jax.sharding import Mesh

from grpo_jax.config import from_flat, typed
from grpo_jax.errors import UsageError
from grpo_jax.models import weights
from grpo_jax.models.export import write_model
from grpo_jax.models.sharding import MeshConfig, make_mesh
from grpo_jax.models.source import ModelSource, open_model
from grpo_jax.models.transformer import Weights
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory
from grpo_jax.rollout.collect import EVALUATION
from grpo_jax.settings import flatten
from grpo_jax.training.checkpoints import Checkpoints, location, saved_steps
from grpo_jax.training.config import RunConfig
from grpo_jax.training.evaluation import evaluate
from grpo_jax.training.setup import Setup, assemble, open_task
from grpo_jax.training.state import State

Location = str | os.PathLike[str]

_SCORING_KEYS = (
    "seed",
    "task.",
    "prompt.",
    "eval.",
    "rollout.",
    "episode.",
    "mesh.",
    "model.compute_dtype",
)


def evaluate_run(run: Location, step: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Scores a checkpoint. Without overrides, this repeats the run's own evaluation."""
    setup, state, step = open_checkpoint(run, step, overrides)
    policy = state.decoding_weights(setup.dtype, setup.mesh)
    return evaluate(setup.collector, policy, setup.task.test, setup.config.eval, EVALUATION, step)


def open_checkpoint(
    run: Location, step: int | None, overrides: Mapping[str, Any], *, held_out: bool = True
) -> tuple[Setup, State, int]:
    """A run's policy, to be scored on held-out prompts or on its training prompts."""
    directory = RunDirectory(run)
    document = directory.require_config()
    overrides = typed(overrides)
    for key in overrides:
        if not key.startswith(_SCORING_KEYS):
            raise UsageError(f"{key} belongs to training; scoring takes {', '.join(_SCORING_KEYS)}")
    values = _located(flatten(document["config"]), document["directory"])
    values |= {"mesh.data": 1, "mesh.fsdp": -1, "mesh.tensor": 1, "loss.function": ""}
    values |= {"model.compute_dtype": document["compute_dtype"]}
    values |= {"process.rewards": "", "process.outcome_weight": 1.0}
    trained = from_flat(values)
    values["eval.metric"] = "pass@1"  # valid for any eval.samples; `trained` selects the step
    has_test = trained.eval.every or trained.task.kind == "gsm8k" or trained.task.eval_file
    if other := overrides.get("task.eval_file"):
        # Only that file is read. It stands in for the training file, which a task must have.
        values |= {"task.name": "files", "task.train_file": other, "task.mix": ()}
        values |= {"task.validation_file": "", "task.validation_share": 0.0}
        values |= {"task.validation_size": None, "task.eval_size": None}
        values |= {"task.demonstration_column": ""}
    elif held_out and not has_test:
        raise UsageError(
            f"{directory.path} held no prompts out (eval.every=0): give --config.task.eval_file"
        )
    config = from_flat(values | overrides)
    step = _chosen_step(directory, trained, step)
    source = _source(trained, document)
    task = open_task(config, hold_out=held_out or config.eval.every > 0)
    setup = assemble(config, task, make_mesh(config.mesh), source)
    state = State(_policy(directory, trained, source, setup.mesh, step), setup.base(trained.seed))
    return setup, state, step


def export(run: Location, to: Location, *, step: int | None = None) -> int:
    """Writes a checkpoint as a Hugging Face folder, with tokenizer and merged LoRA adapters.

    Args:
      run: The run directory.
      to: A new or empty folder.
      step: The checkpoint; by default the one that `eval.select` chooses.

    Returns:
      The step that was written.
    """
    directory, target = RunDirectory(run), Path(to).expanduser().resolve()
    document = directory.require_config()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"--to: {target} exists and is not an empty folder")
    config = from_flat(_located(flatten(document["config"]), document["directory"]))
    step = _chosen_step(directory, config, step)
    source, mesh = _source(config, document), make_mesh(MeshConfig())
    model = _policy(directory, config, source, mesh, step)
    if config.model.lora_rank:
        model["params"] = weights.initial_params(source, mesh, config.seed)
    with _new_folder(target) as folder:
        write_model(source, model, config.model.lora_scale, folder)
    return step


@contextlib.contextmanager
def _new_folder(target: Path) -> Iterator[Path]:
    """The target appears only once it is whole."""
    partial = target.with_name(f"{target.name}.{os.getpid()}{files.PARTIAL}")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(target)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"--to: cannot write {target}: {error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _located(values: dict[str, Any], base: str) -> dict[str, Any]:
    """Makes the paths in a run's settings independent of where the run was started."""

    def path(text: str) -> str:
        return str(Path(base, text)) if text and Path(base, text).exists() else text

    def locate(key: str, value: Any) -> Any:
        if key.endswith(("_file", "source_dir", "model.name")):
            return path(value)
        if key.endswith(("rewards", "environment", "tools")):
            specs = (spec.strip().rpartition(":") for spec in value.split(","))
            return ",".join(
                f"model:{path(name)}" if file == "model" else path(file) + colon + name
                for file, colon, name in specs
            )
        return [_located(entry, base) for entry in value] if key == "task.mix" else value

    return {key: locate(key, value) for key, value in values.items()}


def _chosen_step(run: RunDirectory, config: RunConfig, step: int | None) -> int:
    saved = saved_steps(location(run, run.require_config()))
    if step is None:
        if not saved:
            raise UsageError(f"{run.path} has no checkpoint yet, or checkpoint.every was 0")
        lines = [line for line in run.read("validation") if line["step"] <= saved[-1]]
        best = config.eval.best_step(lines)
        step = saved[-1] if best is None else best
    available = sorted({*saved, *([] if config.warm_start.steps else [0])})
    if step not in available:
        raise UsageError(f"--step: {run.path} has no checkpoint of step {step}, only {available}")
    return step


def _source(config: RunConfig, document: dict[str, Any]) -> ModelSource:
    source = open_model(config.model, document["vocabulary"])
    if source.fingerprint() != document["fingerprints"]["model"]:
        raise UsageError(f"model.name: {config.model.name} has changed since the run started")
    return source


def _policy(
    run: RunDirectory, config: RunConfig, source: ModelSource, mesh: Mesh, step: int
) -> Weights:
    rank, where = config.model.lora_rank, location(run, run.require_config())
    if step not in saved_steps(where):
        return weights.initial_policy(source, rank, mesh, config.seed)
    shapes = {"policy": weights.policy_shapes(source.architecture, rank, mesh)}
    with contextlib.closing(Checkpoints(where, read_only=True)) as checkpoints:
        return checkpoints.restore(step, shapes)[0]["policy"]
