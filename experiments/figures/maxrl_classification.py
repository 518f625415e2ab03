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

from experiments.figures.harness.claims import PASS_RATE, Claim, Measure, judge
from experiments.figures.harness.plots import Curve, Panel, mean_curve
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import SEARCH_SEEDS
from grpo_jax import UsageError, group_advantages, policy_loss

ABOUT = """The paper (arXiv:2602.02710) trains a ResNet-50 on ImageNet. Here a linear softmax learns
100 Gaussian classes with SGD, and a guess is a rollout of one token. The number after a method is
its group size. Gradient norms are all taken on the model that cross-entropy trained. On so easy a
task GRPO ends above cross-entropy on pass@1, and REINFORCE learns, unlike in the paper."""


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
RATES, SEEDS = (1.0, 3.0, 10.0, 30.0, 100.0, 300.0), range(5)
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
        margin=PASS_RATE,
        paper=paper,
    )
    for small, large, paper in (
        (4, 32, "About 0.56 and 0.22, with groups of 16 and 128"),
        (32, 256, "About 0.22 and 0, with groups of 128 and 1,024"),
    )
]
GRADIENT_CLAIMS = [
    Claim(
        "MaxRL's gradient is larger at pass rates below 0.2 than at 0.4 to 0.6",
        _norm("MaxRL 256", 0),
        _norm("MaxRL 256", 2),
        paper="Peaks near 0",
    ),
    Claim(
        "GRPO's is larger at 0.4 to 0.6 than below 0.2",
        _norm("GRPO 256", 2),
        _norm("GRPO 256", 0),
        paper="Peaks near 0.5",
    ),
    Claim(
        "GRPO's is larger at 0.4 to 0.6 than above 0.8",
        _norm("GRPO 256", 2),
        _norm("GRPO 256", 4),
        paper="Peaks near 0.5",
    ),
]
CLAIMS = LEARNING_CLAIMS + GRADIENT_CLAIMS


def run(session: Session) -> None:
    session.refuse_overrides()
    problem = SMOKE if session.smoke else PROBLEM

    def trained(stage: str, label: str, rate: float, seed: int) -> dict[str, Any]:
        method = METHODS[label]
        settings = dataclasses.asdict(problem) | dataclasses.asdict(method)
        name = f"{stage}/{label.replace(' ', '_')},rate={rate:g},seed={seed}"
        return session.remembered(name, settings, lambda: _result(problem, method, rate, seed))

    rows, rates = [], {}
    for label in METHODS:  # each seed draws held-out points of its own, so these are validation
        scores = {
            rate: np.mean([trained("search", label, rate, s)["pass@1"][-1] for s in SEARCH_SEEDS])
            for rate in RATES[: 1 if session.smoke else None]
        }
        rates[label] = best = max(scores, key=scores.__getitem__)
        if best in (RATES[0], RATES[-1]) and not session.smoke:
            raise UsageError(f"the best rate for {label} is {best:g}, at an edge of RATES")
        rows += [
            {"variant": label, "rate": rate, "validation pass@1": score, "chosen": rate == best}
            for rate, score in scores.items()
        ]
    session.table("learning_rates", rows)

    seeds = [{m: trained("report", m, rates[m], seed) for m in METHODS} for seed in SEEDS]
    norms = [_gradient_norms(problem, seed[EXACT]) for seed in seeds]
    session.conclude(judge(LEARNING_CLAIMS, seeds) + judge(GRADIENT_CLAIMS, norms), rates=rates)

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


def _result(problem: Problem, method: Method, rate: float, seed: int) -> dict[str, Any]:
    return jax.device_get(_train(problem, method, rate, jax.random.key(seed))) | {"seed": seed}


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
