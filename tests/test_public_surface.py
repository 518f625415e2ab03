"""What users may rely on. After adding to it, run this file to write the list again."""

import dataclasses
import importlib
import inspect
import itertools
from pathlib import Path

import grpo_jax
from grpo_jax.cli.main import make_parser
from grpo_jax.cli.options import PRESETS
from grpo_jax.config import fields
from grpo_jax.engine.requests import Sample
from grpo_jax.models.model import Model
from grpo_jax.objective.named import INPUTS, SURROGATES
from grpo_jax.tasks.config import KINDS
from grpo_jax.tasks.rewards import BUILT_IN
from grpo_jax.training.method_config import (
    ESTIMATOR_INPUTS,
    ESTIMATORS,
    LOSS_INPUTS,
    MASK_INPUTS,
    AdvantageConfig,
    TrainerLossConfig,
)

LIST = Path(__file__).parent / "data" / "public_surface.txt"
MODULES = ("objective", "objective.theory", "pmapped", "presets", "recipes", "tasks")
INTERNAL = {"vacant", "take_counts", "steady"}  # of `Engine`, for the trainer's own use


def called(member):
    """The arguments of a method of ours. Those of a protocol are the user's to name."""
    return shape_of(member) if inspect.isfunction(member) and member.__name__ != "step" else ""


def shape_of(value):
    """A callable's arguments with their defaults, then a class's own methods and properties."""
    if not callable(value):
        return ""
    own = vars(value) if inspect.isclass(value) else {}
    members = [n for n, m in own.items() if isinstance(m, property) or inspect.isfunction(m)]
    members = [name for name in members if name[0] != "_" and name not in INTERNAL]
    members = "".join(f" .{name}{called(own[name])}" for name in members)
    if getattr(value, "_is_protocol", False):
        return members

    def plain(p):
        default = ... if dataclasses.is_dataclass(p.default) else p.default
        return p.replace(annotation=p.empty, default=default)

    given = inspect.signature(value).parameters
    arguments = inspect.Signature([plain(p) for name, p in given.items() if name not in INTERNAL])
    return str(arguments).replace("Ellipsis", "...") + members


def with_choices(name, choices):
    return f"{name}={'|'.join(map(str, choices))}" if choices else name


def surface():
    for module in (grpo_jax, *(importlib.import_module(f"grpo_jax.{m}") for m in MODULES)):
        for name in module.__all__:
            value = getattr(module, name)
            shared = module is grpo_jax and name in grpo_jax.objective.__all__
            bare = shared or value is grpo_jax.UsageError
            yield f"{module.__name__}.{name}{'' if bare else shape_of(value)}"
    yield "load_model gives:" + "".join(
        f" .{n}{called(vars(Model)[n])}" for n in ("encode", "decode")
    )
    yield f"Engine.run gives: {' '.join(Sample._fields)}"
    inputs = {"estimator": ESTIMATOR_INPUTS, "surrogate": INPUTS, "loss function": LOSS_INPUTS}
    inputs["mask"] = MASK_INPUTS
    yield from (f"{kind} inputs: {' '.join(names)}" for kind, names in inputs.items())
    for name in ESTIMATORS:
        if own := AdvantageConfig(estimator=name).function.options:
            yield f"{name} options: {own}"
    for name in SURROGATES:  # those of the masks are in their signatures
        if own := TrainerLossConfig(surrogate=name).functions[0].options:
            yield f"{name} options: {own}"
    *options, commands = make_parser()._actions
    for name, actions in [("", options), *((n, p._actions) for n, p in commands.choices.items())]:
        words = [with_choices((a.option_strings or [a.metavar])[-1], a.choices) for a in actions]
        yield " ".join(filter(None, ["grpo-jax", name, *words]))
    for section, keys in itertools.groupby(fields().items(), lambda kv: kv[0].rpartition(".")[0]):
        words = [with_choices(field.name, field.metadata.get("choices")) for _, field in keys]
        yield f"config.{section}".rstrip(".") + ": " + " ".join(words)
    for kind, names in {"presets": PRESETS, "tasks": KINDS, "rewards": BUILT_IN}.items():
        yield f"{kind}: {' '.join(names)}"


def test_the_public_surface_is_as_listed():
    assert list(surface()) == LIST.read_text(encoding="utf-8").splitlines()


def test_public_modules_load_on_first_use():
    assert {name.partition(".")[0] for name in MODULES} <= set(dir(grpo_jax))


if __name__ == "__main__":
    LIST.write_text("".join(f"{line}\n" for line in surface()), encoding="utf-8")
