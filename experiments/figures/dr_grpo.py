"""Dr. GRPO: the length of wrong answers, and the difficulty bias of std division.

Do GRPO's two divisors bias length and difficulty? (arXiv:2503.20783, Figs. 1 and 5)
"""

import numpy as np

from experiments.figures.harness import curves
from experiments.figures.harness.claims import TOKENS, Claim, Measure
from experiments.figures.harness.measures import after, late, mixed
from experiments.figures.harness.plots import Panel, mean_curve
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, on_testbed, run_study
from grpo_jax import presets
from grpo_jax.rollout.diagnostics import PASS_RATE_BINS
from grpo_jax.study.analysis.runs import Run

ABOUT = """The paper (arXiv:2503.20783) argues that dividing a response's loss by its length makes
wrong answers grow, and that dividing by the std overweights the easiest and hardest prompts. Here
the two divisors are crossed on `chain`, whose length limit leaves wrong answers room to grow, for
130 steps. Lengths are means over the last quarter of training. They also reflect accuracy: a better
model is wrong only on the longer problems."""
GRPO, LENGTH_ONLY, STD_ONLY, DR_GRPO = "GRPO", "÷ length only", "÷ std only", "Dr. GRPO"


def weight_of_groups(run: Run) -> np.ndarray:
    """A mixed group's mean |advantage| in five bins of pass rate, relative to the middle bin's."""
    mass, groups = (run.by_pass_rate[key][1:-1] for key in ("advantage_mass", "pass_rate_groups"))
    with np.errstate(all="ignore"):
        return (mass / groups) / (mass[2] / groups[2])


def _weight_of_extremes(variant: str) -> Measure:
    return lambda seed: float(weight_of_groups(seed[variant])[[0, -1]].mean())


CLAIMS = [
    *(
        Claim(
            f"Dividing by length makes wrong answers longer, {case} std division",
            late(divided, "length_wrong"),
            late(undivided, "length_wrong"),
            margin=TOKENS,
            needs=mixed(divided),
            paper="About 1,000 and 520 tokens, over all answers",
        )
        for case, divided, undivided in (
            ("with", GRPO, STD_ONLY),
            ("without", LENGTH_ONLY, DR_GRPO),
        )
    ),
    Claim(
        "Dr. GRPO's final pass@1 is at most 0.02 below GRPO's",
        after(DR_GRPO, "pass@1"),
        after(GRPO, "pass@1"),
        above=-0.02,
        needs=mixed(GRPO),
        paper="Both reach a reward of about 0.6",
    ),
    Claim(
        "Std division gives the hardest and easiest groups more relative weight",
        _weight_of_extremes(STD_ONLY),
        _weight_of_extremes(DR_GRPO),
        needs=mixed(STD_ONLY),
        paper="Argued from the formula",
    ),
]
STUDY = Study(
    on_testbed(presets.chain(), {"steps": 130, "eval.every": 130}),
    {
        name: {"advantage.normalization": divisor, "loss.aggregation": average}
        for name, divisor, average in (
            (GRPO, "std", "sequence_mean"),
            (LENGTH_ONLY, "none", "sequence_mean"),
            (STD_ONLY, "std", "constant"),
            (DR_GRPO, "none", "constant"),
        )
    },
    CLAIMS,
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    weights = [
        mean_curve(v, PASS_RATE_BINS[1:-1], [weight_of_groups(s[v]) for s in seeds], kind="bars")
        for v in (STD_ONLY, DR_GRPO)
    ]
    panels = [
        curves.training(seeds, "length_wrong", "Tokens in a wrong answer"),
        curves.training(seeds, "reward", "Training reward"),
        Panel(
            "A group's weight, relative to half solved", "pass rate", weights, {"ylim": (0, 1.3)}
        ),
    ]
    session.figure("dr_grpo", panels)
