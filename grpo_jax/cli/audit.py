"""`grpo-jax audit`."""

import argparse
import dataclasses
import sys
from typing import TYPE_CHECKING

from grpo_jax import terminal
from grpo_jax.errors import UsageError

if TYPE_CHECKING:
    from grpo_jax.records.run import RunDirectory

HELP = "Show the groups that a run sampled, or verify the run against them."
_MOST_PROBLEMS = 30  # shown in the terminal; --json lists them all


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="RUN", help="its work directory")
    parser.add_argument("--step", type=int, metavar="N", help="only this step (default: all)")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each group")
    parser.add_argument(
        "--verify",
        action="store_true",
        help="recompute rewards, advantages, statistics and budgets; status 1 on any mismatch",
    )


def run(args: argparse.Namespace) -> int:
    from grpo_jax.records.run import RunDirectory

    action = _verify if args.verify else _show
    problems = action(RunDirectory(args.directory), args.step, args.json)
    for problem in problems[:_MOST_PROBLEMS]:
        terminal.say(problem)
    if len(problems) > _MOST_PROBLEMS:
        terminal.say(f"and {len(problems) - _MOST_PROBLEMS} more problems")
    return int(bool(problems))


def _show(directory: "RunDirectory", step: int | None, as_json: bool) -> list[str]:
    from grpo_jax.records import audit, files
    from grpo_jax.study.audit_text import describe_group, describe_run, group_records

    document, recorded = directory.require_config(), audit.recorded_steps(directory.audit)
    if step is not None and step not in recorded:
        held = f"its last step is {recorded[-1]}" if recorded else "it is empty"
        raise UsageError(f"--step {step} is not in the record of {directory.path}: {held}")
    problems: list[str] = []
    if not as_json:
        try:
            summary = directory.read_summary()
        except UsageError as error:
            summary, problems = {}, [str(error)]
        _print(describe_run(document, summary))
    steps = None if step is None else [step]
    for number, stored in audit.read_records(directory.audit, steps=steps, problems=problems):
        for record in group_records(document, number, stored):
            _print(files.to_json(record) if as_json else f"\n{describe_group(record)}")
    return problems


def _verify(directory: "RunDirectory", step: int | None, as_json: bool) -> list[str]:
    from grpo_jax.records import files
    from grpo_jax.study.audit import verify

    result = verify(directory, step)
    if as_json:
        _print(files.to_json({"verified": not result.problems} | dataclasses.asdict(result)))
    else:
        verdict = "NOT verified" if result.problems else "verified"
        verdict += " in part" if result.unchecked and not result.problems else ""
        counts = f"{result.steps:,} steps, {result.groups:,} groups, {result.rollouts:,} rollouts"
        _print(f"{verdict}: {counts}" + ("" if result.finished else " of an unfinished run"))
        for what in result.unchecked:
            _print(terminal.inert(f"not checked: {what}"))
    return result.problems


def _print(text: str) -> None:
    """Spells out what the output's encoding cannot hold."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
