"""`LossConfig` as a validated value and as a pytree."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest

from grpo_jax import LossConfig, group_advantages, objective, policy_loss

FIELDS = dataclasses.fields(LossConfig)
ONES = np.ones((1, 1), np.float32)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("surrogate", "ppo"),
        ("aggregation", None),
        ("clip_low", -0.1),
        ("clip_high", "0.2"),
        ("clip_high", np.ones(2)),
        ("dual_clip", 1.0),
        ("tau_pos", 0),
        ("kl_coef", np.nan),
        ("kl_coef", None),
        ("kl_coef", True),
        ("kl_times_ratio", "false"),
        ("length_constant", 0),
        ("weight_min", 6.0),
        ("sampler_min", 3.0),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}[: ]"):
        LossConfig(**{name: value})


def test_every_field_is_a_documented_scalar():
    for field in FIELDS:
        assert field.metadata["doc"].endswith(".")
        assert isinstance(field.default, str | bool | float | None)
        assert isinstance(field.default, str) == bool(field.metadata["choices"])


def test_changing_a_number_does_not_retrace_but_switching_a_term_does():
    traces = []

    @jax.jit
    def trace(config):
        traces.append((config.uses_reference, config.uses_entropy))

    numeric = [field.name for field in FIELDS if not isinstance(field.default, str | bool)]
    for value in (2, 2.5, np.float32(3), np.float64(4), np.array(5)):
        trace(LossConfig(**dict.fromkeys(numeric, value)))
    assert traces == [(True, True)]
    trace(LossConfig(kl_coef=0.1))
    trace(LossConfig(kl_coef=0))
    assert traces[1:] == [(True, False), (False, False)]


def test_the_public_functions_compile_once_for_many_values():
    def run(value):
        config = LossConfig(clip_high=value, kl_coef=value)
        policy_loss(-ONES, -ONES, ONES, ONES, config, ref_logp=-ONES)
        group_advantages(ONES, eps=value, min_std=value)
        objective.pass_at_k_advantages(ONES, round(10 * value))
        jitted = (policy_loss, group_advantages, objective.pass_at_k_advantages)
        return [function._cache_size() for function in jitted]

    assert run(0.1) == run(0.2) == run(0.3)


def test_a_sweep_can_be_vmapped():
    def loss(config):
        return policy_loss(0 * ONES, -ONES, ONES, ONES, config)[0]

    clips = np.array([0.1, 0.3], np.float32)
    stacked = jax.tree.map(lambda *x: np.stack(x), *(LossConfig(clip_high=c) for c in clips))
    np.testing.assert_allclose(jax.jit(jax.vmap(loss))(stacked), [-1.1, -1.3], rtol=1e-6)
    built_inside = jax.jit(jax.vmap(lambda clip: loss(LossConfig(clip_high=clip))))(clips)
    np.testing.assert_allclose(built_inside, [-1.1, -1.3], rtol=1e-6)


def test_a_config_survives_flattening_and_pickling():
    config = LossConfig(surrogate="gmpo", kl_coef=0.1, clip_low=None)
    for copy in (jax.tree.map(lambda x: x, config), pickle.loads(pickle.dumps(config))):
        assert copy == config
        assert hash(copy) == hash(config)
        assert copy.uses_reference
