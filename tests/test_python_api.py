"""`train`, `sweep` and `evaluate` from a notebook, and the parts of a loop of one's own."""

import runpy
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import grpo_jax
from grpo_jax import LossConfig, UsageError, presets
from grpo_jax.records.run import RunDirectory
from grpo_jax.settings import flatten
from tests import support
from tests.support import TINY, logs, train_tiny, varied

ROOT = Path(__file__).parents[1]


def test_callbacks_see_each_line_and_one_that_raises_loses_nothing(tmp_path):
    seen = []

    def stop_after_three(step, metrics):
        if step == 3:
            raise ZeroDivisionError

    callbacks = [lambda step, metrics: seen.append((step, metrics)), stop_after_three]
    with pytest.raises(ZeroDivisionError):
        train_tiny(tmp_path, callbacks=callbacks)
    train_tiny(tmp_path, callbacks=callbacks)
    assert seen == list(enumerate(RunDirectory(tmp_path).read("metrics"), 1))
    assert len(seen) == 4
    with pytest.raises(UsageError, match="a list of functions"):
        train_tiny(tmp_path, callbacks=print)


def test_evaluate_repeats_the_runs_own_from_the_warm_start_on(tmp_path):
    train_tiny(tmp_path)
    first, *_, last = logs(tmp_path, "eval")
    for line, step in [(first, 0), (last, None)]:
        found = grpo_jax.evaluate(tmp_path, step=step)
        # On other devices, the entropy is rounded differently.
        assert flatten(found) == pytest.approx(flatten({key: line[key] for key in found}))
    always = grpo_jax.evaluate(
        tmp_path,
        rewards=[lambda completions: [1] * len(completions)],
        overrides={"eval.samples": 2},
    )
    assert (always["pass@1"], always["samples"]) == (1, 2)


def test_evaluate_takes_the_rows_that_came_from_python(tmp_path):
    rows = [{"prompt": f"{a} {b} ?", "answer": b} for a in "abcd" for b in "abcd"]
    data = {"examples": rows[:12], "eval_examples": rows[12:], "rewards": ["exact"]}
    summary = train_tiny(tmp_path, {"task.name": "files", "steps": 2}, **data)
    found = grpo_jax.evaluate(tmp_path, eval_examples=rows[12:])
    assert (found["count"], found["pass@1"]) == (4, summary["eval"]["pass@1"])
    with pytest.raises(UsageError, match="pass eval_examples"):
        grpo_jax.evaluate(tmp_path)


def test_the_warm_starts_loss_is_logged_and_is_the_cross_entropy(tmp_path):
    train_tiny(tmp_path, {"steps": 0})
    lines = logs(tmp_path, "warm_start")
    assert [line["step"] for line in lines] == list(range(1, 26))
    assert lines[-1]["loss"] < lines[0]["loss"] / 3
    _, model, collector = support.tiny_setup()
    examples = collector.task.draw(2**32, 0, 8)
    policy = support.weights.initial_policy(model.source, 0, model.mesh, 0)
    routes = [[*model.encode(example.answer), 0] for example in examples]
    tokens = np.array([route + [0] * (10 - len(route)) for route in routes])
    prompts = [model.encode(example.prompt) for example in examples]
    logp, _ = support.naive_logp(model.network, policy, prompts, range(8), tokens)
    mask = np.arange(10) < np.array(list(map(len, routes)))[:, None]
    assert lines[0]["loss"] == pytest.approx(-float(logp[mask].mean()), rel=1e-4)


def test_a_sweep_takes_objects_and_goes_on_where_it_stopped(tmp_path, capsys):
    config = presets.quickstart()
    config.update_from_flattened_dict(TINY | {"steps": 2})
    vary = {"advantage.estimator": [lambda rewards: rewards, lambda rewards: -rewards]}
    table = grpo_jax.sweep(config, tmp_path, vary=vary, seeds=1, rewards=[varied])
    up, down = (support.records(tmp_path / run)[0] for run in table["run"].to_pylist())
    np.testing.assert_array_equal(up.credit.advantage, -down.credit.advantage)
    assert up.credit.advantage.any()
    assert (tmp_path / "report.html").exists()
    table = grpo_jax.sweep(config, tmp_path, vary=vary, seeds=2, rewards=[varied])
    assert table["status"].to_pylist() == ["finished"] * 4
    assert "2 of 4 runs are already finished" in capsys.readouterr().err
    with pytest.raises(UsageError, match="must be a list of values"):
        grpo_jax.sweep(config, tmp_path, vary={"loss.kl_coef": 0.1})


@pytest.mark.slow
def test_the_example_loop_learns():
    assert runpy.run_path(str(ROOT / "examples" / "own_loop.py"))["main"](40) > 0.7


@pytest.mark.parametrize("by_token", [False, True])
def test_the_learners_update_is_the_gradient_of_the_public_loss(by_token):
    model = grpo_jax.load_model(
        vocabulary=list("abc"), overrides={"model.width": 16, "mesh.fsdp": 2}
    )
    loss = LossConfig(aggregation="prompt_mean", kl_coef=0.5)
    learner = grpo_jax.PolicyLearner(model, optax.sgd(1.0), loss, temperature=0.7)
    engine, before = grpo_jax.Engine(model), learner.weights
    engine.set_weights(before)
    for i, text in enumerate(["a b", "c"]):
        engine.submit(model.encode(text), [(i, j) for j in range(3)], grpo_jax.Sampling(5, 0.7))
    samples = sorted((s for some in iter(engine.run, []) for s in some), key=lambda s: s.key)
    tokens = np.array([np.pad(s.tokens, (0, 5 - len(s.tokens))) for s in samples])
    mask = np.arange(5) < np.array([len(s.tokens) for s in samples])[:, None]
    advantages = np.random.default_rng(0).normal(size=(6, 5) if by_token else 6)

    def total(weights):
        prompts = [sample.prompt for sample in samples]
        logp = support.naive_logp(model.network, weights, prompts, range(6), tokens, 0.7)[0]
        logp, *rest = (x.reshape(2, 3, *x.shape[1:]) for x in (logp, advantages, mask))
        return grpo_jax.policy_loss(logp, logp, *rest, loss, ref_logp=logp)[0]

    value, grads = jax.value_and_grad(total)(jax.device_get(before))
    assert learner.update(samples, advantages)["loss"] == pytest.approx(float(value), abs=1e-5)
    support.assert_trees_close(jax.tree.map(np.subtract, before, learner.weights), grads, 1e-3)
    for bad, message in [(np.ones(5), r"\[R\] or \[R, T\]"), (np.full(6, np.nan), "not finite")]:
        with pytest.raises(UsageError, match=message):
            learner.update(samples, bad)
