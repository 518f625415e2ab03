"""The slots and the cache that a run gets, and that they change none of its tokens."""

import numpy as np
import pytest

from grpo_jax import UsageError
from grpo_jax.config import make_config, resolve
from grpo_jax.kernels import placement
from grpo_jax.models.architecture import Architecture
from grpo_jax.records.audit import read_records
from grpo_jax.records.run import RunDirectory
from grpo_jax.training.sampling_sizes import sampling_sizes
from tests.models.families import architecture_of
from tests.support import mesh_of, tiny_setup, train_tiny

LONG = {"rollout.max_new_tokens": 64, "prompt.max_tokens": 16, "model.compute_dtype": "float32"}
BRIEF = LONG | {"steps": 1, "warm_start.steps": 0, "eval.every": 0, "checkpoint.every": 0}


def test_a_cache_too_small_for_one_rollout_is_refused_before_training(tmp_path):
    with pytest.raises(UsageError, match=r"Set rollout\.cache_tokens to at least 112, or lower"):
        train_tiny(tmp_path / "run", LONG | {"rollout.cache_tokens": 111})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("most", [1, 2, 5, 1000])
def test_no_more_rollouts_are_decoded_at_once_than_the_user_allows(most):
    sizes = tiny_setup(LONG | {"rollout.wave_size": most}).model.sizes.sampling
    assert 1 <= sizes.shards * max(sizes.widths) <= most


@pytest.mark.parametrize(
    ("cores", "shards", "slots"), [([3], 1, 128), ([0, 1], 2, 32), (range(8), 2, 32)]
)
def test_a_small_model_splits_its_slots_only_if_it_has_two_cores(monkeypatch, cores, shards, slots):
    monkeypatch.setattr(placement, "cores", lambda: list(cores))
    batch = {"rollout.prompts_per_step": 16, "rollout.group_size": 8}
    sizes = tiny_setup(LONG | batch).model.sizes.sampling
    assert (sizes.shards, sizes.slots) == (shards, slots)


@pytest.mark.slow
def test_slots_cache_cores_and_devices_change_no_token(tmp_path, monkeypatch):
    def sampled(name, settings):
        train_tiny(tmp_path / name, BRIEF | {"optimizer.learning_rate": 0} | settings)
        run = RunDirectory(tmp_path / name)
        ((_, record),) = read_records(run.audit)
        return record.batch.rollouts.tokens, run.read("metrics")[0]["recomputed_tokens"]

    expected, recomputed = sampled("usual", {})
    assert recomputed == 0
    np.testing.assert_array_equal(sampled("one", {"rollout.wave_size": 1})[0], expected)
    np.testing.assert_array_equal(sampled("four", {"mesh.fsdp": 4})[0], expected)
    tokens, recomputed = sampled("full", {"rollout.cache_tokens": 112})
    np.testing.assert_array_equal(tokens, expected)
    assert recomputed > 0
    monkeypatch.setattr(placement, "cores", lambda: [0])
    np.testing.assert_array_equal(sampled("one core", {})[0], expected)


def sizes_for(settings):
    """For Qwen3-0.6B's shape in float32 on a CPU, where a token's cache is 224 KiB."""
    config = resolve(make_config({"model.name": "any", "task.name": "gsm8k"}), settings)
    a = Architecture(
        151936,
        layers=28,
        width=1024,
        heads=16,
        kv_heads=8,
        head_size=128,
        mlp_width=3072,
        max_positions=40960,
    )
    return sampling_sizes(config, a, mesh_of(), "float32", 2**30, prompt=100)


@pytest.mark.parametrize(
    "settings", [{}, {"rollout.wave_size": 2048}, {"prompt.max_tokens": 32768}]
)
def test_the_cache_fits_memory_and_holds_every_slot_of_fixed_length(settings):
    sizes = sizes_for(settings | {"rollout.ignore_stop": True})
    assert sizes.slots * (256 + 100 / 8) <= sizes.cache_tokens <= 2**30 / (224 * 1024)
    assert sizes.slots >= 14


def test_recurrent_states_and_attention_layers_pages_share_the_memory():
    a = architecture_of("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    config = tiny_setup(LONG | {"rollout.prompts_per_step": 64}).config
    sizes = sampling_sizes(config, a, mesh_of(), "float32", 2**26, 100)
    state = 4 * 4 * (4 * 128 * 128 + 3 * 8 * 128)  # bytes, for four DeltaNet layers
    token = 4 * 2 * 2 * 2 * 16  # keys and values, for two attention layers
    assert sizes.states == max(sizes.widths) + 8
    assert 0.9 * 2**26 < sizes.shards * (sizes.states * state + sizes.cache_tokens * token) <= 2**26
