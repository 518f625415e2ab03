"""What every reader returns, and the limits they share."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from grpo_jax.errors import UsageError

MAX_ROW_CHARACTERS = 16_000_000
MAX_DEPTH = 64

Row = Mapping[str, Any]
Record = tuple[int, Row, Any]
"""A row's number in its file, the row, and a compact form of it to keep in memory."""


def _describe(value: Any) -> str:
    if isinstance(value, dict):  # not repr, which is slow to escape the long texts kept here
        return "\1".join([f"{key}={item}" for key, item in value.items()])
    return repr(value)


@dataclasses.dataclass
class Table:
    """Rows that can be read once, and rebuilt afterwards from their compact form.

    Attributes:
      label: The file's name, for messages.
      unit: What a row's number counts: "row" or "line".
      only_text: Whether the format can hold nothing but strings.
      describe: Gives a value's text for the fingerprint, the same in every process.
      notes: What the reader passed over; complete once the records are read.
    """

    label: str
    unit: str
    records: Iterator[Record]
    unpack: Callable[[Any], Row]
    only_text: bool = False
    describe: Callable[[Any], str] = _describe
    notes: list[str] = dataclasses.field(default_factory=list)

    def where(self, number: int) -> str:
        return f"{self.label}, {self.unit} {number}"


@functools.lru_cache(maxsize=1024)
def normalise(name: str) -> str:
    """Returns a column's name without the differences of case and spacing."""
    return re.sub(r"[\s-]+", "_", trim(name).lower())


def trim(name: str) -> str:
    return name.replace("\ufeff", "").replace("\u200b", "").strip()


def too_large(where: str) -> UsageError:
    return UsageError(f"{where} is longer than the limit of {MAX_ROW_CHARACTERS:,} characters.")


def too_deep(where: str) -> UsageError:
    return UsageError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels.")


def check_size(row: Row, where: str) -> None:
    """Refuses a row that is past the limits on text or nesting."""
    level, size = list(row.values()), 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | tuple | dict):
                size += len(value)
                below += value.values() if isinstance(value, dict) else value
            if size > MAX_ROW_CHARACTERS:
                raise too_large(where)
        if not (level := below):
            return
    raise too_deep(where)
