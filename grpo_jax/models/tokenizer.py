"""Text to token ids and back: a checkpoint's tokenizer, or one id per word of a toy task."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from grpo_jax.errors import UsageError

Messages = Sequence[Mapping[str, Any]]
Encoded = list[list[int]]


class Tokenizer(Protocol):
    stop_ids: tuple[int, ...]  # the first ends a demonstration
    chat_template: Any  # None without one

    def chat(self, messages: Messages, arguments: Mapping[str, Any], *, whole: bool = False) -> str:
        """Renders messages up to where the assistant's reply begins, or as a `whole` chat."""

    def encode(self, texts: Sequence[str], *, add_special: bool, plain: bool = False) -> Encoded:
        """With `add_special`, adds what the tokenizer puts before a text, such as BOS.

        With `plain`, text that spells a special token stays text.
        """

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Leaves out special tokens, and ids that the tokenizer does not know."""

    def fingerprint(self) -> str: ...

    def save(self, folder: Path) -> None:
        """Writes the files that Transformers' AutoTokenizer reads."""


def _transformers() -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    import transformers

    return transformers


class HuggingFaceTokenizer:
    def __init__(self, folder: Path, stop_ids: Sequence[int | list[int] | None]) -> None:
        if not any((folder / f).exists() for f in ("tokenizer.json", "vocab.json")):
            raise UsageError(f"model.name: {folder} has no tokenizer.json")
        try:
            self._inner = _transformers().AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise UsageError(
                f"model.name: cannot load the tokenizer in {folder}: {error}"
            ) from None
        listed = [self._inner.eos_token_id, *stop_ids]
        flat = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids])]
        self.stop_ids = tuple(dict.fromkeys(i for i in flat if i is not None))
        self.chat_template = self._inner.chat_template or None

    def chat(self, messages: Messages, arguments: Mapping[str, Any], *, whole: bool = False) -> str:
        unfinished = messages[-1]["role"] == "assistant" and not whole
        return self._inner.apply_chat_template(
            list(messages),
            tokenize=False,
            add_generation_prompt=not (unfinished or whole),
            continue_final_message=unfinished,
            **arguments,
        )

    def encode(self, texts: Sequence[str], *, add_special: bool, plain: bool = False) -> Encoded:
        try:
            encoded = self._inner(
                list(texts),
                add_special_tokens=add_special,
                split_special_tokens=plain,
                verbose=False,
            )
        except Exception as error:
            raise UsageError(f"the tokenizer cannot encode {texts[0][:80]!r}: {error}") from None
        bos = self._inner.bos_token_id
        # A text that spells out its own BOS gets no second one.
        return [
            ids[1:] if add_special and ids[:2] == [bos, bos] else ids
            for ids in encoded["input_ids"]
        ]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        return self._inner.backend_tokenizer.decode_batch(sequences, skip_special_tokens=True)

    def fingerprint(self) -> str:
        described = (len(self._inner), self.chat_template, self.stop_ids)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        self._inner.save_pretrained(folder)


class WordTokenizer:
    """Words separated by spaces. Id 0 is the stop token."""

    stop_ids: tuple[int, ...] = (0,)
    chat_template: Any = None

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.words = ("<eos>", *vocabulary)
        self._ids = {word: i for i, word in enumerate(self.words)}

    def chat(self, messages: Messages, arguments: Mapping[str, Any], *, whole: bool = False) -> str:
        raise UsageError("a random model has no chat template")

    def encode(self, texts: Sequence[str], *, add_special: bool, plain: bool = False) -> Encoded:
        try:
            return [[self._ids[word] for word in text.split()] for text in texts]
        except KeyError as error:
            raise UsageError(
                f"the word {error} is not in the task's vocabulary; set model.name"
            ) from None

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        words, size = self.words, len(self.words)
        return [" ".join([words[i] for i in ids if 0 < i < size]) for ids in sequences]

    def fingerprint(self) -> str:
        return " ".join(self.words)

    def save(self, folder: Path) -> None:
        import tokenizers

        inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(self._ids))
        inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        _transformers().PreTrainedTokenizerFast(
            tokenizer_object=inner, eos_token=self.words[0], pad_token=self.words[0]
        ).save_pretrained(folder)
