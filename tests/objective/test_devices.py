"""Split over four devices with uneven token counts, results equal those of one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

from grpo_jax import LossConfig, objective, pmapped, policy_loss
from grpo_jax.objective.config import AGGREGATIONS

pytestmark = pytest.mark.four_cpus

RNG = np.random.default_rng(0)
MASK = np.arange(5) < np.array([[5, 5, 4], [1, 2, 1], [0, 0, 0], [3, 5, 0]])[..., None]
BATCH = {
    "old_logp": -RNG.uniform(0.5, 1.5, MASK.shape).astype(np.float32),
    "ref_logp": -RNG.uniform(0.5, 1.5, MASK.shape).astype(np.float32),
    "advantages": RNG.normal(size=(4, 3)).astype(np.float32),
    "mask": MASK,
}
LOGP = -RNG.uniform(0.5, 1.5, MASK.shape).astype(np.float32)
REWARDS = np.array([[1, 0, 0], [5, 5, 5], [np.nan] * 3, [2, np.nan, 7]], np.float32)
SPLIT, WHOLE = PartitionSpec("devices"), PartitionSpec()


def assert_same(got, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5, atol=1e-6), got, expected)


def mapped(transform, function):
    """Maps over the leading axis by name. Each device sees its own slice, without that axis."""
    if transform in ("pmap", "vmap"):
        return getattr(jax, transform)(function, axis_name="devices")
    mesh = Mesh(np.array(jax.devices()[:4]), "devices")

    def on_shard(*arguments):
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], arguments)))

    return jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=SPLIT, out_specs=SPLIT))


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_the_ready_made_loss_and_gradient(aggregation):
    config = LossConfig(aggregation=aggregation, length_constant=7, kl_coef=0.1)
    whole = functools.partial(policy_loss, **BATCH, config=config)
    value, grad = jax.jit(jax.value_and_grad(whole, has_aux=True))(LOGP)
    on_each = jax.tree.map(lambda x: np.full(4, x), value)
    assert_same(pmapped.policy_loss_and_grad(LOGP, **BATCH, config=config), (on_each, grad))


def test_the_ready_made_loss_takes_the_denominators_of_a_larger_update():
    twice = objective.Denominators(24, 2 * MASK.sum())
    (loss, _), _ = pmapped.policy_loss_and_grad(LOGP, **BATCH, denominators=twice)
    assert_same(loss, np.full(4, policy_loss(LOGP, **BATCH)[0] / 2))


@pytest.mark.parametrize("normalization", ["std", "batch_std"])
def test_the_ready_made_advantages(normalization):
    expected = objective.group_advantages(REWARDS, normalization, ddof=1)
    assert_same(pmapped.group_advantages(REWARDS, normalization, ddof=1), expected)


def test_groups_stay_apart_on_fewer_devices_than_there_are():
    advantages = pmapped.group_advantages([[1, 0], [5, 5]], ddof=1)
    assert_allclose(advantages, [[0.70711, -0.70711], [0, 0]], rtol=1e-4)


def test_a_wrong_device_axis_is_named():
    with pytest.raises(ValueError, match=r"^rewards: .*device axis"):
        pmapped.group_advantages(np.ones((jax.local_device_count() + 1, 2)))
    with pytest.raises(ValueError, match=r"^mask: .*device axis"):
        pmapped.policy_loss_and_grad(LOGP, **BATCH | {"mask": MASK[:2]})


@pytest.mark.parametrize("transform", ["pmap", "vmap", "shard_map"])
def test_the_mean_of_parameter_gradients_is_the_one_device_gradient(transform):
    weights = np.linspace(0.8, 1.2, 5, dtype=np.float32)
    config = LossConfig(aggregation="sequence_mean", ratio_level="sequence", kl_coef=0.1)

    def loss(weights, logp, batch, axis_name=None):
        return policy_loss(weights * logp, **batch, config=config, axis_name=axis_name)[0]

    def on_device(logp, batch):
        value, grad = jax.value_and_grad(loss)(weights, logp, batch, "devices")
        return value, jax.lax.pmean(grad, "devices")

    value, grad = jax.jit(jax.value_and_grad(loss))(weights, LOGP, BATCH)
    expected = np.full(4, value), np.tile(grad, (4, 1))
    assert_same(mapped(transform, on_device)(LOGP, BATCH), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_arrays_need_no_axis_name(axis_type):
    def loss(rewards, logp, batch):
        advantages = objective.group_advantages(rewards, "batch_std")
        return policy_loss(logp, **batch | {"advantages": advantages})[0]

    mesh = jax.make_mesh((4,), ("devices",), axis_types=(axis_type,))
    sharded = jax.device_put((REWARDS, LOGP, BATCH), NamedSharding(mesh, SPLIT))
    assert_same(loss(*sharded), loss(REWARDS, LOGP, BATCH))


def every_estimator(rewards, values, mask, axis_name=None):
    lengths, shared = mask.sum(-1), {"axis_name": axis_name}
    pooled = shared | {"normalization": "batch_std"}
    token_rewards = objective.terminal_rewards(rewards, mask)
    return (
        objective.length_weighted_advantages(rewards, lengths, **pooled),
        objective.best_of_group_advantages(rewards, **pooled),
        objective.token_whitened_advantages(rewards, lengths, **shared),
        objective.gdpo_advantages(jnp.stack([rewards, values[..., 0]], -1), **shared),
        objective.whiten_tokens(objective.gae(token_rewards, values, mask)[0], mask, **shared),
        objective.process_advantages(values, mask),
        objective.pass_at_k_advantages(rewards > 0, 2),
    )


@pytest.fixture(scope="module")
def on_one_device():
    return jax.jit(every_estimator)(REWARDS, LOGP, MASK)


@pytest.mark.parametrize("transform", ["pmap", "shard_map"])
def test_batch_statistics_cover_every_device(transform, on_one_device):
    split = mapped(transform, functools.partial(every_estimator, axis_name="devices"))
    assert_same(split(REWARDS, LOGP, MASK), on_one_device)
