"""Calls users' code: side by side under a time limit, or `async`."""

import asyncio
import functools
import inspect
import queue
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
_LOOP_LOCK = threading.Lock()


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


def settle(pending: Awaitable[Any]) -> Callable[[], tuple[Any, BaseException | None]]:
    """Starts awaiting. The result waits for what was returned or raised."""

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            return await pending, None
        except (Exception, SystemExit, asyncio.CancelledError) as error:  # the loop outlives them
            return None, error

    with _LOOP_LOCK:
        return asyncio.run_coroutine_threadsafe(outcome(), _event_loop()).result


def awaited(returned: Any) -> Any:
    """The result of a function that may be `async`."""
    if not inspect.isawaitable(returned):
        return returned
    result, error = settle(returned)()
    if error is not None:
        raise RuntimeError("cancelled") if isinstance(error, asyncio.CancelledError) else error
    return result


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop of all async functions.

    It has its own thread, since a notebook's is already running one, and it is never closed, since
    a function may keep a client that is bound to it.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async user code", daemon=True).start()
    return loop
