"""Where activations lie on the (data, fsdp, tensor) mesh. Without a mesh, nothing is constrained.

Training splits a batch over `BATCH`, and gathers one layer's weights at a time. Decoding and the
logits leave the weights where they are, split over `FEATURES`, and move the activations.
"""

import os

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Axes = str | tuple[str, ...] | None

BATCH = ("data", "fsdp")
FEATURES = ("fsdp", "tensor")
EXPERTS = ("tensor", "fsdp")  # a gather over fsdp leaves each device a run of consecutive experts
# In a process where `plan` lets CPUs stand for other chips, those chips' platform and kind.
STANDS_FOR: tuple[str, str] | None = None


def platform(mesh: Mesh | None) -> str | None:
    if mesh is None:
        return None
    return STANDS_FOR[0] if STANDS_FOR else mesh.devices.flat[0].platform


def device_kind(mesh: Mesh) -> str:
    return STANDS_FOR[1] if STANDS_FOR else mesh.devices.flat[0].device_kind


def is_one_cpu(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.size == 1 and platform(mesh) == "cpu"


def cores() -> list[int]:
    """The CPU cores that this process may use."""
    return sorted(getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0))


def has_fsdp(mesh: Mesh | None) -> bool:
    """Whether the batch and the weights share a mesh axis, so that one of them has to move."""
    return mesh is not None and mesh.shape["fsdp"] > 1


def pinned(x: jax.Array, mesh: Mesh | None, *axes: Axes) -> jax.Array:
    """Inside `jit`, splits each leading axis of x over the given mesh axes."""
    if mesh is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*axes)))


def by_feature(x: jax.Array, mesh: Mesh | None) -> jax.Array:
    """Splits x's last axis as the weights are split, so that the compiler does not gather them."""
    return pinned(x, mesh, "data", *[None] * (x.ndim - 2), FEATURES) if has_fsdp(mesh) else x
