"""PPO: clipping against none when a batch is reused."""

from configs.figures.ppo import STUDY
from experiments.figures.harness import curves
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import run_study


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.held_out(seeds, "pass@1"),
        curves.training(seeds, "approx_kl", "KL from the policy that sampled the batch"),
        curves.training(seeds, "entropy", "Entropy, nats a token"),
    ]
    session.figure("ppo", panels)
