"""What each chart of a report shows. The page and the figures draw the same data."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from grpo_jax.records.run import Log
from grpo_jax.rollout.diagnostics import PASS_RATE_BINS
from grpo_jax.study.comparison import RATE, Comparison
from grpo_jax.study.runs import Columns, Run, number
from grpo_jax.study.statistics import mean_and_error

# What a curve can be drawn against: the column, and the axis's label.
AXES = {
    "steps": ("step", "step"),
    "rollouts": ("total_rollouts", "training rollouts"),
    "time": ("seconds", "seconds"),
}
# Okabe and Ito's colours, which stay apart under colour blindness, and two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#555555")
DASHES = ((), (4, 2), (1, 1.5), (5, 1.5, 1, 1.5))
_POINTS = 50  # training curves are averaged over windows of steps, to leave at most this many
_DIAGNOSTICS = {
    "reward": "Training reward",
    "informative_share": "Informative groups",
    "all_failed_share": "All-failed groups",
    "all_solved_share": "All-solved groups",
    "entropy": "Entropy",
    "completion_length": "Completion length",
    "pass_rate": "Training pass rate",
    "prompt_reward_std": "Spread of reward over prompts",
    "length_right": "Length of right answers",
    "length_wrong": "Length of wrong answers",
    "duplicate_share": "Duplicate rollouts",
    "answer_diversity": "Answer diversity",
    "truncated_share": "Truncated rollouts",
    "invalid_share": "Invalid terminations",
    "unscored_share": "Unscored rollouts",
    "groups_discarded": "Groups discarded",
    "judge_variance_share": "Variance due to the judge",
    "shaping": "Reward added by shaping",
    "kl": "KL to the reference",
    "clip_fraction": "Clip fraction",
    "sampler_gap": "Sampler–trainer gap",
    "turns": "Turns",
    "malformed_share": "Malformed turns",
    "error_share": "Failed episodes",
    "step_reward": "Step reward",
    "value_loss": "Value loss",
    "value_explained": "Variance explained by the critic",
    "retired_solved": "Prompts retired as solved",
    "retired_failed": "Prompts retired as unsolved",
    "grad_norm": "Gradient norm",
    "loss": "Loss",
}
_FAMILIES = {"reward": "Raw reward", "shaped": "Shaped reward", "logged": "Logged"}


@dataclasses.dataclass(frozen=True)
class Series:
    """One variant's mean over seeds, and its standard error: NaN where there is only one seed.

    Bands are one standard error wide on each side. A 95% band is 4.3 times that with three seeds
    and 12.7 times with two, and flattens the curves that it surrounds.

    Attributes:
      x: Positions on each axis of `AXES`, or on the chart's own, under the name "x".
    """

    variant: int
    x: dict[str, np.ndarray]
    mean: np.ndarray
    error: np.ndarray


@dataclasses.dataclass(frozen=True)
class Chart:
    """Attributes:
    axis: The label of its own x-axis; empty for a curve over training.
    ticks: The labels of positions 0, 1, … on its own axis.
    """

    key: str
    title: str
    series: list[Series]
    axis: str = ""
    ticks: Sequence[str] = ()


def style(variant: int) -> tuple[str, tuple[float, ...]]:
    """A variant's colour and dash pattern."""
    return COLOURS[variant % len(COLOURS)], DASHES[variant // len(COLOURS) % len(DASHES)]


def all_charts(comparison: Comparison) -> dict[str, list[Chart]]:
    """By section, leaving out those with no data."""
    held_out = {name: f"Held-out {name}" for name in comparison.headline_metrics()}
    validation = {comparison.metric: f"Validation {comparison.metric}"}
    logged = dict.fromkeys(key for run in comparison.runs for key in run.training)
    components = {
        key: f"{title}: {key.partition('/')[2]}"
        for family, title in _FAMILIES.items()
        for key in logged
        if key.startswith(f"{family}/")
    }
    sections = {
        "learning": _curves(comparison, "eval", held_out),
        "validation": _curves(comparison, "validation", validation),
        "learning_rates": [_rates(comparison)],
        "pass_at_k": [
            _against_k(comparison, "pass", "Held-out pass@k"),
            _against_k(comparison, "maj", "Held-out majority vote of k"),
        ],
        "diagnostics": _curves(comparison, "metrics", _DIAGNOSTICS | components),
        "pass_rates": [
            _by_pass_rate(comparison, "advantage_mass", "Share of the advantage mass"),
            _by_pass_rate(comparison, "pass_rate_groups", "Share of the groups"),
        ],
    }
    drawn = {name: [chart for chart in charts if chart.series] for name, charts in sections.items()}
    return {name: charts for name, charts in drawn.items() if charts}


def _series(variant: int, x: dict[str, np.ndarray], values: np.ndarray) -> list[Series]:
    """From values[seeds, points]. It is empty if they are all missing."""
    mean, error = mean_and_error(values)
    if not (kept := ~np.isnan(mean)).any():
        return []
    x = {name: positions[kept] for name, positions in x.items()}
    return [Series(variant, x, mean[kept], error[kept])]


def _curves(comparison: Comparison, log: Log, titles: dict[str, str]) -> list[Chart]:
    """Seeds are averaged at equal steps, and drawn at their mean rollouts or time."""
    charts = [Chart(key, title, []) for key, title in titles.items()]
    for index, variant in enumerate(comparison.variants):
        if not (tables := _aligned(variant.runs, log)):
            continue
        steps = np.unique(np.concatenate([table["place"] for table in tables]))
        window = -(-len(steps) // _POINTS) if log == "metrics" else 1
        x = {
            axis: mean_and_error(_windows(tables, column, steps, window))[0]
            for axis, (column, _) in AXES.items()
        }
        for chart in charts:
            values = _windows(tables, chart.key, steps, window)
            chart.series.extend(_series(index, x, values))
    return charts


def _aligned(runs: Sequence[Run], log: Log) -> list[Columns]:
    """Each run's columns, and the `place` at which each line is averaged with the other runs'.

    Under `max_rollouts`, seeds finish at different steps. Past the first of those only the last
    lines are kept, as one point, so that no part of a curve is of a few seeds alone.
    """
    ends = [run.step for run in runs if run.finished and run.config.get("max_rollouts")]
    first_end, tables = min(ends, default=np.inf), []
    for run in runs:
        table = run.columns(log)
        kept = (table["step"] < first_end) | ((table["step"] == run.step) & run.finished)
        table = table | {"place": np.minimum(table["step"], first_end)}
        if kept.any():
            tables.append({name: column[kept] for name, column in table.items()})
    return tables


def _windows(tables: list[Columns], key: str, steps: np.ndarray, window: int) -> np.ndarray:
    """[seeds, points] each run's mean over consecutive windows of the steps."""
    points = -(-len(steps) // window)
    means = np.full((len(tables), points), np.nan)
    for row, table in zip(means, tables, strict=True):
        if key in table:
            known = ~np.isnan(table[key])
            bins = np.searchsorted(steps, table["place"][known]) // window
            counts = np.bincount(bins, minlength=points)
            np.divide(np.bincount(bins, table[key][known], points), counts, row, where=counts > 0)
    return means


def _on_own_axis(variant: int, rows: Sequence[Sequence[float]]) -> list[Series]:
    if not rows:
        return []
    return _series(variant, {"x": np.arange(len(rows[0]))}, np.array(rows, float))


def _against_k(comparison: Comparison, kind: str, title: str) -> Chart:
    sizes, series = comparison.sizes(), []
    for index, variant in enumerate(comparison.variants):
        rows = [[number(run.result.get(f"{kind}@{k}")) for k in sizes] for run in variant.counted]
        series += _on_own_axis(index, rows)
    return Chart(f"{kind}@k", title, series, "k", list(map(str, sizes)))


def _rates(comparison: Comparison) -> Chart:
    metric, series = comparison.metric, []
    rates = sorted({rate.settings[RATE] for v in comparison.variants for rate in v.rates})
    for index, variant in enumerate(comparison.variants):
        scores = {r.settings[RATE]: r.scores(metric, validation=True) for r in variant.rates}
        seeds = dict.fromkeys(seed for by_seed in scores.values() for seed in by_seed)
        rows = [[scores.get(rate, {}).get(seed, np.nan) for rate in rates] for seed in seeds]
        series += _on_own_axis(index, rows)
    return Chart(RATE, f"Validation {metric}", series, "learning rate", [f"{r:g}" for r in rates])


def _by_pass_rate(comparison: Comparison, key: str, title: str) -> Chart:
    series = []
    for index, variant in enumerate(comparison.variants):
        sums = [run.by_pass_rate[key] for run in variant.runs if key in run.by_pass_rate]
        rows = [
            row / row.sum() for row in sums if row.sum() > 0 and len(row) == len(PASS_RATE_BINS)
        ]
        series += _on_own_axis(index, rows)
    return Chart(key, title, series, "pass rate of the group", PASS_RATE_BINS)
