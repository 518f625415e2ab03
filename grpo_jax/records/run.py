"""A run directory's documents and logs. docs/formats.md describes them."""

import json
import os
from pathlib import Path
from typing import Any, Literal

from grpo_jax.errors import UsageError
from grpo_jax.records import files

Log = Literal["metrics", "eval", "validation", "warm_start"]
Line = dict[str, Any]
LOGS: tuple[Log, ...] = ("metrics", "eval", "validation")  # those that count training steps


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self.checkpoints = self.path / "checkpoints"
        self.audit = self.path / "audit"

    def read_config(self) -> dict[str, Any] | None:
        document = files.read_document(self.path / "config.json")
        if document is not None and not isinstance(document.get("config"), dict):
            raise UsageError(f"{self.path / 'config.json'} is damaged: it has no config")
        return document

    def require_config(self) -> dict[str, Any]:
        if (document := self.read_config()) is None:
            raise UsageError(f"{self.path} is not a run directory: it has no config.json")
        return document

    def write_config(self, document: dict[str, Any]) -> None:
        files.write_document(self.path / "config.json", document)

    def read_summary(self) -> dict[str, Any]:
        return files.read_document(self.path / "summary.json") or {}

    def write_summary(self, document: dict[str, Any]) -> None:
        files.write_document(self.path / "summary.json", document)

    def log_path(self, log: Log) -> Path:
        return self.path / f"{log}.jsonl"

    def append(self, log: Log, line: Line) -> None:
        path = self.log_path(log)
        with files.writing(path), path.open("a", encoding="utf-8") as file:
            file.write(files.to_json(line) + "\n")

    def read(self, log: Log, problems: list[str] | None = None) -> list[Line]:
        """Returns a log's sound lines, and describes the others in `problems`."""
        path = self.log_path(log)
        lines = []
        for number, text in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
            if (line := _parse(text)) is not None:
                lines.append(line)
            elif problems is not None:
                problems.append(f"{path}, line {number}: damaged or half-written")
        return lines

    def sync(self) -> None:
        """Puts the logs on disk, so that no checkpoint can be ahead of them."""
        for path in filter(Path.exists, map(self.log_path, LOGS)):
            with files.writing(path), path.open("ab") as file:
                os.fsync(file.fileno())

    def rewind(self, step: int) -> None:
        """Drops the log lines after `step`, with any half-written line among them."""
        for path in filter(Path.exists, map(self.log_path, LOGS)):
            texts = path.read_bytes().splitlines(keepends=True)
            kept = len(texts)
            while kept and (
                not texts[kept - 1].endswith(b"\n")
                or (line := _parse(texts[kept - 1])) is None
                or line["step"] > step
            ):
                kept -= 1
            if kept < len(texts):
                with files.writing(path):
                    os.truncate(path, sum(map(len, texts[:kept])))
        if step < 0:
            self.log_path("warm_start").unlink(missing_ok=True)
        for partial in self.path.glob(f"*{files.PARTIAL}"):
            partial.unlink()

    def foreign_files(self) -> list[str]:
        """What a new run here would overwrite."""
        names = ["summary.json", "sweep.json", "checkpoints", "audit"]
        names += [self.log_path(log).name for log in LOGS]
        return [name for name in names if (self.path / name).exists()]


def code_at(document: dict[str, Any], step: int) -> dict[str, Any]:
    """The fingerprints of the code that made a step, which a resumed run may have changed since."""
    code = document.get("code", {})
    for change in reversed(document.get("changes", [])):
        if change["what"] == "code" and change["after_step"] >= step:
            code = change["from"]
    return code


def first_format(document: dict[str, Any] | None) -> int:
    """The format of the release that began a run. Its settings resolve as they did then."""
    return document.get("first_format", 1) if document else files.FORMAT_VERSION


def _parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except ValueError:
        return None
    return line if isinstance(line, dict) and isinstance(line.get("step"), int) else None
