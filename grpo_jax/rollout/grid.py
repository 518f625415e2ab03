"""Dense, padded arrays of uneven groups, for the objective's functions to run on."""

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from grpo_jax.models.prefixes import power_of_two


@functools.cache
def _host_device() -> Any:
    """Returns a CPU device if JAX has one, so that this work never queues behind an update."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def on_host() -> contextlib.AbstractContextManager[Any]:
    return jax.default_device(_host_device())


def _bucket(size: int) -> int:
    """Rounds up to a power of two, so that varying sizes share a few compilations."""
    return max(8, power_of_two(size))


class Grid:
    """Moves arrays between flat rollouts `[R, ...]` and padded groups `[B, G, ...]`."""

    def __init__(self, group: np.ndarray) -> None:
        group = np.asarray(group, np.int64)
        if group.ndim != 1 or np.any(np.diff(group, prepend=0) < 0):
            raise ValueError("group: expected one sorted, non-negative id per rollout")
        place = np.arange(group.size) - np.searchsorted(group, group)
        self._index = group, place
        self._shape = _bucket(group.max(initial=0) + 1), _bucket(place.max(initial=0) + 1)

    def spread(self, name: str, values: np.ndarray, fill: float = 0.0) -> np.ndarray:
        values, rollouts = np.asarray(values), len(self._index[0])
        if values.shape[:1] != (rollouts,):
            raise ValueError(f"{name}: expected {rollouts} rows, got shape {values.shape}")
        dense = np.full(self._shape + values.shape[1:], fill, np.float32)
        dense[self._index] = values
        return dense

    def spread_components(
        self, components: np.ndarray, weights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        weights = np.asarray(weights, np.float32)
        return (
            self.spread("components", components, np.nan),
            weights if weights.ndim == 1 else self.spread("weights", weights),
        )

    def spread_tokens(
        self, name: str, values: np.ndarray | None, shape: tuple[int, ...]
    ) -> np.ndarray:
        if values is None or values.shape != shape:
            got = None if values is None else values.shape
            raise ValueError(f"{name}: expected the mask's shape {shape}, got {got}")
        return self.spread(name, np.pad(values, ((0, 0), (0, _bucket(shape[1]) - shape[1]))))

    def gather(self, dense: jax.Array) -> np.ndarray:
        return np.asarray(dense, np.float32)[self._index]
