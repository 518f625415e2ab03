"""Reads Parquet files, which stay in memory in Arrow's compact form."""

import bisect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.tasks.readers.table import MAX_ROW_CHARACTERS, Record, Table, check_size

_BATCH_ROWS = 512


def read(file: Path, label: str) -> Table:
    import pyarrow
    import pyarrow.parquet

    batches: list[Any] = []
    starts = [0]

    def records() -> Iterator[Record]:
        numbers = itertools.count(1)
        try:
            with pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as source:
                names = source.schema_arrow.names
                if len(set(names)) < len(names):
                    raise UsageError(f"{label} has two columns of one name: {', '.join(names)}.")
                for batch in source.iter_batches(_BATCH_ROWS, use_threads=False):
                    batches.append(batch)
                    starts.append(starts[-1] + len(batch))
                    large = batch.nbytes > MAX_ROW_CHARACTERS
                    full = any(column.null_count == 0 for column in batch.columns)
                    for row, number in zip(batch.to_pylist(), numbers, strict=False):
                        if large or number == 1:  # nesting is the same in every row
                            check_size(row, f"{label}, row {number}")
                        if full or any(value is not None for value in row.values()):
                            yield number, row, number - 1
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UsageError(f"{label} is not a readable Parquet file: {error}") from error

    def unpack(index: int) -> dict[str, Any]:
        batch = bisect.bisect_right(starts, index) - 1
        return batches[batch].slice(index - starts[batch], 1).to_pylist()[0]

    return Table(label, "row", records(), unpack)
