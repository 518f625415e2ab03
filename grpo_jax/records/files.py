"""Writing and reading that leave no half-written file behind, and name a damaged one."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from grpo_jax.errors import UsageError

FORMAT_VERSION = 2
PARTIAL = ".partial"  # suffix of a file that is still being written


def to_json(value: Any, indent: int | None = None, default: Any = None) -> str:
    """Strict JSON: NumPy values become plain ones, and what is not finite becomes null."""
    return json.dumps(_plain(value), indent=indent, allow_nan=False, default=default)


def as_json(value: Any) -> Any:
    """A copy of a value, as it reads back from a file."""
    return json.loads(to_json(value))


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return _plain(value.tolist()) if isinstance(value, np.generic | np.ndarray) else value


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a failure to write, such as a full disk, into a message."""
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror or error}. Once that is mended, run the same "
            "command again to resume"
        ) from error


def write_whole(path: Path, content: bytes | str) -> None:
    """Replaces a file in one step, once all of the new content is on disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        try:
            with partial.open("wb") as file:
                file.write(content.encode() if isinstance(content, str) else content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_document(path: Path, document: dict[str, Any]) -> None:
    write_whole(path, to_json({"format_version": FORMAT_VERSION} | document, indent=2) + "\n")


def read_document(path: Path) -> dict[str, Any] | None:
    """Reads what `write_document` wrote, or returns None if there is no such file."""
    try:
        document = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} is damaged: {error}") from None
    version = document.get("format_version") if isinstance(document, dict) else None
    if not isinstance(version, int):
        raise UsageError(f"{path} was not written by grpo_jax: it has no format_version")
    if version > FORMAT_VERSION:
        raise UsageError(f"{path} has format_version {version}; upgrade grpo_jax to read it")
    return document


@contextlib.contextmanager
def claimed(directory: Path) -> Iterator[None]:
    """Creates a directory and holds its lock, which ends with the process however that ends."""
    lock = filelock.FileLock(directory / ".lock", blocking=False)
    if directory.exists() and not directory.is_dir():
        raise UsageError(f"--workdir: {directory} is a file")
    with writing(directory):
        directory.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise UsageError(f"--workdir: {directory} is in use by a running process") from None
    try:
        yield
    finally:
        lock.release()
