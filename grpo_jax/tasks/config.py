"""The `task.*` settings."""

import dataclasses
import difflib
import math
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.functions import Function, options_setting
from grpo_jax.settings import Needs, Settings, setting
from grpo_jax.user_code import label as label_of

TESTBEDS = ("chain", "search")
_NAMED = ("hf:NAME", "tfds:NAME", "reasoning_gym:NAME")
KINDS = ("files", "maze", *TESTBEDS, "arithmetic", "gsm8k", *_NAMED)
OPERATORS = ("+", "-", "*")
MODEL_PREFIX = "model:"
HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+")  # OWNER/NAME, written without its `hf:`
_GENERATED = ("maze", "arithmetic", "reasoning_gym", "generator")
FILES = ("train_file", "validation_file", "eval_file")
_NOT_INHERITED = ("name", "label", "mix", *FILES)


def _of_kind(*kinds: str) -> Needs:
    def holds(run: Any) -> bool:
        return any(part.kind in kinds for part, _ in run.task.parts())

    return holds, f"unless the task is {' or '.join(kinds)}"


_MAZE, _ARITHMETIC = _of_kind("maze"), _of_kind("arithmetic")
_OPERAND: dict[str, Any] = {"least": -(10**9), "most": 10**9, "needs": _ARITHMETIC}


