"""Runs a sweep: finds what its directory already holds, and trains what is missing."""

import contextlib
import dataclasses
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from grpo_jax import terminal
from grpo_jax.config import to_dict
from grpo_jax.errors import UsageError
from grpo_jax.records import files
from grpo_jax.records.sweep import SweepDirectory, SweepEntry
from grpo_jax.study.launch import Job, Launcher
from grpo_jax.study.sweep_design import Run
from grpo_jax.training import provenance
from grpo_jax.training.setup import prepare

_LONGEST_NAME = 120


def plan(directory: SweepDirectory, runs: Sequence[Run]) -> tuple[list[Job], list[SweepEntry]]:
    """Returns a job for each run, and the directory's other runs. Writes nothing.

    A run that is already there keeps its directory, also when the sweep has gained an axis.
    """
    if (directory.path / "config.json").exists():
        raise UsageError(f"{directory.path} holds a single run, not a sweep. Use a new workdir")
    earlier = directory.read()
    keys = list(dict.fromkeys([*runs[0].keys, *(key for e in earlier for key in e.settings)]))
    present = {}
    for entry in earlier:
        with contextlib.suppress(UsageError):  # a damaged run fails when its turn comes
            if document := directory.run(entry).read_config():
                values = provenance.stored_settings(document["config"])
                entry = dataclasses.replace(entry, settings={key: values[key] for key in keys})
                present[_identity(entry)] = entry, document["config"]
    jobs, taken = [], {entry.name.lower() for entry, _ in present.values()}
    for run in runs:
        settings = json.loads(files.to_json(run.values(keys)))
        entry = SweepEntry("", settings, run.config.seed)
        if _identity(entry) in present:
            entry, stored = present.pop(_identity(entry))
            asked = json.loads(files.to_json(to_dict(run.config)))
            provenance.check_settings(directory.run(entry), stored, asked)
        else:
            entry = dataclasses.replace(entry, name=_name(entry, taken))
            taken.add(entry.name.lower())
        jobs.append(Job(entry, run.config))
    return jobs, [entry for entry, _ in present.values()]


def run_sweep(directory: SweepDirectory, runs: Sequence[Run], launcher: Launcher) -> int:
    """Trains the unfinished runs, and returns how many failed. A failure stops no other run."""
    jobs, _ = plan(directory, runs)
    launcher.check()
    if launcher.shares_devices:
        _check_any_can_start([job for job in jobs if job.status(directory) != "finished"])
    with files.claimed(directory.path):
        jobs, others = plan(directory, runs)
        entries = {e.name: e for e in [*(job.entry for job in jobs), *others]}
        for job in jobs:
            entries[job.entry.name] = dataclasses.replace(job.entry, error=None)
        directory.write(list(entries.values()))
        # Seed by seed, so that a sweep cut short still has pairs to compare.
        todo = [job for job in jobs if job.status(directory) != "finished"]
        todo.sort(key=lambda job: job.entry.seed)
        if len(todo) < len(jobs):
            terminal.say(f"{len(jobs) - len(todo)} of {len(jobs)} runs are already finished")
        failed = 0
        for number, (job, error) in enumerate(launcher.train(directory, todo), 1):
            name = job.entry.name
            terminal.say(f"[{number}/{len(todo)}] {name}: {_outcome(directory, job, error)}")
            if error is not None:
                failed += 1
                entries[name] = dataclasses.replace(entries[name], error=error)
                directory.write(list(entries.values()))
        return failed


def _check_any_can_start(jobs: Sequence[Job]) -> None:
    """A fault that all runs share, such as a missing model, is the sweep's and not a run's."""
    errors = []
    for job in (job for job in jobs if job.entry.seed == jobs[0].entry.seed):
        try:
            notes = prepare(job.config).task.notes
        except UsageError as error:
            errors.append(error)
        else:
            for note in notes:
                terminal.say(note)
            return
    if errors:
        raise errors[0]


def _outcome(directory: SweepDirectory, job: Job, error: str | None) -> str:
    if error is not None:
        return f"failed: {error}"
    metric = job.config.eval.metric
    value = (directory.run(job.entry).read_summary().get("eval") or {}).get(metric)
    return "finished" if value is None else f"{metric} {value:.3f}"


def _identity(entry: SweepEntry) -> str:
    return json.dumps([entry.settings, entry.seed], sort_keys=True)


def _name(entry: SweepEntry, taken: set[str]) -> str:
    """A readable name, with a hash where that had to be simplified to be a file's."""

    def text(value: Any) -> str:
        """Of a path, only the last part."""
        return value.rpartition("/")[2] if isinstance(value, str) else json.dumps(value)

    parts = [f"{key.rpartition('.')[2]}={text(value)}" for key, value in entry.settings.items()]
    wanted = ",".join(parts)
    safe = re.sub(r"[^A-Za-z0-9_.,=+-]+", "_", wanted)[:_LONGEST_NAME]
    name = f"{safe},seed={entry.seed}".lstrip(",")
    if safe != wanted or name.lower() in taken:
        name += "," + hashlib.sha256(_identity(entry).encode()).hexdigest()[:8]
    return name
