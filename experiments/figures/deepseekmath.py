"""DeepSeekMath: GRPO against rejection fine-tuning, process supervision, and maj@k."""

from configs.figures.deepseekmath import OUTCOME, STUDY
from experiments.figures.harness import curves
from experiments.figures.harness.plots import Panel, doubling
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import run_study


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    start = [seed[OUTCOME].evaluations[0] for seed in seeds]
    end = [seed[OUTCOME].result for seed in seeds]
    panels = [curves.held_out(seeds, "pass@1")]
    for kind in ("maj", "pass"):
        lines = [curves.against_k("before RL", start, kind), curves.against_k(OUTCOME, end, kind)]
        panels.append(Panel(f"Held-out {kind}@k", "k", lines, doubling(curves.sizes(end[0]))))
    session.figure("deepseekmath", panels)
