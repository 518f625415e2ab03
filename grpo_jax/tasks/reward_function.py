"""Calls a reward function, built in or a user's, as TRL does, and checks what it returns."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.functions import Function
from grpo_jax.tasks import columns
from grpo_jax.tasks.calls import settle
from grpo_jax.tasks.environment import Episode
from grpo_jax.tasks.example import Example, digest
from grpo_jax.tasks.rewards import DEPENDS_ON
from grpo_jax.tasks.scorer import Outcome, Replies, TrainerState
from grpo_jax.user_code import describe_error, function_name, label

_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_LARGEST = float(np.finfo(np.float32).max)


class RewardFunction:
    """A reward component computed by any callable, sync or async."""

    inputs: tuple[str, ...] = (*_TRL, "completion_texts", "reference_answers", "episodes")

    def __init__(self, function: Function) -> None:
        self.function = function
        from_python = function.name.startswith("python:")
        self.name = function_name(function.code) if from_python else label(function.name)
        modules = [Path(__file__).with_name(f"{m}.py") for m in DEPENDS_ON.get(function.name, ())]
        texts = [path.read_text("utf-8") for path in modules if path.exists()]
        self.version = digest("".join([function.version, *texts])) if texts else function.version

    def check(self, example: Example) -> None:
        columns.check_inputs(self.function, self.inputs, example)
        if self.function.built_in:  # a user's may cost money, or count its calls
            self.start(Replies([example], [""], [[]], TrainerState(0, 1), [None], [[]]))()

    def start(self, replies: Replies) -> Callable[[], Outcome]:
        outcome = Outcome()
        # A built-in is not async, so it is called once those that are have started.
        fetch = None if self.function.built_in else self._call(replies, outcome)

        def wait() -> Outcome:
            returned, error = (fetch or self._call(replies, outcome))()
            if error is not None:
                culprit = self._culprit(replies, type(error))
                problem = describe_error(error).removeprefix("UsageError: ").rstrip(".")
                raise self._fault(f"raised {problem}", culprit) from error
            outcome.values = self._values(returned, replies)
            for name, values in outcome.extras.items():
                if len(values) != len(replies.examples):
                    counts = f"{len(values)} values for {len(replies.examples)} completions"
                    raise self._fault(f"gave log_extra({name!r}) {counts}", replies.examples)
            return outcome

        return wait

    def _call(
        self, replies: Replies, outcome: Outcome
    ) -> Callable[[], tuple[Any, BaseException | None]]:
        """Calls the function. The result waits for what it returned or raised."""
        try:
            returned = columns.call(self.function, _offered(self.function, replies, outcome))
        except (Exception, SystemExit) as error:
            failure = None, error
            return lambda: failure
        if inspect.isawaitable(returned):
            return settle(returned)
        return lambda: (returned, None)

    def _culprit(self, replies: Replies, kind: type[BaseException]) -> Sequence[Example]:
        """Narrows a failure down to one prompt, by calling again on halves of the batch."""
        while len(prompts := list(dict.fromkeys(e.id for e in replies.examples))) > 1:
            middle = len(prompts) // 2
            for half in (set(prompts[:middle]), set(prompts[middle:])):
                part = replies.take([i for i, e in enumerate(replies.examples) if e.id in half])
                if type(self._call(part, Outcome())()[1]) is kind:
                    replies = part
                    break
            else:
                break
        return replies.examples

    def _values(self, returned: Any, replies: Replies) -> Sequence[Any]:
        return self._numbers(returned, replies.examples, "completions")

    def _listed(self, returned: Any, examples: Sequence[Example], noun: str) -> Sequence[Any]:
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, Sequence) or isinstance(values, str | bytes):
            raise self._fault(f"returned {_short(returned)}, not a list of numbers,", examples)
        if len(values) != len(examples):
            counts = f"{len(values)} rewards for {len(examples)} {noun}"
            raise self._fault(f"returned {counts}", examples)
        return values

    def _numbers(self, returned: Any, examples: Sequence[Example], noun: str) -> list[float]:
        numbers = []
        for value, example in zip(self._listed(returned, examples, noun), examples, strict=True):
            try:
                number = math.nan if value is None else float(value)
            except (TypeError, ValueError, OverflowError):
                number = math.inf
            if abs(number) > _LARGEST or isinstance(value, str | bytes):
                problem = f"returned {_short(value)}, not None or a number finite in float32,"
                raise self._fault(problem, [example])
            numbers.append(number)
        return numbers

    def _fault(self, problem: str, examples: Sequence[Example]) -> UsageError:
        first = examples[0]
        prompt = first.prompt if isinstance(first.prompt, str) else first.prompt[-1]["content"]
        alone = all(example.id == first.id for example in examples)
        return UsageError(
            f"The reward function {self.name} {problem} on "
            f"{'the prompt' if alone else 'the batch that starts with the prompt'} "
            f"{_short(prompt)} ({first.where})."
        )


def _offered(
    function: Function, replies: Replies, outcome: Outcome
) -> dict[str, Callable[[], Any]]:
    """How to make each input. They are copies, so that a function may change them."""
    examples, texts = replies.examples, replies.completions

    def column(name: str) -> list[Any]:
        return [columns.copied(example.columns.get(name)) for example in examples]

    def log_metric(name: str, value: float) -> None:
        outcome.metrics.append((str(name), float(value)))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        outcome.extras.setdefault(column, []).extend(values)

    names = dict.fromkeys(name for example in examples for name in example.columns)
    offered: dict[str, Callable[[], Any]] = {
        keyword: functools.partial(column, name)
        for keyword, name in columns.keywords(*names).items()
    }
    plain: dict[str, Callable[[], Any]] = {
        "completion_texts": lambda: list(texts),
        "reference_answers": lambda: [example.answer for example in examples],
    }
    # TRL has neither, so `**kwargs` gets neither, and a user's column of that name stays theirs.
    for name in plain.keys() & function.inputs:
        if function.built_in or name not in offered:
            offered[name] = plain[name]
    if replies.steps:
        offered["steps"] = lambda: list(map(list, replies.steps))
    if replies.episodes:
        offered["episodes"] = lambda: [e and _copied_episode(e) for e in replies.episodes]
    return offered | {
        "prompts": lambda: [columns.copied(example.prompt) for example in examples],
        "completions": lambda: [
            text if isinstance(examples[row].prompt, str) else replies.messages(row)
            for row, text in enumerate(texts)
        ],
        "completion_ids": lambda: list(map(list, replies.completion_ids)),
        "trainer_state": lambda: replies.state,
        "log_metric": lambda: log_metric,
        "log_extra": lambda: log_extra,
    }


def _copied_episode(episode: Episode) -> Episode:
    messages = list(map(dict, episode.messages))
    return dataclasses.replace(episode, messages=messages, rewards=list(episode.rewards))


def _short(value: object) -> str:
    text = "a huge integer" if isinstance(value, int) and abs(value) > 10**99 else repr(value)
    return text if len(text) <= 200 else text[:200] + "…"
