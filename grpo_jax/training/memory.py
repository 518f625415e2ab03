"""Sizes of waves and microbatches that fit a device. They change speed, never what is learned."""

import math
from typing import NamedTuple

import jax
from jax.sharding import Mesh

from grpo_jax.models.architecture import Architecture
from grpo_jax.models.weights import shapes_of
from grpo_jax.training.config import RunConfig

# A CPU shares its memory with everything else, and larger batches are no faster there.
_CPU_WORKSPACE = 2**31
_MOST_TOKENS = {"cpu": 4096}
_FEWEST_TOKENS = 512  # a shorter row wastes more than recomputing the layers does


class MemoryPlan(NamedTuple):
    sampling_bytes: int
    microbatch_tokens: int
    remat: bool


def plan_memory(config: RunConfig, a: Architecture, mesh: Mesh) -> MemoryPlan:
    device = mesh.local_devices[0]
    workspace = _CPU_WORKSPACE
    if limit := device.platform != "cpu" and (device.memory_stats() or {}).get("bytes_limit"):
        # Bytes a parameter: weights, two moments, two gradients, and copies for KL and decoding.
        each = 8 if config.model.lora_rank else 28
        parameters = sum(math.prod(x.shape) for x in jax.tree.leaves(shapes_of(a)))
        state = each * parameters // (mesh.shape["fsdp"] * mesh.shape["tensor"])
        workspace = max(limit // 16, (limit - state) // 2)
    layer = 14 * a.width + (10 * a.mlp_width + 18 * a.heads * a.head_size) // mesh.shape["tensor"]
    remat = config.update.remat
    if remat is None:
        wanted = config.update.microbatch_tokens or _FEWEST_TOKENS + config.rollout.max_new_tokens
        remat = wanted * a.layers * layer > workspace
    per_token = 4 * a.layers * a.width + 3 * layer if remat else a.layers * layer
    fitting = min(workspace // per_token, _MOST_TOKENS.get(device.platform, 16384))
    return MemoryPlan(workspace // 2, config.update.microbatch_tokens or max(1, fitting), remat)
