"""Which runs a sweep has."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from grpo_jax import recipes, terminal
from grpo_jax.config import changed, check_options, idle, resolve, to_dict, typed
from grpo_jax.errors import UsageError
from grpo_jax.records.files import FORMAT_VERSION
from grpo_jax.settings import flatten
from grpo_jax.training.coherence import reads
from grpo_jax.training.config import RunConfig

Point = dict[str, Any]
MOST_RUNS = 10_000
_READING = ("eval.metric", "eval.margin")  # a sweep may declare these without varying them


class Run(NamedTuple):
    """A run's checked settings, and the keys that its sweep varies, the seed aside."""

    config: RunConfig
    keys: tuple[str, ...]
    label: str | None = None

    def values(self, keys: Sequence[str]) -> Point:
        flat = flatten(to_dict(self.config))
        return {key: flat.get(key) for key in keys}


def design(
    config: ConfigDict,
    points: Sequence[Point] | None,
    flags: Mapping[str, Any],
    axes: Mapping[str, Sequence[Any]],
    seeds: int | None,
    *,
    one_at_a_time: bool = False,
    format_version: int = FORMAT_VERSION,
) -> list[Run]:
    """Crosses a config's own sweep with more axes, and checks every run before any starts.

    A flag or an axis replaces the same key in `points`. The first run is the baseline. An option
    goes to the runs whose functions have it, and runs that would be the same are trained once.
    """
    flags = typed(flags)
    axes = {key: [typed({key: value})[key] for value in values] for key, values in axes.items()}
    if seeds is not None and "seed" in axes:
        raise UsageError("give --seeds or --vary seed=, not both")
    seed_axis = range(seeds) if seeds is not None else axes.pop("seed", None)
    replaced = {*axes, *([] if seed_axis is None else ["seed"])}
    for key in replaced & set(flags):
        raise UsageError(f"{key} is both varied and fixed by --config.{key}")
    own = _own_points(points or [{}], {*replaced, *flags})
    if format_version == 1:
        own = [_with_one_metric(point) for point in own]
    _warn_of_overridden_recipes(axes.get("recipe", ()), own)
    changes = [[{key: value} for value in values] for key, values in axes.items()]
    if one_at_a_time:
        changes = [[{}, *itertools.chain(*changes)]]
    if seed_axis is not None:
        changes.append([{"seed": seed} for seed in seed_axis[: MOST_RUNS + 1]])
    unique = {repr(point): point for point in own}.values()
    grid = list(itertools.islice(itertools.product(unique, *changes), MOST_RUNS + 1))
    if len(grid) > MOST_RUNS:
        raise UsageError(f"the sweep has more than {MOST_RUNS:,} runs")
    merged = [{k: v for part in parts for k, v in part.items()} for parts in grid]
    labels = [point.pop("label", None) for point in merged]
    keys = tuple(
        key
        for key in dict.fromkeys(key for point in merged for key in point)
        if key != "seed" and (key not in _READING or _varies(merged, key))
    )
    how: dict[str, Any] = {"format_version": format_version}
    configs = [resolve(config, flags | point, spare_options=True, **how) for point in merged]
    check_options(configs, dict.fromkeys([*changed(config, flags), *keys]))
    return _distinct(configs, labels, keys)


def _own_points(points: Sequence[Point], replaced: set[str]) -> list[Point]:
    """A config's points without the replaced keys, and without labels that named those."""
    values = [typed({k: v for k, v in point.items() if k != "label"}) for point in points]
    named = replaced - {"seed", "optimizer.learning_rate"}
    true = not any(_varies(values, key) for key in named)
    own, given = [], dict[str, str | None]()
    for point, settings in zip(points, values, strict=True):
        label = point.get("label")
        if label is not None and not (isinstance(label, str) and label.strip()):
            raise UsageError(f"a run's label must be some text, got {label!r}")
        variant = repr(sorted((settings | {"seed": 0}).items()))
        if given.setdefault(variant, label) != label:
            raise UsageError(f"one variant has two labels: {given[variant]!r} and {label!r}")
        kept = {key: value for key, value in settings.items() if key not in replaced}
        own.append(kept | {"label": label} if label and true else kept)
    return own


def _warn_of_overridden_recipes(names: Sequence[str], points: Sequence[Point]) -> None:
    """A variant would bear a recipe's name, and not be that method."""
    for name in names:
        for key, value in recipes.settings(name).items():
            if any(point.get(key, value) != value for point in points):
                terminal.say_once(
                    f"warning: the config's own sweep sets {key}, which replaces recipe={name}'s "
                    f"{value!r} in some runs. To compare the recipes as they are, use a config "
                    "whose sweep does not set it"
                )


def _with_one_metric(point: Point) -> Point:
    """As a sweep of format 1 declared it, so that a preset that now declares more resumes one."""
    first = {"eval.metric": point["eval.metric"].split(",")[0]} if "eval.metric" in point else {}
    return {key: value for key, value in point.items() if key != "eval.margin"} | first


def _varies(points: Sequence[Point], key: str) -> bool:
    return any(point.get(key) != points[0].get(key) for point in points)


def _distinct(
    configs: Sequence[RunConfig], labels: Sequence[str | None], keys: tuple[str, ...]
) -> list[Run]:
    """Runs that would be the same become one, which has a label only if they agree on it."""
    distinct: dict[str, Run] = {}
    for config, label in zip(configs, labels, strict=True):
        same = repr(_as_read(config))
        if distinct.setdefault(same, Run(config, keys, label)).label != label:
            distinct[same] = distinct[same]._replace(label=None)
    return list(distinct.values())


def _as_read(run: RunConfig) -> Point:
    """A run's settings, without those that its estimator or its own functions do not name."""
    values = flatten(to_dict(run))
    for name in ("advantage", "loss", "optimizer"):
        section = getattr(run, name)
        if name == "advantage" or not section.functions[0].built_in:
            for setting in section.OFFERED:
                if not reads(run, name, setting):
                    del values[f"{name}.{setting}"]
    return values


def ineffective(runs: Sequence[Run], fixed: Sequence[str] = ()) -> list[str]:
    """Names the varied keys, and those in `fixed`, that change nothing in any run."""
    keys = runs[0].keys
    values = [run.values(keys) for run in runs]
    varied = [key for key in keys if any(v[key] != values[0][key] for v in values)]
    return idle([run.config for run in runs], dict.fromkeys([*varied, *fixed]))
