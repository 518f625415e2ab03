"""Dataclass fields that describe themselves, from which config keys and their checks are made."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import Any

from grpo_jax.errors import UsageError

# Keys, or their starts, that decide how the work is done or watched, and not what is learned.
OPERATIONAL = (
    "checkpoint.every",
    "checkpoint.keep",
    "episode.concurrency",
    "logging.",
    "mesh.",
    "model.attention",
    "rollout.wave_size",
    "update.microbatch_tokens",
    "update.remat",
)
_BOUNDS = {
    "least": ("at least", operator.ge),
    "above": ("above", operator.gt),
    "most": ("at most", operator.le),
    "below": ("below", operator.lt),
}


def setting(
    default: Any,
    doc: str,
    *,
    choices: tuple[Any, ...] | None = None,
    zero_is_off: bool = False,
    **bounds: float,
) -> Any:
    """A dataclass field with its documentation and the values it admits.

    Args:
      default: The value when none is given.
      doc: One sentence, kept as `metadata["doc"]`.
      choices: The allowed values, kept as `metadata["choices"]`.
      zero_is_off: In a class that passes through `jax.jit`, whether 0 removes a term from the
        compiled program.
      **bounds: Any of `least`, `above`, `most` and `below`.
    """
    limits = [(*_BOUNDS[name], bound) for name, bound in bounds.items()]
    metadata: dict[str, Any] = {"doc": doc, "zero_is_off": zero_is_off, "bounds": limits}
    if choices is not None:
        metadata["choices"] = choices
    return dataclasses.field(default=default, metadata=metadata)


def broken_bound(field: dataclasses.Field[Any], value: Any) -> str | None:
    """The first of a field's bounds that a value breaks, in words such as "at least 1"."""
    for words, holds, bound in field.metadata.get("bounds", ()):
        if not holds(value, bound):
            return f"{words} {bound}"
    return None


def check(section: Any) -> None:
    """Refuses a dataclass with a value outside its field's limits, naming the field first."""
    for field in dataclasses.fields(section):
        value, choices = getattr(section, field.name), field.metadata.get("choices")
        if value is None:
            continue
        expected = broken_bound(field, value)
        if choices and value not in choices:
            expected = "one of " + ", ".join(map(str, choices))
        elif isinstance(value, float) and not math.isfinite(value):
            expected = "finite"
        if expected:
            raise UsageError(f"{field.name} must be {expected}, got {value!r}")


def flatten(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Sections' values by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in nested.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}.{key}": item for key, item in value.items()}
        else:
            flat[name] = value
    return flat
