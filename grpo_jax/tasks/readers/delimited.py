"""Reads CSV and TSV files. Every value stays the text that it is."""

import csv
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from grpo_jax.errors import UsageError
from grpo_jax.tasks.readers.table import (
    MAX_ROW_CHARACTERS,
    Record,
    Table,
    normalise,
    too_large,
    trim,
)
from grpo_jax.tasks.readers.text import open_text, undecodable

HEADER_SEARCH_LINES = 50
_BETWEEN_CELLS = b"\xff"  # never part of UTF-8


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def read(
    file: Path, label: str, encoding: str, header_names: Collection[str], *, tabs: bool
) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    with open_text(file, encoding) as text:
        lines = list(itertools.islice(_lines(text, label), HEADER_SEARCH_LINES))
    header = _find_header(lines, "\t,;|" if tabs else ",;\t|", header_names, label)
    names = _column_names(header, label)
    # A header typed as `a, b` means that the space belongs to the separator.
    spaced = all(cell.startswith(" ") for cell in header.cells[1:]) and header.cells[0][:1] != " "
    spaced = spaced and len(names) > 1 and not any(cell.endswith(" ") for cell in header.cells)

    def records() -> Iterator[Record]:
        with open_text(file, encoding) as text:
            rest = itertools.islice(_lines(text, label), header.line, None)
            rows = csv.reader(
                rest, delimiter=header.delimiter, skipinitialspace=spaced, strict=True
            )
            number = header.line
            try:
                for number, cells in enumerate(rows, header.line + 1):
                    if any(map(str.strip, cells)):
                        packed = _pack(cells, names, header, table, number)
                        yield number, dict(zip(names, cells, strict=False)), packed
            except csv.Error as error:
                raise UsageError(
                    f"{table.where(number + 1)} has an unclosed or misplaced quotation mark "
                    f'({error}). Inside a quoted value, write it twice: "".'
                ) from None

    def unpack(packed: bytes) -> dict[str, str]:
        return dict(zip(names, map(bytes.decode, packed.split(_BETWEEN_CELLS)), strict=False))

    table = Table(label, "row", records(), unpack, only_text=True)
    above = [line.strip(f' \n"{header.delimiter}') for line in lines[: header.line - 1]]
    if titles := [line for line in above if line and not line.lower().startswith("sep=")]:
        table.notes.append(
            f"{label}: the header is row {header.line}; the text above it, from "
            f"{titles[0][:60]!r}, is not data."
        )
    return table


def _lines(text: IO[str], label: str) -> Iterator[str]:
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ROW_CHARACTERS + 1)):
            return
        if len(line) > MAX_ROW_CHARACTERS:
            raise too_large(f"{label}, line {number}")
        if line != "\x1a":  # DOS tools end a file with it
            yield line


def _find_header(lines: list[str], delimiters: str, wanted: Collection[str], label: str) -> _Header:
    """Returns the first line that names a prompt column, split at the delimiter that shows it."""
    found = []
    for number, line in enumerate(lines, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line[:100_000].lstrip("\ufeff")], delimiter=delimiter), [])
            if any(normalise(_name(cell)) in wanted for cell in cells):
                found.append(_Header(number, delimiter, cells))
    if found:  # a title may itself be the one word "Problem"
        return next((h for h in found if sum(map(bool, h.cells)) > 1), found[0])
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise UsageError(f"{label} is empty.")
    if "\udc80" in first or "\0" in first:
        raise undecodable(f"{label}, row 1")
    raise UsageError(
        f"{label} has no header row with a column called {' or '.join(wanted)}; it starts with "
        f"{first[:100]!r}. Add a header, or name the prompt's column in task.prompt_column."
    )


def _name(cell: str) -> str:
    return trim(trim(cell).strip('"'))


def _column_names(header: _Header, label: str) -> list[str]:
    names = [_name(cell) for cell in header.cells]
    while not names[-1]:
        names.pop()
    names = [name or f"column_{index}" for index, name in enumerate(names, 1)]
    seen = set()
    for name in names:
        if "\udc80" in name:
            raise undecodable(f"{label}, row {header.line}")
        if normalise(name) in seen:
            raise UsageError(f"{label}, row {header.line}: two columns are called {name!r}.")
        seen.add(normalise(name))
    return names


def _pack(cells: list[str], names: list[str], header: _Header, table: Table, number: int) -> bytes:
    """Checks a row against the header, and returns it as one compact string."""
    if len(cells) != len(names) and (
        len(cells) < len(names) or "".join(cells[len(names) :]).strip()
    ):
        raise UsageError(
            f"{table.where(number)} has {len(cells)} values, but the header has {len(names)} "
            f"columns. A value that holds {header.delimiter!r} or a line break must be quoted."
        )
    if cells[-1] == header.cells[-1] and list(map(_name, cells)) == list(map(_name, header.cells)):
        raise UsageError(f"{table.where(number)} repeats the header. Remove it.")
    if sum(map(len, cells)) > MAX_ROW_CHARACTERS:
        raise too_large(table.where(number))
    try:
        return _BETWEEN_CELLS.join(map(str.encode, cells))
    except UnicodeEncodeError:
        raise undecodable(table.where(number)) from None
