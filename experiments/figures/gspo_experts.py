"""GSPO on a mixture of experts: token ratios with and without routing replay, and sequence ratios.

Does a sequence ratio make routing replay needless? (arXiv:2507.18071, Fig. 3)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import PASS_RATE, Claim, Mechanism
from experiments.figures.harness.measures import after, during
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import GRPO, Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """The paper (arXiv:2507.18071) finds that updates change which experts a token uses, which
upsets GRPO's token ratios in Qwen3-30B-A3B. Here each of two layers has 8 experts, of which a token
uses 2. The model trains on `chain` for 10 steps of 128 prompts in 32 minibatches. With the paper's
four minibatches only 0.16% of so shallow a model's routes change, which tests nothing. The
paper sees about 10% change. Replay reuses the experts that the old policy chose in the trainer.
The clip ranges are those of `gspo`."""
TOKEN, REPLAY, SEQUENCE = "GRPO", "GRPO with routing replay", "GSPO"
_TOKEN_RATIOS = GRPO | {"loss.clip_high": 0.27}
_REROUTED = Mechanism(
    f"Routes changed since sampling, {TOKEN}", during(TOKEN, "route_change"), 0.005
)

CLAIMS = [
    Claim(
        "With token ratios, routing replay raises pass@1",
        after(REPLAY, "pass@1"),
        after(TOKEN, "pass@1"),
        margin=PASS_RATE,
        needs=_REROUTED,
        paper="GRPO needs it to converge, in Fig. 3",
    ),
    Claim(
        "Without replay, GSPO ends at a higher pass@1 than GRPO",
        after(SEQUENCE, "pass@1"),
        after(TOKEN, "pass@1"),
        margin=PASS_RATE,
        needs=_REROUTED,
        paper="GSPO converges without it",
    ),
    Claim(
        "GSPO's final pass@1 is at most 0.02 below that of GRPO with replay",
        after(SEQUENCE, "pass@1"),
        after(REPLAY, "pass@1"),
        above=-0.02,
        needs=_REROUTED,
        paper="GSPO ends higher, in Fig. 1",
    ),
]
STUDY = Study(
    on_testbed(
        presets.chain(),
        {"model.experts": 8, "model.active_experts": 2, "model.mlp_width": 64}
        | {"steps": 10, "eval.every": 2, "rollout.prompts_per_step": 128, "update.minibatches": 32},
    ),
    {
        TOKEN: _TOKEN_RATIOS,
        REPLAY: _TOKEN_RATIOS | {"update.routing_replay": "trainer"},
        SEQUENCE: {"recipe": "gspo"},
    },
    CLAIMS,
    own_rates=True,
    most_seeds=9,  # its warm starts are shared with no other experiment
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    panels = [
        curves.held_out(seeds, "pass@1"),
        curves.training(seeds, "route_change", "Share of routes changed since sampling"),
        curves.training(seeds, "clip_fraction", "Share of tokens clipped"),
    ]
    session.figure("gspo_experts", panels)
