"""MaxRL, GRPO and RLOO on mazes: pass@k against the group size and against k."""

import math

import numpy as np

from configs.figures.maxrl_maze import GROUP_SIZES, METHODS, STUDY, variant
from experiments.figures.harness import curves
from experiments.figures.harness.plots import Curve, Panel, doubling, mean_curve
from experiments.figures.harness.session import Session
from experiments.figures.harness.study import Seed, run_study
from grpo_jax.config import from_flat
from grpo_jax.study.runs import Run
from grpo_jax.tasks import maze
from grpo_jax.tasks.loading import load_task

_BLIND = "maze-blind"


def run(session: Session) -> None:
    seeds = run_study(session, STUDY)
    largest = {method: [s[variant(method, GROUP_SIZES[-1])] for s in seeds] for method in METHODS}
    ks = curves.sizes(largest["MaxRL"][0].result)
    blind = _blind_baseline(largest["MaxRL"][0], ks)

    lines = [curves.against_k(m, [run.result for run in runs]) for m, runs in largest.items()]
    start = curves.against_k("before RL", [run.evaluations[0] for run in largest["MaxRL"]])
    references = [start, Curve(_BLIND, ks, [blind[k] for k in ks], kind="reference")]
    title = f"Held-out pass@k, groups of {GROUP_SIZES[-1]}"
    panels = [_against_group_size(seeds, k, blind[k]) for k in (1, 8)]
    session.figure("maxrl_maze", [*panels, Panel(title, "k", lines + references, doubling(ks))])

    ours, *others = lines
    rows = []
    for other in others:
        target = np.asarray(other.y)[-1]
        needed = samples_to_reach(target, ks, np.asarray(ours.y))
        row = {"method": other.label, f"pass@{ks[-1]}": target}
        rows.append(row | {"MaxRL's k for that": needed, "saving": ks[-1] / needed})
    session.table("sample_saving", rows)


def samples_to_reach(target: float, ks: list[int], scores: np.ndarray) -> float:
    """The k at which a pass@k curve reaches the target, interpolated in log k; NaN if never."""
    return 2 ** float(np.interp(target, scores, np.log2(ks), right=math.nan))


def _blind_baseline(run: Run, ks: list[int]) -> dict[int, float]:
    task = load_task(from_flat(run.config).task, hold_out=True)
    return maze.blind_baseline(task.train, task.test, ks)


def _against_group_size(seeds: list[Seed], k: int, blind: float) -> Panel:
    def scores(method: str, seed: Seed) -> list[float]:
        return [seed[variant(method, size)].result[f"pass@{k}"] for size in GROUP_SIZES]

    lines = [mean_curve(m, GROUP_SIZES, [scores(m, seed) for seed in seeds]) for m in METHODS]
    lines.append(Curve(_BLIND, GROUP_SIZES, blind, kind="reference"))
    return Panel(f"Held-out pass@{k}", "group size", lines, doubling(GROUP_SIZES))
