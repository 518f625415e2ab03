"""The built-in rewards, written as a user writes theirs. None leaves a completion unscored."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from grpo_jax.tasks import maze, numerals
from grpo_jax.tasks.answers import has_one_marked_answer
from grpo_jax.tasks.environment import Episode
from grpo_jax.tasks.verifier import check_math_answer

Texts = Sequence[str]
References = Sequence[str | None]

_THINK_THEN_REPLY = re.compile(r"\s*<think>.*</think>\s*\S", re.DOTALL)


def math(completion_texts: Texts, reference_answers: References) -> list[bool | None]:
    """1 if the final answer equals the reference mathematically."""
    pairs = zip(completion_texts, reference_answers, strict=True)
    return [None if answer is None else check_math_answer(text, answer) for text, answer in pairs]


def exact(completion_texts: Texts, reference_answers: References) -> list[bool | None]:
    """1 if the whole completion is the reference, surrounding white space aside."""
    pairs = zip(completion_texts, reference_answers, strict=True)
    return [None if answer is None else text.strip() == answer.strip() for text, answer in pairs]


def last_number(completion_texts: Texts, reference_answers: References) -> list[bool | None]:
    """1 if the completion's last number is the reference's, whatever surrounds it."""

    def agree(text: str, answer: str) -> bool:
        given = numerals.last_number(text)
        return given is not None and given == numerals.last_number(answer)

    pairs = zip(completion_texts, reference_answers, strict=True)
    return [None if answer is None else agree(text, answer) for text, answer in pairs]


def answer_format(completion_texts: Texts) -> list[bool]:
    """1 for exactly one answer in a box, in answer tags or after `####`, right or wrong."""
    return list(map(has_one_marked_answer, completion_texts))


def think_format(completion_texts: Texts) -> list[bool]:
    """1 for one `<think>` block at the start, followed by a reply."""
    return [
        text.count("<think>") == text.count("</think>") == 1 and bool(_THINK_THEN_REPLY.match(text))
        for text in completion_texts
    ]


def environment(episodes: Sequence[Episode | None]) -> list[float | None]:
    """The sum of what an episode's environment gave."""
    return [sum(episode.rewards) if episode else None for episode in episodes]


BUILT_IN: Mapping[str, Callable[..., Any]] = {
    "math": math,
    "exact": exact,
    "last_number": last_number,
    "format": answer_format,
    "think_format": think_format,
    "maze": maze.reward,
    "environment": environment,
}
# The modules that decide a built-in reward, where its own source does not.
DEPENDS_ON = {
    "math": ("verifier", "answers", "numerals", "symbolic_server"),
    "last_number": ("numerals",),
    "format": ("answers",),
    "maze": ("maze",),
}
