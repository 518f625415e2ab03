"""Runs users' code side by side, each call under its own time limit."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def attempt(call: Callable[[], T]) -> T | BaseException:
    try:
        return call()
    except (Exception, SystemExit) as error:
        return error


def attempt_all(
    calls: Sequence[Callable[[], T]], seconds: float, at_once: int
) -> list[T | BaseException]:
    """Returns what each call returned or raised, or a `TimeoutError`.

    Python cannot stop a thread, so a call that overruns is left behind. That rules out an
    executor, whose threads would be used up, and would keep the process from exiting.
    """
    results: list[T | BaseException] = [TimeoutError(f"no answer in {seconds:g} s")] * len(calls)
    finished: queue.SimpleQueue[tuple[int, T | BaseException]] = queue.SimpleQueue()
    deadlines: dict[int, float] = {}  # earliest first
    started = 0

    def run(index: int) -> None:
        finished.put((index, attempt(calls[index])))

    while deadlines or started < len(calls):
        while started < len(calls) and len(deadlines) < at_once:
            deadlines[started] = time.monotonic() + seconds
            threading.Thread(target=run, args=(started,), daemon=True).start()
            started += 1
        oldest = next(iter(deadlines))
        try:
            index, result = finished.get(timeout=max(0, deadlines[oldest] - time.monotonic()))
        except queue.Empty:
            del deadlines[oldest]
            continue
        if deadlines.pop(index, None) is not None:
            results[index] = result
    return results
