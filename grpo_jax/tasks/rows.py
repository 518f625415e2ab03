"""Turns a table's rows into examples: finds the columns, checks every row, keeps them compact."""

import array
import functools
import hashlib
import json
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.example import Example, Examples, Prompt, prompt_bytes, prompt_id
from grpo_jax.tasks.readers.json_rows import WrittenFloat
from grpo_jax.tasks.readers.table import Row, Table, check_size, normalise, trim

USUAL_NAMES = {
    "prompt": ("prompt", "question", "problem", "messages"),
    "answer": ("answer", "solution", "ground_truth", "reward_model.ground_truth"),
    "slice": ("slice", "data_source"),
    "demonstration": ("demonstration",),
}
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:""")

_Path = tuple[str, ...]
"""A column and the keys within it; empty if the row has no such column."""


class _Layout(NamedTuple):
    prompt: _Path
    answer: _Path
    slice: _Path
    demonstration: _Path
    others: Sequence[tuple[str, str]]  # normalised name and key, but for the prompt and answer


class Rows(NamedTuple):
    """A table's examples, with one entry for each in the arrays.

    Attributes:
      hashes: Of each row's whole content.
      unanswered: Whether it lacks a reference answer.
      first_chat: Where the table's first prompt is that is a list of messages, if any is.
    """

    label: str
    examples: Examples
    hashes: np.ndarray
    unanswered: np.ndarray
    notes: Sequence[str] = ()
    first_chat: str = ""

    def take(self, indices: np.ndarray) -> "Rows":
        parts = self.examples.take(indices), self.hashes[indices], self.unanswered[indices]
        return Rows(self.label, *parts, first_chat=self.first_chat)


def column_names(config: TaskConfig, role: str) -> tuple[str, ...]:
    """Returns the normalised names that the column of a role may have, the preferred one first."""
    named = getattr(config, f"{role}_column")
    return (normalise(named),) if named else USUAL_NAMES[role]


def scan(table: Table, config: TaskConfig) -> Rows:
    """Reads a table once, refusing the first row that cannot be an example."""
    layouts: dict[tuple[str, ...], _Layout] = {}
    packed: list[Any] = []
    numbers, sizes = array.array("q"), array.array("q")
    ids, hashes, unanswered = bytearray(), bytearray(), bytearray()
    first_chat = ""
    for number, row, compact in table.records:
        try:
            if (layout := layouts.get(keys := tuple(row))) is None:
                layout = layouts[keys] = _find_columns(keys, config)
            prompt = _prompt(row, layout.prompt, table.only_text)
            answer = _text(_at(row, layout.answer))
            ids += bytes.fromhex(identity := prompt_id(prompt))
            hashes += _content_hash(row, layout, identity + (answer or ""), table.describe)
        except UsageError as error:
            raise UsageError(f"{table.where(number)}: {error}") from None
        except UnicodeError:
            raise UsageError(f"{table.where(number)} holds text that is not Unicode.") from None
        packed.append(compact)
        numbers.append(number)
        sizes.append(prompt_bytes(prompt))
        unanswered.append(answer is None)
        if not (first_chat or isinstance(prompt, str)):
            first_chat = table.where(number)
    if not packed:
        raise UsageError(f"{table.label} has no rows.")
    absent = dict.fromkeys(trim(key) for keys in layouts for key in keys)

    def build(index: int) -> Example:
        row, where = table.unpack(packed[index]), table.where(numbers[index])
        return _example(row, layouts[tuple(row)], config.label, where, table.only_text, absent)

    examples = Examples(len(packed), build, np.array(sizes), np.frombuffer(ids, ">u8").astype("u8"))
    _check_named_columns(table.label, examples, config, list(layouts.values()))
    return Rows(
        table.label,
        examples,
        np.frombuffer(hashes, ">u8"),
        np.frombuffer(unanswered, bool),
        table.notes,
        first_chat,
    )


def converter(config: TaskConfig) -> Callable[[Row, str], Example]:
    """Returns a function from one row, and where it is from, to its example."""
    layout_of = functools.cache(lambda keys: _find_columns(keys, config))

    def convert(row: Row, where: str) -> Example:
        check_size(row, where)
        try:
            return _example(row, layout_of(tuple(row)), config.label, where, False, {})
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        except UnicodeError:
            raise UsageError(f"{where} holds text that is not Unicode.") from None

    return convert


def _example(
    row: Row, layout: _Layout, task: str, where: str, only_text: bool, absent: dict[str, None]
) -> Example:
    prompt = _prompt(row, layout.prompt, only_text)
    answer, slice_, demonstration = (_text(_at(row, path)) for path in layout[1:4])
    columns = absent | {trim(key): value for key, value in row.items()}
    columns = {k: v for k, v in columns.items() if normalise(k) != "prompt"}
    if layout.answer and "answer" not in map(normalise, columns):
        columns["answer"] = answer
    slice_ = (slice_ or "").strip()
    return Example(prompt_id(prompt), prompt, answer, columns, slice_, task, demonstration, where)


def _find_columns(keys: Sequence[str], config: TaskConfig) -> _Layout:
    by_name: dict[str, str] = {}
    for key in keys:
        if (other := by_name.setdefault(normalise(key), key)) != key:
            raise UsageError(f"the columns {other!r} and {key!r} have the same name.")

    def find(role: str) -> _Path:
        for name in column_names(config, role):
            if name in by_name:
                return (by_name[name],)
            outer, *inner = (getattr(config, f"{role}_column") or name).split(".")
            if inner and normalise(outer) in by_name:
                return by_name[normalise(outer)], *inner
        return ()

    prompt, answer = find("prompt"), find("answer")
    if not prompt:
        raise UsageError(
            f"no column is called {' or '.join(column_names(config, 'prompt'))}; there are: "
            f"{', '.join(keys)[:300] or 'none'}. Name the prompt's in task.prompt_column."
        )
    if (
        not config.prompt_column
        and "prompt" not in by_name
        and {"question", "problem"} <= {*by_name}
    ):
        raise UsageError("both question and problem could be the prompt: set task.prompt_column.")
    others = sorted(pair for pair in by_name.items() if pair[1:] not in (prompt, answer))
    return _Layout(prompt, answer, find("slice"), find("demonstration"), others)


def _check_named_columns(
    label: str, examples: Examples, config: TaskConfig, layouts: list[_Layout]
) -> None:
    """Refuses a column setting that matches nothing."""
    for role in ("answer", "slice", "demonstration"):
        if not (named := getattr(config, f"{role}_column")):
            continue
        paths = {getattr(layout, role) for layout in layouts} - {()}
        nested = all(len(path) > 1 for path in paths)
        if not paths or (nested and not any(getattr(example, role) for example in examples)):
            raise UsageError(
                f"task.{role}_column={named!r} is not a column of {label}. "
                f"It has: {', '.join(examples[0].columns) or 'only the prompt'}."
            )


def _at(row: Row, path: _Path) -> Any:
    if not path:
        return None
    value = row[path[0]]
    for key in path[1:]:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text(value: Any) -> str | None:
    """Returns a value as it was written, or None if it is missing or blank."""
    if isinstance(value, str):
        return value if value.strip() else None
    if isinstance(value, WrittenFloat):
        return value.text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, bytes):
        return _text(value.decode())
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def _content_hash(row: Row, layout: _Layout, text: str, describe: Callable[[Any], str]) -> bytes:
    """Hashes a row's prompt and answer, given as `text`, with all its other values."""
    for name, key in layout.others:
        value = row[key]
        text += f"\0{name}={value if isinstance(value, str) else describe(value)}"
    return hashlib.blake2b(text.encode(), digest_size=8).digest()


