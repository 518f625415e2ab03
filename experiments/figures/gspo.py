"""GSPO: the clipped share of tokens and the reward, for sequence and token ratios."""

from configs.figures.gspo import STUDY
from experiments.figures.harness import curves
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import run_study


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.training(seeds, "clip_fraction", "Share of tokens clipped"),
        curves.training(seeds, "reward", "Training reward"),
        curves.held_out(seeds, "pass@1"),
    ]
    session.figure("gspo", panels)
