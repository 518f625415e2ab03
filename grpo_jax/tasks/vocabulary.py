"""The vocabulary of a model that learns a task from random weights."""

import collections
import string
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.source import Source
from grpo_jax.tasks.task import Task

UNKNOWN = "\ufffd"
"""The tokenizer reads what the vocabulary lacks as this token."""

# `auto` takes words if there are at most so many, and each is in several different rows.
_MOST_WORDS, _LEAST_ROWS = 1000, 3
# The most rows that are read from each split of a task.
_STORED_ROWS, _GENERATED_ROWS = 50_000, 2_000


class Framing(Protocol):
    """The `prompt.*` settings that add text to every prompt."""

    @property
    def system(self) -> str: ...
    @property
    def instruction(self) -> str: ...
    @property
    def prefill(self) -> str: ...


def make_vocabulary(task: Task, tokens: str, prompt: Framing) -> tuple[str, ...]:
    """Returns the tokens in the order of their ids. Those of characters alone include a space.

    Args:
      task: Its prompts, answers and demonstrations are read.
      tokens: `model.tokens`.
      prompt: The `prompt.*` settings.
    """
    sources, stages = task.sources.values(), task.stages.values()
    ending = f" {prompt.instruction}" * bool(prompt.instruction) + prompt.prefill
    known = [word for source in sources for word in source.vocabulary or ()]
    known += [word for stage in stages for word in stage.words]
    if task.vocabulary and tokens != "characters":
        framed = f"{prompt.system} {task.train[0].prompt}{ending}"
        return tuple(dict.fromkeys([*known, *framed.split()]))

    rows = [
        (f"{example.prompt}{ending}", example.answer or "", example.demonstration or "")
        for example in dict.fromkeys(e for source in sources for e in _examples(source))
    ]
    free_text = any(not stage.words for stage in stages)
    by_words = any(stage.words for stage in stages)
    if tokens == "auto":
        words = not free_text and (by_words or _has_few_words(rows, known))
        tokens = "words" if words else "characters"
    if by_words and tokens == "characters":
        raise UsageError(
            "a built-in task.environment takes a word a turn, which a vocabulary of characters "
            "cannot give: set model.tokens=words, and mix it with no other environment."
        )
    text = " ".join([prompt.system, *(text for row in rows for text in row)])
    if tokens == "characters":
        text += "\n" * bool(prompt.system) + string.printable * free_text
        return (*sorted({*text} - {UNKNOWN}), UNKNOWN)
    if free_text:
        raise UsageError(
            "model.tokens=words cannot foresee the words of an environment or a tool: "
            "set model.tokens=characters."
        )
    for reply in (reply for row in rows for reply in row[1:] if not _is_spaced(reply)):
        raise UsageError(
            f"model.tokens=words puts one space between words, so the model could never write "
            f"{reply[:80]!r}: set model.tokens=characters."
        )
    return tuple(dict.fromkeys([*known, *sorted({*text.split()} - {"<eos>", UNKNOWN}), UNKNOWN]))


def _examples(source: Source) -> Iterator[Example]:
    """Examples from all over each split."""
    if source.first_chat:
        raise _no_chat(source.first_chat)
    for split in (source.train, source.validation, source.test):
        most = _STORED_ROWS if split.stored else _GENERATED_ROWS
        # At random, since a stride could miss one of two kinds of row that alternate.
        indices = np.sort(np.random.RandomState(0).permutation(len(split))[:most])
        for example in map(split.__getitem__, indices.tolist()):
            if not isinstance(example.prompt, str):
                raise _no_chat(example.where)
            yield example


def _no_chat(where: str) -> UsageError:
    return UsageError(
        f"{where}: the prompt is a list of messages, but model.name is empty, and a model with "
        "random weights has no chat template. Write prompts as text, or set model.name."
    )


def _has_few_words(rows: list[tuple[str, str, str]], known: list[str]) -> bool:
    """Whether the texts are made of a small, closed set of words, with one space between them."""
    counts = collections.Counter(known * _LEAST_ROWS)
    for row in rows:
        counts.update({*" ".join(row).split()})
        if len(counts) > _MOST_WORDS or not all(map(_is_spaced, row)):
            return False
    return min(counts.values()) >= _LEAST_ROWS and "<eos>" not in counts


def _is_spaced(text: str) -> bool:
    return " ".join(text.split()) == text.strip()
