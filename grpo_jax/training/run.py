"""Starts or resumes a run in its directory."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from grpo_jax import terminal
from grpo_jax.config import resolve
from grpo_jax.errors import UsageError
from grpo_jax.models.sharding import bytes_per_device
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory
from grpo_jax.training import provenance
from grpo_jax.training.checkpoints import Checkpoints
from grpo_jax.training.interrupts import deferred_interrupts
from grpo_jax.training.journal import Journal
from grpo_jax.training.loop import Trainer, new_state, restored_state
from grpo_jax.training.setup import Setup, prepare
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
    data = {"examples": examples, "eval_examples": eval_examples, "rewards": rewards}
    setup = prepare(resolve(config, overrides), **data)
    for note in setup.task.notes:
        terminal.say(note)
    return run_training(setup, RunDirectory(workdir))


def check_directory(setup: Setup, run: RunDirectory) -> tuple[dict[str, Any], bool]:
    """Returns the run's description, and whether it is finished. Writes nothing."""
    new, old = provenance.describe(setup), run.read_config()
    if old is None:
        if taken := run.foreign_files():
            raise UsageError(f"{run.path} holds {taken[0]} but is not a run. Use a new workdir")
        return new, False
    provenance.check_resumable(run, old, new)
    summary, saved = {}, Checkpoints(run.checkpoints).latest or 0
    with contextlib.suppress(UsageError):  # a damaged summary is written again
        summary = run.read_summary()
    finished = summary.get("status") == "finished"
    done = max(saved, summary["step"] if finished else 0)
    if setup.config.steps < done:
        raise UsageError(f"steps={setup.config.steps}, but {run.path} has already run {done}")
    return provenance.resumed(old, new, saved), finished and done == setup.config.steps


def run_training(setup: Setup, run: RunDirectory, title: str = "train") -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        if not run.path.joinpath(".lock").exists():
            check_directory(setup, run)  # a directory that is not ours gets no lock file either
        stack.enter_context(files.claimed(run.path))
        document, finished = check_directory(setup, run)
        if finished:
            return run.read_summary()
        if document["compute_dtype"] != (run.read_config() or document)["compute_dtype"]:
            setup = setup.with_dtype(run.require_config()["compute_dtype"])
            document["compute_dtype"] = setup.dtype
        check_interrupt = stack.enter_context(deferred_interrupts())
        checkpoints = Checkpoints(run.checkpoints, setup.config.checkpoint.keep)
        stack.callback(checkpoints.close)
        saved = checkpoints.latest
        state = None if saved is None else restored_state(setup, checkpoints, saved)
        if saved:
            terminal.say(f"{title}: resuming after step {saved}")
        run.write_config(document)
        run.write_summary({"status": "running"})
        journal = Journal(run, setup.config, saved)
        stack.callback(journal.close)
        trainer = Trainer(setup, journal, checkpoints, document["schedule_steps"], check_interrupt)
        try:
            state = state or new_state(setup, check_interrupt)
            run.write_summary(_summary("running", journal, state))
            trainer.train(state, title)
            journal.flush()
            checkpoints.close()
        except BaseException as error:
            status = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
            with contextlib.suppress(UsageError):
                run.write_summary(_summary(status, journal, state) | {"error": str(error)})
            raise
        run.write_summary(_summary("finished", journal, state))
        return run.read_summary()


def _summary(status: str, journal: Journal, state: State | None) -> dict[str, Any]:
    if state is None:
        return {"status": status}
    sizes = {
        "policy": bytes_per_device((state.base, state.policy)),
        "reference": bytes_per_device(state.reference),
        "optimizer": bytes_per_device(state.optimizer),
    }
    progress = dataclasses.replace(state.progress, step=journal.step)
    return {"status": status, **journal.summary(progress), "bytes_per_device": sizes}
