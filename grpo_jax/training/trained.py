"""Using a run's checkpoints after training: scoring them, and exporting them."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
from jax.sharding import Mesh

from grpo_jax import runtime, terminal, user_code
from grpo_jax.config import check_options, from_flat, typed
from grpo_jax.engine.engine import Engine
from grpo_jax.errors import UsageError
from grpo_jax.models import weights
from grpo_jax.models.export import DTYPES, write_adapter, write_model
from grpo_jax.models.sharding import MeshConfig, make_mesh
from grpo_jax.models.source import ModelSource, open_model
from grpo_jax.models.transformer import Weights
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory, first_format
from grpo_jax.rollout.collect import EVALUATION, Collector
from grpo_jax.tasks.rewards import BUILT_IN
from grpo_jax.training import evaluation, identity
from grpo_jax.training.checkpoints import Checkpoints, location, own_steps
from grpo_jax.training.config import RunConfig
from grpo_jax.training.provenance import stored_values
from grpo_jax.training.setup import make_collector, make_model, open_task
from grpo_jax.training.state import frozen_base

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
# Scoring loads none of the code that only training calls, and uses the devices that are there.
_NO_TRAINING: dict[str, Any] = {
    "mesh.data": 1,
    "mesh.fsdp": -1,
    "mesh.tensor": 1,
    "process.rewards": "",
    "process.outcome_weight": 1.0,
    "advantage.estimator": "group",
    "loss.surrogate": "clip",
    "loss.function": "",
    "loss.mask": "",
    "optimizer.name": "adamw",
}
_OF_REWARDS = ("rewards", "reward_weights", "eval_rewards")


def evaluate(
    run: Location,
    *,
    step: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    eval_examples: Sequence[Mapping[str, Any]] | None = None,
    rewards: Sequence[Callable[..., Any] | str] | None = None,
    save: Location | None = None,
) -> dict[str, Any]:
    """Scores a run's checkpoint. With no other argument, this repeats the run's own evaluation.

    Args:
      run: The run directory, which is not changed.
      step: The checkpoint; by default the one that `eval.select` chooses.
      overrides: Values by dotted key, such as `eval.samples` or `task.eval_file`.
      eval_examples: Other rows to score.
      rewards: Functions or built-in names, in place of the run's.
      save: A new Parquet file for each prompt's scores and completions.

    Returns:
      A line as in `eval.jsonl`.
    """
    runtime.tune_compiler()
    target = None if save is None else Path(save).expanduser()
    if target and (target.exists() or not target.parent.is_dir()):
        raise UsageError(f"--save: {target} must be a new file in a folder that exists")
    overrides = dict(overrides or {})
    if rewards:
        overrides = {"task.reward_weights": "", "task.rewards": rewards} | overrides
    config, collector, engine, step = open_checkpoint(run, step, overrides, rows=eval_examples)
    made = evaluation.evaluate(
        collector, engine, collector.task.test, config.eval, EVALUATION, step
    )
    if target:
        files.write_whole(target, made.content)
    return made.line


@user_code.pinned()
def open_checkpoint(
    run: Location,
    step: int | None,
    overrides: Mapping[str, Any],
    *,
    held_out: bool = True,
    rows: Sequence[Mapping[str, Any]] | None = None,
) -> tuple[RunConfig, Collector, Engine, int]:
    """A run's policy in an engine, to be scored on held-out prompts or on its training prompts."""
    directory = RunDirectory(run)
    document = directory.require_config()
    overrides = typed(overrides)
    for key in overrides:
        if not key.startswith(_SCORING_KEYS):
            raise UsageError(f"{key} belongs to training; scoring takes {', '.join(_SCORING_KEYS)}")
    stored = stored_values(directory, document)
    values = stored | _NO_TRAINING | {"model.compute_dtype": document["compute_dtype"]}
    trained = from_flat(values)
    values["eval.metric"] = "pass@1"  # valid for any eval.samples; `trained` selects the step
    if other_rows := bool(overrides.get("task.eval_file")) or rows is not None:
        values |= _for_other_rows(trained, document)
    else:
        _check_has_prompts(directory, trained, held_out)
    if "task.rewards" in overrides:
        values |= _without_rewards(values["task.mix"])
    elif held_out:
        values |= _without_unused_objects(values, (values | overrides)["task.eval_rewards"])
    config = identity.dated(from_flat(values | overrides), identity.date_of([directory]))
    step = chosen_step(directory, trained, step)
    source = starting_source(trained, document)
    data = {"eval_examples": rows, "only_evaluation": other_rows}
    task = open_task(config, hold_out=held_out or other_rows or config.eval.every > 0, **data)
    check_options([config], overrides)
    collector = make_collector(config, task, source)
    for note in collector.task.notes:
        terminal.say_once(note)
    if not {"task.rewards", "task.eval_rewards", "task.mix", "task.name"} & overrides.keys():
        _check_own_rewards(directory, document, collector, held_out)
    now = identity.identify(config, source, collector)
    if other_rows or (held_out and not trained.eval.every):
        del now["fingerprints"]["data"]  # the run itself never read these
    found = identity.differences(document | {"config": stored}, now, overrides)
    if text := identity.listed(found, "data", "code", "unsure"):
        terminal.say(f"warning: {text}, so these scores may differ from the run's own")
    # Sized for evaluation's large batches, also if the run itself held nothing out.
    evaluating = dataclasses.replace(config, eval=dataclasses.replace(config.eval, every=1))
    model = make_model(evaluating, source, make_mesh(config.mesh))
    model = dataclasses.replace(model, seed=trained.seed)  # of the weights, whatever samples
    engine = Engine(model)
    engine.set_weights(
        frozen_base(model) | saved_policy(directory, trained, source, model.mesh, step)
    )
    return config, collector, engine, step


