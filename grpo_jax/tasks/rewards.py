"""The built-in rewards, and the step from a reward's name to its component."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.tasks import maze, numerals
from grpo_jax.tasks.answers import has_one_marked_answer
from grpo_jax.tasks.example import Example, digest
from grpo_jax.tasks.scoring import Outcome, Reward, Rollouts
from grpo_jax.tasks.source import Check
from grpo_jax.tasks.user_rewards import UserReward
from grpo_jax.tasks.verifier import check_math_answer
from grpo_jax.user_code import find as load_function
from grpo_jax.user_code import function_name, source_fingerprint

RewardSpec = str | Callable[..., Any]
MODEL_PREFIX = "model:"

_THINK_THEN_REPLY = re.compile(r"\s*<think>.*</think>\s*\S", re.DOTALL)


def math(example: Example, completion: str) -> float | None:
    """1 if the final answer equals the reference mathematically."""
    return None if example.answer is None else float(check_math_answer(completion, example.answer))


def exact(example: Example, completion: str) -> float | None:
    """1 if the whole completion is the reference, surrounding white space aside."""
    return None if example.answer is None else float(completion.strip() == example.answer.strip())


def last_number(example: Example, completion: str) -> float | None:
    """1 if the completion's last number is the reference's, whatever surrounds it."""
    if example.answer is None:
        return None
    given, expected = numerals.last_number(completion), numerals.last_number(example.answer)
    return float(given is not None and given == expected)


def answer_format(example: Example, completion: str) -> float:
    """1 for exactly one answer in a box, in answer tags or after `####`, right or wrong."""
    return float(has_one_marked_answer(completion))


def think_format(example: Example, completion: str) -> float:
    """1 for one `<think>` block at the start, followed by a reply."""
    once = completion.count("<think>") == completion.count("</think>") == 1
    return float(once and _THINK_THEN_REPLY.match(completion) is not None)


BUILT_IN: Mapping[str, Check] = {
    "math": math,
    "exact": exact,
    "last_number": last_number,
    "format": answer_format,
    "think_format": think_format,
    "maze": maze.reward,
}
NEED_ANSWERS = (math, exact, last_number)
# The modules that decide a built-in reward, where its own source does not.
_DEPENDS_ON = {
    "math": ("verifier", "answers", "numerals", "symbolic_server"),
    "last_number": ("numerals",),
    "format": ("answers",),
    "maze": ("maze",),
}


class BuiltInReward:
    """A reward component that scores completions one at a time."""

    def __init__(self, name: str, function: Check) -> None:
        self.name = name
        self.function = function
        self.version = digest(source_fingerprint(function) + _module_text(name))

    def check(self, example: Example) -> None:
        self.function(example, "")

    def start(self, rollouts: Rollouts) -> Callable[[], Outcome]:
        return lambda: Outcome(list(map(self.function, rollouts.examples, rollouts.completions)))


class EnvironmentReward:
    """The sum of what an episode's environment gave."""

    name = version = "environment"

    def check(self, example: Example) -> None:
        pass

    def start(self, rollouts: Rollouts) -> Callable[[], Outcome]:
        return lambda: Outcome([sum(e.rewards) if e else None for e in rollouts.episodes])


def resolve(
    spec: RewardSpec,
    own: Mapping[str, Check],
    setting: str,
    open_model: Callable[[str], Reward] | None = None,
) -> Reward:
    """Returns the component for a built-in name, one of the task's own, a model or a function."""
    if callable(spec):
        return UserReward(spec, function_name(spec))
    if spec == EnvironmentReward.name:
        return EnvironmentReward()
    if open_model and isinstance(spec, str) and spec.startswith(MODEL_PREFIX):
        return open_model(spec.removeprefix(MODEL_PREFIX))
    known = {**BUILT_IN, **own}
    if isinstance(spec, str) and spec in known:
        return BuiltInReward(spec, known[spec])
    if not isinstance(spec, str) or not (":" in spec or spec.endswith(".py")):
        raise UsageError(
            f"{setting}: {spec!r} is neither a built-in reward ({', '.join(known)}) "
            "nor file.py:function or model:NAME."
        )
    try:
        return UserReward(load_function(spec), spec.rpartition(":")[2].strip())
    except UsageError as error:
        raise UsageError(f"{setting}: {error}") from error


@functools.cache
def _module_text(name: str) -> str:
    paths = [Path(__file__).with_name(f"{module}.py") for module in _DEPENDS_ON.get(name, ())]
    return "".join(path.read_text("utf-8") for path in paths if path.exists())
