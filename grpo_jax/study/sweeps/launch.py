"""Where a sweep's runs train: in this process, side by side on this machine, or under Slurm."""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from grpo_jax import terminal
from grpo_jax.config import to_dict
from grpo_jax.errors import UsageError
from grpo_jax.kernels import placement
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory, first_format
from grpo_jax.records.sweep import SweepDirectory, SweepEntry
from grpo_jax.settings import flatten
from grpo_jax.training.config import RunConfig
from grpo_jax.training.interrupts import deferred_interrupts
from grpo_jax.training.method import load_method
from grpo_jax.training.run import open_run, run_training
from grpo_jax.training.setup import Loaded, prepare
from grpo_jax.training.sharing import Shared, start_of
from grpo_jax.training.teacher_source import open_teacher
from grpo_jax.user_code import without_hashes

_POLL_SECONDS = 0.2
_REQUEUE_WAIT_SECONDS = 120
_WARNING_SECONDS = 90  # by which Slurm's signal comes before the time limit, as in submitit


@dataclasses.dataclass(frozen=True)
class Job:
    entry: SweepEntry
    config: RunConfig
    version: int = files.FORMAT_VERSION  # of the format in which its run began

    def status(self, directory: SweepDirectory) -> str:
        try:
            summary = directory.run(self.entry).read_summary()
        except UsageError:
            return "damaged"
        if summary.get("status") == "finished":
            step, config = summary["step"], self.config
            if step > config.steps or not config.is_over(step, summary["rollouts"]):
                return "unfinished"
        return summary.get("status", "new")

    def ticket(self, directory: SweepDirectory) -> Path:
        """Writes the file from which another process learns the job, and to which it replies."""
        path = directory.path / "jobs" / f"{self.entry.name}.json"
        with files.writing(path):
            path.parent.mkdir(exist_ok=True)
            path.with_suffix(".taken").unlink(missing_ok=True)
        files.write_document(path, {"config": to_dict(self.config)})
        return path


class Launcher(Protocol):
    def check(self, jobs: Sequence[Job]) -> None:
        """Raises `UsageError` if this launcher cannot train these jobs here."""

    def train(
        self, directory: SweepDirectory, jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, str | None]]:
        """Yields each job as it ends, with its error if it failed."""


def by_start(jobs: Sequence[Job]) -> list[list[Job]]:
    """The jobs that can share a warm start, seed by seed, so that a sweep cut short has pairs."""
    groups: dict[str, list[Job]] = {}
    for job in sorted(jobs, key=lambda job: job.entry.seed):
        groups.setdefault(start_of(job.config), []).append(job)
    return list(groups.values())


def oldest_format(jobs: Sequence[Job]) -> int:
    return min((job.version for job in jobs), default=files.FORMAT_VERSION)


def attempt(config: RunConfig, run: RunDirectory, shared: Shared, **data: Any) -> str | None:
    """Trains one run, and returns why it failed if it did."""
    try:
        parts = open_run(config, shared.loaded, first_format(run.read_config()), **data)
        run_training(config, *parts, run, run.path.name, shared=shared)
    except UsageError as error:
        return str(error)
    except Exception as error:
        terminal.say(traceback.format_exc())
        return f"{type(error).__name__}: {error}"
    return None


@dataclasses.dataclass
class InProcess:
    """One run after another, doing shared work once. `data` are rows given from Python."""

    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    loaded: Loaded = dataclasses.field(default_factory=Loaded)

    def check(self, jobs: Sequence[Job]) -> None:
        """A fault that all runs share, or one in a function's shape, is the sweep's own."""
        variants, errors = [job.config for job in jobs if job.entry.seed == jobs[0].entry.seed], []
        for config in variants:
            try:
                model, collector = prepare(config, self.loaded, oldest_format(jobs), **self.data)
            except UsageError as error:
                errors.append(error)
                continue
            for other in (c for c in variants if c.task == config.task):
                load_method(other, model.mesh, len(collector.task.scorer.names))
                if (other.model, other.prompt) == (config.model, config.prompt):
                    open_teacher(other, model.source, collector, self.loaded)
            return
        if errors:
            raise errors[0]

    def train(
        self, directory: SweepDirectory, jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, str | None]]:
        shared = Shared([job.config for job in jobs], directory.path, self.loaded)
        with contextlib.closing(shared):
            for job in jobs:
                yield job, attempt(job.config, directory.run(job.entry), shared, **self.data)


