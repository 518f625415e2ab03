"""GSPO: the clipped share of tokens and the reward, for sequence and token ratios.

Does a sequence ratio clip far more tokens at no cost? (arXiv:2507.18071, Figs. 1 and 2)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import Claim
from experiments.figures.harness.measures import after, during
from experiments.figures.harness.search import Protocol
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import GRPO, Study, maze_config, run_study

SEQUENCE, TOKEN = "GSPO: sequence ratio", "GRPO: token ratio"

STUDY = Study(
    maze_config({"steps": 60, "eval.every": 20, "update.minibatches": 4}),
    variants={SEQUENCE: {"recipe": "gspo"}, TOKEN: GRPO | {"loss.clip_high": 0.27}},
    protocol=Protocol(rates=(3e-5, 1e-4, 3e-4, 1e-3)),
    claims=[
        Claim(
            "GSPO's clipped share of tokens is over ten times GRPO's",
            during(SEQUENCE, "clip_fraction"),
            lambda seed: 10 * during(TOKEN, "clip_fraction")(seed),
        ),
        Claim(
            "GSPO's final pass@1 is at most 0.02 below GRPO's",
            after(SEQUENCE, "pass@1"),
            after(TOKEN, "pass@1"),
            margin=-0.02,
        ),
        Claim(
            "GSPO learns faster: its mean training reward is higher",
            during(SEQUENCE, "reward"),
            during(TOKEN, "reward"),
        ),
    ],
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.training(seeds, "clip_fraction", "Share of tokens clipped"),
        curves.training(seeds, "reward", "Training reward"),
        curves.held_out(seeds, "pass@1"),
    ]
    session.figure("gspo", panels)
