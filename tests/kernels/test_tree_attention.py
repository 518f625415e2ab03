"""The accelerators' attention against the portable one. A CPU interprets the TPU kernels."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from grpo_jax.kernels import blockwise_attention, tpu_attention, tree_attention
from grpo_jax.models import sharding
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.packing import Packer
from grpo_jax.models.passes import completion_logp
from grpo_jax.models.transformer import Transformer
from tests import support

ROUNDING = 0.02  # of bfloat16 operands; the reference multiplies in float32 on a CPU


@pytest.fixture(autouse=True)
def _interpreted(monkeypatch):
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))


def forest(shards=2):
    """Rows of trees that branch at several depths and cross blocks, then padding."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(24, size=n) for n in (150, 3, 70, 129)]
    group = np.repeat(np.arange(4), 3)
    tokens = rng.integers(24, size=(12, 90))
    tokens[1::3, :40] = tokens[0::3, :40]
    mask = np.arange(90) < rng.integers(45, 91, size=(12, 1))
    (micro,) = Packer(shards, 1024, 12).pack(prompts, group, tokens, mask)
    return micro.packed


def with_gradients(function, end):
    rng = np.random.default_rng(1)
    q, k, v, d_out = (rng.standard_normal((*end.shape, n, 64), np.float32) for n in (4, 2, 2, 4))

    @jax.jit
    def run(q, k, v):
        out, backward = jax.vjp(function, q, k, v)
        return out, *backward(d_out)

    return run(q / 8, k, v)


def test_the_tpu_kernels_match_the_portable_path(monkeypatch):
    monkeypatch.setattr(tpu_attention, "_BLOCKS", (128,))
    packed = forest()
    positions, end = jnp.asarray(packed.nodes[:, 1]), jnp.asarray(packed.nodes[:, 2])
    where = blockwise_attention.plan(positions, end, packed.depth)
    expected = with_gradients(lambda *qkv: blockwise_attention.attend(*qkv, where, "float32"), end)
    support.assert_trees_close(
        with_gradients(lambda *x: tpu_attention.attend(*x, end), end), expected, ROUNDING
    )


@pytest.mark.parametrize("max_depth", [240, 1024], ids=["gathered", "masked"])
def test_cudnn_matches_the_portable_path(max_depth, monkeypatch):
    if jax.default_backend() != "gpu":  # XLA's implementation of the same call stands in
        call = jax.nn.dot_product_attention
        monkeypatch.setattr(
            jax.nn, "dot_product_attention", lambda *x, implementation, **named: call(*x, **named)
        )
    nodes = jnp.asarray(forest().nodes)
    nodes = jnp.concatenate([nodes, nodes.at[:, 2].add(nodes.shape[2])], axis=2)
    assert 4 * 240 <= nodes.shape[2] < 4 * 1024

    def results(kernel, dtype):
        options = {"max_depth": max_depth, "head_size": 64, "mesh": support.mesh_of()}
        attend = tree_attention.for_trees(
            nodes[:, 1], nodes[:, 2], kernel=kernel, dtype=dtype, **options
        )
        return with_gradients(attend, nodes[:, 2])

    support.assert_trees_close(
        results("cudnn", "bfloat16"), results("portable", "float32"), ROUNDING
    )


def test_blocks_of_other_trees_are_not_read():
    end = np.repeat([[128, 384, 384]], 128, axis=1)
    q = np.ones((1, 384, 1, 64), np.float32)
    v = np.where(np.arange(384)[:, None, None] < 128, np.nan, q)  # a masked NaN would spread
    np.testing.assert_allclose(tpu_attention.attend(q, q, v, jnp.asarray(end))[:, 128:], 1, 1e-6)


def test_a_sharded_model_has_the_same_gradient_with_the_tpu_kernels():
    a = Architecture(24, layers=1, width=32, heads=4, kv_heads=2, head_size=64, mlp_width=32)
    mesh, packed = support.mesh_of(fsdp=2, tensor=2), forest()
    weights = support.random_weights(a)
    weights = jax.device_put(weights, sharding.weight_shardings(weights, mesh))

    def gradient(kernel):
        model = Transformer(a, "bfloat16", remat=True, mesh=mesh, attention=kernel)
        total = jax.grad(lambda w: completion_logp(model, w, packed, 1.0)[0].sum())
        traced = jax.jit(total).trace(weights)
        assert ("pallas_call" in str(traced.jaxpr)) == (kernel == "pallas")
        return traced.lower().compile()(weights)

    support.assert_trees_close(gradient("pallas"), gradient("portable"), ROUNDING)


@pytest.mark.parametrize(
    ("kernel", "length", "head_size", "dtype", "fused"),
    [
        ("pallas", 16384, 128, "bfloat16", True),
        ("pallas", 128, 128, "float32", False),
        ("pallas", 128, 16, "bfloat16", False),
        ("pallas", 192, 64, "bfloat16", False),
        ("cudnn", 8192, 16, "bfloat16", True),
        ("cudnn", 10240, 128, "bfloat16", False),
        ("cudnn", 128, 256, "bfloat16", False),
        ("cudnn", 128, 20, "bfloat16", False),
        ("portable", 128, 128, "bfloat16", False),
    ],
)
def test_what_a_kernel_cannot_take_is_portable(kernel, length, head_size, dtype, fused):
    assert tree_attention.supports(kernel, length, head_size, dtype) == fused


@pytest.mark.parametrize(
    ("platform", "capability", "kernel"),
    [
        ("cpu", None, "portable"),
        ("tpu", None, "pallas"),
        ("gpu", "9.0", "cudnn"),
        ("gpu", "7.5", "portable"),
        ("gpu", "gfx942", "portable"),
    ],
)
def test_the_kernel_suits_the_device(platform, capability, kernel):
    devices = np.array([types.SimpleNamespace(platform=platform, compute_capability=capability)])
    mesh = types.SimpleNamespace(devices=devices, local_devices=devices)
    assert tree_attention.choose_kernel("auto", mesh) == kernel
    assert tree_attention.choose_kernel("portable", mesh) == "portable"