@dataclasses.dataclass
class SideBySide:
    """Worker processes, each with its own devices or cores, that take jobs from one list."""

    workers: int

    def check(self, jobs: Sequence[Job]) -> None:
        _check_portable(jobs)
        self._shares = _device_shares(self.workers)

    def train(
        self, directory: SweepDirectory, jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, str | None]]:
        waiting = {job.ticket(directory): job for job in jobs}

        def start() -> list[subprocess.Popen[bytes]]:
            names = {
                job.entry.name: os.path.relpath(t, directory.path) for t, job in waiting.items()
            }
            queues = _queues(list(waiting.values()), min(self.workers, len(waiting)))
            return [
                _start_worker([names[job.entry.name] for job in queue], directory.path, share)
                for queue, share in zip(queues, self._shares, strict=False)
            ]

        with deferred_interrupts() as check_interrupt:
            workers = start()
            try:
                while waiting:
                    time.sleep(_POLL_SECONDS)
                    ended = all(process.poll() is not None for process in workers)
                    check_interrupt()
                    taken = [t for t in waiting if t.with_suffix(".taken").exists()]
                    for ticket in taken or (list(waiting) if ended else []):
                        reply = files.read_document(ticket) or {}
                        if "error" in reply or ended:
                            yield waiting.pop(ticket), reply.get("error", "its process died")
                    if ended:  # runs that no worker lived to reach
                        _stop(workers)
                        workers = start()
            finally:
                _stop(workers)


@dataclasses.dataclass
class Slurm:
    """A job array, through submitit. A job that is preempted or times out is queued again."""

    options: dict[str, str]
    cluster: str = "slurm"

    def check(self, jobs: Sequence[Job]) -> None:
        _check_portable(jobs)
        try:
            import submitit  # noqa: F401
        except ImportError:
            raise UsageError("--slurm needs submitit: install grpo_jax with [slurm]") from None
        if self.cluster == "slurm" and shutil.which("sbatch") is None:
            raise UsageError("--slurm: sbatch was not found on this machine")

    def train(
        self, directory: SweepDirectory, jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, str | None]]:
        import submitit

        tickets = [job.ticket(directory) for job in jobs]
        options: dict[str, Any] = {
            k: int(v) if v.isdecimal() else v for k, v in self.options.items()
        }
        folder = directory.path / "jobs" / "logs"
        try:
            # The last third of the warning is left for queuing the job again.
            grace = float(options.setdefault("signal_delay_s", _WARNING_SECONDS)) * 2 / 3
            if self.cluster == "slurm":
                executor: Any = submitit.SlurmExecutor(folder, max_num_timeout=1000)
                options = {"job_name": "grpo-jax", "time": 240} | options
            else:
                executor = submitit.LocalExecutor(folder)
            executor.update_parameters(**options)
            submitted = executor.submit_array([_Requeueable(str(t), grace) for t in tickets])
        except (ValueError, submitit.core.utils.FailedJobError) as error:
            raise UsageError(f"--slurm: {error}") from None
        waiting = dict(zip(submitted, zip(jobs, tickets, strict=True), strict=True))
        if submitted:
            terminal.say(f"Submitted {submitted[0].job_id}. Jobs go on if this command is stopped")
        for slurm in submitit.helpers.as_completed(submitted, poll_frequency=2):
            job, ticket = waiting[slurm]
            lost = f"job {slurm.job_id} ended without a result; see {slurm.paths.stderr}"
            yield job, (files.read_document(ticket) or {}).get("error", lost)