def _prompt(row: Row, path: _Path, only_text: bool) -> Prompt:
    value = _at(row, path)
    if isinstance(value, bytes):
        value = value.decode()
    if only_text and _MESSAGES_AS_TEXT.match(value or ""):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise UsageError(
                "the prompt looks like chat messages, but is not JSON. Save the data as JSONL."
            ) from None
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, (list, tuple)) and value:
        messages = list(map(_message, value))
        if messages[-1]["role"] == "assistant" and normalise(path[-1]) == "messages":
            raise UsageError(
                "the messages end with the assistant's reply, which would give the answer away. "
                "Move it to an answer column or, to have it continued, call the column prompt."
            )
        if messages[-1]["content"].strip() or any(m["content"].strip() for m in messages):
            return messages
    elif value is not None and not isinstance(value, str | list | tuple):
        raise UsageError(f"the prompt is {repr(value)[:60]}, not text or a list of messages.")
    raise UsageError("the prompt is empty.")


def _message(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise UsageError(
            f"each message of a prompt needs a content and a role ({', '.join(_ROLES)}), "
            f"unlike {repr(message)[:80]}."
        )
    content = message.get("content")
    if isinstance(content, str) and len(message) == 2:
        return {"role": message["role"], "content": content}
    if content is None and message.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(part, str) for part in parts):
            content = "".join(map(str, parts))
    if not isinstance(content, str):
        raise UsageError(f"a message's content must be text, not {repr(content)[:80]}.")
    # Parquet gives every message the keys of all the others, as nulls.
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content
    }
