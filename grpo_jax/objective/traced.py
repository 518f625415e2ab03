"""Settings that pass through `jax.jit` as an ordinary argument."""

import dataclasses
from typing import Any

import jax
import numpy as np

from grpo_jax.objective._arrays import check_scalars
from grpo_jax.settings import Settings, validated


class TracedSettings(Settings):
    """Each subclass is a pytree whose numbers are leaves, so changing one does not retrace.

    Choices, booleans and terms that are off (None, or 0 where that means off) are structure.
    """

    _leaves: tuple[str, ...]

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def __post_init__(self) -> None:
        super().__post_init__()
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        leaves = tuple(f.name for f in fields if _is_traced(f, getattr(self, f.name)))
        # Decided once, here: JAX rebuilds pytrees around tracers and placeholder objects.
        object.__setattr__(self, "_leaves", leaves)

    def is_on(self, name: str) -> bool:
        """Returns whether an optional numeric setting is in use. Works inside `jax.jit`."""
        return name in self._leaves

    def _validated(self, field: dataclasses.Field[Any], value: Any) -> Any:
        if isinstance(value, jax.Array | np.ndarray):
            check_scalars(**{field.name: value})
            if isinstance(value, jax.core.Tracer):
                return value
            value = value.item()
        return value if field.metadata["code"] and callable(value) else validated(field, value)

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


def _is_traced(field: dataclasses.Field[Any], value: Any) -> bool:
    if isinstance(value, float):
        return not (field.metadata["zero_is_off"] and value == 0)
    # A function that is itself a pytree carries its options as leaves.
    return isinstance(value, jax.core.Tracer) or (
        callable(value) and not jax.tree_util.all_leaves([value])
    )
