import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from grpo_jax.engine.choice import choose, nucleus


@pytest.mark.parametrize("size", [5, 300])
def test_draws_follow_the_softmax(size):
    rng = np.random.default_rng(0)
    p = rng.dirichlet(np.full(size, 4.0))
    logits = np.broadcast_to(np.log(p).astype("f"), (20_000, size))
    token, logp, entropy = choose(jnp.array(logits), rng.random((20_000, 2), "f"), None)
    assert stats.chisquare(np.bincount(token, minlength=size), p * 20_000).pvalue > 0.01
    np.testing.assert_allclose(logp, np.log(p)[token], atol=1e-5)
    np.testing.assert_allclose(entropy, stats.entropy(p), atol=1e-5)


@pytest.mark.parametrize(("top_p", "kept"), [(0.95, 3), (0.7, 2), (0.01, 1), (0.0, 1)])
def test_top_p_keeps_the_fewest_tokens_that_hold_the_mass(top_p, kept):
    p = np.array([0.3, 0.1, 0.6], "f")
    uniforms = np.linspace(0, 1 - 2**-24, 101, dtype="f")[:, None].repeat(2, 1)
    token, logp, entropy = choose(jnp.log(jnp.tile(p, (101, 1))), uniforms, top_p)
    assert set(token.tolist()) == set([2, 0, 1][:kept])
    np.testing.assert_allclose(logp, np.log(p)[token], atol=1e-6)  # not renormalised
    assert np.isfinite(entropy).all()


def test_the_nucleus_equals_one_found_by_sorting():
    logits = 3 * np.random.default_rng(1).standard_normal((20, 500), "f")
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    for row, kept in zip(weights, np.asarray(nucleus(jnp.array(weights), 0.9)), strict=True):
        order = np.argsort(-row)
        count = np.searchsorted(np.cumsum(row[order], dtype=float), 0.9 * row.sum()) + 1
        assert set(np.flatnonzero(kept)) == set(order[:count])


def test_greedy_takes_the_largest_logit():
    token, _, _ = choose(jnp.array([[0.0, 2.0, 1.0]]), jnp.zeros((1, 2)), None, greedy=True)
    assert token.tolist() == [1]
