"""Which runs a sweep has, and whether its settings can make any difference."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from grpo_jax.config import resolve, to_dict, typed
from grpo_jax.errors import UsageError
from grpo_jax.settings import flatten
from grpo_jax.training.config import RunConfig

Point = dict[str, Any]
MOST_RUNS = 10_000


class Run(NamedTuple):
    """A run's checked settings, and the keys that its sweep varies, the seed aside."""

    config: RunConfig
    keys: tuple[str, ...]

    def values(self, keys: Sequence[str]) -> Point:
        flat = flatten(to_dict(self.config))
        return {key: flat[key] for key in keys}


def design(
    config: ConfigDict,
    points: Sequence[Point] | None,
    flags: Mapping[str, Any],
    axes: Mapping[str, Sequence[Any]],
    seeds: int | None,
    *,
    one_at_a_time: bool = False,
) -> list[Run]:
    """Crosses a config's own sweep with more axes, and checks every run before any starts.

    A flag or an axis replaces the same key in `points`. The first run is the baseline.
    """
    flags = typed(flags)
    axes = {key: [typed({key: value})[key] for value in values] for key, values in axes.items()}
    if seeds is not None and "seed" in axes:
        raise UsageError("give --seeds or --vary seed=, not both")
    seed_axis = range(seeds) if seeds is not None else axes.pop("seed", None)
    replaced = {*axes, *([] if seed_axis is None else ["seed"])}
    for key in replaced & set(flags):
        raise UsageError(f"{key} is both varied and fixed by --config.{key}")
    own = [
        {key: value for key, value in typed(point).items() if key not in {*replaced, *flags}}
        for point in points or [{}]
    ]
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
    keys = tuple(dict.fromkeys(key for point in merged for key in point if key != "seed"))
    configs = (resolve(config, flags | point) for point in merged)
    return [Run(config, keys) for config in {repr(c): c for c in configs}.values()]


def _reused(c: RunConfig) -> bool:
    stale = c.rollout.staleness > 0 and c.update.old_policy == "sampler"
    return stale or c.update.minibatches * c.update.epochs > 1


def _surrogate(*names: str) -> tuple[Callable[[RunConfig], bool], str]:
    return lambda c: c.loss.surrogate in names, f"unless loss.surrogate is {' or '.join(names)}"


_RATIO_KEYS = (
    "loss.clip_low loss.clip_high loss.dual_clip loss.weight_min loss.weight_max loss.tau_pos "
    "loss.tau_neg loss.shift_low loss.shift_high loss.drift_coef loss.ratio_level loss.surrogate"
)
# Keys, what a run needs for them to matter, and that condition in words.
_NEEDS: list[tuple[str, Callable[[RunConfig], object], str]] = [
    (
        _RATIO_KEYS,
        _reused,
        "with one update per batch, where the ratio is always 1; "
        "raise update.minibatches or update.epochs",
    ),
    ("loss.clip_low loss.clip_high", *_surrogate("clip", "gmpo")),
    ("loss.dual_clip", *_surrogate("clip")),
    ("loss.weight_min", *_surrogate("cispo")),
    ("loss.weight_max", *_surrogate("cispo", "dppo_detached")),
    ("loss.tau_pos loss.tau_neg", *_surrogate("sapo")),
    ("loss.shift_low loss.shift_high", *_surrogate("dppo", "dppo_detached")),
    (
        "loss.kl_estimator loss.kl_cap loss.kl_times_ratio",
        lambda c: c.loss.kl_coef,
        "while loss.kl_coef is 0",
    ),
    (
        "loss.length_constant",
        lambda c: c.loss.aggregation == "constant",
        "unless loss.aggregation is constant",
    ),
    (
        "loss.sampler_min loss.sampler_max",
        lambda c: c.loss.sampler_correction != "none",
        "while loss.sampler_correction is none",
    ),
    ("loss.aggregation", lambda c: not c.rollout.ignore_stop, "when all lengths are equal"),
    (
        "advantage.ddof advantage.eps",
        lambda c: (
            c.advantage.normalization != "none"
            or c.advantage.estimator == "gdpo"
            or bool(c.process.rewards)
        ),
        "while advantage.normalization is none",
    ),
    (
        "rollout.max_rounds",
        lambda c: c.rollout.flat_groups in ("resample", "extend"),
        "unless rollout.flat_groups is resample or extend",
    ),
    ("rollout.flat_on", lambda c: c.rollout.flat_groups != "keep", "while flat groups are kept"),
    ("update.old_policy", lambda c: c.rollout.staleness, "while rollout.staleness is 0"),
    ("reference.refresh_every", lambda c: c.uses_reference, "without a KL term"),
    ("critic.learning_rate critic.value_clip", lambda c: c.uses_critic, "without a critic"),
    (
        "critic.value_clip",
        lambda c: c.update.minibatches * c.update.epochs > 1,
        "with one update per batch",
    ),
    ("curriculum.revisit", lambda c: c.curriculum.active, "without a curriculum"),
    ("tree.branches tree.fork_every", lambda c: c.tree.depth, "while tree.depth is 0"),
    ("process.weight", lambda c: c.process.rewards, "without process.rewards"),
    (
        "rollout.step_delimiter rollout.step_tokens",
        lambda c: c.tree.depth or c.process.rewards,
        "without tree.depth or process.rewards",
    ),
    (
        "episode.max_turns episode.turn_tokens episode.observation_tokens shaping.malformed",
        lambda c: c.task.multi_turn,
        "without task.environment or task.tools",
    ),
    ("optimizer.momentum", lambda c: c.optimizer.name == "sgd", "on AdamW"),
    ("optimizer.b1 optimizer.b2 optimizer.eps", lambda c: c.optimizer.name == "adamw", "on SGD"),
    (
        "optimizer.final_fraction",
        lambda c: c.optimizer.schedule != "constant",
        "while optimizer.schedule is constant",
    ),
    ("model.lora_alpha", lambda c: c.model.lora_rank, "while model.lora_rank is 0"),
    (
        "model.layers model.width model.heads model.kv_heads model.mlp_width",
        lambda c: not c.model.name,
        "on a pretrained model",
    ),
    (
        "warm_start.batch_size warm_start.learning_rate",
        lambda c: c.warm_start.steps,
        "while warm_start.steps is 0",
    ),
]


def ineffective(runs: Sequence[Run]) -> list[str]:
    """Names the varied keys that change nothing in any run."""
    keys = runs[0].keys
    values = [run.values(keys) for run in runs]
    varied = [key for key in keys if any(v[key] != values[0][key] for v in values)]
    warnings: dict[str, str] = {}
    for names, needs, condition in _NEEDS:
        if not any(needs(run.config) for run in runs):
            for key in set(names.split()).intersection(varied):
                warnings.setdefault(key, f"{key} is varied, but has no effect {condition}")
    return [warnings[key] for key in varied if key in warnings]
