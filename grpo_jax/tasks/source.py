"""What each kind of task provides, and the rule that keeps generated splits apart."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Literal

from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.example import Example, Examples
from grpo_jax.tasks.verifier import canonical_answer

Split = Literal["train", "validation", "test"]
Check = Callable[[Example, str], float | None]
"""A built-in reward: scores one completion of one example."""

GENERATED_TRAIN_SIZE = 100_000
GENERATED_EVAL_SIZE = 256


def _answer_key(example: Example, completion: str) -> str | None:
    return canonical_answer(completion)


@dataclasses.dataclass(frozen=True)
class Source:
    """The data of one task.

    Attributes:
      fingerprint: Hash of the content of all three splits.
      default_reward: The reward when `task.rewards` is empty.
      checks: Rewards that only this task can compute, by name.
      unanswered: For each split that has one, a message about its first row without a reference.
    """

    train: Examples
    validation: Examples
    test: Examples
    fingerprint: str
    default_reward: str
    checks: Mapping[str, Check] = dataclasses.field(default_factory=dict)
    vote_key: Callable[[Example, str], str | None] = _answer_key
    vocabulary: tuple[str, ...] | None = None
    notes: tuple[str, ...] = ()
    unanswered: Mapping[Split, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True)
class Pools:
    """Assigns every possible prompt to one split, by its id.

    No list of held-out prompts is consulted, so the splits stay apart at any size, and across
    tasks of a mix that can generate the same prompt.
    """

    test_share: float
    validation_share: float
    sizes: Mapping[Split, int]

    @classmethod
    def of(cls, config: TaskConfig, hold_out: bool) -> "Pools":
        validates = hold_out and config.validates
        sizes: dict[Split, int] = {
            "train": config.train_size or GENERATED_TRAIN_SIZE,
            "validation": validates * (config.validation_size or GENERATED_EVAL_SIZE),
            "test": hold_out * (config.eval_size or GENERATED_EVAL_SIZE),
        }
        validation_share = config.validation_share or min(0.1, (1 - config.eval_share) / 2)
        return cls(hold_out * config.eval_share, validates * validation_share, sizes)

    def split(self, prompt_id: str) -> Split:
        position = int(prompt_id, 16) / 2**64
        if position < self.test_share:
            return "test"
        return "validation" if position < self.test_share + self.validation_share else "train"

    def share(self, split: Split) -> float:
        held = {"test": self.test_share, "validation": self.validation_share}
        return held.get(split, 1 - sum(held.values()))
