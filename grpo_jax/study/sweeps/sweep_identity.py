"""Whether the runs that a sweep's directory holds can be compared with those that it asks for."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from grpo_jax import terminal
from grpo_jax.errors import UsageError
from grpo_jax.records.sweep import SweepDirectory, SweepEntry
from grpo_jax.study.sweeps.launch import InProcess, Job, Launcher, oldest_format
from grpo_jax.training import identity
from grpo_jax.training.config import RunConfig
from grpo_jax.training.identity import Difference, Identity, listed
from grpo_jax.training.resume import failed_at_once
from grpo_jax.training.setup import open_inputs
from grpo_jax.training.teacher_source import open_teacher

_Found = dict[str, list[Difference]]  # by the run's name
_BRING_SETTINGS = {"recipe", "rollout.max_lag"}  # varying these changes other keys too


def check_comparable(
    directory: SweepDirectory,
    jobs: Sequence[Job],
    others: Sequence[SweepEntry],
    launcher: Launcher | None = None,
) -> None:
    """Refuses to pool runs that differ in more than the sweep varies.

    Args:
      directory: The sweep's.
      jobs: The runs that are asked for, whether they are there or not.
      others: The directory's other runs, which its report also covers.
      launcher: With one, the data and the model are opened and compared too.
    """
    entries = [*(job.entry for job in jobs), *others]
    stored = {entry.name: document for entry in entries if (document := _read(directory, entry))}
    if not stored:
        return
    now = _identifier(launcher, oldest_format(jobs))
    found = {
        job.entry.name: identity.differences(stored[job.entry.name], now(job.config))
        for job in jobs
        if job.entry.name in stored
    }
    for name, differences in found.items():
        if text := listed(differences, "setting"):
            raise UsageError(
                f"{directory.path / name} holds another run: {text}. Use a new workdir"
            )
    if others := [entry for entry in others if entry.name in stored]:
        variants = {repr(job.entry.settings): job.config for job in jobs}.values()
        found |= _of_others(
            {e.name: stored[e.name] for e in others}, list(map(now, variants)), others
        )
    _check_contents(directory, found)
    unmended = {e.name for e in entries if e.name in stored and _has_results(directory, e)}
    accepted = all(job.config.resume.accept_edits for job in jobs)
    _check_code(directory, {name: found[name] for name in found if name in unmended}, accepted)
    _check_schedules(directory, jobs, stored)


def _read(directory: SweepDirectory, entry: SweepEntry) -> Identity | None:
    run = directory.run(entry)
    try:
        document = run.read_config()
    except UsageError:  # a damaged run fails when its turn comes
        return None
    return None if document is None or failed_at_once(run, document) else document


def _identifier(launcher: Launcher | None, version: int) -> Callable[[RunConfig], Identity]:
    """A variant's identity is worked out once, since its seeds differ in nothing else."""
    here = launcher if isinstance(launcher, InProcess) else InProcess()
    known: dict[str, Identity] = {}

    def of_variant(config: RunConfig) -> Identity:
        if not launcher:
            return identity.identify(config)
        try:
            source, collector = open_inputs(config, here.loaded, version, **here.data)
            teacher = open_teacher(config, source, collector, here.loaded)
        except UsageError as error:
            terminal.say_once(
                f"warning: stored runs cannot be checked against their inputs: {error}"
            )
            return identity.identify(config)
        return identity.identify(config, source, collector, teacher)

    def identify(config: RunConfig) -> Identity:
        if (key := repr(dataclasses.replace(config, seed=0))) not in known:
            known[key] = of_variant(config)
        return known[key] | {"config": known[key]["config"] | {"seed": config.seed}}

    return identify


def _of_others(
    stored: dict[str, Identity], variants: Sequence[Identity], others: Sequence[SweepEntry]
) -> _Found:
    """A run that is not asked for must agree with each variant in the inputs that they share."""
    varied = ("seed", *others[0].settings)
    found: _Found = {}
    for name, document in stored.items():
        each = [identity.differences(document, variant, varied) for variant in variants]
        found[name] = [difference for own in each for difference in own]
        if _BRING_SETTINGS.isdisjoint(varied) and all(listed(own, "setting") for own in each):
            terminal.say_once(
                "warning: the report will also cover earlier runs with other settings: "
                + listed(each[0], "setting")
            )
    return found


def _check_contents(directory: SweepDirectory, found: _Found) -> None:
    if change := _describe(directory, found, "data", "model"):
        raise UsageError(f"{change}. Put back what they were trained with, or use a new workdir")


def _check_code(directory: SweepDirectory, found: _Found, accepted: bool) -> None:
    if not accepted and (change := _describe(directory, found, "code")):
        raise UsageError(
            f"{change}. Use a new workdir, or delete those runs to train them again. If the edit "
            "changes none of their results, set resume.accept_edits=true"
        )
    if change := _describe(directory, found, "code", "unsure"):
        terminal.say_once(f"warning: {change}. Their results are kept")


def _describe(directory: SweepDirectory, found: _Found, *kinds: str) -> str:
    names = [name for name, differences in found.items() if listed(differences, *kinds)]
    if not names:
        return ""
    runs = "; ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
    text = listed((difference for name in names for difference in found[name]), *kinds)
    return f"{directory.path}: {text} since {len(names)} of its runs began ({runs})"


def _has_results(directory: SweepDirectory, entry: SweepEntry) -> bool:
    """A run that failed has none: it waits for its code to be mended, and records the change."""
    run = directory.run(entry)
    try:
        status = run.read_summary().get("status")
    except UsageError:
        status = None
    return status == "finished" or (status != "failed" and run.log_path("metrics").exists())


def _check_schedules(
    directory: SweepDirectory, jobs: Sequence[Job], stored: dict[str, Identity]
) -> None:
    """A run keeps the schedule that it began with, so runs of one length must begin with one."""
    horizons = collections.defaultdict(set)
    for steps, schedule, horizon in _schedules(jobs, stored):
        if schedule != "constant":
            horizons[steps].add(horizon)
    for steps, found in horizons.items():
        if len(found) > 1:
            old = min(found - {steps})
            raise UsageError(
                f"{directory.path} has runs whose learning rate falls over {old} steps "
                f"(optimizer.schedule). With steps={steps} they keep that schedule, and others "
                f"would have one of {max(found - {old})} steps. Set steps={old}, or use a new "
                "workdir"
            )


def _schedules(jobs: Sequence[Job], stored: dict[str, Identity]) -> Iterator[tuple[int, str, int]]:
    """For each run: the steps of those that it is compared with, its schedule and its horizon."""
    for job in jobs:
        steps = job.config.steps
        horizon = stored.get(job.entry.name, {}).get("schedule_steps", steps)
        yield steps, job.config.optimizer.schedule, horizon
    for name in stored.keys() - {job.entry.name for job in jobs}:
        config, first = stored[name]["config"], jobs[0]
        steps = config["steps"] if "steps" in first.entry.settings else first.config.steps
        yield steps, config["optimizer"]["schedule"], stored[name]["schedule_steps"]
