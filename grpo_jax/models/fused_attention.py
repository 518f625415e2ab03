"""Accelerators' kernels for attention over trees. `attention.tree_attention` is their reference."""

import functools
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from grpo_jax.models.sharding import AnyMesh

# cuDNN takes the mask as a bias[L, L], and computes that bias's gradient too.
CUDNN_LONGEST = 8192


def choose_kernel(setting: str, mesh: Mesh) -> str:
    """Turns `model.attention` into `pallas`, `cudnn` or `portable`."""
    device = mesh.devices.flat[0]
    if setting == "auto" and device.platform == "tpu":
        return "pallas"
    if setting == "auto" and device.platform == "gpu":
        device = mesh.local_devices[0]
        cuda = "cuda" in device.client.platform_version  # AMD's devices are a "gpu" too
        if cuda and float(device.compute_capability) >= 8:
            return "cudnn"
    return "portable"


def supports(kernel: str, length: int, head_size: int, dtype: str) -> bool:
    """Whether a fused kernel takes rows of this shape and compute type."""
    if dtype != "bfloat16":
        return False
    if kernel == "cudnn":
        return (
            head_size <= 128 and head_size % 8 == 0 and length % 2 == 0 and length <= CUDNN_LONGEST
        )
    return kernel == "pallas" and head_size in (64, 128) and length % 128 == 0


def attend(
    kernel: str, mesh: AnyMesh, q: jax.Array, k: jax.Array, v: jax.Array, end: jax.Array
) -> jax.Array:
    """Attends from scaled queries[R, L, heads, d], each device over its own rows and heads."""
    local: Callable[..., jax.Array] = functools.partial(masked_attention, implementation="cudnn")
    if kernel == "pallas":
        from grpo_jax.models import tpu_attention  # Pallas is slow to import

        local = tpu_attention.attend
    rows = PartitionSpec(("data", "fsdp"))
    heads = PartitionSpec(("data", "fsdp"), None, "tensor")
    return jax.shard_map(
        local, mesh=mesh, in_specs=(heads, heads, heads, rows), out_specs=heads, check_vma=False
    )(q, k, v, end)


def masked_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    end: jax.Array,
    implementation: Literal["cudnn", "xla"],
) -> jax.Array:
    """Causal attention in bfloat16 that also hides a key from the queries past its subtree."""
    inside = jnp.arange(q.shape[1])[:, None] < end[:, None, None]
    q, k, v = (x.astype(jnp.bfloat16) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, mask=inside, scale=1.0, is_causal=True, implementation=implementation
    )
    return out.astype(jnp.float32)
