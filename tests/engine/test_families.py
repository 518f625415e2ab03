"""Windows, experts, recurrent states and a rounded KV cache, against one uncached forward pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax import Engine, Sampling, UsageError
from grpo_jax.engine.recurrence import state_bytes
from grpo_jax.kernels import delta_rule
from grpo_jax.kernels.logits import next_logits
from grpo_jax.kernels.rounding import FORMATS, rounded
from grpo_jax.models.tokenizer import WordTokenizer
from grpo_jax.models.transformer import Transformer, forward, output_matrix
from tests.engine.sampling import WORDS, drained, slots
from tests.models.families import architecture_of
from tests.support import ARCHITECTURE, mesh_of, model_of, random_weights

HYBRID = architecture_of(
    "qwen3_5_text", vocab_size=24, num_hidden_layers=4, full_attention_interval=2
)
MIXTURE = dataclasses.replace(architecture_of("qwen3_moe", vocab_size=24), window=6, sliding=(0,))
# Two begin with the same whole pages, and take more than one call of prefill.
PROMPTS = [[5], [3, 0, 4], [*range(20), *range(19, 0, -1)], [*range(20), *range(19, 4, -1), 7]]
SAMPLING = Sampling(40, 2.0, stop_strings=("c",), top_logprobs=3, routes=True)
FOUR_DEVICES = pytest.param((1, 2, 2), marks=pytest.mark.slow)


@functools.partial(jax.jit, static_argnums=0)
def whole_pass(a, weights, tokens, kv_format=None):
    """The log-softmax[R, L, V] and the routes of whole sequences."""
    positions = jnp.arange(tokens.shape[1])

    def attend(q, k, v, layer, cache, window=2**30):
        k, v = (rounded(x, kv_format) if kv_format else x for x in (k, v))
        back = positions[:, None] - positions
        mask = (back >= 0) & (back < window)
        return jax.nn.dot_product_attention(q, k, v, mask=mask[None, None], scale=1.0), None

    def recur(inputs, layer, cache):
        state = delta_rule.empty_state(a.delta, len(tokens))
        return delta_rule.over_rows(a.delta, inputs, state, tokens >= 0)[0], None

    hidden, _, routes = forward(
        Transformer(a), weights, tokens, positions + 0 * tokens, attend, recur=recur
    )
    return jax.nn.log_softmax(hidden @ output_matrix(weights).T / SAMPLING.temperature), routes


def expected_for(samples, a, weights, kv_format=None):
    """For each sample, the log-softmax before each of its tokens, and its sequence's routes."""
    tokens = np.zeros((len(samples), 80), np.int32)
    for row, s in zip(tokens, samples, strict=True):
        row[: len(s.prompt) + len(s.tokens)] = [*s.prompt, *s.tokens]
    every, routes = jax.device_get(whole_pass(a, weights, tokens, kv_format))
    for row, s in enumerate(samples):
        end = len(s.prompt) + len(s.tokens) - 1
        yield every[row, len(s.prompt) - 1 : end], routes[row, :end] if a.experts else None


def engine_for(a, mesh=(), **sizes):
    return Engine(model_of(a, WordTokenizer(WORDS), mesh_of(*mesh), **sizes))


def eventful(engine, weights):
    """Groups that pause, are given tokens and fork. Later the weights change in mid-flight.

    Returns the samples, and for each key its length at that change.
    """
    engine.set_weights(weights[0])
    for i, prompt in enumerate(PROMPTS):
        engine.submit(prompt, [(0, i, j) for j in range(3)], SAMPLING, pause_after=9, keep=True)
    for s in drained(engine):
        given, keys = [9, 0, 4, 1] * (2 * s.key[2]), [(n, *s.key[1:]) for n in range(2)]
        engine.submit(given, keys, SAMPLING, parent=s)
    early = [s for _ in range(3) for s in engine.run(wait=False)] + engine.interrupt()
    engine.set_weights(weights[1])
    for s in early:
        engine.submit([], [s.key], SAMPLING, parent=s)
    return drained(engine), {s.key: len(s.tokens) for s in early}


