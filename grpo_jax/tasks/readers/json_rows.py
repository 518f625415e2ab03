"""Reads JSON Lines and JSON, a piece at a time, so that memory holds little beyond the rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from grpo_jax.errors import UsageError
from grpo_jax.tasks.readers.table import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    Record,
    Table,
    check_size,
    too_deep,
    too_large,
)
from grpo_jax.tasks.readers.text import open_text, undecodable

_CHUNK = 2**20
_NEXT = re.compile("[^ \t\n\ufeff\x1a\x1e]")


class WrittenFloat(float):
    """A JSON number that remembers its digits, so that the answer 1.50 is not 1.5."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) != len(pairs):
        seen: set[str] = set()
        repeated = next(key for key, _ in pairs if key in seen or seen.add(key))  # type: ignore[func-returns-value]
        raise ValueError(f"the key {repeated!r} appears twice")
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=WrittenFloat)


def read(file: Path, label: str, encoding: str) -> Table:
    """Reads a run of objects, an array of them, or one object that holds the rows or columns."""

    def records() -> Iterator[Record]:
        with open_text(file, encoding) as text:
            scanner = _Scanner(text, label)
            if scanner.peek() == "[":
                yield from _array(scanner, table)
            elif scanner.peek():
                first = scanner.record()
                if not scanner.peek() and (rows := _rows_inside(first[1], label)) is not None:
                    table.unit = "row"
                    yield from ((number, row, row) for number, row in enumerate(rows, 1))
                    return
                yield first
                while scanner.peek():
                    yield scanner.record()

    def unpack(packed: bytes | dict[str, Any]) -> dict[str, Any]:
        return _DECODER.decode(packed.decode()) if isinstance(packed, bytes) else packed

    table = Table(label, "line", records(), unpack)
    return table


class _Scanner:
    """A position in a JSON text, of which only the part ahead is in memory."""

    def __init__(self, text: IO[str], label: str) -> None:
        self._text, self._label = text, label
        self._buffer, self._at = "", 0
        self.line = 1
        self.row = 0  # counted within an array, where one line may hold all the rows

    def where(self, lines_ahead: int = 0) -> str:
        row = f"row {self.row} on " if self.row else ""
        return f"{self._label}, {row}line {self.line + lines_ahead}"

    def peek(self) -> str:
        """Moves to the next character that is not white space; empty at the end."""
        while not (found := _NEXT.search(self._buffer, self._at)):
            self._move(len(self._buffer))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def accept(self, character: str) -> bool:
        if found := self.peek() == character:
            self._at += 1
        return found

    def record(self) -> Record:
        value, end = self._value()
        source = self._buffer[self._at : end]
        if len(source) > MAX_ROW_CHARACTERS:
            raise too_large(self.where())
        if not isinstance(value, dict):
            raise UsageError(
                f'{self.where()} is {source[:40]}, not an object like {{"prompt": …}}.'
            )
        if source.count("{") + source.count("[") > MAX_DEPTH:
            check_size(value, self.where())
        try:
            record = self.row or self.line, value, source.encode()
        except UnicodeEncodeError as error:
            raise undecodable(self.where(source.count("\n", 0, error.start))) from None
        self._move(end)
        return record

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self._buffer) - 16 or "Unterminated" in error.msg
                if cut_off and len(self._buffer) - self._at > MAX_ROW_CHARACTERS:
                    raise too_large(self.where()) from None
                ahead = self._buffer.count("\n", self._at, error.pos)
                near = self._buffer[error.pos : error.pos + 30].partition("\n")[0]
                if not (cut_off and self._read_more()):
                    place = (f"on line {self.line + ahead} " if ahead else "") + f"at {near!r}"
                    raise UsageError(
                        f"{self.where()} is not valid JSON: {error.msg.removesuffix(' at')} "
                        f"{place if near else 'at the end of the line'}."
                    ) from None
            except RecursionError:
                raise too_deep(self.where()) from None
            except ValueError as error:
                raise UsageError(f"{self.where()}: {str(error).partition(';')[0]}.") from None

    def _move(self, position: int) -> None:
        self.line += self._buffer.count("\n", self._at, position)
        self._at = position

    def _read_more(self) -> bool:
        more = self._text.read(max(_CHUNK, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)


def _array(scanner: _Scanner, table: Table) -> Iterator[Record]:
    table.unit = "row"
    scanner.accept("[")
    while not scanner.accept("]"):
        scanner.row += 1
        yield scanner.record()
        if not scanner.accept(",") and scanner.peek() != "]":
            raise UsageError(f"{scanner.where()} is followed by neither a comma nor a bracket.")
    if scanner.peek():
        raise UsageError(f"{table.label}, line {scanner.line}: text follows the array of rows.")


def _rows_inside(document: Any, label: str) -> list[dict[str, Any]] | None:
    """Returns the rows of `{"data": [rows]}` or of an object of columns; None if it is one row."""
    if any(key.strip().lower() in ("prompt", "question", "problem") for key in document):
        return _transposed(document)
    lists = [
        key
        for key, value in document.items()
        if value
        and isinstance(value, list)
        and all(isinstance(row, dict) and "role" not in row for row in value)
    ]
    if len(lists) > 1:
        raise UsageError(
            f"{label} holds several lists of rows ({', '.join(lists)}). Give each its own file."
        )
    return document[lists[0]] if lists else _transposed(document)


def _transposed(document: dict[str, Any]) -> list[dict[str, Any]] | None:
    columns = []
    for value in document.values():
        if isinstance(value, dict) and list(value) == list(next(iter(document.values()))):
            value = list(value.values()) if all(map(str.isdecimal, value)) else None  # pandas
        if not isinstance(value, list) or any(isinstance(v, dict) and "role" in v for v in value):
            return None
        columns.append(value)
    if len(set(map(len, columns))) != 1:
        return None
    return [dict(zip(document, row, strict=True)) for row in zip(*columns, strict=True)]
