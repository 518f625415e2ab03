"""`grpo-jax train`."""

import argparse

from grpo_jax import runtime, terminal
from grpo_jax.cli import options

HELP = "Train one run, or resume it."


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--workdir", help="the run directory (default: runs/CONFIG)")


def run(args: argparse.Namespace) -> int:
    runtime.tune_process()
    from grpo_jax.records.run import RunDirectory
    from grpo_jax.training.run import train

    config, _ = options.load_config(args.config)
    directory = RunDirectory(args.workdir or options.default_workdir(args.config))
    summary = train(config, directory.path, overrides=args.overrides)
    lines = directory.read("eval")
    if lines:
        names = list(dict.fromkeys(["pass@1", f"pass@{lines[-1]['samples']}", "completion_length"]))
        shown = {lines[0]["step"], summary["selected_step"], lines[-1]["step"]}
        print(f"{'step':>8}", *(f"{name:>18}" for name in names))
        for line in (line for line in lines if line["step"] in shown):
            print(f"{line['step']:>8}", *(f"{line[name]:>18.3f}" for name in names))
    spent = f"{summary['step']} steps and {summary['rollouts']:,} rollouts"
    print(terminal.inert(f"Finished {spent}. For curves: grpo-jax report {directory.path}"))
    return 0
