"""Turns files and lists into tables of rows, whatever their format."""

import gzip
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.tasks.readers import delimited, json_rows, parquet
from grpo_jax.tasks.readers.table import Record, Table, check_size
from grpo_jax.tasks.readers.text import open_bytes, open_text

_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or ZIP archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"%PDF": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer, not the data itself",
}


def read_file(path: str, setting: str, header_names: Collection[str], encoding: str = "") -> Table:
    """Opens a data file. Its content decides the format, whatever its name says.

    Args:
      path: The file, as the user wrote it.
      setting: The setting that named it, for messages.
      header_names: Normalised column names, one of which marks the header row of a CSV file.
      encoding: The text's encoding, if it is not Unicode.
    """
    file = Path(path).expanduser()
    try:
        with open_bytes(file) as stream:
            magic = stream.read(32)
        for prefix, kind in _NOT_TEXT.items():
            if magic.startswith(prefix):
                raise UsageError(f"{path} is {kind}. Give a CSV, JSONL or Parquet file.")
        if magic.startswith(b"PAR1") or file.suffix.lower() == ".parquet":
            return parquet.read(file, path)
        with open_text(file, encoding) as text:
            start = text.read(2**16).lstrip("\ufeff \t\n")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise UsageError(f"{setting}: cannot read {path}: {reason}.") from error
    suffixes = {suffix.lower() for suffix in file.suffixes[-2:]}
    if start.startswith(("{", "[{", "[\n")) or suffixes & {".json", ".jsonl", ".ndjson"}:
        table = json_rows.read(file, path, encoding)
    else:
        table = delimited.read(file, path, encoding, header_names, tabs=".tsv" in suffixes)
    table.records = _naming_damage(table.records, path)
    return table


def read_list(rows: Sequence[Mapping[str, Any]], label: str) -> Table:
    """Wraps rows given from Python."""
    if isinstance(rows, str | Mapping) or not hasattr(rows, "__iter__") or hasattr(rows, "iloc"):
        raise UsageError(f"{label} must be a list of dicts, not a {type(rows).__name__}.")

    def records() -> Iterator[Record]:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping) or not all(isinstance(key, str) for key in row):
                raise UsageError(f"{label}, row {number}: expected a dict with text keys.")
            check_size(row, f"{label}, row {number}")
            yield number, row, dict(row)

    return Table(label, "row", records(), dict, describe=_describe)


def _describe(value: Any) -> str:
    """Returns a repr without what differs between processes: addresses and the order of sets."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(_describe, value)))
    if isinstance(value, list | tuple | dict):
        items = value.items() if isinstance(value, dict) else value
        return f"[{', '.join(map(_describe, items))}]"
    return repr(value) if isinstance(value, str) else re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _naming_damage(records: Iterator[Record], path: str) -> Iterator[Record]:
    try:
        yield from records
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UsageError(f"{path} is damaged: {error}.") from error
