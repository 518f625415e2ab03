"""Small records, written out by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo_jax import presets
from grpo_jax.config import resolve
from grpo_jax.records.batch import (
    ACCEPTED,
    Batch,
    Credit,
    Predictions,
    Prompts,
    Record,
    Rewards,
    Rollouts,
    Selection,
    objects,
)
from grpo_jax.training.advantages import Estimator

_TYPES = {"observed": bool, "level": np.int8, "turns": np.int32, "malformed": np.int32}


def make_record(
    scores: Sequence[Sequence[float]],
    width: int = 4,
    reward_names: tuple[str, ...] = ("score",),
    **fields: Any,
) -> Record:
    """A group for each list of scores.

    Fields replace the defaults, and may be lists. Those of `Prompts` start with `prompt_`.
    """
    groups, reward = len(scores), np.concatenate(scores).astype(np.float32)
    rollouts = len(reward)
    length = np.asarray(fields.get("length", np.arange(rollouts) % width + 1))
    real = np.arange(width) < length[:, None]
    counted = np.arange(1, real.size + 1).reshape(real.shape) * real
    arrays = {
        "prompt_id": objects([f"id{i}" for i in range(groups)]),
        "prompt_text": objects([f"prompt {i}" for i in range(groups)]),
        "prompt_tokens": objects([np.arange(i + 1, dtype=np.int32) for i in range(groups)]),
        "prompt_task": objects(["task"] * groups),
        "prompt_slice": objects([""] * groups),
        "outcome": objects([ACCEPTED] * groups),
        "group": np.repeat(np.arange(groups), list(map(len, scores))),
        "round": np.zeros(rollouts, np.int32),
        "text": objects([f"text {i}" for i in range(rollouts)]),
        "answer": objects([str(i) for i in range(rollouts)]),
        "tokens": counted.astype(np.int32),
        "length": length,
        "mask": real,
        "sampler_logp": (-counted / 7).astype(np.float32),
        "entropy": np.ones(rollouts, np.float32),
        "finish": objects(["stop"] * rollouts),
        "components": reward[:, None],
        "weights": np.ones((rollouts, 1), np.float32),
        "correctness": np.zeros(rollouts, int),
        "reward": reward,
        "advantage": np.zeros(rollouts, np.float32),
        "extra": objects([None] * rollouts),
    }
    for name, values in fields.items():
        dtype = arrays[name].dtype if name in arrays else np.dtype(_TYPES.get(name, np.float32))
        arrays[name] = objects(values) if dtype.hasobject else np.asarray(values, dtype)

    def part(kind: Any, prefix: str = "") -> Any:
        return kind._make(arrays.pop(prefix + name, None) for name in kind._fields)

    batch = Batch(reward_names, part(Prompts, "prompt_"), part(Rollouts), part(Rewards))
    record = Record(batch, part(Selection), part(Predictions), part(Credit))
    assert not arrays, f"no such fields: {list(arrays)}"
    return record


def credited(record: Record, settings: dict[str, Any]) -> Credit:
    """The credit that a run with these settings gives to the record's rollouts."""
    estimator = Estimator(resolve(presets.files(), settings))
    return estimator.credit(1, record.batch, record.selection, record.predictions)
