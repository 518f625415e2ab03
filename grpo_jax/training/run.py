"""Starts or resumes a run in its directory."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import hosts, runtime, terminal, user_code
from grpo_jax.config import changed, idle, resolve
from grpo_jax.engine.engine import Engine
from grpo_jax.errors import UsageError
from grpo_jax.models.model import Model
from grpo_jax.models.sharding import bytes_per_device
from grpo_jax.records import dashboards
from grpo_jax.records.files import FORMAT_VERSION
from grpo_jax.records.run import RunDirectory, first_format
from grpo_jax.rollout.collect import Collector
from grpo_jax.training import identity, provenance, rehearsal, resume, state
from grpo_jax.training.checkpoints import Checkpoints, location
from grpo_jax.training.config import RunConfig
from grpo_jax.training.interrupts import deferred_interrupts
from grpo_jax.training.journal import Journal
from grpo_jax.training.loop import Callback, Trainer
from grpo_jax.training.method import Method, load_method
from grpo_jax.training.mismatch import check_formats
from grpo_jax.training.row_sizes import prompt_lengths
from grpo_jax.training.setup import Loaded, make_model, prepare
from grpo_jax.training.sharing import Shared
from grpo_jax.training.teacher import Teacher
from grpo_jax.training.teacher_source import open_teacher

Rows = Sequence[Mapping[str, Any]]


@user_code.pinned()
def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    examples: Rows | None = None,
    eval_examples: Rows | None = None,
    rewards: Sequence[Callable[..., Any] | str] | None = None,
    callbacks: Sequence[Callback] = (),
) -> dict[str, Any]:
    """Trains, or resumes the run that `workdir` holds, and returns its summary.

    Args:
      config: A preset, changed as needed.
      workdir: The run directory.
      overrides: Values by dotted key. Like flags, they apply last.
      examples: Rows to train on, in place of `task.train_file`.
      eval_examples: Rows to evaluate on, in place of `task.eval_file`.
      rewards: Functions or built-in names, in place of `task.rewards`.
      callbacks: Each is called as `f(step, metrics)` after every step, with that step's line of
        `metrics.jsonl`. If one raises, the run is saved first.

    Raises:
      UsageError: For a fault in the settings, the data, a function or the directory.
    """
    runtime.tune_compiler()
    if callable(callbacks) or not all(map(callable, callbacks)):
        raise UsageError("callbacks must be a list of functions, each taking (step, metrics)")
    run, overrides = RunDirectory(workdir), with_rewards(config, overrides, rewards)
    version = hosts.from_leader(lambda: first_format(run.read_config()))
    settings = resolve(config, overrides, format_version=version)
    settings = identity.dated(settings, hosts.from_leader(lambda: identity.date_of([run])))
    for warning in idle([settings], changed(config, overrides)):
        terminal.say(f"warning: {warning}")
    parts = open_run(settings, version=version, examples=examples, eval_examples=eval_examples)
    return run_training(settings, *parts, run, callbacks=callbacks)


def with_rewards(
    config: ConfigDict, overrides: Mapping[str, Any] | None, rewards: Any
) -> dict[str, Any]:
    """The overrides, with the rewards given from Python as those of every task."""
    overrides = dict(overrides or {})
    if rewards and isinstance(config, ConfigDict):
        overrides["task.rewards"] = rewards
        mix = overrides.get("task.mix", config.get("task", {}).get("mix", ()))
        if not isinstance(mix, str) and any("rewards" in entry for entry in mix):
            overrides["task.mix"] = [{**entry, "rewards": rewards} for entry in mix]
    return overrides


def open_run(
    config: RunConfig, loaded: Loaded | None = None, version: int = FORMAT_VERSION, **data: Any
) -> tuple[Model, Collector, Method, Teacher]:
    """A run's parts. Every fault that can be found before training is found here."""
    if config.logging.wandb_project:
        dashboards.require_wandb()
    model, collector = prepare(config, loaded, version, **data)
    for note in collector.task.notes:
        terminal.say_once(note)
    check_formats(config.sampler, model.network.dtype)
    method = load_method(config, model.mesh, len(collector.task.scorer.names))
    return model, collector, method, open_teacher(config, model.source, collector, loaded)


