"""Turns examples into the text and tokens that the model sees."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.settings import check, setting
from grpo_jax.tasks import Example, Task

# Tokens by which a prompt may exceed its bytes plus the fixed text: BOS, and merges at the joins.
_SLACK = 8


@dataclasses.dataclass(frozen=True)
class PromptConfig:
    system: str = setting("", "System message, for prompts that bring none.")
    instruction: str = setting("", "Text appended, after a space, to the last user message.")
    prefill: str = setting("", "Text with which the assistant's reply starts.")
    template_args: str = setting(
        "", 'Arguments of the chat template, as a JSON object: `{"enable_thinking": false}`.'
    )
    chat: bool = setting(True, "Make a string a user message, if the model has a chat template.")
    max_tokens: int = setting(1024, "Longer prompts are refused, never cut.", least=1)

    def __post_init__(self) -> None:
        check(self)
        self.arguments()

    def arguments(self) -> dict[str, Any]:
        try:
            arguments = json.loads(self.template_args or "{}")
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            raise UsageError(f"template_args must be a JSON object, got {self.template_args!r}")
        return arguments


class Prompt(NamedTuple):
    example: Example
    text: str
    tokens: np.ndarray


@dataclasses.dataclass(frozen=True)
class Renderer:
    """Attributes:
    room: The positions that the model has left for a prompt, beside the longest completion.
    vocab_size: The rows of the model's embedding.
    """

    tokenizer: Tokenizer
    config: PromptConfig
    room: int
    vocab_size: int

    def render(self, examples: Sequence[Example]) -> list[Prompt]:
        """Renders and tokenises, refusing a prompt that is empty or too long."""
        prompts = list(map(self._prompt, examples))
        for example, _, tokens in prompts:
            if not len(tokens):
                raise UsageError(f"{example.where}: the prompt has no tokens")
            if len(tokens) > self.config.max_tokens:
                raise UsageError(
                    f"{example.where}: the prompt has {len(tokens):,} tokens, more than "
                    f"prompt.max_tokens={self.config.max_tokens}"
                )
            if len(tokens) > self.room:
                raise UsageError(
                    f"{example.where}: the prompt's {len(tokens):,} tokens and "
                    f"rollout.max_new_tokens exceed the model's max_position_embeddings by "
                    f"{len(tokens) - self.room:,}"
                )
            if tokens.max() >= self.vocab_size:
                raise UsageError(
                    f"{example.where}: the tokenizer gave id {tokens.max()}, beyond the model's "
                    f"vocab_size of {self.vocab_size}"
                )
        return prompts

    def check_lengths(self, task: Task) -> None:
        """Refuses an overlong prompt before training. A token is at least a byte, so only
        prompts with enough bytes need tokenising."""
        self.render(task.train[:1])
        fixed = 0
        if task.vocabulary is None:
            fixed = len(self._prompt(Example("", "")).tokens) + _SLACK
        for example in task.longer_than(max(0, min(self.config.max_tokens, self.room) - fixed)):
            self.render([example])

    def _prompt(self, example: Example) -> Prompt:
        config, prompt = self.config, example.prompt
        suffix = f" {config.instruction}" if config.instruction else ""
        raw = isinstance(prompt, str) and not (config.chat and self.tokenizer.chat_template)
        if raw:
            text = (f"{config.system}\n\n" if config.system else "") + f"{prompt}{suffix}"
        else:
            text = self._chat(example, suffix)
        text += config.prefill
        # A template writes its own special tokens.
        (ids,) = self.tokenizer.encode([text], add_special=raw)
        return Prompt(example, text, np.array(ids, np.int32))

    def _chat(self, example: Example, suffix: str) -> str:
        if not self.tokenizer.chat_template:
            raise UsageError(
                f"{example.where}: the prompt is a list of messages, but the tokenizer of "
                "model.name has no chat template"
            )
        prompt = example.prompt
        given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = [dict(message) for message in given]
        for message in reversed(messages):
            if message["role"] == "user":
                message["content"] += suffix
                break
        if self.config.system and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self.config.system})
        try:
            return self.tokenizer.chat(messages, self.config.arguments())
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise UsageError(f"{example.where}: the chat template failed: {error}") from None
