"""A length penalty's trade between accuracy and tokens.

What do shorter answers cost, where the tokens do the work? (arXiv:2502.04463)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import PASS_RATE, TOKENS, Claim, Mechanism
from experiments.figures.harness.measures import after, during
from experiments.figures.harness.plots import Panel, mean_curve
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, on_testbed, run_study
from grpo_jax import presets

ABOUT = """Arora and Zanette (arXiv:2502.04463) trade tokens for accuracy with one weight on a
length penalty. Here `chain` trains for 100 steps with `shaping.length_output`, which is prime-rl's
form of the penalty and not the paper's. Its weight there is 0.25. A right answer in `chain` has few
tokens to spare, since the model must guess after each step that it leaves out."""
NONE, USUAL, STRONG = "no penalty", "weight 0.25", "weight 1"


def _charged(variant: str) -> Mechanism:
    shaping = during(variant, "shaping")
    return Mechanism(f"Reward lost to the penalty, {variant}", lambda seed: -shaping(seed), 0.01)


CLAIMS = [
    claim
    for weaker, stronger in ((NONE, USUAL), (USUAL, STRONG))
    for claim in (
        Claim(
            f"Answers are longer with {weaker} than with {stronger}",
            after(weaker, "completion_length"),
            after(stronger, "completion_length"),
            margin=TOKENS,
            needs=_charged(stronger),
            paper="Up to half of the tokens are saved",
        ),
        Claim(
            f"pass@1 is higher with {weaker} than with {stronger}",
            after(weaker, "pass@1"),
            after(stronger, "pass@1"),
            margin=PASS_RATE,
            needs=_charged(stronger),
            paper="Under 5% of the accuracy is lost",
        ),
    )
]
STUDY = Study(
    on_testbed(presets.chain(), {"eval.every": 25, "eval.metric": "pass@1,completion_length"}),
    {
        label: {"shaping.length_output": w}
        for label, w in ((NONE, 0.0), (USUAL, 0.25), (STRONG, 1.0))
    },
    CLAIMS,
)


def run(session: Session) -> None:
    seeds, points = run_study(session, STUDY), []
    for label in STUDY.variants:
        results = [seed[label].result for seed in seeds]
        length = sum(result["completion_length"] for result in results) / len(results)
        points.append(mean_curve(label, [length], [[r["pass@1"]] for r in results], kind="points"))
    panels = [curves.held_out(seeds, metric) for metric in ("pass@1", "completion_length")]
    whole = {"xlim": (0, STUDY.config.rollout.max_new_tokens), "ylim": (0, 1)}
    session.figure("length_penalty", [*panels, Panel("Final pass@1", "tokens", points, whole)])
