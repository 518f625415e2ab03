"""MaxRL approaches cross-entropy as the group grows, and pushes hardest on hard examples.

A guess of a class is a rollout of one token. The model is a linear softmax and not a language
model, so this uses the library's advantages and loss without its trainer.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from configs.figures import maxrl_classification as config
from configs.figures.maxrl_classification import Method, Problem
from experiments.figures.harness.claims import judge
from experiments.figures.harness.plots import Curve, Panel, mean_curve
from experiments.figures.harness.search import Trial, tuned
from experiments.figures.harness.session import Session
from grpo_jax import group_advantages, policy_loss

_EVALUATIONS = 10


def run(session: Session) -> None:
    session.refuse_overrides()
    problem = config.SMOKE if session.smoke else config.PROBLEM

    def remembered(stage: str, trial: Trial) -> dict[str, Any]:
        method = config.METHODS[trial.variant]
        settings = dataclasses.asdict(problem) | dataclasses.asdict(method)
        name = f"{stage}/{trial.variant.replace(' ', '_')},rate={trial.rate:g},seed={trial.seed}"
        return session.remembered(name, settings, lambda: _result(problem, method, trial))

    seeds = tuned(
        session,
        config.PROTOCOL,
        list(config.METHODS),
        lambda stage, trials: [remembered(stage, trial) for trial in trials],
        lambda result: result["pass@1"][-1],
    )
    norms = [_gradient_norms(problem, seed[config.EXACT]) for seed in seeds]
    rows = judge(config.LEARNING_CLAIMS, seeds) + judge(config.GRADIENT_CLAIMS, norms)
    session.table("verdicts", rows)

    def learning(metric: str) -> Panel:
        steps = np.linspace(0, problem.steps, _EVALUATIONS + 1)[1:]
        curves = [_curve(m, steps, [seed[m][metric] for seed in seeds]) for m in config.METHODS]
        return Panel(f"Held-out {metric}", "step", curves)

    centres = (np.arange(config.BINS) + 0.5) / config.BINS
    by_pass_rate = [_curve(m, centres, [n[m] for n in norms]) for m in config.PROBED]
    gradients = Panel("Gradient norm of one example", "pass rate", by_pass_rate)
    session.figure("maxrl_classification", [learning("pass@1"), learning("pass@8"), gradients])


def _curve(method: str, x: np.ndarray, rows: list[Any]) -> Curve:
    return mean_curve(method, x, rows, kind="reference" if method == config.EXACT else "line")


def _examples(problem: Problem, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Noisy points around class centres that are the same for every seed."""
    shape = problem.classes, problem.dimensions
    centres = np.random.default_rng(0).normal(size=shape) / problem.dimensions**0.5
    label_key, noise_key = jax.random.split(key)
    labels = jax.random.randint(label_key, (count,), 0, problem.classes)
    noise = problem.noise * jax.random.normal(noise_key, (count, problem.dimensions))
    return jnp.asarray(centres)[labels] + noise, labels


def _loss(method: Method, logits: jax.Array, labels: jax.Array, key: jax.Array) -> jax.Array:
    logp = jax.nn.log_softmax(logits)
    if method.group_size is None:
        return -jnp.take_along_axis(logp, labels[:, None], axis=1).mean()
    uniforms = jax.random.uniform(key, (len(labels), method.group_size))
    guesses = jax.vmap(jnp.searchsorted)(jnp.exp(logp).cumsum(axis=1)[:, :-1], uniforms)
    advantages = group_advantages(guesses == labels[:, None], method.normalization)
    chosen = jnp.take_along_axis(logp, guesses, axis=1)[..., None]
    return policy_loss(chosen, chosen, advantages, jnp.ones_like(chosen))[0]


def _pass_rates(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(jax.nn.softmax(logits), labels[:, None], axis=1)[:, 0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _train(problem: Problem, method: Method, rate: float, key: jax.Array) -> dict[str, jax.Array]:
    optimizer = optax.sgd(rate, problem.momentum)
    test_key, train_key = jax.random.split(key)
    test_points, test_labels = _examples(problem, test_key, problem.held_out)

    def step(state: Any, key: jax.Array) -> tuple[Any, None]:
        (weights, moments), (data_key, guess_key) = state, jax.random.split(key)
        points, labels = _examples(problem, data_key, problem.batch_size)
        gradient = jax.grad(lambda w: _loss(method, points @ w, labels, guess_key))(weights)
        updates, moments = optimizer.update(gradient, moments)
        return (weights + updates, moments), None

    def stretch(state: Any, keys: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        state, _ = jax.lax.scan(step, state, keys)
        p = _pass_rates(test_points @ state[0], test_labels)
        return state, {f"pass@{k}": jnp.mean(1 - (1 - p) ** k) for k in (1, 8)}

    weights = jnp.zeros((problem.dimensions, problem.classes))
    keys = jax.random.split(train_key, (_EVALUATIONS, problem.steps // _EVALUATIONS))
    (weights, _), scores = jax.lax.scan(stretch, (weights, optimizer.init(weights)), keys)
    return scores | {"weights": weights}


def _result(problem: Problem, method: Method, trial: Trial) -> dict[str, Any]:
    result = _train(problem, method, trial.rate, jax.random.key(trial.seed))
    return jax.device_get(result) | {"seed": trial.seed}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _probe(problem: Problem, method: Method, weights: jax.Array, key: jax.Array) -> jax.Array:
    _, _, data_key, guess_key = jax.random.split(key, 4)  # apart from the keys of training
    points, labels = _examples(problem, data_key, problem.held_out)
    logits = points @ weights
    by_logit = len(labels) * jax.grad(_loss, argnums=1)(method, logits, labels, guess_key)
    # An example's gradient for the weights is the outer product of these two.
    norms = jnp.linalg.norm(points, axis=1) * jnp.linalg.norm(by_logit, axis=1)
    histogram = functools.partial(jnp.histogram, _pass_rates(logits, labels), config.BINS, (0, 1))
    return histogram(weights=norms)[0] / histogram()[0]


def _gradient_norms(problem: Problem, trained: dict[str, Any]) -> dict[str, np.ndarray]:
    """Each method's mean gradient norm in bins of the pass rate, all on one trained model."""
    weights, key = np.array(trained["weights"], np.float32), jax.random.key(trained["seed"])
    return {m: np.asarray(_probe(problem, config.METHODS[m], weights, key)) for m in config.PROBED}
