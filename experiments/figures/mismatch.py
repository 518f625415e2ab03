"""Which corrections survive as the sampler's weights and cache are rounded more coarsely.

Does score centering outlast importance weights and masks? (arXiv:2609.20807)
"""

import numpy as np

from experiments.figures.harness.claims import PASS_RATE, Claim, Mechanism
from experiments.figures.harness.measures import Seed, after, during, early
from experiments.figures.harness.plots import Panel, mean_curve
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """The paper (arXiv:2609.20807) trains Qwen3-30B-A3B with an INT8 sampler and an INT4 cache.
Here REINFORCE trains on `search` for 60 steps, and the sampler rounds both its weights and its
cache. Evaluation uses the exact weights. TIS caps a token's importance weight at 2, and MIS drops
it outside 0.5 to 5. The geometric mask keeps 0.9 to 1.1, since its usual range suits far longer
rollouts. Unlike in the paper, no uncorrected int3 run collapses: each learns, only less."""
EXACT, NONE, TIS, CENTERING = "exact sampler", "no correction", "TIS", "score centering"
FORMATS = MILD, SEVERE = "int4", "int3"
_PLAIN = {"loss.surrogate": "reinforce"}
CORRECTIONS: dict[str, dict[str, object]] = {
    NONE: {},
    TIS: {"loss.sampler_correction": "token_truncate"},
    "MIS": {
        "loss.sampler_correction": "token_mask",
        "loss.sampler_min": 0.5,
        "loss.sampler_max": 5.0,
    },
    "the geometric mask": {
        "loss.mask": "geometric",
        "loss.options.low": 0.9,
        "loss.options.high": 1.1,
    },
    "the off-policy mask": {"loss.mask": "off_policy"},
    "VESPO": {"loss.surrogate": "vespo", "loss.sampler_correction": "token_truncate"},
    CENTERING: {"loss.surrogate": "score_centering"},
}
_PAPER = {TIS: "12% against under 5%", CENTERING: "30% against under 5%"}


def variant(correction: str, rounding: str) -> str:
    return f"{correction}, {rounding}"


def _beats(text: str, better: str, worse: str, rounding: str, paper: str) -> Claim:
    def gap(seed: Seed) -> float:
        """A sampler that is too coarse to earn rewards leaves no correction anything to learn."""
        learns = early(variant(NONE, rounding), "informative_share")(seed) >= 0.1
        return float(during(variant(NONE, rounding), "sampler_kl")(seed)) if learns else 0.0

    needs = Mechanism(f"KL from sampler to policy, if it earns rewards, {rounding}", gap, 0.005)
    sides = after(better, "pass@1"), after(worse, "pass@1")
    return Claim(text, *sides, margin=PASS_RATE, needs=needs, paper=paper)


CLAIMS = [
    *(
        _beats(
            f"Uncorrected {r} sampling lowers pass@1", EXACT, variant(NONE, r), r, "It collapses"
        )
        for r in FORMATS
    ),
    *(
        _beats(
            f"With {SEVERE} sampling, {name} ends at a higher pass@1 than {other}",
            variant(name, SEVERE),
            variant(other, SEVERE),
            SEVERE,
            _PAPER.get(name, "") if other == NONE else "30% against 12%",
        )
        for name, other in (
            *((name, NONE) for name in CORRECTIONS if name != NONE),
            (CENTERING, TIS),
        )
    ),
]
STUDY = Study(
    on_testbed(presets.search(), {"steps": 60, "eval.every": 60}),
    {EXACT: _PLAIN}
    | {
        variant(name, r): {**_PLAIN, **settings, "sampler.weights": r, "sampler.kv_cache": r}
        for r in FORMATS
        for name, settings in CORRECTIONS.items()
    },
    CLAIMS,
    most_seeds=9,
)


def run(session: Session) -> None:
    seeds, places = run_study(session, STUDY), range(1 + len(FORMATS))

    def along(name: str, seed: Seed, key: str) -> list[float]:
        """Without a gap every correction is plain REINFORCE, so they share the exact runs."""
        read = after if key == "pass@1" else during
        labels = EXACT, *(variant(name, rounding) for rounding in FORMATS)
        return [float(np.mean(read(label, key)(seed))) for label in labels]

    panels = [
        Panel(
            title,
            "the sampler's format",
            [mean_curve(c, places, [along(c, seed, key) for seed in seeds]) for c in CORRECTIONS],
            {"xticks": places, "xticklabels": ["exact", *FORMATS]},
        )
        for key, title in (
            ("pass@1", "Final held-out pass@1"),
            ("sampler_kl", "KL from sampler to policy"),
        )
    ]
    session.figure("mismatch", panels)
