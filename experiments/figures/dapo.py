"""DAPO: clip-higher, the always-solved share, dynamic sampling and the cumulative ablation."""

import numpy as np

from configs.figures.dapo import CLIP_HIGHER, DYNAMIC, FILTERED, STUDY, TOKEN_LEVEL
from experiments.figures.harness import curves
from experiments.figures.harness.measures import after, during
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import run_study
from grpo_jax.study.statistics import estimate


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    clips, sampling = (FILTERED, CLIP_HIGHER), (TOKEN_LEVEL, DYNAMIC)
    panels = [
        curves.training(seeds, "entropy", "Entropy, nats a token", clips),
        curves.training(seeds, "all_solved_share", "Share of groups always solved", sampling),
        curves.held_out(seeds, "pass@1", sampling),
        curves.held_out(seeds, "pass@1", sampling, by_rollouts=True),
    ]
    session.figure("dapo", panels)

    rows = []
    for variant in STUDY.variants:
        score = estimate([after(variant, "pass@1")(seed) for seed in seeds])
        assert score is not None
        # A change that acts on clipped or truncated rollouts is not tested where there are none.
        measures = {key: during(variant, key) for key in ("clip_fraction", "truncated_share")}
        measures["rollouts"] = after(variant, "total_rollouts")
        means = {key: np.mean([measure(s) for s in seeds]) for key, measure in measures.items()}
        rows.append({"variant": variant, "pass@1": score.mean, "±": score.margin} | means)
    session.table("ablation", rows)
