import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax.kernels import matmul
from tests.support import assert_trees_close


def test_bfloat16_matmuls_round_their_operands_and_nothing_else():
    def linear(x, weight):
        return matmul.linear(x, [weight], "bfloat16")[0]

    rng = np.random.default_rng(1)
    x, weight, dy = (rng.standard_normal(shape, "f") for shape in [(5, 16), (7, 16), (5, 7)])
    rx, rw, rdy = (a.astype(jnp.bfloat16).astype(np.float64) for a in (x, weight, dy))
    y, backward = jax.vjp(linear, x, weight)
    assert_trees_close((y, backward(dy)), (rx @ rw.T, (rdy @ rw, rdy.T @ rx)), 1e-6)
    np.testing.assert_array_equal(linear(x, matmul.stored(jnp.array(weight), "bfloat16")), y)


def test_a_table_and_its_stored_copy_embed_alike_and_the_gradient_is_not_rounded():
    table, tokens = jnp.array([[1.001, -3.3], [0.123, 7.0]]), jnp.array([1, 0, 1])
    x, backward = jax.vjp(lambda table: matmul.embed(table, tokens, "bfloat16"), table)
    np.testing.assert_array_equal(x, np.asarray(table).astype(jnp.bfloat16).astype("f")[tokens])
    copy = matmul.stored(table, "bfloat16")
    np.testing.assert_array_equal(matmul.embed(copy, tokens, "bfloat16"), x)
    np.testing.assert_allclose(backward(jnp.full((3, 2), 1.001))[0], [[1.001] * 2, [2.002] * 2])


def test_swiglu_and_its_gradient_are_those_of_silu():
    gate, up = jnp.array([-200.0, -3, 0, 0.5, 200]), jnp.array([2.0, -1, 3, 4, 0.5])
    ours, plain = (
        jax.vmap(jax.value_and_grad(f, (0, 1)))(gate, up)
        for f in (matmul.swiglu, lambda gate, up: jax.nn.silu(gate) * up)
    )
    np.testing.assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(plain), rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("capability", "width", "dtype"),
    [
        ("9.0", 1024, "bfloat16"),
        ("9.0", 64, "float32"),
        ("7.5", 1024, "float32"),
        ("gfx942", 1024, "bfloat16"),
    ],
)
def test_the_automatic_compute_type_of_a_gpu(monkeypatch, capability, width, dtype):
    device = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert matmul.resolve_dtype("auto", width) == dtype