@dataclasses.dataclass(frozen=True)
class TaskConfig(Settings):
    """What to train on and how to score it. Each field's metadata holds its description."""

    name: str = setting(
        "files", f"The task: {', '.join(KINDS)}, or a generator as file.py:function.", code=True
    )
    label: str = setting("", "The task's name in records; by default, taken from its data.")

    train_file: str = setting(
        "",
        "Training prompts: a JSONL, JSON, CSV, TSV or Parquet file, a folder, a glob, hf:NAME, or "
        "a comma-separated list of those.",
    )
    validation_file: str = setting("", "Prompts for choosing checkpoints and settings.")
    eval_file: str = setting("", "Prompts that are only reported on, file by file.")
    source_dir: str = setting(
        "",
        "Offline data: GSM8K's train.jsonl and test.jsonl, or a prepared TFDS folder.",
        needs=_of_kind("gsm8k", "tfds"),
    )
    encoding: str = setting("", "The encoding of text files that are not Unicode, like cp1252.")
    prompt_column: str = setting("", "The prompt's column; by default prompt, question, problem.")
    answer_column: str = setting("", "The reference's column; by default answer, solution.")
    slice_column: str = setting("", "The column that results are broken down by.")
    demonstration_column: str = setting("", "The column of target texts for the warm start.")
    bad_rows: str = setting(
        "stop",
        "Whether a row that cannot be used, or whose prompt is too long, stops the run.",
        choices=("stop", "skip"),
    )

    rewards: str = setting(
        "",
        "Comma-separated names, file.py:function or model:NAME; empty for the task's own.",
        code=True,
    )
    reward_weights: str = setting("", "Comma-separated weights of the rewards; empty for ones.")
    eval_rewards: str = setting(
        "", "The rewards of evaluation; empty for those of training.", code=True
    )
    reward_input: str = setting(
        "auto",
        "How your rewards get prompts and completions: as text, chat messages, or as in the row.",
        choices=("auto", "text", "chat"),
    )
    reward_prefill: str = setting(
        "auto",
        "Whether your rewards' text starts with a tag that the prompt opened; `auto` shows a "
        "chat template's `<think>`.",
        choices=("auto", "always", "never"),
    )
    reward_timeout: float | None = setting(
        None, "Seconds that one call of your reward may take; by default no limit.", above=0
    )
    reward_retries: int = setting(
        0,
        "How often your reward is called again, after a growing pause, if it raises or times out.",
        least=0,
    )

    environment: str = setting(
        "",
        "Plays multi-turn episodes: maze, search, or file.py:Class, which may be written for TRL.",
        code=True,
    )
    tools: str = setting(
        "", "Comma-separated tools to call: calculator, python, or file.py:function.", code=True
    )

    eval_share: float = setting(
        0.1, "The share of prompts held out without evaluation data.", least=0, below=1
    )
    eval_size: int | None = setting(
        None,
        "The most evaluation prompts of each file; by default all, 1,000 held out, 256 generated.",
        least=1,
    )
    validation_share: float = setting(
        0.0, "The share of prompts held out for validation.", least=0, below=1
    )
    validation_size: int | None = setting(
        None, "The most validation prompts; set alone, it turns validation on.", least=0
    )
    train_size: int | None = setting(
        None,
        "The most training prompts; by default all of a data set, or 100,000 generated.",
        least=1,
    )

    maze_size: int = setting(4, "Cells along each side of a maze.", least=3, needs=_MAZE)
    maze_hidden: bool = setting(
        False, "Show only a maze's first cell, for an environment.", needs=_MAZE
    )
    operand_min: int = setting(0, "The smallest operand in arithmetic.", **_OPERAND)
    operand_max: int = setting(20, "The largest operand in arithmetic.", **_OPERAND)
    operators: str = setting(
        "+,-,*", "Comma-separated operators in arithmetic, from + - *.", needs=_ARITHMETIC
    )
    generator_options: str = setting(
        "", "A reasoning-gym task's options, as a JSON object.", needs=_of_kind("reasoning_gym")
    )

    mix: tuple[dict[str, Any], ...] = setting(
        (), "Tasks to mix: each a dict of these settings, with its `weight` and any `template`."
    )
    options: dict[str, Any] = options_setting("the generator, the rewards and the environment")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_name()
        self._check_ranges()
        split_weights(self.reward_weights)
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UsageError(f"task.encoding={self.encoding!r} is no known encoding.") from None
        mix = ({k: str(v) if isinstance(v, Path) else v for k, v in e.items()} for e in self.mix)
        object.__setattr__(self, "mix", tuple(mix))
        if self.mix:
            self.parts()

    @property
    def functions(self) -> list[Function]:
        """Loads the functions that `options` reaches, in every task of a mix."""
        from grpo_jax.tasks.components import load_functions  # which imports this module

        return load_functions(self)

    @property
    def kind(self) -> str:
        """The name up to any colon, or `generator` where it names a function."""
        return _kind(self.name)

    @property
    def validates(self) -> bool:
        """Whether some prompts are set aside for validation."""
        asked = bool(self.validation_file or self.validation_share or self.validation_size)
        return asked and self.validation_size != 0

    @property
    def multi_turn(self) -> bool:
        return any(part.environment or part.tools for part, _ in self.parts())

    def parts(self) -> list[tuple["TaskConfig", float]]:
        """Returns each task's settings, under a label of its own, with its weight in the mix."""
        if not self.mix:
            return [(dataclasses.replace(self, label=self.label or self._short_name), 1.0)]
        for key in FILES:
            if getattr(self, key):
                raise UsageError(f"task.{key} has no effect on a mix: set it in a task.mix entry.")
        parts: dict[str, tuple[TaskConfig, float]] = {}
        for index, entry in enumerate(self.mix):
            try:
                part, weight = self._part(entry)
            except UsageError as error:
                raise UsageError(f"task.mix[{index}]: {error}") from None
            label = unused_name(part.label or Path(part.train_file).stem or part._short_name, parts)
            parts[label] = dataclasses.replace(part, label=label), weight
        return list(parts.values())

    @property
    def _short_name(self) -> str:
        return label_of(self.name) if self.kind == "generator" else self.name

    def _part(self, entry: Mapping[str, Any]) -> tuple["TaskConfig", float]:
        own = dict(entry)
        weight = own.pop("weight", 1.0)
        if not isinstance(weight, int | float) or not 0 < weight < math.inf:
            raise UsageError(f"weight must be a positive number, not {weight!r}.")
        if not isinstance(template := own.pop("template", ""), str):
            raise UsageError(f"template must be text, not {template!r}.")
        known = [field.name for field in dataclasses.fields(self) if field.name != "mix"]
        for key in own.keys() - known:
            close = difflib.get_close_matches(str(key), [*known, "weight", "template"], n=1)
            raise UsageError(f"unknown key {key!r}." + "".join(f" Is it {c!r}?" for c in close))
        inherited = {key: getattr(self, key) for key in known if key not in _NOT_INHERITED}
        if "rewards" in own:
            del inherited["reward_weights"]
        part = TaskConfig(**inherited | own)
        return dataclasses.replace(part, options=self.options | part.options), float(weight)

    def _check_name(self) -> None:
        kind, argument = self.kind, self.name.partition(":")[2]
        if (f"{kind}:NAME" if argument else self.name) not in (*KINDS, "generator:NAME"):
            raise UsageError(
                f"task.name={self.name!r} is not one of {', '.join(KINDS)}, "
                "file.py:function or package.module:function."
                + (f" Is it hf:{self.name}?" if HUB_NAME.fullmatch(self.name) else "")
            )
        for key in unread_files(self.name):
            if getattr(self, key) and not self.mix:
                raise UsageError(
                    f"task.{key} is not read by task.name={self.name}: set task.name=files."
                )

    def _check_ranges(self) -> None:
        if not self.eval_share:
            raise UsageError(
                "task.eval_share must be above 0. To hold nothing out, set eval.every=0."
            )
        if self.validation_share >= 1 - self.eval_share:
            raise UsageError(
                f"task.validation_share={self.validation_share} and "
                f"task.eval_share={self.eval_share} leave no prompts to train on."
            )
        self._check_order("operand_min", "operand_max")
        operators = split_list(self.operators)
        if not operators or not set(operators) <= set(OPERATORS):
            raise UsageError(f"task.operators={self.operators!r} must list some of +,-,*.")


def _kind(name: str) -> str:
    prefix, colon, _ = name.partition(":")
    own = colon and prefix not in ("tfds", "reasoning_gym", "hf")
    return "generator" if own or name in TESTBEDS else prefix


def unread_files(name: str) -> tuple[str, ...]:
    """The file settings that the task with this `task.name` does not read."""
    if (kind := _kind(name)) == "files":
        return ()
    return FILES if kind in _GENERATED else ("train_file",)


def split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def split_weights(text: str) -> list[float]:
    try:
        weights = [float(item) for item in split_list(text)]
    except ValueError:
        weights = [math.nan]
    if not all(map(math.isfinite, weights)):
        raise UsageError(f"task.reward_weights={text!r} must be comma-separated finite numbers.")
    return weights


def unused_name(name: str, taken: typing.Container[str]) -> str:
    """Returns `name`, or the first of `name_2`, `name_3`, … that is free."""
    candidate, number = name, 1
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
