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


class Grid:
    """Moves arrays between flat rollouts `[R, ...]` and padded groups `[B, G, ...]`.

    G is the largest group's size. B is `groups`, or a power of two so that few shapes compile.
    """

    def __init__(self, group: np.ndarray, groups: int | None = None) -> None:
        place = np.arange(len(group)) - np.searchsorted(group, group)
        self._index = group, place
        self.shape = groups or power_of_two(group[-1] + 1), int(place.max()) + 1

    def spread(self, values: np.ndarray, fill: float = 0) -> np.ndarray:
        dense = np.full(self.shape + values.shape[1:], fill, values.dtype)
        dense[self._index] = values
        return dense

    def gather(self, dense: Any) -> np.ndarray:
        return np.asarray(dense)[self._index]
