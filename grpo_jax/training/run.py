"""Starts or resumes a run in its directory."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from ml_collections import ConfigDict

from grpo_jax import hosts, runtime, terminal
from grpo_jax.config import from_dict, resolve
from grpo_jax.errors import UsageError
from grpo_jax.models.sharding import bytes_per_device
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory
from grpo_jax.training import provenance
from grpo_jax.training.checkpoints import Checkpoints, location, saved_steps
from grpo_jax.training.interrupts import deferred_interrupts
from grpo_jax.training.journal import Journal
from grpo_jax.training.loop import Trainer
from grpo_jax.training.setup import Setup, prepare
from grpo_jax.training.start import new_state, restored_state
from grpo_jax.training.state import State


def train(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    overrides: Mapping[str, Any] | None = None,
    examples: Sequence[Mapping[str, Any]] | None = None,
    eval_examples: Sequence[Mapping[str, Any]] | None = None,
    rewards: Sequence[Callable[..., Any] | str] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes the run that `workdir` holds, and returns its summary.

    Args:
      config: A preset, changed as needed.
      workdir: The run directory.
      overrides: Values by dotted key. Like flags, they apply after the recipe.
      examples: Rows to train on, in place of `task.train_file`.
      eval_examples: Rows to evaluate on, in place of `task.eval_file`.
      rewards: Functions or built-in names, in place of `task.rewards`.

    Raises:
      UsageError: For a fault in the settings, the data, a reward function or the directory.
    """
    runtime.tune_compiler()
    data = {"examples": examples, "eval_examples": eval_examples, "rewards": rewards}
    setup = prepare(resolve(config, overrides), **data)
    for note in setup.task.notes:
        terminal.say(note)
    return run_training(setup, RunDirectory(workdir))


def run_training(setup: Setup, run: RunDirectory, title: str = "train") -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        described = provenance.describe(setup)
        provenance.check_hosts_agree(described)
        document, saved, summary = hosts.from_leader(lambda: _claim(run, described, stack))
        if summary is not None:
            return summary
        if document["compute_dtype"] != setup.dtype:
            setup = setup.with_dtype(document["compute_dtype"])
        check_interrupt = stack.enter_context(deferred_interrupts())
        checkpoints = Checkpoints(location(run, document), saved, setup.config.checkpoint.keep)
        stack.callback(checkpoints.close)
        state = None if saved is None else restored_state(setup, checkpoints, saved)
        if saved:
            terminal.say(f"{title}: resuming after step {saved}")
        hosts.from_leader(lambda: run.write_config(document))
        hosts.from_leader(lambda: run.write_summary({"status": "running"}))
        journal = Journal(run, setup.config, saved, len(setup.task.train))
        stack.callback(journal.close)

        def report(status: str, **more: Any) -> None:
            if hosts.is_leader():
                run.write_summary(_summary(status, journal, state) | more)

        trainer = Trainer(setup, journal, checkpoints, document["schedule_steps"], check_interrupt)
        try:
            with memory_errors():
                state = state or new_state(setup, check_interrupt)
                report("running")
                trainer.train(state, title)
            journal.flush()
            checkpoints.close()
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with contextlib.suppress(UsageError):
                report(status, error=str(error))
            raise
        report("finished")
        return hosts.from_leader(run.read_summary)


@contextlib.contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise UsageError(
            f"the device ran out of memory ({str(error).splitlines()[0][:200]}). Lower "
            "update.microbatch_tokens or rollout.wave_size, set update.remat=true, or spread the "
            "weights with mesh.fsdp; the run resumes with those changed. A lower "
            "rollout.max_new_tokens or a model.lora_rank makes a new run"
        ) from error


def _claim(
    run: RunDirectory, new: dict[str, Any], stack: contextlib.ExitStack
) -> tuple[dict[str, Any], int | None, dict[str, Any] | None]:
    """Locks the directory until `stack` closes, if this run may have it.

    Returns the run's description, its last checkpoint, and its summary if nothing is left to do.
    """
    if run.read_config() is None and (taken := run.foreign_files()):
        raise UsageError(f"{run.path} holds {taken[0]} but is not a run. Use a new workdir")
    stack.enter_context(files.claimed(run.path))
    if (old := run.read_config()) is None:
        if elsewhere := new["config"]["checkpoint"]["directory"]:
            elsewhere = elsewhere if "://" in elsewhere else os.path.abspath(elsewhere)
            new = new | {"checkpoints": f"{elsewhere.rstrip('/')}/{run.path.name}"}
            if saved_steps(new["checkpoints"]):
                raise UsageError(f"checkpoint.directory: {new['checkpoints']} has another run's")
        return new, None, None
    provenance.check_resumable(run, old, new)
    summary, saved = {}, max(saved_steps(location(run, old)), default=None)
    with contextlib.suppress(UsageError):  # a damaged summary is written again
        summary = run.read_summary()
    finished, steps = summary.get("status") == "finished", new["config"]["steps"]
    done = max(saved or 0, summary["step"] if finished else 0)
    if steps < done:
        raise UsageError(f"steps={steps}, but {run.path} has already run {done}")
    if finished and from_dict(new["config"]).is_over(done, summary["rollouts"]):
        return old, saved, summary
    if (saved or 0) < done:
        terminal.say(f"step {done} was not checkpointed, so the steps up to it are run again")
    return provenance.resumed(old, new, saved or 0), saved, None


def _summary(status: str, journal: Journal, state: State | None) -> dict[str, Any]:
    if state is None:
        return {"status": status}
    sizes = {
        "policy": bytes_per_device((state.base, state.policy)),
        "reference": bytes_per_device(state.reference),
        "optimizer": bytes_per_device(state.optimizer),
    }
    extra = {"critic": (state.critic, state.critic_optimizer), "past": state.past}
    sizes |= {name: size for name, part in extra.items() if (size := bytes_per_device(part))}
    progress = dataclasses.replace(state.progress, step=journal.step)
    return {"status": status, **journal.summary(progress), "bytes_per_device": sizes}
