"""GSM8K and other text data sets of TensorFlow Datasets, read without TensorFlow."""

import contextlib
import dataclasses
import importlib
import io
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.tasks import files
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.example import digest
from grpo_jax.tasks.readers import read_file
from grpo_jax.tasks.readers.table import Record, Row, Table
from grpo_jax.tasks.rows import Rows, scan
from grpo_jax.tasks.source import Source, Split

_FORMAT = "array_record"  # TFDS's own TFRecord files can only be read with TensorFlow
_TEXT_PACKAGES = ("text", "question_answering", "summarization", "translate", "text_simplification")


def load(config: TaskConfig, hold_out: bool, eval_examples: Sequence[Row] | None) -> Source:
    name = config.name.removeprefix("tfds:")
    splits = files.given(config, hold_out, eval_examples)
    if name == "gsm8k":
        config = dataclasses.replace(
            config,
            answer_column=config.answer_column or "short_answer",
            demonstration_column=config.demonstration_column or "answer",
        )
    builder = _prepared(name, config.source_dir)
    for split, theirs in _choose_splits(name, list(builder.info.splits), config, hold_out).items():
        if split not in splits:
            splits[split] = _read(builder, theirs, config)
    return files.assemble(splits, config, hold_out)


def _choose_splits(
    name: str, available: list[str], config: TaskConfig, hold_out: bool
) -> dict[Split, str]:
    if "train" not in available:
        raise UsageError(f"{name} has no split called train, only: {', '.join(available)}.")
    chosen: dict[Split, str] = {"train": "train"}
    held_out = [split for split in ("test", "validation", "dev") if split in available]
    if hold_out and held_out:
        chosen["test"] = held_out[0]
    if hold_out and config.validates and len(held_out) > 1:
        chosen["validation"] = held_out[1]
    return chosen


def _read(builder: Any, split: str, config: TaskConfig) -> Rows:
    def records() -> Iterator[Record]:
        source = builder.as_data_source(split)
        for start in range(0, len(source), 1024):
            batch = source.__getitems__(list(range(start, min(start + 1024, len(source)))))
            for number, record in enumerate(batch, start + 1):
                row = _plain(record)
                yield number, row, row

    try:
        rows = scan(Table(f"{builder.name} ({split})", "record", records(), dict), config)
    except (NotImplementedError, ImportError, UnicodeError) as error:
        raise UsageError(
            f"Cannot read {builder.data_dir}: it must hold text, prepared with "
            f"--file_format={_FORMAT}. {error}"
        ) from error
    # The order of TFDS's records depends on how they were prepared. That of their content does not.
    return rows.take(rows.hashes.argsort(kind="stable"))


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def _prepared(name: str, source_dir: str) -> Any:
    """Returns a builder whose data is on disk, preparing it first if need be."""
    folder = Path(source_dir).expanduser().resolve()
    if source_dir and not folder.is_dir():
        raise UsageError(f"task.source_dir: {source_dir} is not a folder.")
    local = None
    if name == "gsm8k" and source_dir and not _prepared_in(folder, name):
        local = {
            split: _gsm8k_rows(Path(source_dir) / f"{split}.jsonl") for split in ("train", "test")
        }

    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # or it asks Google Cloud Storage about every data set
    cache = Path(tfds.core.constants.get_default_data_dir()).expanduser()
    with _quiet():
        if source_dir and not local:
            if (found := _prepared_in(folder, name)) is None:
                raise UsageError(f"task.source_dir: {source_dir} holds no prepared copy of {name}.")
            return tfds.builder_from_directory(found)
        builder = _local_gsm8k(local, cache) if local else _catalogue_builder(tfds, name, cache)
        if not builder.is_prepared():
            tfds.disable_progress_bar()
            _prepare(builder, tfds.download.DownloadConfig(try_download_gcs=False))
    return builder


def _prepare(builder: Any, download_config: Any) -> None:
    import filelock

    try:
        builder.data_path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{builder.data_path.parent}.lock"):  # runs may start together
            builder.download_and_prepare(download_config=download_config)
    except Exception as error:
        offline = "train.jsonl and test.jsonl" if builder.name == "gsm8k" else "a prepared copy"
        raise UsageError(
            f"Could not prepare {builder.name} in {builder.data_dir}: {str(error)[:300]}. Offline, "
            f"set task.source_dir to a folder with {offline}. TFDS_DATA_DIR moves the cache."
        ) from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Keeps TFDS off standard output, which may be carrying JSON, and hides its warnings."""
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.setLevel(level)


def _prepared_in(folder: Path, name: str) -> Path | None:
    """Finds a prepared data set: the folder itself, or its latest version in a TFDS data folder."""
    if (folder / "dataset_info.json").exists():
        return folder
    versions = [path.parent for path in folder.glob(f"{name}/[0-9]*.*.*/dataset_info.json")]
    finished = [path for path in versions if path.name.replace(".", "").isdigit()]
    return max(finished, key=lambda path: [*map(int, path.name.split("."))], default=None)


def _catalogue_builder(tfds: Any, name: str, cache: Path) -> Any:
    """Builds `NAME` or `NAME/CONFIG`. `tfds.builder` would need TensorFlow, and may go online."""
    base, _, variant = name.partition("/")
    try:
        builder_class = _builder_class(tfds.core.registered, base)
        builder = builder_class(config=variant or None, data_dir=cache)
        if builder.is_prepared():
            return builder
        return builder_class(config=variant or None, data_dir=cache, file_format=_FORMAT)
    except (ValueError, ImportError) as error:
        raise UsageError(f"task.name: TensorFlow Datasets cannot load {name}: {error}") from error


def _builder_class(registry: Any, name: str) -> Any:
    for package in _TEXT_PACKAGES:  # older data sets are registered by importing their package
        with contextlib.suppress(registry.DatasetNotFoundError):
            return registry.imported_builder_cls(name)
        with contextlib.suppress(ImportError):
            importlib.import_module(f"tensorflow_datasets.{package}")
    return registry.imported_builder_cls(name)


def _gsm8k_rows(path: Path) -> list[dict[str, str]]:
    table, rows = read_file(str(path), "task.source_dir", ["question"]), []
    for number, row, _ in table.records:
        question, answer = row.get("question"), row.get("answer")
        if not (isinstance(question, str) and isinstance(answer, str) and "#### " in answer):
            raise UsageError(
                f"{table.where(number)} is not in GSM8K's form: a question, and an answer that "
                "ends with '#### ' and the result."
            )
        annotation, _, short = answer.rpartition("#### ")
        rows.append(
            {
                "question": question,
                "answer": answer,
                "annotation": annotation,
                "short_answer": short,
            }
        )
    if not rows:
        raise UsageError(f"{path} has no rows.")
    return rows


def _local_gsm8k(splits: dict[str, list[dict[str, str]]], cache: Path) -> Any:
    """Returns TFDS's GSM8K builder, fed these rows. Each content is cached in its own folder."""
    from tensorflow_datasets.text.gsm8k import gsm8k

    class Local(gsm8k.Gsm8k, skip_registration=True):  # type: ignore[call-arg]
        name = "gsm8k"
        pkg_dir_path = gsm8k.Gsm8k._get_pkg_dir_path()

        def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
            return {split: enumerate(rows) for split, rows in splits.items()}

    return Local(data_dir=cache / "grpo_jax" / digest(json.dumps(splits)), file_format=_FORMAT)
