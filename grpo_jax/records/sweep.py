"""A sweep directory: `sweep.json` lists the runs, which are its subdirectories."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory


@dataclasses.dataclass(frozen=True)
class SweepEntry:
    """One run of a sweep.

    Attributes:
      name: Its subdirectory.
      settings: Its value of every varied key, the seed aside.
      error: Why its last attempt failed, if it did.
    """

    name: str
    settings: dict[str, Any]
    seed: int
    error: str | None = None


class SweepDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser().absolute()
        self._manifest = self.path / "sweep.json"

    def exists(self) -> bool:
        return self._manifest.exists()

    def read(self) -> list[SweepEntry]:
        """The runs, in order. The first one's settings are the baseline of comparisons."""
        document = files.read_document(self._manifest) or {"runs": []}
        try:
            return [SweepEntry(**entry) for entry in document["runs"]]
        except (KeyError, TypeError) as error:
            raise UsageError(f"{self._manifest} is damaged: {error!r}") from None

    def write(self, entries: list[SweepEntry]) -> None:
        files.write_document(self._manifest, {"runs": list(map(dataclasses.asdict, entries))})

    def run(self, entry: SweepEntry) -> RunDirectory:
        return RunDirectory(self.path / entry.name)