def _check_has_prompts(run: RunDirectory, trained: RunConfig, held_out: bool) -> None:
    task = trained.task
    if task.kind == "files" and not (task.train_file or task.mix):
        raise UsageError(
            f"{run.path} was given its rows from Python: pass eval_examples, or give "
            "--config.task.eval_file"
        )
    if held_out and not (trained.eval.every or task.kind == "gsm8k" or task.eval_file):
        raise UsageError(
            f"{run.path} held no prompts out (eval.every=0): give --config.task.eval_file"
        )


def _for_other_rows(trained: RunConfig, document: dict[str, Any]) -> dict[str, Any]:
    """The settings that score other rows as the run scored its own. Of a mix, the first task's."""
    first = trained.task.parts()[0][0]
    values = {f"task.{key}": getattr(first, key) for key in (*_OF_REWARDS, "environment", "tools")}
    # Rows have another default reward than the run's task may have had.
    default = next(iter(document["code"]["rewards"]))
    values["task.rewards"] = first.rewards or (default if default in BUILT_IN else "")
    values |= {"task.name": "files", "task.train_file": "", "task.mix": ()}
    template = next(iter(trained.task.mix), {}).get("template", trained.prompt.template)
    values |= {"task.options": first.options, "prompt.template": template}
    values |= {"task.validation_file": "", "task.validation_share": 0.0}
    values |= {"task.validation_size": None, "task.eval_size": None}
    return values | {"task.demonstration_column": ""}


