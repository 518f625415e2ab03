"""Opens text files in the encodings that editors and spreadsheets save."""

import codecs
import gzip
import io
from pathlib import Path
from typing import IO, Any

from grpo_jax.errors import UsageError

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
# Bad bytes become a lone surrogate, which no valid text holds, so their row can be named.
_UNDECODABLE = "grpo_jax.undecodable"


def open_bytes(file: Path) -> Any:
    with file.open("rb") as stream:
        compressed = stream.read(2) == b"\x1f\x8b"
    return gzip.open(file) if compressed else file.open("rb")


def open_text(file: Path, encoding: str) -> IO[str]:
    """Opens a file with every kind of line end read as `\\n`."""
    codecs.register_error(_UNDECODABLE, lambda error: ("\udc80", error.end))  # type: ignore[attr-defined]
    with open_bytes(file) as stream:
        start = stream.read(4096)
    found = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    if not found and not encoding and start.count(0) > len(start) // 20:
        found = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    return io.TextIOWrapper(open_bytes(file), found or encoding or "utf-8", _UNDECODABLE)


def undecodable(where: str) -> UsageError:
    return UsageError(
        f"{where} is not valid Unicode text. Save the file as UTF-8, or set task.encoding "
        "(Excel's plain CSV is usually cp1252)."
    )
