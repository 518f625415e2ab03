"""The decoder-only transformer: Llama, with Qwen's biases and head norms as settings.

Parameters carry their Hugging Face names and [out, in] layout, stacked over layers. The model
does not know which tokens see which: the caller passes `attend`, so training on packed trees and
decoding from a cache run the same definition.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from grpo_jax.models.architecture import Architecture
from grpo_jax.models.precision import linear, operand, stored, thin_linear
from grpo_jax.models.sharding import pinned

# {"params": ...}, with {"lora": ...} for adapters and {"head": ...} for a scalar output beside it.
# For decoding on a CPU, {"unstacked": ...} may hold each layer's matrices as arrays of their own:
# one for each entry of SAME_INPUT, under its first name.
Weights = dict[str, Any]
# (q[A, N, heads, d], k[A, N, kv_heads, d], v, layer index) -> [A, N, heads, d]
Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
KeysValues = tuple[jax.Array, jax.Array]

FEW_ROWS = 64  # up to which the "unstacked" matrices are used
SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("o_proj",), ("gate_proj", "up_proj"), ("down_proj",))
_NORMAL = nn.initializers.normal(0.02)
# For elementwise work that ends in products: the backward pass repeats the former, which costs
# less than keeping its result, and has no use for the latter.
_inputs_kept = functools.partial(nn.remat, prevent_cse=False)


class Linear(nn.Module):
    """An affine map, plus a low-rank adapter where the "lora" collection holds one."""

    features: int
    use_bias: bool
    dtype: str
    lora_scale: float

    @nn.compact
    def __call__(self, x: jax.Array, product: jax.Array | None) -> jax.Array:
        """`product` is x times the weight, if the caller has it already."""
        flat = x.reshape(-1, x.shape[-1])
        weight = self.param("weight", _NORMAL, (self.features, x.shape[-1]))
        y = linear(flat, weight, self.dtype) if product is None else product
        if self.has_variable("lora", "down"):
            low = linear(flat, self.get_variable("lora", "down"), self.dtype)
            y += linear(self.lora_scale * low, self.get_variable("lora", "up"), self.dtype)
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.reshape(*x.shape[:-1], self.features)


class RMSNorm(nn.Module):
    eps: float

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.eps) * scale


def _rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Block(nn.Module):
    architecture: Architecture
    dtype: str
    lora_scale: float
    activations: NamedSharding | None
    inner: NamedSharding | None
    attend: Attend

    @nn.compact
    def __call__(
        self, x: jax.Array, layer: jax.Array, rope: tuple[jax.Array, jax.Array], unstacked: Any
    ) -> tuple[jax.Array, KeysValues]:
        a = self.architecture
        queries, keys = a.heads * a.head_size, a.kv_heads * a.head_size

        def expand(block: Block, x: jax.Array, norm: str, bias: bool, **widths: int) -> Any:
            h = RMSNorm(a.norm_eps, name=norm)(x)
            return [pinned(y, self.inner) for y in block.project(h, bias, widths, layer, unstacked)]

        def contract(block: Block, h: jax.Array, name: str, bias: bool) -> jax.Array:
            return block.project(pinned(h, self.inner), bias, {name: a.width}, layer, unstacked)[0]

        @_inputs_kept
        def to_heads(block: Block, x: jax.Array) -> list[jax.Array]:
            widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
            flat = expand(block, x, "input_layernorm", a.qkv_bias, **widths)
            return [y.reshape(*x.shape[:-1], -1, a.head_size) for y in flat]

        @_inputs_kept
        def to_gates(block: Block, x: jax.Array) -> list[jax.Array]:
            widths = {"gate_proj": a.mlp_width, "up_proj": a.mlp_width}
            return expand(block, x, "post_attention_layernorm", a.mlp_bias, **widths)

        @_inputs_kept
        def from_gates(block: Block, gate: jax.Array, up: jax.Array) -> jax.Array:
            return contract(block, _gated(gate, up), "down_proj", a.mlp_bias)

        x = pinned(x, self.activations)
        q, k, v = to_heads(self, x)
        if a.qk_norm:
            q, k = RMSNorm(a.norm_eps, name="q_norm")(q), RMSNorm(a.norm_eps, name="k_norm")(k)
        q, k = _rotate(q, *rope) * a.head_size**-0.5, _rotate(k, *rope)
        mixed = self.attend(q, k, v, layer).reshape(*x.shape[:-1], -1)
        x += contract(self, mixed, "o_proj", a.out_bias)
        x += from_gates(self, *to_gates(self, x))
        return x, (stored(k, self.dtype), stored(v, self.dtype))

    @nn.nowrap
    def project(
        self, x: jax.Array, bias: bool, widths: dict[str, int], layer: jax.Array, unstacked: Any
    ) -> list[jax.Array]:
        """Applies the maps of one entry of SAME_INPUT, given their widths by name."""
        products: Any = [None] * len(widths)
        if unstacked:
            joined = unstacked[next(iter(widths))]
            y = thin_linear(x.reshape(-1, x.shape[-1]), joined, layer, self.dtype)
            products = jnp.split(y, np.cumsum([*widths.values()])[:-1], axis=1)
        return [
            Linear(width, bias, self.dtype, self.lora_scale, name=name)(x, product)
            for (name, width), product in zip(widths.items(), products, strict=True)
        ]


@jax.custom_vjp
def _gated(gate: jax.Array, up: jax.Array) -> jax.Array:
    """silu(gate) * up, in one pass, keeping two arrays for the backward pass instead of five."""
    return gate * up * jax.nn.sigmoid(gate)


def _gated_backward(saved: tuple[jax.Array, jax.Array], d: jax.Array) -> tuple[jax.Array, ...]:
    gate, up = saved
    share = jax.nn.sigmoid(gate)
    return d * up * share * (1 + gate * (1 - share)), d * gate * share


_gated.defvjp(lambda gate, up: (_gated(gate, up), (gate, up)), _gated_backward)


class Transformer(nn.Module):
    """Maps tokens[A, N] to final hidden states[A, N, width], and each layer's keys and values.

    Attributes:
      architecture: The shape.
      dtype: Type of the operands of matrix products; everything else is float32.
      lora_scale: Factor on the adapters' output.
      remat: Recompute each layer in the backward pass, instead of keeping its activations.
      activations: Sharding of the residual stream.
      inner: Sharding of the heads and the MLP's width, where it must not be left to the compiler.
      attention: The kernel for packed trees, from `fused_attention.choose_kernel`.
    """

    architecture: Architecture
    dtype: str = "float32"
    lora_scale: float = 1.0
    remat: bool = False
    activations: NamedSharding | None = None
    inner: NamedSharding | None = None
    attention: str = "portable"

    @nn.compact
    def __call__(
        self, tokens: jax.Array, positions: jax.Array, attend: Attend
    ) -> tuple[jax.Array, KeysValues]:
        a = self.architecture
        table = self.param("embed_tokens", _NORMAL, (a.vocab_size, a.width))
        if not a.tied:
            self.param("lm_head", _NORMAL, (a.vocab_size, a.width))
        x = table[tokens]
        if x.dtype == jnp.uint16:
            x = operand(x, self.dtype).astype(jnp.float32)
        elif self.dtype == "bfloat16":
            # Round as a frozen copy does, so that it agrees with these weights exactly.
            x += jax.lax.stop_gradient(jax.lax.reduce_precision(x, 8, 7) - x)
        angles = positions[..., None, None].astype(jnp.float32) * a.rope_frequencies()
        stack = nn.scan(
            nn.remat(Block, prevent_cse=False) if self.remat else Block,
            variable_axes={"params": 0, "lora": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
            check_constancy_invariants=False,
        )(a, self.dtype, self.lora_scale, self.activations, self.inner, attend, name="layers")
        unstacked = self.variables.get("unstacked") if tokens.size <= FEW_ROWS else None
        x, cache = stack(x, jnp.arange(a.layers), (jnp.cos(angles), jnp.sin(angles)), unstacked)
        return RMSNorm(a.norm_eps, name="norm")(x), cache


def forward(
    model: Transformer, weights: Weights, tokens: jax.Array, positions: jax.Array, attend: Attend
) -> tuple[jax.Array, KeysValues]:
    """`model.apply`, with its result's type."""
    result: Any = model.apply(weights, tokens, positions, attend)
    return result


def output_matrix(weights: Weights) -> jax.Array:
    """The [vocabulary, width] matrix that turns hidden states into logits."""
    params = weights["params"]
    return params.get("lm_head", params["embed_tokens"])


def parameter_shapes(architecture: Architecture) -> dict[str, Any]:
    """The "params" collection as shapes, without allocating it."""
    tokens = jnp.zeros((1, 1), jnp.int32)

    def initialize(key: jax.Array) -> Any:
        return Transformer(architecture).init(key, tokens, tokens, lambda q, k, v, layer: q)

    return jax.eval_shape(initialize, jax.ShapeDtypeStruct((2,), jnp.uint32))["params"]