def _without_rewards(mix: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Rewards that are asked for replace all of the run's, in every task."""
    entries = [{k: v for k, v in entry.items() if k not in _OF_REWARDS} for entry in mix]
    return {"task.eval_rewards": "", "task.mix": entries}


def _without_unused_objects(values: dict[str, Any], eval_rewards: str) -> dict[str, Any]:
    """Training's rewards may be objects of another process, which `eval_rewards` do without."""

    def of_task(task: Mapping[str, Any], section: str = "") -> dict[str, Any]:
        unused = eval_rewards or task.get("eval_rewards")
        if unused and "python:" in task.get(f"{section}rewards", ""):
            return {f"{section}rewards": "", f"{section}reward_weights": ""}
        return {}

    mix = [{**entry, **of_task(entry)} for entry in values["task.mix"]]
    return of_task(values, "task.") | {"task.mix": mix}


def _check_own_rewards(
    run: RunDirectory, document: dict[str, Any], collector: Collector, held_out: bool
) -> None:
    """No other reward stands in for one that came from Python, or that other rows cannot have."""
    scorer = collector.task.eval_scorer if held_out else collector.task.scorer
    own = tuple(document["code"]["eval_rewards" if held_out else "rewards"])
    if scorer.names != own:
        raise UsageError(
            f"{run.path} was scored by {', '.join(own)}, but these prompts would be scored by "
            f"{', '.join(scorer.names)}. Name their rewards with --config.task.rewards, or pass "
            "them as `rewards`"
        )


def export(
    run: Location,
    to: Location,
    *,
    step: int | None = None,
    adapter: bool = False,
    dtype: str = "float32",
) -> int:
    """Writes a checkpoint as a Hugging Face folder, with tokenizer and merged LoRA adapters.

    Args:
      run: The run directory.
      to: A new or empty folder.
      step: The checkpoint; by default the one that `eval.select` chooses.
      adapter: Write only a LoRA run's adapters, as a PEFT folder.
      dtype: `float32`, or `bfloat16`, whose rounding is larger than most updates of a short run.

    Returns:
      The step that was written.
    """
    if dtype not in DTYPES:
        raise UsageError(f"--dtype must be {' or '.join(DTYPES)}, not {dtype!r}")
    directory, target = RunDirectory(run), Path(to).expanduser().resolve()
    document = directory.require_config()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UsageError(f"--to: {target} exists and is not an empty folder")
    config = from_flat(stored_values(directory, document))
    name, rank, scale = config.model.name, config.model.lora_rank, config.model.lora_scale
    if adapter and not (rank and name):
        raise UsageError(
            f"--adapter: {directory.path} did not train LoRA adapters (model.lora_rank) on a "
            "pretrained model (model.name). Without --adapter, the whole model is written"
        )
    step = chosen_step(directory, config, step)
    source, mesh = starting_source(config, document), make_mesh(MeshConfig())
    model = saved_policy(directory, config, source, mesh, step)
    if rank and not adapter:
        model["params"] = weights.initial_params(source, mesh, config.seed)
    with _new_folder(target) as folder:
        if adapter:
            write_adapter(source, name, model["lora"], scale, folder, dtype)
        else:
            write_model(source, model, scale, folder, dtype)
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


def chosen_step(run: RunDirectory, config: RunConfig, step: int | None) -> int:
    document = run.require_config()
    saved = own_steps(run, document)
    if step is None:
        if not saved:
            raise UsageError(
                f"{location(run, document)} has no checkpoint of {run.path}: it has written none "
                "yet, checkpoint.every was 0, or they have been removed"
            )
        lines = [line for line in run.read("validation") if line["step"] <= saved[-1]]
        best, summary = config.eval.best_step(lines), {}
        with contextlib.suppress(UsageError):  # a damaged summary says nothing
            summary = run.read_summary()
        if summary.get("status") == "finished":
            step = summary["selected_step"]
        else:
            step = max(saved[-1], run.last_checkpoint() or 0) if best is None else best
    available = sorted({*saved, *([] if config.warm_start.steps else [0])})
    if step not in available:
        raise UsageError(
            f"{run.path} has no checkpoint of step {step}, only {available}. Choose one with --step"
        )
    return step


def starting_source(config: RunConfig, document: dict[str, Any]) -> ModelSource:
    source = open_model(config.model, document["vocabulary"])
    if identity.other_model(document, source):
        raise UsageError(
            f"model.name: {config.model.name} has changed since the run started. Put back "
            "the model that it started from"
        )
    return dataclasses.replace(source, ignores_tied_head=first_format(document) == 1)


def saved_policy(
    run: RunDirectory, config: RunConfig, source: ModelSource, mesh: Mesh, step: int
) -> Weights:
    rank, document = config.model.lora_rank, run.require_config()
    if step not in own_steps(run, document):
        return weights.initial_policy(source, rank, mesh, config.seed)
    shapes = {"policy": weights.policy_shapes(source.architecture, rank, mesh)}
    with contextlib.closing(Checkpoints(location(run, document))) as checkpoints:
        return checkpoints.restore(step, shapes)[0]["policy"]
