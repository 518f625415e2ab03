"""Keeps verdicts and figures in docs/claims/, and writes the manual's tables from them."""

import collections
import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from experiments.figures import NAMES, script
from experiments.figures.harness.claims import Claim
from experiments.figures.harness.session import VERDICTS, Row
from grpo_jax.records import files

DOCS = Path(__file__).parents[3] / "docs"
_NOT_RUN = "not run"


def publish(directory: Path, docs: Path = DOCS) -> None:
    """Copies an experiment's verdicts and its figure, if it has them."""
    name = directory.name
    for source in (directory / VERDICTS, directory / f"{name}.png"):
        if source.exists():
            (docs / "claims").mkdir(exist_ok=True)
            files.write_whole(docs / "claims" / f"{name}{source.suffix}", source.read_bytes())


def write_pages(docs: Path = DOCS) -> None:
    for path, text in pages(docs).items():
        files.write_whole(path, text)


def pages(docs: Path = DOCS) -> dict[Path, str]:
    """Each page as it should be: what lies between `<!-- NAME -->` and `<!-- end -->` is made."""
    stored = {name: files.read_document(docs / "claims" / f"{name}.json") or {} for name in NAMES}
    tested = {name: found for name, found in stored.items() if hasattr(script(name), "CLAIMS")}
    made = {
        "verdicts": _verdicts(tested),
        "experiments": "\n\n".join(_section(*item) for item in tested.items()),
        "comparisons": _comparisons(stored["methods"]),
    }
    marked = re.compile(rf"<!-- ({'|'.join(made)}) -->\n.*?<!-- end -->", re.DOTALL)
    return {
        path: marked.sub(
            lambda found: f"<!-- {found[1]} -->\n\n{made[found[1]]}\n\n<!-- end -->",
            path.read_text(encoding="utf-8"),
        )
        for path in (docs / "reproductions.md", docs / "methods.md")
    }


def _results(name: str, stored: dict[str, Any]) -> list[tuple[Claim, Row | None]]:
    """A verdict counts only for the claim as it was then: with the same words and bounds."""
    rows = {(r["claim"], r["above"], r["margin"]): r for r in stored.get("verdicts", ())}
    return [(c, rows.get((c.text, c.above, c.margin))) for c in script(name).CLAIMS]


def _verdicts(tested: dict[str, dict[str, Any]]) -> str:
    lines, counts = [], collections.Counter[str]()
    for name, stored in tested.items():
        for index, (claim, row) in enumerate(_results(name, stored)):
            counts[row["verdict"] if row else _NOT_RUN] += 1
            ours = ["", "", _NOT_RUN]
            if row:
                sides = f"{_number(row['left'])}, {_number(row['right'])}"
                ours = [sides, _interval(row), _verdict(row, stored.get("unit", "seeds"))]
            lines.append([f"[`{name}`](#{name})" * (not index), claim.text, claim.paper, *ours])
    tally = ", ".join(f"{verdict} {count}" for verdict, count in counts.most_common())
    columns = "Experiment", "Claim", "In the paper", "Here", "Difference, 95% interval", "Verdict"
    return f"There are {counts.total()} claims. By verdict: {tally}.\n\n{_table(columns, lines)}"


def _section(name: str, stored: dict[str, Any]) -> str:
    results = _results(name, stored)
    parts = [f"### `{name}`", _paragraph(script(name).ABOUT)]
    if rows := [row for _, row in results if row]:
        question = str(script(name).__doc__).splitlines()[0]
        size = f"It used {rows[0]['units']} {stored.get('unit', 'seeds')}."
        parts += [f"![{question}](claims/{name}.png)"]
        parts += [_paragraph(size + _rates(stored.get("rates", {})))]
    else:
        parts.append("It has not been run yet.")
    mechanisms = {
        needs.text: [needs.text, f"{needs.least:g}", _number(row["mechanism"]) if row else ""]
        for claim, row in results
        if (needs := claim.needs)
    }
    if mechanisms:
        parts.append(_table(("Mechanism", "Needs at least", "Measured"), mechanisms.values()))
    return "\n\n".join(parts)


def _rates(rates: dict[str, float]) -> str:
    if len(distinct := set(rates.values())) <= 1:
        return "".join(f" The learning rate was {rate:g}." for rate in distinct)
    each = "; ".join(f"{label}: {rate:g}" for label, rate in rates.items())
    return f" The learning rates were {each}."


def _comparisons(stored: dict[str, Any]) -> str:
    if not stored:
        return "These sweeps have not been run yet."
    columns = "Sweep", "Variant", "Metric", "Before", "After", "Seeds", "Difference", "Verdict"
    lines = [
        [
            f"`{row['sweep']}`",
            row["variant"],
            row["metric"],
            *(_number(row[key]) for key in ("before", "after")),
            str(row["units"]),
            _interval(row),
            _verdict(row, "seeds"),
        ]
        for row in stored["verdicts"]
    ]
    return _table(columns, lines)


def _verdict(row: Row, unit: str) -> str:
    verdict, needed = row["verdict"], row["needed"]
    if verdict == "equivalent":
        return f"**equivalent** within ±{row['margin']:g}"
    if not needed:
        return verdict if verdict in ("baseline", "untested") else f"**{verdict}**"
    if needed == "a margin":  # the difference is too close to its bound for any number to do
        return f"inconclusive: needs over 1,000 {unit}"
    return f"inconclusive: needs {f'about {needed} {unit}' if isinstance(needed, int) else needed}"


def _interval(row: Row) -> str:
    if row["low"] is None:
        return ""
    return "{} [{}, {}]".format(*(_number(row[key], "+") for key in ("difference", "low", "high")))


def _number(value: float | None, sign: str = "") -> str:
    if value is None:
        return "none"
    digits = 1 if abs(value) >= 10 else 3 if abs(value) >= 0.01 else 4
    return f"{value:{sign}.{digits}f}".replace("-", "−")


def _paragraph(text: str) -> str:
    return textwrap.fill(" ".join(text.split()), 110, break_on_hyphens=False)


def _table(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (columns, *lines))
    return "\n".join([head, "|---" * len(columns) + "|", *body])
