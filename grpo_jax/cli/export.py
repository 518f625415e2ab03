"""`grpo-jax export`."""

import argparse

from grpo_jax import terminal

HELP = "Write a run's model as a Hugging Face folder, with any LoRA adapters merged."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run directory")
    parser.add_argument("--to", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--step", type=int, help="the checkpoint (default: the selected one)")


def run(args: argparse.Namespace) -> int:
    from grpo_jax.training.trained import export

    step = export(args.run, args.to, step=args.step)
    print(terminal.inert(f"Wrote the model of step {step} to {args.to}"))
    return 0
