"""Where a rollout's steps end, and what a step scorer makes of them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.settings import Settings, setting


@dataclasses.dataclass(frozen=True)
class ProcessConfig(Settings):
    rewards: str = setting(
        "", "Scores each step: maze, environment, model:NAME or a function.", code=True
    )
    weight: float = setting(
        1.0,
        "Of the steps' part of a token's advantage.",
        least=0,
        needs=(lambda run: run.process.rewards, "without process.rewards"),
    )
    outcome_weight: float = setting(1.0, "Of the outcome's part, beside that.", least=0)


@dataclasses.dataclass(frozen=True)
class Steps:
    """A step ends after `most_tokens`, if that is not 0, or with a token that holds `delimiter`."""

    tokenizer: Tokenizer
    vocab_size: int
    delimiter: str
    most_tokens: int

    @functools.cached_property
    def delimiters(self) -> np.ndarray:
        texts = self.tokenizer.decode([[i] for i in range(self.vocab_size * bool(self.delimiter))])
        return np.flatnonzero([self.delimiter in text for text in texts]).astype(np.int32)

    def is_blank(self, piece: str) -> bool:
        """Between delimiters alone, a blank line is no step."""
        return not self.most_tokens and not piece.strip()

    def split(self, tokens: Sequence[int]) -> tuple[list[int], list[str]]:
        """Returns the index of each step's last token, and each step's text."""
        bounds = [0]
        for end, delimits in enumerate(np.isin(tokens, self.delimiters).tolist(), 1):
            if delimits or end - bounds[-1] == self.most_tokens or end == len(tokens):
                bounds.append(end)
        pieces = self.tokenizer.decode([tokens[a:b] for a, b in itertools.pairwise(bounds)])
        lasts: list[int] = []
        texts: list[str] = []
        for end, piece in zip(bounds[1:], pieces, strict=True):
            if texts and self.is_blank(piece):
                lasts[-1], texts[-1] = end - 1, texts[-1] + piece
            else:
                lasts.append(end - 1)
                texts.append(piece)
        return lasts, texts
