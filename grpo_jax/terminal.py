"""What the user sees while a command runs. It goes to standard error, and is always plain text."""

import contextlib
import functools
import re
import time
from collections.abc import Callable, Iterator

import rich.console
import rich.progress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LOG_EVERY = 30  # seconds between lines, where there is no terminal to draw a bar on
_console = rich.console.Console(stderr=True, markup=False, highlight=False, emoji=False)


def inert(text: str) -> str:
    """Spells out the characters that a terminal would act on, apart from tabs and newlines."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def mute() -> None:
    """For the hosts of a run that leave the talking to its leader."""
    _console.quiet = True


def say(message: str) -> None:
    _console.print(inert(message), soft_wrap=True)


@functools.cache
def say_once(message: str) -> None:
    """For what every run of a sweep would say."""
    say(message)


@contextlib.contextmanager
def progress(title: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """Yields a function that takes the count so far and a few words on how it is going."""
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=None),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.fields[status]}", markup=False),
        rich.progress.TimeRemainingColumn(compact=True),
        console=_console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
    )
    task = bar.add_task(inert(title), total=total, completed=done, status="")
    logged = time.monotonic()

    def update(count: int, status: str) -> None:
        nonlocal logged
        bar.update(task, completed=count, status=status)
        if not _console.is_terminal and time.monotonic() - logged > _LOG_EVERY:
            logged, left = time.monotonic(), bar.tasks[0].time_remaining
            ending = "" if left is None else f"  {int(left) // 60}:{int(left) % 60:02d} left"
            say(f"{title} {count}/{total}  {status}{ending}")

    with bar if _console.is_terminal or _console.is_jupyter else contextlib.nullcontext():
        yield update
