"""GSPO: the clipped share of tokens and the reward, for sequence and token ratios.

Does a sequence ratio clip far more tokens at no cost? (arXiv:2507.18071, Figs. 1 and 2)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import PASS_RATE, Claim
from experiments.figures.harness.measures import after, clipped, during
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import GRPO, Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """The paper (arXiv:2507.18071) clips the ratio of a whole response. Here a dense model
trains on `chain` for 80 steps of four minibatches, with the paper's ranges: 3e-4 and 4e-4 for GSPO,
and 0.2 and 0.27 for GRPO. They were chosen for far longer answers, and are not tuned here. In
the first claim, the second number is ten times GRPO's share."""
TOKEN, SEQUENCE = "GRPO", "GSPO"

CLAIMS = [
    Claim(
        "GSPO's clipped share of tokens is over ten times GRPO's",
        during(SEQUENCE, "clip_fraction"),
        lambda seed: 10 * during(TOKEN, "clip_fraction")(seed),
        paper="About 100 times",
    ),
    Claim(
        "GSPO's final pass@1 is at most 0.02 below GRPO's",
        after(SEQUENCE, "pass@1"),
        after(TOKEN, "pass@1"),
        above=-0.02,
        needs=clipped(SEQUENCE),
        paper="GSPO ends higher",
    ),
    Claim(
        "GSPO learns faster: its mean training reward is higher",
        during(SEQUENCE, "reward"),
        during(TOKEN, "reward"),
        margin=PASS_RATE,
        needs=clipped(SEQUENCE),
        paper="Higher at equal compute",
    ),
]
STUDY = Study(
    on_testbed(presets.chain(), {"steps": 80, "eval.every": 20, "update.minibatches": 4}),
    {TOKEN: GRPO | {"loss.clip_high": 0.27}, SEQUENCE: {"recipe": "gspo"}},
    CLAIMS,
    own_rates=True,
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.training(seeds, "clip_fraction", "Share of tokens clipped"),
        curves.training(seeds, "reward", "Training reward"),
        curves.held_out(seeds, "pass@1"),
    ]
    session.figure("gspo", panels)
