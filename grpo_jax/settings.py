"""Dataclass fields that describe themselves, from which config keys and their checks are made."""

import dataclasses
import math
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


def setting(
    default: Any,
    doc: str,
    *,
    choices: tuple[Any, ...] | None = None,
    least: float | None = None,
    most: float | None = None,
) -> Any:
    """A dataclass field with its documentation and the values it admits."""
    limits = {"choices": choices, "least": least, "most": most}
    metadata = {"doc": doc} | {name: limit for name, limit in limits.items() if limit is not None}
    return dataclasses.field(default=default, metadata=metadata)


def check(section: Any) -> None:
    """Refuses a dataclass with a value outside its field's limits, naming the field first."""
    for field in dataclasses.fields(section):
        value, limits = getattr(section, field.name), field.metadata
        if value is None:
            continue
        if "choices" in limits and value not in limits["choices"]:
            expected = "one of " + ", ".join(map(str, limits["choices"]))
        elif isinstance(value, float) and not math.isfinite(value):
            expected = "finite"
        elif "least" in limits and value < limits["least"]:
            expected = f"at least {limits['least']}"
        elif "most" in limits and value > limits["most"]:
            expected = f"at most {limits['most']}"
        else:
            continue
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
