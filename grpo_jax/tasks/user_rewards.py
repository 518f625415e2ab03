"""Calls a user's reward function as TRL does, and checks what it returns."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.tasks.calls import settle
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.readers.table import normalise
from grpo_jax.tasks.scoring import Outcome, Rollouts
from grpo_jax.user_code import Keywords, describe_error, function_name, source_fingerprint

_PROVIDED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
_LARGEST = float(np.finfo(np.float32).max)


class UserReward:
    """A reward component computed by any callable, sync or async."""

    _provided: tuple[str, ...] = _PROVIDED

    def __init__(self, function: Callable[..., Any], name: str = "") -> None:
        self.name = name or function_name(function)
        self.version = source_fingerprint(function)
        self._function = function
        self._keywords = Keywords(function)

    def check(self, example: Example) -> None:
        available = [*self._provided, *column_keywords(example.columns)]
        if name := self._keywords.missing([*available, "episodes"]):
            raise UsageError(
                f"The reward function {self.name} needs the argument {name!r}, which is no "
                f"column of {example.where}. It can take: {', '.join(available)}."
            )

    def start(self, rollouts: Rollouts) -> Callable[[], Outcome]:
        outcome = Outcome()
        fetch = self._call(rollouts, outcome)

        def wait() -> Outcome:
            returned, error = fetch()
            if error is not None:
                culprit = self._culprit(rollouts, type(error))
                raise self._fault(f"raised {describe_error(error)}", culprit) from error
            outcome.values = self._values(returned, rollouts)
            for name, values in outcome.extras.items():
                if len(values) != len(rollouts.examples):
                    counts = f"{len(values)} values for {len(rollouts.examples)} completions"
                    raise self._fault(f"gave log_extra({name!r}) {counts}", rollouts.examples)
            return outcome

        return wait

    def _call(
        self, rollouts: Rollouts, outcome: Outcome
    ) -> Callable[[], tuple[Any, BaseException | None]]:
        """Calls the function. The result waits for what it returned or raised."""
        arguments = self._keywords.taken(_arguments(rollouts, outcome))
        try:
            returned = self._function(**arguments)
        except (Exception, SystemExit) as error:
            failure = None, error
            return lambda: failure
        if inspect.isawaitable(returned):
            return settle(returned)
        return lambda: (returned, None)

    def _culprit(self, rollouts: Rollouts, kind: type[BaseException]) -> Sequence[Example]:
        """Narrows a failure down to one prompt, by calling again on halves of the batch."""
        while len(prompts := list(dict.fromkeys(e.id for e in rollouts.examples))) > 1:
            middle = len(prompts) // 2
            for half in (set(prompts[:middle]), set(prompts[middle:])):
                part = rollouts.take([i for i, e in enumerate(rollouts.examples) if e.id in half])
                if type(self._call(part, Outcome())()[1]) is kind:
                    rollouts = part
                    break
            else:
                break
        return rollouts.examples

    def _values(self, returned: Any, rollouts: Rollouts) -> Sequence[Any]:
        return self._numbers(returned, rollouts.examples, "completions")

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


class UserStepReward(UserReward):
    """A function that also gets each rollout's `steps`, and returns a list of scores for each."""

    _provided = (*UserReward._provided, "steps")

    def score_steps(self, rollouts: Rollouts) -> Sequence[Any]:
        return self.start(rollouts)().values

    def _values(self, returned: Any, rollouts: Rollouts) -> Sequence[Any]:
        lists = self._listed(returned, rollouts.examples, "completions")
        return [
            self._numbers(scores, [example] * len(steps), "steps")
            for scores, example, steps in zip(lists, rollouts.examples, rollouts.steps, strict=True)
        ]


def _arguments(rollouts: Rollouts, outcome: Outcome) -> dict[str, Any]:
    """Returns TRL's keywords. They are copies, so that a function may change them."""
    examples = rollouts.examples
    columns = dict.fromkeys(column for example in examples for column in example.columns)
    arguments: dict[str, Any] = {
        keyword: [_copied(example.columns.get(column)) for example in examples]
        for keyword, column in column_keywords(columns).items()
    }
    if rollouts.steps:
        arguments["steps"] = list(map(list, rollouts.steps))
    if rollouts.episodes:
        arguments["episodes"] = copy.deepcopy(list(rollouts.episodes))
    return arguments | {
        "prompts": [_copied(example.prompt) for example in examples],
        "completions": [
            text if isinstance(examples[row].prompt, str) else rollouts.replies(row)
            for row, text in enumerate(rollouts.completions)
        ],
        "completion_ids": [list(ids) for ids in rollouts.completion_ids],
        "trainer_state": rollouts.state,
        "log_metric": lambda name, value: outcome.metrics.append((str(name), float(value))),
        "log_extra": lambda column, values: outcome.extras.setdefault(column, []).extend(values),
    }


def column_keywords(columns: Mapping[str, Any]) -> dict[str, str]:
    """Maps keywords to columns: `Test Cases` is passed under that name and as `test_cases`."""
    plain = {normalise(column): column for column in columns}
    return plain | {column: column for column in columns}


def _copied(value: Any) -> Any:
    return copy.deepcopy(value) if isinstance(value, list | dict) else value


def _short(value: object) -> str:
    text = "a huge integer" if isinstance(value, int) and abs(value) > 10**99 else repr(value)
    return text if len(text) <= 200 else text[:200] + "…"
