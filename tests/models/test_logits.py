import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax.models import logits
from grpo_jax.models.precision import linear, stored
from grpo_jax.models.transformer import _gated
from tests.support import assert_trees_close


@pytest.mark.parametrize("count", [600, 300])
def test_chunked_scores_and_gradients_equal_the_whole_softmax(monkeypatch, count):
    monkeypatch.setattr(logits, "_CHUNK_LOGITS", 1)
    rng = np.random.default_rng(0)
    hidden, matrix = rng.standard_normal((2, 600, 8), "f"), rng.standard_normal((50, 8), "f")
    targets = rng.integers(50, size=(2, 600))
    weights = rng.standard_normal((2, 2, 600), "f") * (np.arange(600) < count)
    assert logits.chunk_size(600, 50) == 256

    def chunked(hidden, matrix):
        scores = logits.token_logp(hidden, matrix, targets, count, "float32", with_entropy=True)
        return jnp.sum(jnp.stack(scores) * weights)

    def whole(hidden, matrix):
        every = jax.nn.log_softmax(hidden @ matrix.T)
        chosen = jnp.take_along_axis(every, targets[..., None], -1)[..., 0]
        return jnp.sum(jnp.stack([chosen, -jnp.sum(jnp.exp(every) * every, -1)]) * weights)

    results = [jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, matrix) for f in (chunked, whole)]
    assert_trees_close(*results)


def test_a_large_vocabulary_never_has_a_whole_batch_of_logits():
    rows, vocabulary, width = 64 * 1024, 151_936, 64

    def loss(hidden, matrix, targets):
        return logits.token_logp(hidden, matrix, targets, rows, "float32")[0].sum()

    shapes = [((1, rows, width), "f"), ((vocabulary, width), "f"), ((1, rows), "i")]
    compiled = (
        jax.jit(jax.grad(loss, (0, 1))).lower(*(jax.ShapeDtypeStruct(*s) for s in shapes)).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * rows * vocabulary / 40


def test_bfloat16_products_round_their_operands_and_nothing_else():
    rng = np.random.default_rng(1)
    x, weight, dy = (rng.standard_normal(shape, "f") for shape in [(5, 16), (7, 16), (5, 7)])
    rx, rw, rdy = (a.astype(jnp.bfloat16).astype(np.float64) for a in (x, weight, dy))
    y, backward = jax.vjp(lambda x, w: linear(x, w, "bfloat16"), x, weight)
    assert_trees_close((y, backward(dy)), (rx @ rw.T, (rdy @ rw, rdy.T @ rx)), 1e-6)
    np.testing.assert_array_equal(linear(x, stored(jnp.array(weight), "bfloat16"), "bfloat16"), y)


def test_the_gate_and_its_gradient_are_those_of_silu():
    gate, up = jnp.array([-200.0, -3, 0, 0.5, 200]), jnp.array([2.0, -1, 3, 4, 0.5])
    ours, plain = (
        jax.vmap(jax.value_and_grad(f, (0, 1)))(gate, up)
        for f in (_gated, lambda gate, up: jax.nn.silu(gate) * up)
    )
    np.testing.assert_allclose(jax.tree.leaves(ours), jax.tree.leaves(plain), rtol=1e-5, atol=1e-9)
