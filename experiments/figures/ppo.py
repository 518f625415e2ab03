"""PPO: clipping against none when a batch is reused.

Does clipping help when each batch is used ten times? (arXiv:1707.06347, Table 1)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import PASS_RATE, Claim
from experiments.figures.harness.measures import after, clipped
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """The paper (arXiv:1707.06347) compares objectives on control tasks. Here each of 30
batches of `search` is used ten times, with group advantages and no critic. Clipping does not save a
rate that is too high: at three times the chosen one, both variants collapsed in the search."""
CLIPPED, UNCLIPPED = "clip 0.2", "no clipping"

CLAIMS = [
    Claim(
        "Clipping ends at a higher pass@1 than none",
        after(CLIPPED, "pass@1"),
        after(UNCLIPPED, "pass@1"),
        margin=PASS_RATE,
        needs=clipped(CLIPPED),
        paper="Normalised scores of 0.82 and −0.39",
    )
]
STUDY = Study(
    on_testbed(presets.search(), {"steps": 30, "eval.every": 10, "update.epochs": 10}),
    {
        CLIPPED: {"loss.clip_low": 0.2, "loss.clip_high": 0.2},
        UNCLIPPED: {"loss.clip_low": None, "loss.clip_high": None},
    },
    CLAIMS,
    rates=(3e-5, 1e-4, 3e-4),
    own_rates=True,
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.held_out(seeds, "pass@1"),
        curves.training(seeds, "approx_kl", "KL from the policy that sampled the batch"),
        curves.training(seeds, "clip_fraction", "Share of tokens clipped"),
    ]
    session.figure("ppo", panels)
