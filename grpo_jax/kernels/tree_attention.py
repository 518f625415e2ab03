"""Causal attention over trees of tokens, packed in depth-first order, by the best kernel at hand.

A row holds any number of trees. Token i sees token j exactly when j <= i < end[j], where end[j]
is one past j's last descendant. Axes: R rows, L tokens, K key heads, d features.
"""

import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, PartitionSpec

from grpo_jax.kernels import blockwise_attention, placement
from grpo_jax.kernels.layer_stack import kept
from grpo_jax.kernels.matmul import cuda_capability

# (scaled queries[R, L, heads, d], keys[R, L, K, d], values) -> [R, L, heads, d]
Kernel = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# cuDNN takes the mask as a bias[L, L], and computes that bias's gradient too.
CUDNN_LONGEST = 8192


def choose_kernel(setting: str, mesh: Mesh) -> str:
    """Turns `model.attention` into `pallas`, `cudnn` or `portable`."""
    platform = placement.platform(mesh)
    if setting == "auto" and platform == "tpu":
        return "pallas"
    if setting == "auto" and platform == "gpu" and cuda_capability(mesh.local_devices[0]) >= 8:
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


def for_trees(
    positions: jax.Array,
    end: jax.Array,
    *,
    max_depth: int,
    head_size: int,
    kernel: str,
    dtype: str,
    mesh: Mesh | None,
) -> Kernel:
    """Prepares attention over some trees, once for all layers.

    Args:
      positions: [R, L] each token's depth in its tree, below `max_depth`.
      end: [R, L] one past each token's last descendant.
      max_depth: Bounds how many keys a token sees.
      head_size: d.
      kernel: From `choose_kernel`. Shapes that it does not take go to the portable one.
      dtype: The compute type.
      mesh: A fused kernel runs on each device's own rows and heads.
    """
    if not supports(kernel, end.shape[1], head_size, dtype):
        where = blockwise_attention.plan(positions, end, max_depth)

        def portable(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            # Two or three lanes keep a CPU's cores busy, and each takes time to compile.
            lanes = min(k.shape[2], 2 + k.shape[2] % 2) if placement.is_one_cpu(mesh) else 1
            return blockwise_attention.attend(q, k, v, where, dtype, lanes)

        return portable

    local: Callable[..., jax.Array]
    trees: tuple[jax.Array, ...] = (end,)
    if kernel == "pallas":
        from grpo_jax.kernels import tpu_attention  # Pallas is slow to import

        local = tpu_attention.attend
    elif 4 * max_depth <= end.shape[1]:
        block = math.gcd(end.shape[1], max(128, max_depth // 2))
        trees = blockwise_attention.block_keys(positions, end, block, block + max_depth)
        local = functools.partial(gathered_attention, implementation="cudnn")
    else:
        local = functools.partial(masked_attention, implementation="cudnn")
    if mesh is not None:
        rows, heads = PartitionSpec(placement.BATCH), PartitionSpec(placement.BATCH, None, "tensor")
        specs = (heads, heads, heads, *[rows] * len(trees))
        local = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=heads, check_vma=False)
    return lambda q, k, v: local(q, k, v, *trees)


def gathered_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    keys: jax.Array,
    ends: jax.Array,
    implementation: Literal["cudnn", "xla"],
) -> jax.Array:
    """For rows much longer than their trees are deep: each block gets only its `block_keys`."""
    queries = jnp.arange(q.shape[1]).reshape(keys.shape[1], -1, 1)
    visible = (keys[:, :, None] <= queries) & (queries < ends[:, :, None])

    def gathered(x: jax.Array) -> jax.Array:
        x = kept(x.astype(jnp.bfloat16)).astype(jnp.float32)  # its gradient is summed in float32
        return jax.lax.collapse(blockwise_attention.take_rows(x, keys), 0, 2).astype(jnp.bfloat16)

    out = jax.nn.dot_product_attention(
        kept(q.astype(jnp.bfloat16)).reshape(-1, queries.shape[1], *q.shape[2:]),
        gathered(k),
        gathered(v),
        mask=jax.lax.collapse(visible, 0, 2)[:, None],
        scale=1.0,
        implementation=implementation,
    )
    return out.reshape(q.shape).astype(jnp.float32)


def masked_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    end: jax.Array,
    implementation: Literal["cudnn", "xla"],
) -> jax.Array:
    """Causal attention in bfloat16 that also hides a key from the queries past its subtree."""
    inside = jnp.arange(q.shape[1])[:, None] < end[:, None, None]
    q, k, v = (kept(x.astype(jnp.bfloat16)) for x in (q, k, v))
    out = jax.nn.dot_product_attention(
        q, k, v, mask=inside, scale=1.0, is_causal=True, implementation=implementation
    )
    return out.astype(jnp.float32)
