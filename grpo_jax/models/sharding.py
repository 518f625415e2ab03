"""The device mesh, and how weights and rows are spread over it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from grpo_jax.errors import UsageError
from grpo_jax.settings import Settings, setting

Axes = str | tuple[str, ...] | None
AnyMesh = Mesh | AbstractMesh  # as a sharding names it

# The last axes of each kind of array. Training splits matrices both ways and gathers a layer at
# a time. Decoding splits them one way over the same devices, so that only activations move.
_WIDE = ("fsdp", "tensor")
_TRAINING: dict[str, tuple[Axes, ...]] = {
    "expands": ("tensor", "fsdp"),
    "contracts": ("fsdp", "tensor"),
    "vector": ("fsdp",),
}
_DECODING: dict[str, tuple[Axes, ...]] = {
    "expands": (_WIDE, None),
    "contracts": (None, _WIDE),
    "vector": (None,),
}


@dataclasses.dataclass(frozen=True)
class MeshConfig(Settings):
    data: int = setting(1, "Replicas, each with a share of the batch; -1 takes the devices left.")
    fsdp: int = setting(-1, "Shards of the weights and the batch; -1 takes the devices left.")
    tensor: int = setting(1, "Shards of each layer's heads and MLP; -1 takes the devices left.")


def make_mesh(config: MeshConfig, devices: Sequence[Any] | None = None) -> Mesh:
    """Arranges the first devices, or all of them if an axis is -1, as (data, fsdp, tensor)."""
    sizes = dataclasses.asdict(config)
    devices = devices or jax.devices()
    named = ", ".join(f"mesh.{axis}={size}" for axis, size in sizes.items())
    free = [axis for axis, size in sizes.items() if size == -1]
    if len(free) > 1 or any(size < 1 and size != -1 for size in sizes.values()):
        raise UsageError(f"{named}: sizes must be positive, and at most one may be -1")
    fixed = abs(math.prod(sizes.values()))
    if len(devices) % fixed:
        raise UsageError(f"{named} does not fit the {len(devices)} available device(s)")
    shape = tuple(len(devices) // fixed if size == -1 else size for size in sizes.values())
    return jax.make_mesh(
        shape, tuple(sizes), axis_types=(AxisType.Auto,) * 3, devices=devices[: math.prod(shape)]
    )


def is_one_cpu(mesh: AnyMesh) -> bool:
    return isinstance(mesh, Mesh) and mesh.size == 1 and mesh.devices.flat[0].platform == "cpu"


def row_shards(mesh: Mesh) -> int:
    """Into how many parts a batch is split."""
    return mesh.shape["data"] * mesh.shape["fsdp"]


def rows(mesh: Mesh) -> NamedSharding:
    """Splits an array's first axis into `row_shards` parts."""
    return NamedSharding(mesh, PartitionSpec(("data", "fsdp")))


def by_feature(mesh: AnyMesh | None, axes: int) -> NamedSharding | None:
    """For a product with weights that stay put: splits the last of its axes as they are split."""
    if mesh is None or mesh.shape["fsdp"] == 1:
        return None  # rows and weights share no mesh axis, so nothing competes
    return NamedSharding(mesh, PartitionSpec("data", *[None] * (axes - 2), _WIDE))


def by_vocabulary(matrix: jax.Array, mesh: AnyMesh | None) -> jax.Array:
    """Inside `jit`, moves the output matrix to where its logits are `by_feature`."""
    if mesh is None or mesh.shape["fsdp"] == 1:
        return matrix
    # So that its gradient moves back before a tied embedding's is added to it.
    matrix = pinned(matrix, NamedSharding(mesh, PartitionSpec(*_TRAINING["expands"])))
    return pinned(matrix, NamedSharding(mesh, PartitionSpec(_WIDE)))


def pinned(x: jax.Array, where: NamedSharding | None) -> jax.Array:
    """Inside `jit`, fixes an array's sharding, if one is given."""
    return x if where is None else jax.lax.with_sharding_constraint(x, where)


def weight_shardings(tree: Any, mesh: Mesh, *, decoding: bool = False) -> Any:
    """Shardings for weights, or for anything that holds trees like them (gradients, moments).

    An axis that its mesh axes do not divide stays whole.
    """
    table = _DECODING if decoding else _TRAINING

    def divides(axes: Axes, size: int) -> bool:
        names = (axes,) if isinstance(axes, str) else axes or ()
        return size % math.prod(mesh.shape[name] for name in names) == 0

    def sharding(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
        names = [getattr(key, "key", None) for key in path]
        if leaf.ndim == 0 or not path:
            return NamedSharding(mesh, PartitionSpec())
        if names[-1] in ("scale", "bias"):
            wanted = table["vector"]
        else:
            wanted = table["contracts" if {"o_proj", "down_proj"} & set(names) else "expands"]
        wanted = ((None,) * leaf.ndim + wanted)[-leaf.ndim :]
        spec = [a if divides(a, n) else None for a, n in zip(wanted, leaf.shape, strict=True)]
        return NamedSharding(mesh, PartitionSpec(*spec))

    return jax.tree.map_with_path(sharding, tree)


def constrained(tree: Any, mesh: Mesh, *, decoding: bool = False) -> Any:
    """Inside `jit`, pins a tree of weights to its shardings."""
    return jax.lax.with_sharding_constraint(tree, weight_shardings(tree, mesh, decoding=decoding))


def placed(shapes: Any, mesh: Mesh, *, decoding: bool = False) -> Any:
    """The shapes of a tree of weights, with their shardings."""
    return jax.tree.map(
        lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
        shapes,
        weight_shardings(shapes, mesh, decoding=decoding),
    )


def bytes_per_device(tree: Any) -> int:
    """The memory that a tree of arrays takes on one device."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree)
    )
