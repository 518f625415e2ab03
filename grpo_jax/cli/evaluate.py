"""`grpo-jax eval`."""

import argparse

from grpo_jax import runtime, terminal
from grpo_jax.cli import options

HELP = "Score a run's checkpoint on its evaluation prompts, or on others. The run is not changed."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("--step", type=int, help="the checkpoint (default: the selected one)")
    parser.add_argument("--json", action="store_true", help="print a line as in eval.jsonl")
    options.accept_overrides(parser)
    parser.epilog = (
        "--config.KEY=VALUE changes what is scored and how, as in --config.task.eval_file=hard.csv "
        "or --config.eval.samples=32."
    )


def run(args: argparse.Namespace) -> int:
    runtime.tune_process()
    from grpo_jax.records.files import to_json
    from grpo_jax.training.trained import evaluate

    line = evaluate(args.run, step=args.step, overrides=args.overrides)
    if args.json:
        print(to_json(line))
        return 0
    samples = line["samples"]
    names = [name for name in line if name.startswith("pass@")] + [f"maj@{samples}"]
    rows = {"all": line} | line["slices"]
    width = max(map(len, rows))
    print(f"Step {line['step']}, {samples} samples of each prompt")
    print(" " * width, f"{'prompts':>8}", *(f"{name:>9}" for name in names))
    for label, row in rows.items():
        cells = " ".join(f"{row[name]:>9.3f}" for name in names)
        print(terminal.inert(f"{label:<{width}} {row['count']:>8} {cells}"))
    return 0
