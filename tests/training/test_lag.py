"""Training with `rollout.max_lag`. tests/rollout/test_lag.py has the schedule."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax import UsageError, presets
from grpo_jax.cli.main import main
from grpo_jax.config import resolve
from grpo_jax.records.audit import AuditWriter
from grpo_jax.records.run import RunDirectory
from grpo_jax.study.audit.audit import verify
from grpo_jax.training.checkpoints import Checkpoints
from grpo_jax.training.state import initial_policy
from tests.rollout.test_environments import Memory
from tests.support import (
    assert_trees_close,
    history,
    logs,
    naive_logp,
    records,
    tiny_setup,
    train_tiny,
    varied,
)

LAGGING = {
    "steps": 5,
    "rollout.max_lag": 2,
    "rollout.max_new_tokens": 32,
    "warm_start.steps": 0,
    "eval.every": 0,
    "checkpoint.every": 5,
}
SGD = LAGGING | {
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 0.5,
    "optimizer.max_grad_norm": 0.0,
    "loss.sampler_max": 1.2,
    "loss.aggregation": "token_mean",
    "checkpoint.every": 1,
    "checkpoint.keep": 9,
}
EPISODES = {"task.environment": Memory, "episode.turn_tokens": 2, "episode.max_turns": 8}


def spans_versions(record):
    rollouts = record.batch.rollouts
    return ((rollouts.version > rollouts.version[:, :1]) & rollouts.sampled).any()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run, its network, and its weights after each step from 0."""
    workdir, model = tmp_path_factory.mktemp("lagging"), tiny_setup(SGD, rewards=[varied]).model
    train_tiny(workdir, SGD, rewards=[varied])
    start, saved = initial_policy(model), Checkpoints(str(workdir / "checkpoints"))
    later = [saved.restore(step, {"policy": start})[0]["policy"] for step in range(1, 6)]
    saved.close()
    return workdir, model.network, [start, *later]


def logp_of(network, weights, record):
    prompts, rollouts = record.batch.prompts.tokens, record.batch.rollouts
    return naive_logp(network, weights, prompts, rollouts.group, rollouts.tokens)[0]


def test_each_token_has_the_log_probability_of_the_weights_that_its_version_names(run):
    workdir, network, weights = run
    assert any(map(spans_versions, records(workdir)))
    for step, (record, line) in enumerate(zip(records(workdir), logs(workdir), strict=True), 1):
        rollouts = record.batch.rollouts
        expected = np.choose(rollouts.version, [logp_of(network, w, record) for w in weights])
        np.testing.assert_allclose(rollouts.sampler_logp, expected * rollouts.sampled, atol=1e-4)
        lags = step - 1 - rollouts.version[rollouts.sampled]
        assert (line["lag_mean"], line["lag_max"]) == (lags.mean(), lags.max())


def test_the_update_follows_the_gradient_of_the_decoupled_loss(run):
    workdir, network, weights = run
    step = int(np.argmax([line["lag_mean"] for line in logs(workdir)]))
    record, before, after = records(workdir)[step], *weights[step : step + 2]
    mask, advantage = record.credit.mask, record.credit.advantage[:, None]
    weight = np.exp(logp_of(network, before, record) - record.batch.rollouts.sampler_logp)
    assert weight[mask].min() < 0.9 < 1.2 < weight[mask].max()

    def loss(policy):
        terms = np.minimum(weight, 1.2) * advantage * logp_of(network, policy, record)
        return -jnp.sum(terms * mask) / mask.sum()

    moved = jax.tree.map(lambda a, b: (a - b) / 0.5, before, after)
    assert_trees_close(moved, jax.grad(loss)(before), 2e-3)


def test_the_audit_shows_the_versions_and_catches_one_that_is_too_old(run, capsys):
    workdir, stored = run[0], records(run[0])
    assert main(["audit", str(workdir), "--verify"]) == main(["audit", str(workdir)]) == 0
    assert re.search(r"tokens  \w+  version \d, \d", capsys.readouterr().out)

    def problems_with(version):
        rollouts = stored[-1].batch.rollouts._replace(version=version)
        writer = AuditWriter(RunDirectory(workdir).audit, 4)
        writer.add(5, stored[-1]._replace(batch=stored[-1].batch._replace(rollouts=rollouts)))
        writer.close()
        return verify(RunDirectory(workdir)).problems

    version = stored[-1].batch.rollouts.version
    for wrong in (1, 5):
        assert f"token 0 has version {wrong}" in problems_with(0 * version + wrong)[0]
    assert problems_with(version) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        {"eval.every": 2, "curriculum.favor_middle": 1.0, "task.train_size": 6},
        {"tree.depth": 1, "rollout.step_tokens": 3, "advantage.estimator": "tree"},
        EPISODES | {"tree.depth": 1, "process.rewards": "environment"},
    ],
    ids=["groups", "trees", "trees of episodes"],
)
def test_a_run_that_fails_and_resumes_in_every_step_is_the_unbroken_one(tmp_path, more):
    failures = []

    def brittle(completion_ids, trainer_state):
        if failures and failures[0] == trainer_state.global_step:
            raise ValueError(f"broken after step {failures.pop(0)}")
        return varied(completion_ids)

    def train(name):
        train_tiny(tmp_path / name, LAGGING | more, rewards=[brittle])

    train("whole")
    failures += range(1, 5)
    for step in range(1, 5):
        with pytest.raises(UsageError, match=f"broken after step {step}"):
            train("parts")
    train("parts")
    assert any(map(spans_versions, records(tmp_path / "whole")))
    assert history(tmp_path / "parts") == history(tmp_path / "whole")
    assert verify(RunDirectory(tmp_path / "parts")).problems == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"rollout.max_lag": 0}, ("sampler", "none")),
        ({}, ("current", "token_truncate")),
        ({"loss.sampler_correction": "none"}, ("current", "none")),
        ({"loss.sampler_correction": "token_mask"}, ("current", "token_mask")),
        ({"update.old_policy": "recorded"}, ("recorded", "none")),
    ],
)
def test_the_lag_is_corrected_for_unless_the_user_chooses_otherwise(given, expected):
    config = resolve(presets.quickstart(), {"rollout.max_lag": 1} | given)
    assert (config.update.old_policy, config.loss.sampler_correction) == expected
