"""Which methods keep entropy and pass@k: a bonus, clip-higher, Clip-Cov, KL-Cov and a mask.

Can entropy's collapse be stopped, and does it pay? (arXiv:2505.22617 and arXiv:2506.01939)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import NATS, PASS_RATE, Claim, Mechanism
from experiments.figures.harness.measures import after, clipped, early, late
from experiments.figures.harness.plots import Panel, doubling
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """Cui et al. (arXiv:2505.22617) trace the collapse of entropy to a few tokens, which
Clip-Cov and KL-Cov hold back. Another study (arXiv:2506.01939) trains only on the fifth of tokens
with the most entropy. Here each method has its default options, and trains on `search` for 30 steps
of eight minibatches. The papers report mean accuracy, so the claims about pass@16 are this
project's own questions. With four minibatches too few tokens are clipped to test clip-higher. The
top-entropy mask keeps the most entropy, and also learns most slowly."""
BASE, CLIP_HIGHER = "GRPO", "Clip-higher"
_COV = "2.0 points more accuracy at 7B, and 6.4 at 32B"
# Each one's settings, and what its paper says of entropy and of scores.
METHODS: dict[str, tuple[dict[str, object], str, str]] = {
    "An entropy bonus": ({"loss.entropy_coef": 0.01}, "", ""),
    CLIP_HIGHER: ({"loss.clip_high": 0.28}, "Entropy collapses without it", ""),
    "Clip-Cov": ({"loss.mask": "clip_cov"}, "Higher throughout", _COV),
    "KL-Cov": ({"loss.mask": "kl_cov", "loss.surrogate": "kl_cov"}, "Over 10 times as much", _COV),
    "The top-entropy mask": ({"loss.mask": "top_entropy"}, "", ""),
}
_COLLAPSE = Mechanism(
    f"Entropy lost from the first quarter to the last, {BASE}",
    lambda seed: early(BASE, "entropy")(seed) - late(BASE, "entropy")(seed),
    NATS,
)

CLAIMS = [
    claim
    for label, (_, on_entropy, on_scores) in METHODS.items()
    for needs in [clipped(BASE) if label == CLIP_HIGHER else _COLLAPSE]
    for claim in (
        Claim(
            f"{label} keeps more entropy in the last quarter",
            late(label, "entropy"),
            late(BASE, "entropy"),
            margin=NATS,
            needs=needs,
            paper=on_entropy,
        ),
        Claim(
            f"{label} ends at a higher pass@16",
            after(label, "pass@16"),
            after(BASE, "pass@16"),
            margin=PASS_RATE,
            needs=needs,
            paper=on_scores,
        ),
    )
]
STUDY = Study(
    on_testbed(
        presets.search(),
        {"steps": 30, "rollout.prompts_per_step": 32, "update.minibatches": 8}
        | {"eval.every": 30, "eval.samples": 16, "eval.metric": "pass@1,pass@k,entropy"},
    ),
    {BASE: {}} | {label: settings for label, (settings, *_) in METHODS.items()},
    CLAIMS,
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    lines = [curves.against_k(label, [seed[label].result for seed in seeds]) for label in seeds[0]]
    panels = [
        curves.training(seeds, "entropy", "Entropy, nats a token"),
        curves.training(seeds, "reward", "Training reward"),
        Panel("Held-out pass@k", "k", lines, doubling(curves.sizes(seeds[0][BASE].result))),
    ]
    session.figure("entropy", panels)
