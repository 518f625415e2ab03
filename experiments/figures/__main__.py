"""Draws the papers' figures, training whatever the work directory does not hold yet."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from experiments.figures import NAMES
from grpo_jax import UsageError, runtime, terminal
from grpo_jax.cli import options


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.figures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="or `all`; none lists them")
    parser.add_argument("--workdir", type=Path, help="default: runs/figures, or runs/figures-smoke")
    parser.add_argument("--smoke", action="store_true", help="a size that only checks the code")
    options.accept_overrides(parser)
    words, overrides = options.split_overrides(argv)
    args = parser.parse_args(words)
    if unknown := [name for name in args.names if name not in (*NAMES, "all")]:
        parser.error(f"{unknown[0]} is not one of all, {', '.join(NAMES)}")
    if not args.names:
        for name in NAMES:
            print(f"{name:<22}{str(_script(name).__doc__).splitlines()[0]}")
        return 0

    from experiments.figures.harness.session import Session

    root = args.workdir or Path("runs/figures-smoke" if args.smoke else "runs/figures")
    try:
        for name in NAMES if "all" in args.names else args.names:
            _script(name).run(Session(root.absolute() / name, args.smoke, overrides))
    except UsageError as error:
        terminal.say(f"error: {error}")
        return 2
    except KeyboardInterrupt as interrupt:
        terminal.say("stopped; the same command resumes it")
        return 128 + getattr(interrupt, "number", signal.SIGINT)
    return 0


def _script(name: str) -> ModuleType:
    return importlib.import_module(f"experiments.figures.{name}")


if __name__ == "__main__":
    runtime.tune_process()
    sys.exit(main(sys.argv[1:]))
