"""A sweep as plain tables: for `results.csv`, and for notebooks."""

import math
import os
from typing import TYPE_CHECKING, Any

from grpo_jax.errors import UsageError
from grpo_jax.records.run import LOGS, Log
from grpo_jax.study.runs import BUDGETS, Run, number, read_runs

if TYPE_CHECKING:
    import pyarrow

_FROM_TRAINING = ("reward", "informative_share", "completion_length", "entropy", "kl", "loss")


def load_sweep(directory: str | os.PathLike[str], log: Log | None = None) -> "pyarrow.Table":
    """Loads a sweep or a run, finished or not. Damaged records are named on standard error.

    Args:
      directory: Its work directory.
      log: "metrics", "eval" or "validation" gives curves: a row for each run and logged step.
        By default there is a row for each run, as in `results.csv`.

    Returns:
      A table that starts with the varied keys and `seed`. `.to_pandas()` makes it a data frame.
    """
    import pyarrow  # the report does without it

    from grpo_jax import terminal

    if log is not None and log not in LOGS:
        raise UsageError(f"log must be one of {', '.join(LOGS)}, got {log!r}")
    runs, _ = read_runs(directory)
    for problem in (problem for run in runs for problem in run.problems):
        terminal.say(f"warning: {problem}")
    if log is None:
        return pyarrow.Table.from_pylist(result_rows(runs))
    keys, parts = pyarrow.Table.from_pylist([_key(run) | {"run": run.name} for run in runs]), []
    for index, run in enumerate(runs):
        columns = run.columns(log)
        part = keys.take(pyarrow.array([index] * len(columns["step"]), "int64"))
        for name, values in (columns | {"step": columns["step"].astype(int)}).items():
            part = part.append_column(name, pyarrow.array(values, from_pandas=True))
        parts.append(part)
    return pyarrow.concat_tables(parts, promote_options="default")


def result_rows(runs: list[Run]) -> list[dict[str, Any]]:
    """A row for each run, all with the same keys. Only a finished run has final metrics."""
    rows = [_key(run) | {"status": run.status} | _final(run) for run in runs]
    names = dict.fromkeys(name for row in rows for name in row)
    return [
        {name: row.get(name) for name in names} | {"run": run.name, "error": run.error}
        for run, row in zip(runs, rows, strict=True)
    ]


def _key(run: Run) -> dict[str, Any]:
    return run.settings | {"seed": run.seed}


def _final(run: Run) -> dict[str, Any]:
    if not run.finished:
        return {}
    scores = {k: number(v) for k, v in run.result.items() if "@" in k or k in _FROM_TRAINING}
    metric = run.config.get("eval.metric", "pass@1")
    scores[f"validation/{metric}"] = number(run.validation.get(metric))
    scores |= {
        f"train/{k}": float(run.training[k][-1]) for k in _FROM_TRAINING if k in run.training
    }
    budget = run.budget()
    scores |= {name: budget[name] for name in ("seconds", "state_MB")}
    counts = {name: number(run.summary.get(name)) for name in ("step", "selected_step", *BUDGETS)}
    return {name: value for name, value in scores.items() if not math.isnan(value)} | {
        name: int(value) for name, value in counts.items() if not math.isnan(value)
    }
