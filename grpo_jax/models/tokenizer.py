"""Text to token ids and back: a checkpoint's tokenizer, or one made from a task's vocabulary."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from grpo_jax import terminal
from grpo_jax.errors import UsageError

Messages = Sequence[Mapping[str, Any]]
Encoded = list[list[int]]

_UNKNOWN = "\ufffd"  # in a task's vocabulary, it stands for all that is not there
# Markup such as <think>, as opposed to the tokens that frame a text or pad it.
_TAG = re.compile(r"<(?:think|answer|tool_call)>|</(?!s>)\w+>")
# A tokenizer's files and chat templates, in any release of Transformers.
_FILES = (
    *("tokenizer.*", "tokenizer_config.json", "vocab.json", "merges.txt", "tekken.json"),
    *("added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
)


class Tokenizer(Protocol):
    stop_ids: tuple[int, ...]  # the first is the tokenizer's own EOS
    chat_template: Any  # None without one

    def chat(self, messages: Messages, arguments: Mapping[str, Any], *, whole: bool = False) -> str:
        """Renders messages up to where the assistant's reply begins, or as a `whole` chat."""

    def encode(self, texts: Sequence[str], *, add_special: bool, plain: bool = False) -> Encoded:
        """With `add_special`, adds what the tokenizer puts before a text, such as BOS.

        With `plain`, text that spells a special token stays text.
        """

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Leaves out unknown ids, and special tokens other than tags such as `<think>`."""

    def vocabulary(self) -> dict[str, int]:
        """Each token's id."""

    def fingerprint(self) -> str: ...

    def save(self, folder: Path) -> None:
        """Writes the files that Transformers' AutoTokenizer reads."""


def _transformers() -> Any:
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # "PyTorch was not found"
    import transformers

    return transformers


def _loader(folder: Path) -> str:
    """`AutoTokenizer` imports PyTorch, for seconds, so it is skipped where its choice is plain."""

    def read(name: str, key: str) -> Any:
        path = folder / name
        return json.loads(path.read_bytes()).get(key) if path.exists() else None

    label = read("tokenizer_config.json", "tokenizer_class")
    plain = label in ("TokenizersBackend", "PreTrainedTokenizerFast", "GPT2Tokenizer")
    return label if plain and read("config.json", "model_type") == "llama" else "AutoTokenizer"


def _load(folder: Path) -> Any:
    """Transformers rebuilds a tokenizer from the class that it is labelled with.

    Some releases so turn a byte-level one labelled `LlamaTokenizerFast` into one that drops every
    space. Then `tokenizer.json` is loaded as it is.
    """
    import tokenizers

    transformers, file = _transformers(), folder / "tokenizer.json"
    loaded = getattr(transformers, _loader(folder)).from_pretrained(folder, trust_remote_code=False)
    if file.exists() and not isinstance(
        loaded.backend_tokenizer.decoder, tokenizers.decoders.ByteLevel
    ):
        decoder = json.loads(file.read_bytes()).get("decoder") or {}
        if decoder.get("type") == "ByteLevel":
            return transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return loaded


