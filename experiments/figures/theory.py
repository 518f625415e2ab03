"""Exact figures: advantages, the clipped ratio, and what each divisor does at a pass rate."""

from typing import Any

import jax
import numpy as np

from experiments.figures.harness.plots import Curve, Panel, mean_curve
from experiments.figures.harness.session import Session
from grpo_jax import objective
from grpo_jax.objective import group_advantages, theory

GROUP = (1.0, 0.0, 0.5, 0.0, 1.0, 0.25)
KINDS = {
    "Mixed": (1.0, 0.0, 0.0, 1.0),
    "All accepted: nothing to learn": (1.0, 1.0, 1.0, 1.0),
    "All rejected: nothing to learn": (0.0, 0.0, 0.0, 0.0),
}
NEAR_UNIFORM = (1.0, 1.0, 1.0, 0.99)
MIN_STD = 0.1
CLIP = 0.2
DIVISORS = {"std (GRPO)": "std", "none (Dr. GRPO)": "none", "mean (MaxRL)": "mean"}
GROUP_SIZES = (4, 8, 16)
SIMULATED_GROUPS = 2000
ORDERS = (2, 8, 32, 128)


def run(session: Session) -> None:
    session.refuse_overrides()
    session.figure("theory_group", one_group())
    session.figure("theory_kinds_of_group", kinds_of_group())
    session.figure("theory_clip", clipping())
    session.figure("theory_pass_rate", [*by_divisor(), flat_groups()])
    session.figure("theory_weights", weights())


def one_group() -> list[Panel]:
    rewards = np.array(GROUP)
    centred = group_advantages(rewards, "none")
    return [
        _bars("1. Score one prompt's rollouts", {"reward": rewards}),
        _bars(f"2. Subtract their mean, {rewards.mean():.2f}", {"centred": centred}),
        _bars(f"3. Divide by their std, {rewards.std():.2f}", _with_advantages(rewards)),
    ]


def kinds_of_group() -> list[Panel]:
    near = np.array(NEAR_UNIFORM)
    guarded = {
        "advantage": group_advantages(near),
        f"with min_std={MIN_STD}": group_advantages(near, min_std=MIN_STD),
    }
    panels = [_bars(name, _with_advantages(np.array(r))) for name, r in KINDS.items()]
    panels.append(_bars(f"Nearly uniform: {', '.join(f'{r:g}' for r in near)}", guarded))
    return [panel.where(ylim=(-1.9, 1.9)) for panel in panels]


def clipping() -> list[Panel]:
    ratio = np.linspace(0.5, 1.5, 400)

    def gain(ratio: np.ndarray | jax.Array, advantage: float) -> jax.Array:
        bounds = {"clip_low": CLIP, "clip_high": CLIP}
        return -objective.clipped_surrogate(ratio, advantage, np.ones(400), **bounds).losses

    push = jax.grad(lambda log_ratio, advantage: gain(jax.numpy.exp(log_ratio), advantage).sum())
    signs = {"advantage +1": 1.0, "advantage −1": -1.0}
    gains = [Curve(label, ratio, gain(ratio, sign)) for label, sign in signs.items()]
    gains.append(Curve("unclipped", ratio, ratio, kind="reference"))
    gains.append(Curve("unclipped, −1", ratio, -ratio, kind="reference", like="unclipped"))
    pushes = [Curve(label, ratio, push(np.log(ratio), sign)) for label, sign in signs.items()]
    axis = "new probability / old probability"
    return [
        Panel(f"The objective, clipped at 1 ± {CLIP}", axis, gains),
        Panel("Its push on the token's log-probability", axis, pushes),
    ]


def by_divisor() -> list[Panel]:
    p, divisors = np.linspace(0.02, 0.98, 97), DIVISORS.items()
    success = [Curve(label, p, theory.success_advantage(p, name)) for label, name in divisors]
    mass = [Curve(label, p, theory.advantage_mass(p, 1, name)) for label, name in divisors]
    return [
        Panel("Advantage of a success", "pass rate", success, {"yscale": "log"}),
        Panel("Advantage mass: mean |advantage|", "pass rate", mass),
    ]


def flat_groups() -> Panel:
    p, tried, rng = np.linspace(0, 1, 101), np.linspace(0.05, 0.95, 10), np.random.default_rng(0)
    curves = []
    for size in GROUP_SIZES:
        label = f"groups of {size}"
        rewards = rng.random((SIMULATED_GROUPS, len(tried), size)) < tried[:, None]
        flat = np.asarray(objective.flat_groups(rewards))
        curves.append(Curve(label, p, theory.flat_probability(p, size)))
        curves.append(mean_curve(f"{label}, simulated", tried, flat, kind="points", like=label))
    return Panel("Chance of a flat group (dots: simulated)", "pass rate", curves)


def weights() -> list[Panel]:
    p = np.geomspace(1e-3, 0.999, 200)
    limits = [
        Curve(label, p, theory.limiting_weight(p, name), kind="reference")
        for label, name in (("likelihood, 1/p", "mean"), ("GRPO", "std"), ("plain RL", "none"))
    ]
    # With the mean as baseline, a group of T + 1 has the weight of order T.
    orders = [
        Curve(f"T = {order}", p, theory.expected_weight(p, order + 1, "mean")) for order in ORDERS
    ]
    size = GROUP_SIZES[-1]
    finite = [
        Curve(label, p, theory.expected_weight(p, size, name)) for label, name in DIVISORS.items()
    ]
    log = {"xscale": "log", "yscale": "log", "ylim": (0.7, 2000)}
    return [
        Panel("MaxRL's weight on a prompt, by order T", "pass rate", orders + limits, log),
        Panel(f"Expected weight with groups of {size}", "pass rate", finite, log),
    ]


def _with_advantages(rewards: np.ndarray) -> dict[str, Any]:
    return {"reward": rewards, "advantage": group_advantages(rewards)}


def _bars(title: str, series: dict[str, Any]) -> Panel:
    curves = [
        Curve(label, [str(i + 1) for i in range(len(values))], values, kind="bars")
        for label, values in series.items()
    ]
    return Panel(title, "rollout", curves)
