"""`grpo-jax report`."""

import argparse

HELP = "Write the report of a run or a sweep, finished or not."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="RUN_OR_SWEEP", help="its work directory")
    parser.add_argument(
        "--axis",
        choices=("steps", "rollouts", "time"),
        help="what the figures' curves are drawn against (default: rollouts if limited, or steps)",
    )


def run(args: argparse.Namespace) -> int:
    from grpo_jax.study.report import show_report, write_report

    show_report(write_report(args.directory, axis=args.axis))
    return 0
