"""Builds a `Task` from its settings."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grpo_jax import functions
from grpo_jax.errors import UsageError
from grpo_jax.tasks import arithmetic, columns, files, generator, gym, maze, rewards, tfds
from grpo_jax.tasks.config import MODEL_PREFIX, TaskConfig, split_list, split_weights
from grpo_jax.tasks.readers.table import Row
from grpo_jax.tasks.reward_function import RewardFunction
from grpo_jax.tasks.scorer import Reward, Scorer
from grpo_jax.tasks.source import Source, Split
from grpo_jax.tasks.stages import load_environment, load_stage
from grpo_jax.tasks.task import Task

_GENERATED = {
    "maze": maze.load,
    "arithmetic": arithmetic.load,
    "reasoning_gym": gym.load,
    "generator": generator.load,
}
_Weighted = list[tuple[Reward, float]]


def load_task(
    config: TaskConfig,
    *,
    hold_out: bool,
    examples: Sequence[Row] | None = None,
    eval_examples: Sequence[Row] | None = None,
    open_model: Callable[[str], Reward] | None = None,
) -> Task:
    """Reads or generates a task's data and loads its rewards. Nothing depends on the run's seed.

    Args:
      config: The `task.*` settings.
      hold_out: False trains on all the training data, and leaves the other splits empty.
      examples: Rows to train on, in place of `config.name` and `config.train_file`.
      eval_examples: Rows to evaluate on, in place of `config.eval_file`.
      open_model: Makes the component for a reward `model:NAME`.

    Raises:
      UsageError: For a fault in the settings, the data or the reward functions.
    """
    if config.mix and (examples is not None or eval_examples is not None):
        raise UsageError("Examples given from Python cannot be combined with task.mix.")
    sources, weights, training, evaluation, stages, notes = {}, {}, {}, {}, {}, []
    for part, weight in config.parts():
        weights[part.label] = weight
        source = sources[part.label] = _source(part, hold_out, examples, eval_examples)
        notes += [*source.notes, *_check_sizes(part, source, hold_out)]
        training[part.label], evaluation[part.label] = _components(part, source, open_model)
        _check_options(part, source)
        if stage := load_stage(part, source.train[0]):
            stages[part.label] = stage
    notes += _overlaps(list(sources.values()))
    return Task(sources, weights, Scorer(training), Scorer(evaluation), stages, notes)


def load_functions(config: TaskConfig) -> list[functions.Function]:
    """The functions that `task.options` reaches, in every task of a mix. It reads no data."""
    found = []
    for index, (part, _) in enumerate(config.parts()):
        if config.mix:
            own = config.mix[index].get("options", ())
            functions.all_options(f"task.mix[{index}]", _named_functions(part), own)
        found += _named_functions(dataclasses.replace(part, options=config.options))
    return found


def _named_functions(config: TaskConfig) -> list[functions.Function]:
    found = [generator.load_generator(config)] if config.kind == "generator" else []
    for key in ("rewards", "eval_rewards"):
        for name in split_list(getattr(config, key)):
            if not name.startswith(MODEL_PREFIX) and not name == config.kind == gym.REWARD:
                found.append(_reward_function(config, key, name, {}))
    return [*found, load_environment(config)] if config.environment else found


def _reward_function(
    config: TaskConfig, key: str, name: str, own: Mapping[str, Callable[..., Any]]
) -> functions.Function:
    built_in, inputs = {**rewards.BUILT_IN, **own}, RewardFunction.inputs
    return functions.load(
        f"task.{key}", name, built_in, inputs, options=config.options, columns=True
    )


def _source(
    config: TaskConfig,
    hold_out: bool,
    examples: Sequence[Row] | None,
    eval_examples: Sequence[Row] | None,
) -> Source:
    if examples is not None or config.kind == "files":
        return files.load(config, hold_out, examples, eval_examples)
    if config.kind in ("gsm8k", "tfds"):
        return tfds.load(config, hold_out, eval_examples)
    if eval_examples is not None:
        raise UsageError(f"task.name={config.name} generates its own evaluation examples.")
    return _GENERATED[config.kind](config, hold_out)


def _overlaps(sources: Sequence[Source]) -> list[str]:
    """Returns a note for each pair of splits that share prompts, across all tasks of a mix."""
    notes = []
    names = {"train": "training", "validation": "validation", "test": "evaluation"}
    for first, second in itertools.combinations(names, 2):
        ids = np.concatenate([getattr(source, first).ids for source in sources])
        for held_out in (getattr(source, second) for source in sources):
            if (shared := np.flatnonzero(np.isin(held_out.ids, ids))).size:
                notes.append(
                    f"{shared.size:,} of {len(held_out):,} {names[second]} prompts are also in "
                    f"the {names[first]} data; the first is {held_out[shared[0]].where}."
                )
    return notes


def _check_sizes(config: TaskConfig, source: Source, hold_out: bool) -> list[str]:
    """Refuses an empty split that is needed, and returns notes on those smaller than asked."""
    notes = []
    for purpose, split, needed, setting in [
        ("training", source.train, True, "train_size"),
        ("validation", source.validation, hold_out and config.validates, "validation_size"),
        ("evaluation", source.test, hold_out, "eval_size"),
    ]:
        if needed and not split:
            raise UsageError(
                f"The task {config.label} has too few distinct prompts to leave any for {purpose}. "
                "Add some, change task.eval_share, or set eval.every=0."
            )
        if needed and len(split) < (asked := getattr(config, setting) or 0):
            notes.append(
                f"{config.label} has {len(split):,} prompts for {purpose}, "
                f"fewer than task.{setting}={asked}."
            )
    return notes


def _components(
    config: TaskConfig, source: Source, open_model: Callable[[str], Reward] | None
) -> tuple[_Weighted, _Weighted]:
    """Returns the weighted rewards of training and of evaluation, checked against the data."""

    def component(key: str, name: str) -> Reward:
        if name == "environment" and not config.environment:
            raise UsageError("The reward `environment` needs task.environment.")
        if open_model and name.startswith(MODEL_PREFIX):
            return open_model(name.removeprefix(MODEL_PREFIX))
        return RewardFunction(_reward_function(config, key, name, source.rewards))

    default = "environment" if config.environment else source.default_reward
    named = [component("rewards", name) for name in split_list(config.rewards) or [default]]
    weights = split_weights(config.reward_weights) or [1.0] * len(named)
    if len(weights) != len(named):
        raise UsageError(
            f"task.reward_weights={config.reward_weights!r} must have one weight for each "
            f"reward: {', '.join(reward.name for reward in named)}."
        )
    training = list(zip(named, weights, strict=True))
    evaluation = [
        (component("eval_rewards", name), 1.0) for name in split_list(config.eval_rewards)
    ] or training
    _check_rewards(training, source, "train")
    _check_rewards(evaluation, source, "validation")
    _check_rewards(evaluation, source, "test")
    return training, evaluation


def _check_rewards(weighted: _Weighted, source: Source, split: Split) -> None:
    for example in getattr(source, split)[:1]:
        for reward, _ in weighted:
            reward.check(example)
            if isinstance(reward, RewardFunction) and split in source.unanswered:
                function = reward.function
                if function.built_in and "reference_answers" in function.inputs:
                    raise UsageError(
                        f"The reward `{reward.name}` needs a reference answer, but "
                        f"{source.unanswered[split]}"
                    )


def _check_options(config: TaskConfig, source: Source) -> None:
    """Refuses an option that a column overrides, unless the generator of that column has it too."""
    named = _named_functions(config)
    spared = named.pop(0).options if config.kind == "generator" else ()
    for split in (source.train, source.validation, source.test):
        for function, example in itertools.product(named, split[:1]):
            columns.check_options(function, config.options.keys() - spared, example)
