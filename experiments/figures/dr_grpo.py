"""Dr. GRPO: the length of wrong answers, and the difficulty bias of std division."""

from configs.figures.dr_grpo import DR_GRPO, STD_ONLY, STUDY, weight_of_groups
from experiments.figures.harness import curves
from experiments.figures.harness.plots import Panel, mean_curve
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import run_study
from grpo_jax.rollout.diagnostics import PASS_RATE_BINS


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
