"""The model as a GPU runs it, against the portable code. A CPU interprets the Pallas kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from grpo_jax.engine import decoding
from grpo_jax.kernels import logits, matmul, placement
from grpo_jax.models import weights
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.transformer import Transformer
from tests.support import assert_trees_close, mesh_of, random_weights


@pytest.fixture(autouse=True)
def _as_on_a_gpu(monkeypatch):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(placement, "platform", lambda mesh: mesh and "gpu")
        monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))


@pytest.mark.parametrize("shards", [1, 2])
def test_decoding_gives_the_portable_log_probabilities(shards):
    a = Architecture(24, layers=2, width=32, heads=4, kv_heads=2, head_size=16, mlp_width=32)
    mesh, rng = mesh_of(fsdp=shards, tensor=shards), np.random.default_rng(0)
    policy = weights.for_decoding(random_weights(a), "bfloat16", mesh)
    prompts, hidden = (
        rng.standard_normal((2, 2, 2, 2, 8, 16), "f"),
        rng.standard_normal((2, 32), "f"),
    )
    uniforms, done = rng.random((2, 3, 6, 2), "f"), np.zeros((2, 3), bool)
    rule = decoding.Rule(1.0, None, np.array([-1]), greedy=False)

    def decoded(kernel):
        cache = tuple(matmul.stored(jnp.array(prompts), "bfloat16"))
        wave = decoding.start(mesh, cache, hidden, np.array([8, 3]), uniforms, done)
        model = Transformer(a, "bfloat16", mesh=mesh, attention=kernel)
        arguments = (model, mesh, policy, wave, rule, done, 6, 0)
        traced = jax.jit(decoding.decode.__wrapped__, static_argnums=(0, 1)).trace(*arguments)
        assert ("pallas_call" in str(traced.jaxpr)) == (kernel == "cudnn")
        return decoding.decode(*arguments).rows

    fused, portable = decoded("cudnn"), decoded("portable")
    # Rounding may change a draw, after which the two rollouts are no longer comparable.
    same = np.logical_and.accumulate(np.asarray(fused.tokens == portable.tokens), axis=-1)
    assert same.mean() > 0.7
    np.testing.assert_allclose(
        np.asarray(fused.logp)[same], np.asarray(portable.logp)[same], atol=0.05
    )


def test_rounding_the_output_matrix_once_changes_no_gradient():
    rng = np.random.default_rng(0)
    hidden, matrix = rng.standard_normal((1, 40, 8), "f"), rng.standard_normal((50, 8), "f")
    targets = rng.integers(50, size=(1, 40))

    def gradient(mesh):
        def total(hidden, matrix):
            return logits.token_logp(hidden, matrix, targets, 40, "bfloat16", mesh=mesh)[0].sum()

        return jax.jit(jax.value_and_grad(total, (0, 1)))(hidden, matrix)

    assert_trees_close(gradient(mesh_of()), gradient(None), 1e-3)
