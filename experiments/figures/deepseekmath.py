"""DeepSeekMath: GRPO against rejection fine-tuning, process supervision, and maj@k.

What do GRPO's negative advantages and step rewards add? (arXiv:2402.03300, Figs. 5 and 7)
"""

from experiments.figures.harness import curves
from experiments.figures.harness.claims import Claim
from experiments.figures.harness.measures import after, before
from experiments.figures.harness.plots import Panel, doubling
from experiments.figures.harness.search import Protocol
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Study, maze_config, run_study

RFT, OUTCOME, PROCESS = "online RFT", "GRPO, outcome", "GRPO, process"

STUDY = Study(
    maze_config({"steps": 90, "eval.every": 45, "eval.samples": 32, "eval.temperature": 0.7}),
    variants={
        RFT: {"recipe": "rft"},
        OUTCOME: {"recipe": "grpo"},
        PROCESS: {"recipe": "grpo", "process.rewards": "maze", "rollout.step_tokens": 1},
    },
    protocol=Protocol(rates=(3e-5, 1e-4, 3e-4, 1e-3)),
    claims=[
        Claim(
            "GRPO ends at a higher pass@1 than online rejection fine-tuning",
            after(OUTCOME, "pass@1"),
            after(RFT, "pass@1"),
        ),
        Claim(
            "Process supervision ends at a higher pass@1 than outcome supervision",
            after(PROCESS, "pass@1"),
            after(OUTCOME, "pass@1"),
        ),
        Claim("GRPO raises maj@32", after(OUTCOME, "maj@32"), before(OUTCOME, "maj@32")),
        Claim(
            "GRPO raises pass@32 by less than 0.02",
            before(OUTCOME, "pass@32"),
            after(OUTCOME, "pass@32"),
            margin=-0.02,
        ),
    ],
)


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    start = [seed[OUTCOME].evaluations[0] for seed in seeds]
    end = [seed[OUTCOME].result for seed in seeds]
    panels = [curves.held_out(seeds, "pass@1")]
    for kind in ("maj", "pass"):
        lines = [curves.against_k("before RL", start, kind), curves.against_k(OUTCOME, end, kind)]
        panels.append(Panel(f"Held-out {kind}@k", "k", lines, doubling(curves.sizes(end[0]))))
    session.figure("deepseekmath", panels)
