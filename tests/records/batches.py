"""Small batches, written out by hand."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo_jax.records.batch import ACCEPTED, Batch, objects


def make_batch(scores: Sequence[Sequence[float]], width: int = 4, **fields: Any) -> Batch:
    """A group for each list of scores. Fields replace the defaults, and may be lists."""
    groups, reward = len(scores), np.concatenate(scores).astype(np.float32)
    rollouts = len(reward)
    length = np.asarray(fields.get("length", np.arange(rollouts) % width + 1))
    real = np.arange(width) < length[:, None]
    counted = np.arange(1, real.size + 1).reshape(real.shape) * real
    defaults = {
        "prompt_id": objects([f"id{i}" for i in range(groups)]),
        "prompt": objects([f"prompt {i}" for i in range(groups)]),
        "prompt_tokens": objects([np.arange(i + 1, dtype=np.int32) for i in range(groups)]),
        "task": objects(["task"] * groups),
        "slice": objects([""] * groups),
        "weights": np.ones((groups, 1), np.float32),
        "correctness": np.zeros(groups, int),
        "outcome": objects([ACCEPTED] * groups),
        "group": np.repeat(np.arange(groups), list(map(len, scores))),
        "round": np.zeros(rollouts, np.int32),
        "text": objects([f"text {i}" for i in range(rollouts)]),
        "answer": objects([str(i) for i in range(rollouts)]),
        "tokens": counted.astype(np.int32),
        "length": length,
        "mask": real,
        "old_logp": (-counted / 7).astype(np.float32),
        "entropy": np.ones(rollouts, np.float32),
        "finish": objects(["stop"] * rollouts),
        "rewards": reward[:, None],
        "reward": reward,
        "advantage": np.zeros(rollouts, np.float32),
        "extra": objects([None] * rollouts),
    }
    components = fields.pop("components", ("score",))
    for name, values in fields.items():
        dtype = defaults[name].dtype if name in defaults else np.dtype(np.float32)
        defaults[name] = objects(values) if dtype.hasobject else np.asarray(values, dtype)
    return Batch(components=components, **defaults)