def _clock(strftime: Callable[[str], str]) -> str:
    """A macro to replace a chat template's `strftime_now`, since no function can be passed in."""
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"]
    filters = "".join(f"|replace('{code}', {json.dumps(strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class HuggingFaceTokenizer:
    def __init__(self, folder: Path, stop_ids: Sequence[int | list[int] | None]) -> None:
        if not any((folder / f).exists() for f in ("tokenizer.json", "vocab.json")):
            raise UsageError(f"model.name: {folder} has no tokenizer.json")
        try:
            self._inner = _load(folder)
        except Exception as error:  # the Rust tokenizer raises plain Exception
            raise UsageError(
                f"model.name: cannot load the tokenizer in {folder}: {error}"
            ) from None
        self._folder = folder.absolute()
        listed = [self._inner.eos_token_id, *stop_ids]
        flat = [i for ids in listed for i in (ids if isinstance(ids, list) else [ids])]
        self.stop_ids = tuple(dict.fromkeys(i for i in flat if i is not None))
        self.chat_template = self._inner.chat_template or None
        added = self._inner.backend_tokenizer.get_added_tokens_decoder()
        special = {token.content: i for i, token in added.items() if token.special}
        tags = {tag for t in special if _TAG.fullmatch(t) for tag in (t, t.replace("/", ""))}
        self._hidden = {i for text, i in special.items() if text not in tags}
        self._has_special_tags = bool(tags)

    def chat(self, messages: Messages, arguments: Mapping[str, Any], *, whole: bool = False) -> str:
        unfinished = messages[-1]["role"] == "assistant" and not whole
        arguments = dict(arguments)
        if strftime := arguments.pop("strftime_now", None):
            text = self._inner.get_chat_template(*map(arguments.get, ("chat_template", "tools")))
            arguments["chat_template"] = _clock(strftime) * ("strftime_now" in text) + text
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
        if keeps := self._has_special_tags:
            sequences = [[i for i in ids if i not in self._hidden] for ids in sequences]
        return self._inner.backend_tokenizer.decode_batch(sequences, skip_special_tokens=not keeps)

    def vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    def fingerprint(self) -> str:
        described = (len(self._inner), self.chat_template, self.stop_ids)
        return hashlib.sha256(repr(described).encode()).hexdigest()

    def save(self, folder: Path) -> None:
        """Copies the files: if they were written anew, older releases could not read them."""
        for path in (path for pattern in _FILES for path in self._folder.glob(pattern)):
            copy = folder / path.relative_to(self._folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
        if not (folder / "tokenizer.json").exists():
            self._inner.backend_tokenizer.save(str(folder / "tokenizer.json"))


class WordTokenizer:
    """One id for each word, or for each character if a space is among them. Id 0 is the stop."""

    stop_ids: tuple[int, ...] = (0,)
    chat_template: Any = None

    def __init__(self, vocabulary: Sequence[str]) -> None:
        self.words = ("<eos>", *vocabulary)
        self._ids = {word: i for i, word in enumerate(self.words)}
        self._by_character = " " in self._ids
        self._warned = False

    def chat(self, messages: Messages, arguments: Mapping[str, Any], *, whole: bool = False) -> str:
        raise UsageError("a random model has no chat template")

    def encode(self, texts: Sequence[str], *, add_special: bool, plain: bool = False) -> Encoded:
        ids, pieces = self._ids, texts if self._by_character else map(str.split, texts)
        return [[ids[t] if t in ids else self._unknown(t) for t in tokens] for tokens in pieces]

    def _unknown(self, token: str) -> int:
        lacking = f"{token!r} is not in the vocabulary that was made from the task"
        advice = "model.name" if self._by_character else "model.tokens=characters"
        if _UNKNOWN not in self._ids:
            raise UsageError(f"{lacking}; set {advice}")
        if not self._warned:
            self._warned = True
            terminal.say(
                f"warning: {lacking}, so the model reads it, and any other such text, as one "
                f"unknown token. If that matters, set {advice}"
            )
        return self._ids[_UNKNOWN]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        words, size, joint = self.words, len(self.words), "" if self._by_character else " "
        return [joint.join([words[i] for i in ids if 0 < i < size]) for ids in sequences]

    def vocabulary(self) -> dict[str, int]:
        return self._ids

    def fingerprint(self) -> str:
        return " ".join(self.words)

    def save(self, folder: Path) -> None:
        import tokenizers

        if self._by_character:
            inner = tokenizers.Tokenizer(tokenizers.models.BPE(self._ids, [], unk_token=_UNKNOWN))
            inner.decoder = tokenizers.decoders.Fuse()
        else:
            inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(self._ids, _UNKNOWN))
            inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        inner.add_special_tokens([self.words[0]])
        inner.save(str(folder / "tokenizer.json"))
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",  # a name that every release knows
            "model_input_names": ["input_ids", "attention_mask"],
            "eos_token": self.words[0],
            "pad_token": self.words[0],
            "split_special_tokens": self._by_character,
        }
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
