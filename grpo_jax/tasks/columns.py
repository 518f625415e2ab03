"""How a row's columns reach the parameters of a reward function or an environment."""

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from grpo_jax.functions import Function
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.readers.table import normalise


@functools.lru_cache(maxsize=64)
def keywords(*columns: str) -> Mapping[str, str]:
    """Maps keywords to columns: `Test Cases` is passed under that name and as `test_cases`."""
    plain = {normalise(column): column for column in columns}
    return plain | {column: column for column in columns}


def check_inputs(function: Function, provided: Iterable[str], example: Example) -> None:
    """Refuses a function that needs something which is neither provided nor a column."""
    available = [*provided, *keywords(*example.columns)]
    for name in (name for name in function.inputs if name not in available):
        raise function.fault(
            f"needs the argument {name!r}, which is no column of {example.where}. It can take: "
            f"{', '.join(available)}. Give it a default to make it an option."
        )


def check_options(function: Function, given: Collection[str], example: Example) -> None:
    """Refuses an option that was changed although a column takes its place."""
    for name in function.options.keys() & given & keywords(*example.columns).keys():
        if function.options[name] != function.parameters[name].default:
            raise function.fault(
                f"gets {name!r} from a column of {example.where}, so task.options.{name} would "
                "have no effect. Rename the parameter or the column."
            )


def call(function: Function, offered: Mapping[str, Callable[[], Any]]) -> Any:
    """Calls a function with its options and the inputs that it takes. No other is computed."""
    taken = [name for name in offered if function.takes_any or name in function.parameters]
    return function.code(**{**function.options, **{name: offered[name]() for name in taken}})


def copied(value: Any) -> Any:
    """A value that a function may change."""
    return copy.deepcopy(value) if isinstance(value, list | dict) else value
