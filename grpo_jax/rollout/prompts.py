"""Turns examples into the text and tokens that the model sees."""

import contextlib
import dataclasses
import datetime
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.settings import Settings, setting
from grpo_jax.tasks.environment import Stage
from grpo_jax.tasks.example import Example, as_messages
from grpo_jax.tasks.source import Source, Split
from grpo_jax.tasks.task import Task
from grpo_jax.tasks.template import Template
from grpo_jax.tasks.tools import describe_tools

# Tokens by which a prompt may exceed its bytes plus the fixed text: BOS, and merges at the joins.
_SLACK = 8
_REMEMBERED_TOKENS = 2**24
_TOKENISED_WHOLE = 2**16  # characters; a longer text is first tried by its start
CUT_MARK = " [cut]"
PLACEHOLDER = "placeholder7e3a"  # stands for a message, to find the template's text around it
_ONE_TURN = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PLACEHOLDER}]


@dataclasses.dataclass(frozen=True)
class PromptConfig(Settings):
    template: str = setting("", "Builds each prompt from columns: `Make {target} from {nums}`.")
    system: str = setting("", "System message, for prompts that bring none.")
    instruction: str = setting("", "Text appended, after a space, to the last user message.")
    prefill: str = setting("", "Text with which the assistant's reply starts.")
    template_args: str = setting(
        "", 'Arguments of the chat template, as a JSON object: `{"enable_thinking": false}`.'
    )
    date: str = setting(
        "", "The date that a chat template prints, as 2026-01-31; by default the run's first day."
    )
    chat: bool = setting(True, "Make a string a user message, if the model has a chat template.")
    max_tokens: int = setting(1024, "A longer prompt is a bad row; none is ever cut.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        Template(self.template)
        self.arguments()

    def arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.template_args or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise UsageError(f"template_args must be a JSON object, got {self.template_args!r}")
        if not self.date:
            return arguments
        try:
            day = datetime.date.fromisoformat(self.date)
        except ValueError:
            raise UsageError(f"date must be a day such as 2026-01-31, got {self.date!r}") from None
        return {"strftime_now": day.strftime} | arguments


def encode_bounded(
    tokenizer: Tokenizer, texts: Sequence[str], most: int, **options: bool
) -> list[list[int]]:
    """Each text's tokens or, if they are far more than `most`, those of its start.

    A tokenizer needs hundreds of bytes of memory for each character.
    """
    encoded = tokenizer.encode([text[:_TOKENISED_WHOLE] for text in texts], **options)
    for index, text in enumerate(texts):
        size = _TOKENISED_WHOLE
        while size < len(text) and len(encoded[index]) <= 2 * most + _SLACK:
            size *= 2
            (encoded[index],) = tokenizer.encode([text[:size]], **options)
    return encoded


class Prompt(NamedTuple):
    example: Example
    text: str
    tokens: np.ndarray


@dataclasses.dataclass(frozen=True)
class Renderer:
    """Attributes:
    room: The positions that the model has left for a prompt, beside the longest completion.
    vocab_size: The rows of the model's embedding.
    stages: By task, for those with episodes.
    """

    tokenizer: Tokenizer
    config: PromptConfig
    room: int
    vocab_size: int
    stages: Mapping[str, Stage] = dataclasses.field(default_factory=dict)
    _joins: dict[tuple[str, int], list[list[int]]] = dataclasses.field(default_factory=dict)
    _rendered: dict[tuple[str, str], Prompt] = dataclasses.field(default_factory=dict)

    def render(self, examples: Sequence[Example]) -> list[Prompt]:
        """Renders and tokenises, refusing a prompt that is empty or too long."""
        prompts = list(map(self._remembered, examples))
        for prompt in prompts:
            where, tokens = prompt.example.where, prompt.tokens
            if not len(tokens):
                raise UsageError(f"{where}: the prompt has no tokens")
            if fault := self._length_fault(prompt):
                raise UsageError(f"{where}: {fault}")
            if tokens.max() >= self.vocab_size:
                raise UsageError(
                    f"{where}: the tokenizer gave id {tokens.max()}, beyond the model's "
                    f"vocab_size of {self.vocab_size}"
                )
        return prompts

    def overlong(self, source: Source, split: Split) -> Iterator[tuple[int, str]]:
        """Yields the index of each prompt of a split that is too long, with the cause.

        A token is at least a byte, so only prompts with enough bytes need tokenising.
        """
        if not (examples := getattr(source, split)):
            return
        chats = [as_messages("")] if source.first_chat and self.tokenizer.chat_template else []
        empty = (dataclasses.replace(examples[0], prompt=prompt) for prompt in ["", *chats])
        fixed = max(len(self._prompt(example).tokens) for example in empty) + _SLACK
        for index in examples.longer_than(max(0, self._most - fixed)):
            if fault := self._length_fault(self._prompt(examples[index])):
                yield index, fault

    def check(self, task: Task) -> None:
        """Refuses a chat template that cannot render the task's prompts or turns."""
        self.render(task.train[:1])
        for name in self.stages if task.vocabulary is None else ():
            self.between_turns(Example("", "", task=name), [[]], stopped=True)

    def parted(self, example: Example, mark: str) -> tuple[Prompt, list[int]]:
        """The prompt up to a mark in its text, and the tokens of what follows the mark."""
        head, _, tail = self._text(example).rpartition(mark)
        (ids,) = self.tokenizer.encode([head], add_special=self.is_raw(example))
        (rest,) = self.tokenizer.encode([tail], add_special=False)
        return Prompt(example, head, np.array(ids, np.int32)), rest

    def observation(self, text: str, most: int, longest_token: int) -> tuple[str, list[int]]:
        """An environment's text as it is shown, and its tokens, none of which is special."""
        (ids,) = encode_bounded(self.tokenizer, [text], most, add_special=False, plain=True)
        if len(ids) <= most and len(text) <= most * longest_token:
            return text, ids
        ids = ids[:most]
        (text,) = self.tokenizer.decode([ids])
        with contextlib.suppress(UsageError):  # a toy vocabulary lacks the word
            ids += self.tokenizer.encode([CUT_MARK], add_special=False)[0]
        return text + CUT_MARK, ids

    def between_turns(
        self, example: Example, observations: Sequence[list[int]], *, stopped: bool
    ) -> list[int]:
        """The tokens from the end of one turn to the start of the next.

        `stopped` says that the model wrote the turn's stop token itself.
        """
        if self.is_raw(example):
            return [token for ids in observations for token in ids]
        key = self.stages[example.task].role, len(observations)
        if key not in self._joins:
            self._joins[key] = self._template_joins(*key)
        tokens, *joins = self._joins[key]
        repeated = stopped and tokens and tokens[0] in self.tokenizer.stop_ids
        tokens = tokens[1:] if repeated else tokens.copy()
        for ids, join in zip(observations, joins, strict=True):
            tokens += ids + join
        return tokens

    def _template_joins(self, role: str, count: int) -> list[list[int]]:
        """What the template writes after a turn and after each of `count` observations."""
        for speaker in (role, "user"):  # some templates have no role for tools
            messages = _ONE_TURN + [{"role": speaker, "content": PLACEHOLDER}] * count
            with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
                text = self.tokenizer.chat(messages, self.config.arguments())
                if len(joins := text.split(PLACEHOLDER)[1:]) == count + 1:
                    return self.tokenizer.encode(joins, add_special=False)
        if count > 1:  # where roles must alternate, as in Gemma and Mistral, they share a message
            before, after = self._template_joins(role, 1)
            return [before, *self.tokenizer.encode(["\n"] * (count - 1), add_special=False), after]
        raise UsageError("the chat template of model.name cannot render several turns")

    def stop_token(self, example: Example) -> list[int]:
        """What ends a demonstration. Gemma's template ends a turn with another token than EOS."""
        stops = self.tokenizer.stop_ids
        return list(stops[:1] if self.is_raw(example) else self._turn_end or stops[:1])

    @functools.cached_property
    def _turn_end(self) -> list[int]:
        with contextlib.suppress(jinja2.TemplateError, TypeError, ValueError):
            text = self.tokenizer.chat(_ONE_TURN, self.config.arguments(), whole=True)
            (after,) = self.tokenizer.encode([text.partition(PLACEHOLDER)[2]], add_special=False)
            return [token for token in after if token in self.tokenizer.stop_ids][:1]
        return []

    def is_raw(self, example: Example) -> bool:
        """Whether a prompt goes to the model without a chat template."""
        chat = self.config.chat and self.tokenizer.chat_template
        return isinstance(example.prompt, str) and not chat

    def _tools(self, example: Example) -> list[dict[str, Any]]:
        return list(self.stages[example.task].tools) if example.task in self.stages else []

    def _remembered(self, example: Example) -> Prompt:
        """Evaluations, epochs and a sweep's other runs ask for the same prompts again."""
        key = example.task, repr(example.prompt)
        if key not in self._rendered:
            if len(self._rendered) * self.config.max_tokens > _REMEMBERED_TOKENS:
                self._rendered.clear()
            self._rendered[key] = self._prompt(example)
        return Prompt(example, *self._rendered[key][1:])

    @property
    def _most(self) -> int:
        return max(0, min(self.config.max_tokens, self.room))

    def _length_fault(self, prompt: Prompt) -> str | None:
        count = len(prompt.tokens)
        has = (
            f"the prompt has {'at least ' * (len(prompt.text) > _TOKENISED_WHOLE)}{count:,} tokens"
        )
        if count > self.config.max_tokens:
            return f"{has}, more than prompt.max_tokens={self.config.max_tokens}."
        if count > self.room:
            return (
                f"{has}, which with rollout.max_new_tokens exceed the model's "
                f"max_position_embeddings by {count - self.room:,}."
            )
        return None

    def _prompt(self, example: Example) -> Prompt:
        text = self._text(example)
        # A template writes its own special tokens.
        (ids,) = encode_bounded(
            self.tokenizer, [text], self._most, add_special=self.is_raw(example)
        )
        return Prompt(example, text, np.array(ids, np.int32))

    def _text(self, example: Example) -> str:
        config = self.config
        suffix = f" {config.instruction}" if config.instruction else ""
        if not self.is_raw(example):
            return self._chat(example, suffix) + config.prefill
        heads = config.system, describe_tools(self._tools(example))
        head = "".join(f"{text}\n\n" for text in heads if text)
        return f"{head}{example.prompt}{suffix}{config.prefill}"

    def _chat(self, example: Example, suffix: str) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                f"{example.where}: the prompt is a list of messages, but the tokenizer of "
                "model.name has no chat template"
            )
        messages = as_messages(example.prompt)
        for message in reversed(messages):
            if message["role"] == "user":
                message["content"] += suffix
                break
        if self.config.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.config.system})
        try:
            return self._with_tools(messages, self._tools(example))
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"{example.where}: the chat template failed: {error}") from None

    def _with_tools(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        """Where a template ignores tools, the system message describes them."""
        arguments = self.config.arguments()
        text = self.tokenizer.chat(messages, arguments)
        if not tools:
            return text
        if (native := self.tokenizer.chat(messages, arguments | {"tools": tools})) != text:
            return native
        system = messages.pop(0)["content"] if messages[0]["role"] == "system" else ""
        content = f"{system}\n\n{describe_tools(tools)}".lstrip()
        return self.tokenizer.chat([{"role": "system", "content": content}, *messages], arguments)
