"""DAPO: clip-higher, the always-solved share, dynamic sampling and the cumulative ablation.

What does each of DAPO's changes add? (arXiv:2503.14476, Table 1 and Figs. 2, 3 and 6)
"""

import itertools
import operator

from experiments.figures.harness import curves
from experiments.figures.harness.claims import NATS, PASS_RATE, Claim, Mechanism
from experiments.figures.harness.measures import (
    after,
    at_equal,
    clipped,
    early,
    flat,
    late,
    mixed,
    truncated,
)
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import GRPO, Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """The paper (arXiv:2503.14476) adds five changes to GRPO in turn, and scores each on AIME
2024. Here the same five are added in the same order on `search`, for 40 steps of 16 updates. Each
variant includes those before it. At the chosen rate too few tokens are clipped to test clip-higher,
which [`entropy`](#entropy) does."""
BASE, FILTERED, CLIP_HIGHER = "GRPO", "+ overlong filtering", "+ clip-higher"
SOFT, TOKEN_LEVEL, DYNAMIC = "+ soft length penalty", "+ token-level loss", "+ dynamic sampling"
_ADDITIONS = {
    BASE: GRPO,
    FILTERED: {"shaping.mask_truncated": True},
    CLIP_HIGHER: {"loss.clip_high": 0.28},
    # The paper's penalty of 1 is on rewards of ±1; these are 0 and 1.
    SOFT: {"shaping.overlong_factor": 0.5},
    TOKEN_LEVEL: {"loss.aggregation": "token_mean"},
    DYNAMIC: {"rollout.flat_groups": "resample", "rollout.flat_on": "correctness"},
}
_AIME = dict(zip(_ADDITIONS, (30, 36, 38, 41, 42, 50), strict=True))


def _raises(change: str, new: str, old: str, needs: Mechanism) -> Claim:
    sides, paper = (after(new, "pass@1"), after(old, "pass@1")), f"{_AIME[new]}% from {_AIME[old]}%"
    return Claim(f"{change} pass@1", *sides, margin=PASS_RATE, needs=needs, paper=paper)


CLAIMS = [
    Claim(
        "Clip-higher keeps more entropy in the last quarter",
        late(CLIP_HIGHER, "entropy"),
        late(FILTERED, "entropy"),
        margin=NATS,
        needs=clipped(FILTERED),
        paper="Entropy collapses without it",
    ),
    Claim(
        "The always-solved share grows from the first quarter to the last",
        late(TOKEN_LEVEL, "all_solved_share"),
        early(TOKEN_LEVEL, "all_solved_share"),
        margin=PASS_RATE,
        paper="Grows, in Fig. 3b",
    ),
    _raises("Overlong filtering raises", FILTERED, BASE, truncated(BASE)),
    _raises("Clip-higher raises", CLIP_HIGHER, FILTERED, clipped(FILTERED)),
    _raises("Soft length penalty raises", SOFT, CLIP_HIGHER, truncated(CLIP_HIGHER)),
    _raises("Token-level loss raises", TOKEN_LEVEL, SOFT, mixed(SOFT)),
    _raises("Dynamic sampling raises", DYNAMIC, TOKEN_LEVEL, flat(TOKEN_LEVEL)),
    _raises("All five together raise", DYNAMIC, BASE, truncated(BASE)),
    Claim(
        "Dynamic sampling is also ahead at equal rollouts",
        at_equal("total_rollouts", DYNAMIC, TOKEN_LEVEL),
        at_equal("total_rollouts", TOKEN_LEVEL, DYNAMIC),
        margin=PASS_RATE,
        needs=flat(TOKEN_LEVEL),
        paper="Needs fewer steps, in Fig. 6",
    ),
]
STUDY = Study(
    on_testbed(presets.search(), {"steps": 40, "eval.every": 10, "update.minibatches": 16}),
    dict(zip(_ADDITIONS, itertools.accumulate(_ADDITIONS.values(), operator.or_), strict=True)),
    CLAIMS,
    rates=(3e-5, 1e-4, 3e-4),
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    clips, sampling = (FILTERED, CLIP_HIGHER), (TOKEN_LEVEL, DYNAMIC)
    panels = [
        curves.held_out(seeds, "pass@1"),
        curves.training(seeds, "truncated_share", "Share of rollouts truncated"),
        curves.training(seeds, "clip_fraction", "Share of tokens clipped", clips),
        curves.training(seeds, "entropy", "Entropy, nats a token", clips),
        curves.training(seeds, "all_solved_share", "Share of groups always solved", sampling),
        curves.held_out(seeds, "pass@1", sampling, against="total_rollouts"),
    ]
    session.figure("dapo", panels)