class _Requeueable:
    """What submitit runs. It holds only a path: the settings travel as JSON.

    Attributes:
      grace: The seconds that the run has to save, once the job's time is almost up.
    """

    def __init__(self, ticket: str, grace: float) -> None:
        self.ticket, self.grace = ticket, grace
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> None:
        ticket = Path(self.ticket)
        ticket.with_suffix(".taken").unlink(missing_ok=True)
        self.process = _start_worker([str(ticket)], ticket.parent.parent, {})
        while self.process.poll() is None:  # `wait` holds a lock that `checkpoint` needs
            time.sleep(_POLL_SECONDS)
        if self.process.returncode in (128 + 15, -15):
            # Slurm told the run to stop, and is about to requeue or kill this job.
            time.sleep(_REQUEUE_WAIT_SECONDS)

    def checkpoint(self) -> Any:
        """submitit queues the job again only if this returns before the job's time is up.

        A run that cannot save by then, as in a long update, goes on from its last checkpoint.
        """
        import submitit

        if process := self.process:
            for end, seconds in (process.terminate, self.grace), (process.kill, self.grace / 8):
                end()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(seconds)
        return submitit.helpers.DelayedSubmission(_Requeueable(self.ticket, self.grace))


def _queues(jobs: Sequence[Job], workers: int) -> list[list[Job]]:
    """Each worker has warm starts of its own. After those, it takes the others' last jobs."""
    groups = by_start(jobs)
    own = [[job for group in groups[i::workers] for job in group] for i in range(workers)]
    last_first = [job for group in groups for job in group][::-1]
    return [list({job.entry.name: job for job in queue + last_first}.values()) for queue in own]


def _check_portable(jobs: Sequence[Job]) -> None:
    for job in jobs:
        for key, value in flatten(to_dict(job.config)).items():
            if key != "recipe" and without_hashes(str(value)) != str(value):
                raise UsageError(
                    f"{key}={value} is a Python object, which other processes cannot import. "
                    "Define it at the top level of a file, or leave out --jobs and --slurm"
                )


def _start_worker(
    tickets: Sequence[str], sweep: Path, environment: dict[str, str]
) -> subprocess.Popen[bytes]:
    """Its standard input closes when this process dies, however that happens, and then it ends."""
    command = [sys.executable, "-m", "grpo_jax.study.sweeps.launch_worker", *tickets, str(sweep)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=os.environ | environment)


def _stop(workers: Sequence[subprocess.Popen[bytes]]) -> None:
    """Returns once they have saved their runs."""
    for process in workers:
        process.terminate()
    for process in workers:
        with process:  # closes its input afterwards
            process.wait()


def _device_shares(workers: int) -> list[dict[str, str]]:
    """The environment that confines each worker to its part of the machine."""
    # Asked in another process, since the first to open an accelerator keeps it.
    probe = "import jax; print(jax.default_backend(), jax.local_device_count())"
    answer = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if answer.returncode:
        raise UsageError(f"--jobs: JAX does not start: {answer.stderr.strip().splitlines()[-1]}")
    platform, count = answer.stdout.split()[-2:]
    if platform == "tpu":
        variable, units = "TPU_VISIBLE_CHIPS", list(map(str, range(int(count))))
    elif platform == "gpu":
        variable = "CUDA_VISIBLE_DEVICES"
        units = (os.environ.get(variable) or ",".join(map(str, range(int(count))))).split(",")
    else:
        variable, units = "GRPO_JAX_CORES", list(map(str, placement.cores()))
    if workers > len(units):
        raise UsageError(f"--jobs {workers} is more than this machine's {len(units)} {platform}s")
    size, alone = len(units) // workers, {}
    if platform == "tpu":
        size, alone = 1, {"TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_PROCESS_BOUNDS": "1,1,1"}
    return [alone | {variable: ",".join(units[i * size : (i + 1) * size])} for i in range(workers)]
