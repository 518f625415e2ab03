"""Tasks made of rows: a user's files or lists, and the splitting that data sets share with them."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.readers import read_file, read_list
from grpo_jax.tasks.readers.table import Row
from grpo_jax.tasks.rows import Rows, column_names, scan
from grpo_jax.tasks.source import Source, Split

MOST_HELD_OUT = 1000
"""The most prompts taken from the training data for one split, unless its size is set."""

_SETTINGS: dict[Split, tuple[str, str, str]] = {
    "train": ("training", "train_file", "train_size"),
    "test": ("evaluation", "eval_file", "eval_size"),
    "validation": ("validation", "validation_file", "validation_size"),
}


def load(
    config: TaskConfig,
    hold_out: bool,
    examples: Sequence[Row] | None,
    eval_examples: Sequence[Row] | None,
) -> Source:
    if examples is not None:
        train = scan(read_list(examples, "examples"), config)
    elif config.train_file:
        train = _read(config, "train")
    else:
        raise UsageError("Set task.train_file to a file of prompts, or task.name to another task.")
    return assemble({"train": train, **given(config, hold_out, eval_examples)}, config, hold_out)


def given(
    config: TaskConfig, hold_out: bool, eval_examples: Sequence[Row] | None
) -> dict[Split, Rows]:
    """Reads the held-out splits that the user supplied."""
    config = dataclasses.replace(config, demonstration_column="")
    splits: dict[Split, Rows] = {}
    if hold_out and eval_examples is not None:
        splits["test"] = scan(read_list(eval_examples, "eval_examples"), config)
    elif hold_out and config.eval_file:
        splits["test"] = _read(config, "test")
    if hold_out and config.validates and config.validation_file:
        splits["validation"] = _read(config, "validation")
    return splits


def assemble(splits: dict[Split, Rows], config: TaskConfig, hold_out: bool) -> Source:
    """Takes the missing splits out of the training rows, and cuts each to its size."""
    notes = [note for rows in splits.values() for note in rows.notes]
    total = len(splits["train"].examples)
    counts: dict[Split, int] = {
        "test": hold_out * _count(total, config.eval_share, config.eval_size),
        "validation": (hold_out and config.validates)
        * _count(total, config.validation_share, config.validation_size),
    }
    for split, count in counts.items():
        if split not in splits:
            splits["train"], splits[split] = _hold_out(splits["train"], count)
            purpose, file, _ = _SETTINGS[split]
            if taken := len(splits[split].examples):
                notes.append(
                    f"Held out {taken:,} of the {total:,} rows of {splits[split].label} "
                    f"({taken / total:.1%}) for {purpose}, since there is no task.{file}."
                )
    unanswered: dict[Split, str] = {}
    roles = (column_names(config, role) for role in ("slice", "demonstration"))
    fingerprint = hashlib.blake2b(repr(list(roles)).encode(), digest_size=8)
    for split, (purpose, _, setting) in _SETTINGS.items():
        rows, size = splits[split], getattr(config, setting)
        if size and size < len(rows.examples):
            notes.append(
                f"Using {size:,} of the {len(rows.examples):,} rows of {rows.label} "
                f"for {purpose} (task.{setting})."
            )
            rows = splits[split] = rows.take(
                np.sort(rows.examples.ids.argsort(kind="stable")[:size])
            )
        fingerprint.update(split.encode() + rows.hashes.tobytes())
        if rows.unanswered.any():
            unanswered[split] = without_answer(rows)
    return Source(
        train=splits["train"].examples,
        validation=splits["validation"].examples,
        test=splits["test"].examples,
        fingerprint=fingerprint.hexdigest(),
        default_reward="math",
        notes=tuple(notes),
        unanswered=unanswered,
        first_chat=next((rows.first_chat for rows in splits.values() if rows.first_chat), ""),
    )


def _read(config: TaskConfig, split: Split) -> Rows:
    setting = _SETTINGS[split][1]
    names = column_names(config, "prompt")
    return scan(
        read_file(getattr(config, setting), f"task.{setting}", names, config.encoding), config
    )


def _count(total: int, share: float, size: int | None) -> int:
    """Returns how many rows to hold out: a share up to a size, or the size if there is no share."""
    return min(max(1, round(share * total)), size or MOST_HELD_OUT) if share else size or 0


def _hold_out(rows: Rows, count: int) -> tuple[Rows, Rows]:
    """Parts with the rows of the `count` lowest ids, and with any repeats of their prompts."""
    ids = rows.examples.ids
    if not count or not ids.size:
        return rows, rows.take(np.zeros(0, int))
    held = ids <= np.sort(ids)[:count][-1]
    return rows.take(np.flatnonzero(~held)), rows.take(np.flatnonzero(held))


def without_answer(rows: Rows) -> str:
    example = rows.examples[int(rows.unanswered.argmax())]
    if not rows.unanswered.all():
        return f"{example.where} has none."
    return (
        f"{rows.label} has none; its other columns are: {', '.join(example.columns) or 'none'}. "
        "Set task.answer_column or task.rewards."
    )
