"""Passes a loaded function through `jax.jit` with its numbers traced, so a sweep compiles once."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax

from grpo_jax.functions import Function

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A function with its settings and options filled in. It is a pytree of its `numbers`."""

    code: Callable[..., Any] = dataclasses.field(metadata=_STATIC)
    inputs: tuple[str, ...] = dataclasses.field(default=(), metadata=_STATIC)
    fixed: tuple[tuple[str, Any], ...] = dataclasses.field(default=(), metadata=_STATIC)
    numbers: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, *args: Any, **inputs: Any) -> Any:
        """Calls it with those of the inputs that it names."""
        named = {name: inputs[name] for name in self.inputs if name in inputs}
        return self.code(*args, **named, **dict(self.fixed), **self.numbers)

    @property
    def __signature__(self) -> inspect.Signature:
        kind = inspect.Parameter.KEYWORD_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in self.inputs])


def bind(function: Function, trial: Callable[[Bound], object]) -> Bound:
    """Traces as many of a function's numbers as `trial` succeeds with.

    A number that sets a shape, or decides an `if`, cannot be traced. So this tries all of them,
    then only the floats, then none, and raises what the last attempt raised.
    """
    values = {**function.settings, **function.options}

    def tracing(*kinds: type) -> Bound:
        numbers = {name: value for name, value in values.items() if type(value) in kinds}
        fixed = tuple(item for item in values.items() if item[0] not in numbers)
        bound = Bound(function.code, function.inputs, fixed, numbers)
        trial(bound)
        return bound

    for kinds in ((int, float), (float,)):
        try:
            return tracing(*kinds)
        except Exception:
            continue
    return tracing()
