"""Frozen dataclasses of flat settings that validate themselves and pass through `jax.jit`."""

import dataclasses
import math
import numbers
import typing
from typing import Any

import jax
import numpy as np

from grpo_jax.objective._arrays import check_choice, check_scalars
from grpo_jax.settings import broken_bound


class Settings:
    """Base of frozen dataclasses whose fields are declared with `setting`.

    Each subclass is a pytree. Its numbers are leaves, so changing one does not retrace. Choices,
    booleans and terms that are off (None, or 0 where that means off) are structure.
    """

    _leaves: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __post_init__(self) -> None:
        leaves = []
        for field in dataclasses.fields(typing.cast(Any, self)):
            value = _validated(field, getattr(self, field.name))
            object.__setattr__(self, field.name, value)
            if not _is_static(field, value):
                leaves.append(field.name)
        # Decided once, here: JAX rebuilds pytrees around tracers and placeholder objects.
        object.__setattr__(self, "_leaves", tuple(leaves))

    def is_on(self, name: str) -> bool:
        """Returns whether an optional numeric setting is in use. Works inside `jax.jit`."""
        return name in self._leaves

    def _check_order(self, lower: str, upper: str) -> None:
        low, high = getattr(self, lower), getattr(self, upper)
        if isinstance(low, float) and isinstance(high, float) and low > high:
            raise ValueError(f"{lower}: expected at most {upper} ({high}), got {low}")

    def _refuse_ignored(self, name: str, when: str) -> None:
        if getattr(self, name) != getattr(type(self), name):  # the class holds the default
            raise ValueError(f"{name}: has no effect {when}")

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        values = vars(self)
        static = tuple(item for item in values.items() if item[0] not in self._leaves)
        return [values[name] for name in self._leaves], tuple(sorted(static))

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves, static = self._flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, self._leaves), leaves, strict=True)), static

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], leaves: Any) -> Any:
        self = object.__new__(cls)
        vars(self).update(static)
        vars(self).update(zip(self._leaves, leaves, strict=True))
        return self


def _is_static(field: dataclasses.Field[Any], value: Any) -> bool:
    if value is None or field.type is bool or "choices" in field.metadata:
        return True
    return field.metadata["zero_is_off"] and isinstance(value, float) and value == 0


def _validated(field: dataclasses.Field[Any], value: Any) -> Any:
    """Returns the value as the field's plain Python type, so that 1 and 1.0 share a trace."""
    if "choices" in field.metadata:
        choices = field.metadata["choices"]
        check_choice(field.name, value, choices)
        return choices[choices.index(value)]
    if field.type is bool:
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{field.name}: expected True or False, got {value!r}")
        return bool(value)
    optional = type(None) in typing.get_args(field.type)
    if value is None and optional:
        return None
    if isinstance(value, jax.Array | np.ndarray):
        check_scalars(**{field.name: value})
        if isinstance(value, jax.core.Tracer):
            return value
        value = value.item()
    return _validated_number(field, value, " or None" if optional else "")


def _validated_number(field: dataclasses.Field[Any], value: Any, otherwise: str) -> float:
    whole = field.type is int
    kind = numbers.Integral if whole else numbers.Real
    if isinstance(value, bool) or not isinstance(value, kind) or not math.isfinite(value):
        wanted = "a whole number" if whole else "a finite number"
        raise ValueError(f"{field.name}: expected {wanted}{otherwise}, got {value!r}")
    if bound := broken_bound(field, value):
        raise ValueError(f"{field.name}: expected {bound}{otherwise}, got {value!r}")
    return int(float(value)) if whole else float(value)
