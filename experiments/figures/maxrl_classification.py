"""MaxRL approaches cross-entropy as the group grows, and pushes hardest on hard examples.

Does MaxRL approach cross-entropy as the group grows? (arXiv:2602.02710, Figs. 2, 8 and 9)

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

from experiments.figures.harness.claims import Claim, Measure, judge
from experiments.figures.harness.plots import Curve, Panel, mean_curve
from experiments.figures.harness.search import Protocol, Trial, tuned
from experiments.figures.harness.session import Session
from grpo_jax import group_advantages, policy_loss


@dataclasses.dataclass(frozen=True)
class Problem:
    classes: int = 100
    dimensions: int = 32
    noise: float = 0.2
    batch_size: int = 64
    steps: int = 500
    momentum: float = 0.9
    held_out: int = 4096


@dataclasses.dataclass(frozen=True)
class Method:
    group_size: int | None  # None is cross-entropy, which samples nothing
    normalization: str = "mean"


PROBLEM = Problem()
SMOKE = Problem(classes=4, steps=10, held_out=64)
EXACT = "cross-entropy"
METHODS = {
    EXACT: Method(None),
    "MaxRL 4": Method(4),
    "MaxRL 32": Method(32),
    "MaxRL 256": Method(256),
    "GRPO 256": Method(256, "std"),
    "REINFORCE 256": Method(256, "none"),
}
PROTOCOL = Protocol(rates=(1.0, 3.0, 10.0, 30.0, 100.0))
PROBED = (EXACT, "MaxRL 256", "GRPO 256", "REINFORCE 256")
_EVALUATIONS = 10
BINS = 5  # of the pass rate, for gradient norms


def _gap(method: str) -> Measure:
    return lambda seed: abs(seed[EXACT]["pass@1"][-1] - seed[method]["pass@1"][-1])


def _norm(method: str, index: int) -> Measure:
    return lambda norms: norms[method][index]


LEARNING_CLAIMS = [
    Claim(
        f"The pass@1 gap to cross-entropy is wider with groups of {small} than of {large}",
        _gap(f"MaxRL {small}"),
        _gap(f"MaxRL {large}"),
    )
    for small, large in ((4, 32), (32, 256))
]
GRADIENT_CLAIMS = [
    Claim(
        "MaxRL's gradient is larger at pass rates below 0.2 than at 0.4 to 0.6",
        _norm("MaxRL 256", 0),
        _norm("MaxRL 256", 2),
    ),
    Claim(
        "GRPO's is larger at 0.4 to 0.6 than below 0.2", _norm("GRPO 256", 2), _norm("GRPO 256", 0)
    ),
    Claim(
        "GRPO's is larger at 0.4 to 0.6 than above 0.8", _norm("GRPO 256", 2), _norm("GRPO 256", 4)
    ),
]


def run(session: Session) -> None:
    session.refuse_overrides()
    problem = SMOKE if session.smoke else PROBLEM

    def remembered(stage: str, trial: Trial) -> dict[str, Any]:
        method = METHODS[trial.variant]
        settings = dataclasses.asdict(problem) | dataclasses.asdict(method)
        name = f"{stage}/{trial.variant.replace(' ', '_')},rate={trial.rate:g},seed={trial.seed}"
        return session.remembered(name, settings, lambda: _result(problem, method, trial))

    seeds = tuned(
        session,
        PROTOCOL,
        list(METHODS),
        lambda stage, trials: [remembered(stage, trial) for trial in trials],
        lambda result: result["pass@1"][-1],
    )
    norms = [_gradient_norms(problem, seed[EXACT]) for seed in seeds]
    rows = judge(LEARNING_CLAIMS, seeds) + judge(GRADIENT_CLAIMS, norms)
    session.table("verdicts", rows)

    def learning(metric: str) -> Panel:
        steps = np.linspace(0, problem.steps, _EVALUATIONS + 1)[1:]
        curves = [_curve(m, steps, [seed[m][metric] for seed in seeds]) for m in METHODS]
        return Panel(f"Held-out {metric}", "step", curves)

    centres = (np.arange(BINS) + 0.5) / BINS
    by_pass_rate = [_curve(m, centres, [n[m] for n in norms]) for m in PROBED]
    gradients = Panel("Gradient norm of one example", "pass rate", by_pass_rate)
    session.figure("maxrl_classification", [learning("pass@1"), learning("pass@8"), gradients])


def _curve(method: str, x: np.ndarray, rows: list[Any]) -> Curve:
    return mean_curve(method, x, rows, kind="reference" if method == EXACT else "line")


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
    histogram = functools.partial(jnp.histogram, _pass_rates(logits, labels), BINS, (0, 1))
    return histogram(weights=norms)[0] / histogram()[0]


def _gradient_norms(problem: Problem, trained: dict[str, Any]) -> dict[str, np.ndarray]:
    """Each method's mean gradient norm in bins of the pass rate, all on one trained model."""
    weights, key = np.array(trained["weights"], np.float32), jax.random.key(trained["seed"])
    return {m: np.asarray(_probe(problem, METHODS[m], weights, key)) for m in PROBED}
