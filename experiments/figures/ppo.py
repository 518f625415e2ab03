"""PPO: clipping against none when a batch is reused.

Does clipping help when each batch is used ten times? (arXiv:1707.06347, Table 1)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import Claim
from experiments.figures.harness.measures import after
from experiments.figures.harness.search import Protocol
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, maze_config, run_study

CLIPPED, UNCLIPPED = "clip 0.2", "no clipping"

STUDY = Study(
    maze_config({"steps": 30, "eval.every": 10, "update.epochs": 10}),
    variants={
        CLIPPED: {"loss.clip_low": 0.2, "loss.clip_high": 0.2},
        UNCLIPPED: {"loss.clip_low": None, "loss.clip_high": None},
    },
    protocol=Protocol(rates=(1e-5, 3e-5, 1e-4, 3e-4)),
    claims=[
        Claim(
            "Clipping ends at a higher pass@1 than none",
            after(CLIPPED, "pass@1"),
            after(UNCLIPPED, "pass@1"),
        )
    ],
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.held_out(seeds, "pass@1"),
        curves.training(seeds, "approx_kl", "KL from the policy that sampled the batch"),
        curves.training(seeds, "entropy", "Entropy, nats a token"),
    ]
    session.figure("ppo", panels)