def run_training(
    config: RunConfig,
    model: Model,
    collector: Collector,
    method: Method,
    teacher: Teacher,
    run: RunDirectory,
    title: str = "train",
    callbacks: Sequence[Callback] = (),
    shared: Shared | None = None,
) -> dict[str, Any]:
    """`shared` holds what a sweep's earlier runs have done."""
    runtime.make_room_for_programs()
    with contextlib.ExitStack() as stack:
        described = provenance.describe(run, config, model, collector, teacher)
        provenance.check_hosts_agree(described)
        document, saved, summary = hosts.from_leader(lambda: resume.claim(run, described, stack))
        if summary is not None:
            return summary
        prompts = teacher.widened(prompt_lengths(collector.task, collector.renderer))
        # In the compute type that `auto` chose on the machine where the run began.
        dtype = document["compute_dtype"]
        model = make_model(config, model.source, model.mesh, dtype, prompts, teacher)
        check_interrupt = stack.enter_context(deferred_interrupts())
        checkpoints = Checkpoints(
            location(run, document), saved, config.checkpoint.keep, owner=(run, document)
        )
        stack.callback(checkpoints.close)
        now = None if saved is None else _restored(config, model, method, checkpoints, saved)
        if now and saved and config.rollout.max_lag:
            now.backlog = checkpoints.restore_backlog(saved, collector.prompt_at)
        if saved:
            terminal.say(f"{title}: resuming after step {saved}")
        hosts.from_leader(lambda: run.write_config(document))
        hosts.from_leader(lambda: run.write_summary({"status": "running"}))
        hosts.from_leader(lambda: run.note_checkpoint(saved))
        journal = Journal(run, config, saved, len(collector.task.train))
        stack.callback(journal.close)

        def report(status: str, **more: Any) -> None:
            if hosts.is_leader():
                run.write_summary(_summary(status, journal, now) | more)

        try:
            with memory_errors():
                now = now or _started(
                    config, model, collector, method, journal, check_interrupt, shared or Shared()
                )
                now.teacher, now.teacher_weights = teacher, teacher.load(model)
                report("running")
                trainer = Trainer(
                    config,
                    collector,
                    Engine(model),
                    method.estimator,
                    now,
                    journal,
                    checkpoints,
                    document["schedule_steps"],
                    check_interrupt,
                    stack.enter_context(rehearsal.compiling(config, method, now)),
                )
                trainer.train(title, callbacks)
            journal.flush()
            checkpoints.close()
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with contextlib.suppress(UsageError):
                report(status, error=str(error))
            raise
        report("finished")
        if shared and saved is None:
            shared.keep_first_evaluation(config, model, collector, run)
        return hosts.from_leader(run.read_summary)


def _started(
    config: RunConfig,
    model: Model,
    collector: Collector,
    method: Method,
    journal: Journal,
    check_interrupt: Callable[[], None],
    shared: Shared,
) -> state.State:
    def after_warm_step(line: dict[str, Any]) -> None:
        journal.log_warm_start(line)
        check_interrupt()

    policy, base = shared.warm_start(config, model, collector, after_warm_step)
    for log, evaluation in shared.first_evaluation(config, model, collector):
        journal.log_evaluation(log, evaluation, state.Progress())
    parts = state.starting_parts(config, model, method, policy) | {"base": base}
    return state.assemble(config, model, method, parts, state.Progress())


def _restored(
    config: RunConfig, model: Model, method: Method, checkpoints: Checkpoints, step: int
) -> state.State:
    shapes = state.part_shapes(config, model, method)
    parts, progress = checkpoints.restore(step, state.saved(config, shapes))
    if "reference" in shapes and "reference" not in parts:
        parts["reference"] = state.frozen_start(model)
    parts["base"] = state.frozen_base(model)
    return state.assemble(config, model, method, shapes | parts, progress)


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UsageError(
            f"the device ran out of memory ({str(error).splitlines()[0][:200]}). Lower "
            "update.microbatch_tokens or rollout.cache_tokens, set update.remat=true, or spread "
            "the weights with mesh.fsdp; the run resumes with those changed. A lower "
            "rollout.max_new_tokens or a model.lora_rank makes a new run"
        ) from error


def _summary(status: str, journal: Journal, now: state.State | None) -> dict[str, Any]:
    if now is None:
        return {"status": status}
    sizes = dict.fromkeys(("policy", "reference", "optimizer"), 0)
    for name, part in now.parts().items():
        owner = {"base": "policy", "critic_optimizer": "critic"}.get(name, name)
        sizes[owner] = sizes.get(owner, 0) + bytes_per_device(part)
    progress = dataclasses.replace(now.progress, step=journal.step)
    return {"status": status, **journal.summary(progress), "bytes_per_device": sizes}
