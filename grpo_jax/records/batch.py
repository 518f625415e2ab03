"""The one batch type: what a step sampled, as the trainer uses it and as the audit stores it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

# What was done with a group: trained on, dropped as flat, or not needed to fill the batch.
ACCEPTED, FLAT, SURPLUS = "accepted", "flat", "surplus"

_PER_GROUP = {"axis": "group"}
_PER_ROLLOUT = {"axis": "rollout"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
    """B groups with R rollouts between them, each padded with zeros to T tokens.

    Groups may be uneven. Rollouts name their group and are sorted by it. Those with a common
    prefix, be it only the prompt, form a tree, which the layout for the device finds from the
    tokens themselves. Strings and ragged values are object arrays. The fields that may be None
    belong to one method each.

    Attributes:
      components: Names of the K reward components.
      weights: [B, K] each component's weight for the group's task.
      correctness: [B] the component that says whether an answer is right.
      outcome: [B] ACCEPTED, FLAT or SURPLUS.
      round: [R] the sampling round within the step, from 0.
      answer: [R] the final answer in canonical form, or None.
      tokens: [R, T] the completion, with its stop token.
      mask: [R, T] tokens that are trained on, if the group is accepted.
      old_logp: [R, T] the sampler's log-probabilities.
      entropy: [R] the sampler's mean entropy per token.
      finish: [R] why the rollout ended: stop, length or stop_string; or an episode's done,
        turns or error.
      rewards: [R, K] raw, in float32; NaN means unscored.
      reward: [R] shaped.
      advantage: [R], or [R, T] when it differs by token; zero in discarded groups.
      extra: [R] a JSON object of what reward functions passed to `log_extra`, or None.
      rescored: [R, K] a second scoring, to measure a judge's noise.
      ref_logp: [R, T] under the reference, when KL is charged in the reward.
      observed: [R, T] in episodes, the tokens that the environment wrote.
      turns: [R] in episodes, the model's turns; `malformed` of them were not understood.
      level: [R, T] in a tree, how many forks lie before each token.
      step_rewards: [R, T] a step's score on its last token, and NaN on the other tokens.
      values: [R, T] the critic's, before its update; `returns` are its targets.
    """

    components: tuple[str, ...]

    prompt_id: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    prompt: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    prompt_tokens: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    task: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    slice: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    weights: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    correctness: np.ndarray = dataclasses.field(metadata=_PER_GROUP)
    outcome: np.ndarray = dataclasses.field(metadata=_PER_GROUP)

    group: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    round: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    text: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    answer: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    tokens: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    length: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    mask: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    old_logp: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    entropy: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    finish: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    rewards: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    reward: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    advantage: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    extra: np.ndarray = dataclasses.field(metadata=_PER_ROLLOUT)
    rescored: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    ref_logp: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    observed: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    turns: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    malformed: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    level: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    step_rewards: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    values: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)
    returns: np.ndarray | None = dataclasses.field(default=None, metadata=_PER_ROLLOUT)

    @property
    def accepted(self) -> np.ndarray:
        return self.outcome == ACCEPTED

    @property
    def sampled(self) -> np.ndarray:
        """[R, T] the tokens that the model chose."""
        real = np.arange(self.tokens.shape[1]) < self.length[:, None]
        return real if self.observed is None else real & ~self.observed

    @property
    def output_tokens(self) -> np.ndarray:
        """[R] how many tokens the model chose."""
        return self.length if self.observed is None else self.length - self.observed.sum(axis=1)

    @property
    def score(self) -> np.ndarray:
        """[R] the raw correctness component."""
        return self.rewards[np.arange(len(self.group)), self.correctness[self.group]]

    def slice_names(self, *, mixed: bool) -> np.ndarray:
        """[B] what results are broken down by. In a mix of tasks, it starts with the task."""
        if not mixed:
            return self.slice
        pairs = zip(self.task, self.slice, strict=True)
        return objects([f"{task}/{name}" if name else task for task, name in pairs])

    def varies(self, values: np.ndarray) -> np.ndarray:
        """[B] whether a group's scored values[R] differ: whether it can teach anything."""
        starts = np.searchsorted(self.group, np.arange(len(self.outcome)))
        return np.fmax.reduceat(values, starts) > np.fmin.reduceat(values, starts)

    def replace(self, **fields: Any) -> "Batch":
        return dataclasses.replace(self, **fields)

    def select(self, groups: np.ndarray) -> "Batch":
        """The groups where the boolean groups[B] is true, numbered from 0 again."""
        if groups.all():
            return self
        rollouts = groups[self.group]
        fields = {name: values[groups] for name, values in self._along("group").items()}
        fields |= {name: values[rollouts] for name, values in self._along("rollout").items()}
        return self.replace(**fields | {"group": (np.cumsum(groups) - 1)[fields["group"]]})

    def with_groups(self, other: "Batch") -> "Batch":
        """Appends the groups of another batch."""
        theirs = other._along("group")
        fields = {k: np.concatenate([v, theirs[k]]) for k, v in self._along("group").items()}
        numbers = len(self.outcome) + np.arange(len(other.outcome))
        return self.replace(**fields).with_rollouts(other, numbers)

    def with_rollouts(self, other: "Batch", groups: np.ndarray) -> "Batch":
        """Adds the rollouts of the other batch's group i to this one's group groups[i]."""
        theirs = other._along("rollout") | {"group": groups[other.group]}
        fields = {k: np.concatenate([v, theirs[k]]) for k, v in self._along("rollout").items()}
        order = np.argsort(fields["group"], kind="stable")
        return self.replace(**{name: values[order] for name, values in fields.items()})

    def _along(self, axis: str) -> dict[str, np.ndarray]:
        names = (f.name for f in dataclasses.fields(self) if f.metadata.get("axis") == axis)
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


def objects(values: Sequence[Any]) -> np.ndarray:
    """A one-dimensional array of anything, even of arrays that have equal lengths."""
    return np.fromiter(values, object, len(values))
