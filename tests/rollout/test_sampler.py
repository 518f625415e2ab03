import dataclasses
import string

import jax
import numpy as np
import pytest

from grpo_jax.engine import decoding
from grpo_jax.kernels import layer_stack
from grpo_jax.models import weights
from grpo_jax.models.tokenizer import WordTokenizer
from grpo_jax.models.transformer import Transformer
from grpo_jax.rollout.sampler import Sampler
from grpo_jax.rollout.samples import FINISHES, Sampling
from tests.support import ARCHITECTURE, mesh_of, naive_logp, random_weights

MODEL, WEIGHTS = Transformer(ARCHITECTURE), random_weights()
PROMPTS = [np.array(p) for p in ([5], [5, 6, 7, 8, 9, 10], [3, 0, 4])]
GROUP = np.repeat(np.arange(3), 8)


def sample(sampling, *, stop_ids=(0,), key=(0,), mesh=None, model=MODEL, **options):
    tokenizer = WordTokenizer(string.ascii_lowercase[:20])  # fewer words than the model has rows
    tokenizer.stop_ids = stop_ids
    mesh = mesh or mesh_of()
    sampler = Sampler(model.clone(mesh=mesh), mesh, tokenizer, **options)
    laid_out = weights.for_decoding(WEIGHTS, model.dtype, mesh)
    return sampler.sample(laid_out, PROMPTS, 8, sampling, key)


def within(samples):
    return np.arange(samples.tokens.shape[1]) < samples.length[:, None]


def assert_same_rollouts(a, b):
    for name in ("tokens", "length", "finish"):
        np.testing.assert_array_equal(getattr(a, name), getattr(b, name))
    np.testing.assert_allclose(a.logp, b.logp, atol=2e-5)


@pytest.mark.parametrize(
    "sampling", [Sampling(10), Sampling(10, temperature=0.5, top_p=0.8), Sampling(70, 2.0)]
)
def test_cached_log_probabilities_equal_a_whole_forward_pass(sampling):
    samples = sample(sampling)
    logp, entropy = naive_logp(MODEL, WEIGHTS, PROMPTS, GROUP, samples.tokens, sampling.temperature)
    np.testing.assert_allclose(samples.logp, np.where(within(samples), logp, 0), atol=5e-5)
    mean_entropy = np.sum(entropy * within(samples), axis=1) / samples.length
    np.testing.assert_allclose(samples.entropy, mean_entropy, atol=5e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-5), ("bfloat16", 0.02)])
@pytest.mark.four_cpus
def test_unstacked_layers_sample_as_stacked_ones(monkeypatch, dtype, tolerance):
    model = MODEL.clone(dtype=dtype)
    stacked = sample(Sampling(10), model=model)
    monkeypatch.setattr(layer_stack, "_UNSTACK_FROM", 1)
    assert "unstacked" in weights.for_decoding(WEIGHTS, dtype, mesh_of())
    unstacked = sample(Sampling(10), model=model)
    np.testing.assert_array_equal(unstacked.tokens, stacked.tokens)
    np.testing.assert_allclose(unstacked.logp, stacked.logp, atol=tolerance)


def test_a_rollout_ends_with_its_first_stop_id_or_at_the_cap():
    full = sample(Sampling(10, ignore_stop=True))
    assert (full.length == 10).all()
    stops = (int(full.tokens[0, 9]), int(full.tokens[1, 2]))
    stopped = sample(Sampling(10), stop_ids=stops)
    assert {FINISHES[code] for code in stopped.finish} == {"stop", "length"}
    for whole, tokens, length, finish in zip(
        full.tokens.tolist(), stopped.tokens, stopped.length, stopped.finish, strict=True
    ):
        first = next((i for i, token in enumerate(whole) if token in stops), None)
        assert FINISHES[finish] == ("length" if first is None else "stop")
        assert length == (10 if first is None else first + 1)
        assert tokens.tolist() == whole[:length] + [0] * (10 - length)


@pytest.mark.four_cpus
def test_dropping_finished_rows_changes_no_rollout(monkeypatch):
    narrowed = []
    narrow = decoding.narrow
    monkeypatch.setattr(decoding, "narrow", lambda *a: narrowed.append(a[3].shape) or narrow(*a))
    dropped = sample(Sampling(70, 2.0))
    assert narrowed == [(3, 4), (3, 1)]
    assert_same_rollouts(dropped, sample(Sampling(70, 2.0), mesh=mesh_of(1, 2, 2)))
    assert narrowed[2:] == [(4, 2)]
    monkeypatch.setattr("grpo_jax.rollout.samples.NARROW_FROM", 1000)
    assert_same_rollouts(dropped, sample(Sampling(70, 2.0)))


def test_decoding_stops_when_every_row_is_done(monkeypatch):
    steps = []
    decode = decoding.decode

    def counted(*args):
        wave = decode(*args)
        steps.append(int(wave.step))
        return wave

    monkeypatch.setattr(decoding, "decode", counted)
    samples = sample(Sampling(10), stop_ids=tuple(range(20)))
    assert steps == [samples.length.max()]
    assert steps[0] < 10


@pytest.mark.parametrize("layout", [{"wave_rows": 3}, {"wave_rows": 16}, {"mesh": (1, 2, 2)}])
def test_rollouts_do_not_depend_on_waves_or_devices(layout):
    options = {k: mesh_of(*v) if k == "mesh" else v for k, v in layout.items()}
    assert_same_rollouts(sample(Sampling(10), **options), sample(Sampling(10)))


def test_random_numbers_differ_by_row_and_key_and_repeat_with_it():
    hot = Sampling(10, temperature=100.0, ignore_stop=True)
    first, again, second = (sample(hot, key=key).tokens for key in [(0, 1), (0, 1), (0, 2)])
    np.testing.assert_array_equal(first, again)
    assert len(np.unique(np.concatenate([first, second]), axis=0)) == 48


def test_a_stop_string_ends_the_rollout_with_the_token_that_completes_it():
    sampling = Sampling(70, 2.0)
    whole, words = sample(sampling), WordTokenizer(string.ascii_lowercase[:20])
    longest = whole.tokens[whole.length.argmax()].tolist()
    wanted = words.decode([longest[15:18]])[0]  # across two searches
    cut = sample(dataclasses.replace(sampling, stop_strings=(wanted, "a b")))
    assert "stop_string" in {FINISHES[code] for code in cut.finish}
    for tokens, length, got in zip(whole.tokens.tolist(), whole.length, cut.length, strict=True):
        texts = words.decode([tokens[:n] for n in range(1, length + 1)])
        hits = (n for n, text in enumerate(texts, 1) if wanted in text or "a b" in text)
        assert got == next(hits, length)
    np.testing.assert_array_equal(cut.tokens, whole.tokens * within(cut))


def test_greedy_rollouts_of_a_prompt_are_all_the_likeliest():
    samples = sample(Sampling(10, temperature=0.0))
    assert (samples.tokens.reshape(3, 8, -1) == samples.tokens[::8, None]).all()
    cold = sample(Sampling(10, temperature=1e-4))
    np.testing.assert_array_equal(samples.tokens, cold.tokens)


def test_bfloat16_sampling_stays_close_to_float32():
    samples = sample(Sampling(10), model=MODEL.clone(dtype="bfloat16"))
    logp, _ = naive_logp(MODEL, WEIGHTS, PROMPTS, GROUP, samples.tokens)
    gap = np.abs(samples.logp - jax.device_get(logp))[within(samples)]
    assert 0 < gap.mean() < 0.03
