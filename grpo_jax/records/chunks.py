"""Batches to Parquet and back: a row for each group, holding its rollouts. See docs/audit.md."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from grpo_jax.records.batch import Batch, objects
from grpo_jax.records.files import FORMAT_VERSION

_GROUP_TEXTS = ("prompt_id", "prompt", "task", "slice", "outcome")
_ROLLOUT_TEXTS = ("text", "answer", "finish", "extra")
_BY_COMPONENT = ("rewards", "rescored")
_ROLLOUT_NUMBERS = {
    "round": np.int32,
    "tokens": np.int32,
    "mask": np.bool_,
    "old_logp": np.float32,
    "ref_logp": np.float32,
    "entropy": np.float32,
    "rewards": np.float32,
    "rescored": np.float32,
    "reward": np.float32,
    "advantage": np.float32,
    "observed": np.bool_,
    "turns": np.int32,
    "malformed": np.int32,
    "level": np.int8,
    "step_rewards": np.float32,
    "values": np.float32,
    "returns": np.float32,
}
_METADATA = b"grpo_jax"


def layout(batch: Batch) -> tuple[Any, ...]:
    """What batches must have in common to share a chunk."""
    optional = [getattr(batch, name) is None for name in _ROLLOUT_NUMBERS]
    return batch.components, batch.tokens.shape[1], batch.advantage.ndim, optional


def encode(batches: Sequence[tuple[int, Batch]]) -> bytes:
    """Returns a Parquet file of some steps' batches, without their padding."""
    first = batches[0][1]
    width = first.tokens.shape[1]

    def joined(name: str) -> np.ndarray:
        return np.concatenate([getattr(batch, name) for _, batch in batches])

    length = joined("length")
    real = np.arange(width) < length[:, None]
    rollouts = {name: _texts(joined(name)) for name in _ROLLOUT_TEXTS}
    for name, dtype in _ROLLOUT_NUMBERS.items():
        if getattr(first, name) is None:
            continue
        values: np.ndarray = joined(name).astype(dtype, copy=False)
        if values.ndim == 1:
            rollouts[name] = pa.array(values)
        else:
            rollouts[name] = (
                _rows(values) if name in _BY_COMPONENT else _lists(values[real], length)
            )

    prompts = joined("prompt_tokens")
    sizes = np.concatenate([np.bincount(batch.group) for _, batch in batches])
    columns = {
        "step": np.repeat([step for step, _ in batches], [len(b.outcome) for _, b in batches]),
        **{name: _texts(joined(name)) for name in _GROUP_TEXTS},
        "prompt_tokens": _lists(np.concatenate(prompts).astype(np.int32), list(map(len, prompts))),
        "weights": _rows(joined("weights").astype(np.float32)),
        "correctness": joined("correctness").astype(np.int32),
        "rollouts": _lists(pa.StructArray.from_arrays(rollouts.values(), list(rollouts)), sizes),
    }
    header = {
        "format_version": FORMAT_VERSION,
        "components": first.components,
        "max_new_tokens": width,
    }
    sink = pa.BufferOutputStream()
    table = pa.table(columns, metadata={_METADATA: json.dumps(header)})
    pq.write_table(table, sink, compression="zstd", use_dictionary=False, write_statistics=False)
    return sink.getvalue().to_pybytes()


def decode(content: bytes, steps: Collection[int] | None = None) -> list[tuple[int, Batch]]:
    """Returns a chunk's batches, or only those of `steps`.

    Raises:
      ValueError: It is no chunk, or one of a later format.
    """
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        header = json.loads(table.schema.metadata[_METADATA])
        if (version := header["format_version"]) > FORMAT_VERSION:
            raise ValueError(f"it has format_version {version}; upgrade grpo_jax to read it")
        found = np.unique(table["step"].to_numpy(), return_index=True, return_counts=True)
        return [
            (int(step), _batch(table.slice(start, count), header))
            for step, start, count in zip(*found, strict=True)
            if steps is None or int(step) in steps
        ]
    except (pa.ArrowException, OSError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error


def _batch(table: pa.Table, header: dict[str, Any]) -> Batch:
    groups = {name: table[name].combine_chunks() for name in table.column_names}
    struct = groups["rollouts"].flatten()
    rollouts = dict(zip((field.name for field in struct.type), struct.flatten(), strict=True))
    components, length = tuple(header["components"]), _sizes(rollouts["tokens"])
    real = np.arange(header["max_new_tokens"]) < length[:, None]

    fields: dict[str, Any] = {name: objects(groups[name].to_pylist()) for name in _GROUP_TEXTS}
    fields |= {name: objects(rollouts[name].to_pylist()) for name in _ROLLOUT_TEXTS}
    for name in _ROLLOUT_NUMBERS.keys() & rollouts.keys():
        column, dtype = rollouts[name], _ROLLOUT_NUMBERS[name]
        if name in _BY_COMPONENT:
            fields[name] = _numbers(column.flatten(), dtype).reshape(len(length), len(components))
        elif pa.types.is_list(column.type):
            fields[name] = np.zeros(real.shape, dtype)
            fields[name][real] = _numbers(column.flatten(), dtype)
        else:
            fields[name] = _numbers(column, dtype)
    prompts = groups["prompt_tokens"]
    ends = np.cumsum(_sizes(prompts))[:-1]
    weights = _numbers(groups["weights"].flatten(), np.float32)
    correctness = _numbers(groups["correctness"], np.int64)
    sizes = _sizes(groups["rollouts"])
    if not sizes.all() or not np.isin(correctness, range(len(components))).all():
        raise ValueError("a group has no rollouts, or names no reward component")
    return Batch(
        components=components,
        prompt_tokens=objects(np.split(_numbers(prompts.flatten(), np.int32), ends)),
        weights=weights.reshape(len(table), len(components)),
        correctness=correctness,
        group=np.repeat(np.arange(len(table)), sizes),
        length=length,
        **fields,
    )


def _texts(values: np.ndarray) -> pa.Array:
    try:
        return pa.array(values, pa.string())
    except UnicodeEncodeError:  # half a surrogate pair, which UTF-8 cannot hold
        return pa.array([v and v.encode(errors="backslashreplace") for v in values], pa.string())


def _lists(values: np.ndarray | pa.Array, sizes: Sequence[int] | np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(sizes)).astype(np.int32), values)


def _rows(matrix: np.ndarray) -> pa.Array:
    return _lists(matrix.ravel(), np.full(len(matrix), matrix.shape[1]))


def _numbers(column: pa.Array, dtype: type) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False).astype(dtype)


def _sizes(lists: pa.Array) -> np.ndarray:
    return np.diff(lists.offsets.to_numpy())
