"""Ctrl-C and SIGTERM, put off until the state can be saved."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from grpo_jax import hosts


class Interrupted(KeyboardInterrupt):
    """The run stopped for a signal, and can be resumed."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


@contextlib.contextmanager
def deferred_interrupts() -> Iterator[Callable[[], None]]:
    """Yields a function that raises `Interrupted` if a signal has come.

    A second Ctrl-C does not wait. Off the main thread, signals are left alone.
    """
    received: list[int] = []

    def handle(number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    def check() -> None:
        # One host's signal stops them all, at the same point.
        if number := max(hosts.from_all(lambda: max(received, default=0))):
            raise Interrupted(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if threading.current_thread() is not threading.main_thread():
        numbers = []
    before = [signal.signal(number, handle) for number in numbers]
    try:
        yield check
        check()
    finally:
        for number, handler in zip(numbers, before, strict=True):
            signal.signal(number, handler)
