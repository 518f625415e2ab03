"""The trainer's device programs, which `plan` can rehearse without any device."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])

# While set, it is called in each program's place: (name, jitted function, args, kwargs).
STAND_IN = contextvars.ContextVar[Callable[..., Any] | None]("stand_in", default=None)


def program(name: str, **jit_options: Any) -> Callable[[F], F]:
    """`jax.jit`, for a function that runs on the accelerators."""

    def decorate(function: F) -> F:
        jitted = jax.jit(function, **jit_options)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            stand_in = STAND_IN.get()
            return stand_in(name, jitted, args, kwargs) if stand_in else jitted(*args, **kwargs)

        return cast(F, call)

    return decorate