@pytest.mark.parametrize("mesh", [(), FOUR_DEVICES], ids=["one device", "four devices"])
@pytest.mark.parametrize("a", [HYBRID, MIXTURE], ids=["recurrent", "experts with a window"])
def test_what_is_recorded_is_what_a_whole_pass_gives_under_the_weights_of_the_time(a, mesh):
    weights = [random_weights(a, seed) for seed in range(2)]
    engine = engine_for(a, mesh, **slots(2, 5, cache_tokens=160, states=8))
    samples, swaps = eventful(engine, weights)
    assert engine.take_counts()["recomputed_tokens"] > 0 or mesh  # two shards have room for all
    assert {s.finish for s in samples} == {"stop", "stop_string", "length"}
    old, new = (expected_for(samples, a, each) for each in weights)
    for s, (before, old_routes), (after, new_routes) in zip(samples, old, new, strict=True):
        is_old = np.arange(len(s.tokens)) < swaps[s.key]
        every = np.where(is_old[:, None], before, after)[s.sampled]
        rows, top = np.arange(len(every))[:, None], np.sort(every)[:, :-4:-1]
        close = functools.partial(np.testing.assert_allclose, atol=5e-4)  # rounding reaches 1.2e-4
        close(s.logp[s.sampled], every[rows.T[0], s.tokens[s.sampled]])
        close(s.top_logp[s.sampled], top)
        close(every[rows, s.top_tokens[s.sampled]], top)
        assert not s.top_logp[~s.sampled].any()
        if a.experts:
            read = len(s.prompt) + np.flatnonzero(s.sampled & is_old)[-1]
            routes = np.concatenate([old_routes[:read], new_routes[read:]])
            np.testing.assert_array_equal(s.routes, routes[: len(s.routes)])
            assert len(s.routes) == len(s.prompt) + np.flatnonzero(s.sampled)[-1]
        else:
            assert s.routes is None


def test_a_group_computes_its_prompts_state_once_and_only_attention_layers_take_pages():
    engine = engine_for(HYBRID, **slots(2, 5, cache_tokens=160, states=8))
    engine.set_weights(random_weights(HYBRID))
    engine.submit(PROMPTS[2], [(j,) for j in range(7)], SAMPLING, pause_after=2, keep=True)
    parents = [s for s in drained(engine) if s.finish == "paused"]
    assert engine.take_counts()["prefill_tokens"] == len(PROMPTS[2]) - 1
    engine.submit([1, 2], [(j,) for j in range(2)], SAMPLING, parent=parents[-1], pause_after=1)
    drained(engine)
    assert engine.take_counts()["prefill_tokens"] == 2
    pages, states = engine._device._caches[0]
    assert len(pages[0]) == 2
    # Two layers, each with four heads of 8 by 12, and three inputs of 2 * 2 * 8 + 4 * 12 channels.
    assert sum(x.nbytes for x in states) / 8 == state_bytes(HYBRID) == 4 * 2 * (384 + 3 * 80)
    with pytest.raises(UsageError, match="top_logprobs=5 cannot continue a sample that has 3"):
        engine.submit([], [(0,)], Sampling(40, top_logprobs=5), parent=parents[0])


@pytest.mark.slow
def test_a_rounded_kv_cache_gives_the_probabilities_of_rounded_keys_and_values():
    engine, weights = engine_for(ARCHITECTURE), random_weights()

    def gap(sampler, whole):
        engine.set_weights(weights, sampler)
        engine.submit(PROMPTS[2], [(j,) for j in range(4)], Sampling(40, 2.0, ignore_stop=True))
        samples = drained(engine)
        pairs = zip(
            samples, expected_for(samples, ARCHITECTURE, weights, FORMATS[whole]), strict=True
        )
        return np.median([abs(s.logp - every[range(40), s.tokens]) for s, (every, _) in pairs])

    assert gap("int4", "int4") < 1e-5 < 1e-3 < gap("int4", "int8")
    assert gap("int2", "int2") < 1e-5 < 1e-2 < gap("exact", "int2")
    with pytest.raises(UsageError, match=r"kv_format must be one of exact, .*, got 'fp8'"):
        engine.set_weights(weights, "fp8")


@pytest.mark.parametrize("width", [32, 256])  # a CPU multiplies these in different ways
def test_bfloat16_operands_give_float32_logits(width):
    hidden, matrix = (
        jnp.ones((2, width)),
        jnp.zeros((3, width)).at[:, :2].set(np.float32([1, 2**-12])),
    )
    logits = jax.jit(next_logits, static_argnums=(2, 3))(hidden, matrix, "bfloat16", mesh_of())
    assert logits.tolist() == [[1 + 2**-12] * 3] * 2
