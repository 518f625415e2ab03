"""Runs a sweep: finds what its directory already holds, and trains what is missing."""

import contextlib
import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ml_collections import ConfigDict

from grpo_jax import runtime, terminal, user_code
from grpo_jax.config import changed
from grpo_jax.errors import UsageError
from grpo_jax.records import files
from grpo_jax.records.run import first_format
from grpo_jax.records.sweep import Plan, SweepDirectory, SweepEntry
from grpo_jax.study.sweeps.launch import InProcess, Job, Launcher, by_start
from grpo_jax.study.sweeps.sweep_design import Point, Run, design, ineffective
from grpo_jax.study.sweeps.sweep_identity import check_comparable
from grpo_jax.training import identity
from grpo_jax.training.run import Rows, with_rewards

if TYPE_CHECKING:
    import pyarrow

_LONGEST_NAME = 120


@user_code.pinned()
def sweep(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    *,
    vary: Mapping[str, Sequence[Any]] | None = None,
    runs: Sequence[Point] | None = None,
    seeds: int | None = None,
    max_seeds: int | None = None,
    widen: int = 0,
    overrides: Mapping[str, Any] | None = None,
    examples: Rows | None = None,
    eval_examples: Rows | None = None,
    rewards: Sequence[Callable[..., Any] | str] | None = None,
) -> "pyarrow.Table":
    """Trains every run of a grid that `workdir` lacks, then writes and prints the report.

    Args:
      config: A preset, changed as needed.
      workdir: The sweep directory.
      vary: The values of each varied key. The first of each make the baseline.
      runs: Each run's changes and `label`, as `get_sweep` gives them. They are crossed with `vary`.
      seeds: Use seeds 0 to `seeds` - 1.
      max_seeds: Add seeds at planned looks, up to this many, until each variant is decided.
      widen: How many times a learning-rate search may gain a rate beyond its best, at an edge.
      overrides: As in `train`, like `examples`, `eval_examples` and `rewards`.

    Returns:
      A row for each run, as `load_sweep` gives it. A run that failed has its `error` there.
    """
    from grpo_jax.study.analysis import results
    from grpo_jax.study.report import report
    from grpo_jax.study.sweeps import rounds

    runtime.tune_compiler()
    for key, values in (vary or {}).items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise UsageError(f"vary[{key!r}] must be a list of values, got {values!r}")
    for name, count in {"seeds": seeds, "max_seeds": max_seeds, "widen": widen or None}.items():
        if count is not None and (type(count) is not int or count < 1):
            raise UsageError(f"{name} must be a whole number above 0, got {count!r}")
    if runs is not None and not (runs and all(isinstance(point, dict) for point in runs)):
        raise UsageError(f"runs must be a list of dicts of values by dotted key, got {runs!r}")
    directory, overrides = SweepDirectory(workdir), with_rewards(config, overrides, rewards)
    first = runs_for(directory, config, runs, overrides, vary or {}, seeds)
    launcher = InProcess({"examples": examples, "eval_examples": eval_examples})
    rounds.run_rounds(directory, first, launcher, max_seeds=max_seeds, widen=widen)
    report.show_report(report.write_report(directory.path))
    return results.load_sweep(directory.path)


@user_code.pinned()
def runs_for(
    directory: SweepDirectory,
    config: ConfigDict,
    points: Sequence[Point] | None,
    flags: Mapping[str, Any],
    axes: Mapping[str, Sequence[Any]],
    seeds: int | None,
    *,
    one_at_a_time: bool = False,
) -> list[Run]:
    """`design`, with the recipes and date of when the sweep began. Warns of idle keys."""
    version, stored = files.FORMAT_VERSION, list(map(directory.run, directory.read()))
    for run in stored:
        with contextlib.suppress(UsageError):
            version = min(version, first_format(run.read_config()))
    runs = design(
        config, points, flags, axes, seeds, one_at_a_time=one_at_a_time, format_version=version
    )
    for warning in ineffective(runs, [*axes, *changed(config, flags)]):
        terminal.say(f"warning: {warning}")
    date = identity.date_of(stored)
    return [run._replace(config=identity.dated(run.config, date)) for run in runs]


@user_code.pinned()
def plan(directory: SweepDirectory, runs: Sequence[Run]) -> tuple[list[Job], list[SweepEntry]]:
    """Returns a job for each run, and the directory's other runs. Writes nothing.

    A run that is already there keeps its directory, also when the sweep has gained an axis. Of
    what may have changed since, this checks all but the data and model, which it does not open.
    """
    if (directory.path / "config.json").exists():
        raise UsageError(f"{directory.path} holds a single run, not a sweep. Use a new workdir")
    earlier = directory.read()
    keys = list(dict.fromkeys([*runs[0].keys, *(key for e in earlier for key in e.settings)]))
    present, documents = {}, {}
    for entry in earlier:
        with contextlib.suppress(UsageError):  # a damaged run fails when its turn comes
            if document := directory.run(entry).read_config():
                values = identity.stored_settings(document["config"])
                entry = dataclasses.replace(entry, settings={key: values.get(key) for key in keys})
                present[_identity(entry)], documents[entry.name] = entry, document
    jobs, taken = [], {entry.name.lower() for entry in present.values()}
    # Runs that failed before they wrote anything must not drop out of the report.
    failed = {_identity(e): e for e in earlier if e.error and e.name.lower() not in taken}
    for run in runs:
        settings = files.as_json(run.values(keys))
        entry = SweepEntry("", settings, run.config.seed)
        if _identity(entry) in present:
            entry = present.pop(_identity(entry))
        else:
            error = failed.pop(_identity(entry), entry).error
            entry = dataclasses.replace(entry, name=_name(entry, taken), error=error)
            taken.add(entry.name.lower())
        version = first_format(documents.get(entry.name))
        jobs.append(Job(dataclasses.replace(entry, label=run.label), run.config, version))
    others = list(present.values())
    check_comparable(directory, jobs, others)
    asked = [job.entry.settings for job in jobs]
    return jobs, others + [entry for entry in failed.values() if entry.settings in asked]


@user_code.pinned()
def run_sweep(
    directory: SweepDirectory,
    runs: Sequence[Run],
    launcher: Launcher,
    *,
    new_plan: Plan | None = None,
    tried: int = 0,
) -> int:
    """Trains the unfinished runs, and returns how many failed. A failure stops no other run.

    The first `tried` runs had their turn in an earlier round, and only keep their places.
    """
    jobs, others = plan(directory, runs)
    check_comparable(directory, jobs, others, launcher)
    launcher.check([job for job in jobs[tried:] if job.status(directory) != "finished"])
    with files.claimed(directory.path):
        jobs, others = plan(directory, runs)
        entries = {e.name: e for e in [*(job.entry for job in jobs), *others]}
        jobs = jobs[tried:]
        for job in jobs:
            entries[job.entry.name] = dataclasses.replace(job.entry, error=None)
        directory.write(list(entries.values()), new_plan)
        unfinished = [job for job in jobs if job.status(directory) != "finished"]
        todo = [job for group in by_start(unfinished) for job in group]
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


def _outcome(directory: SweepDirectory, job: Job, error: str | None) -> str:
    if error is not None:
        return f"failed: {error}"
    metric = job.config.eval.metrics[0]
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
