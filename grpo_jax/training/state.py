"""The named parts of a run's state."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from grpo_jax.models import weights as model_weights
from grpo_jax.models.sharding import weight_shardings
from grpo_jax.models.transformer import Weights
from grpo_jax.rollout.curriculum import History


@dataclasses.dataclass
class Progress:
    """The host's part of the state: where the run is, and what it has spent."""

    step: int = 0
    position: int = 0  # in the training order
    rollouts: int = 0
    tokens: int = 0
    groups_accepted: int = 0
    groups_discarded: int = 0
    updates: int = 0
    updates_skipped: int = 0  # for a gradient that was not finite
    prompts: History = dataclasses.field(default_factory=dict)  # the curriculum's


@dataclasses.dataclass
class State:
    """Updates replace the parts in place, since they donate the old ones.

    Attributes:
      policy: What is trained: all the weights, or the adapters.
      base: The frozen weights under the adapters; empty without LoRA.
      reference: What takes the place of `policy` in the reference; None when no KL needs one.
        With LoRA and no warm start it is empty, which leaves the base.
      critic: What takes the place of `policy` in the critic, with its head; empty without one.
      past: For stale rollouts, frozen copies of `policy` before each of the last steps, oldest
        first.
    """

    policy: Weights
    base: Weights
    reference: Weights | None = None
    optimizer: Any = None
    critic: Weights = dataclasses.field(default_factory=dict)
    critic_optimizer: Any = None
    past: list[Weights] = dataclasses.field(default_factory=list)
    progress: Progress = dataclasses.field(default_factory=Progress)

    def reference_weights(self) -> Weights:
        assert self.reference is not None
        return self.base | self.reference

    def decoding_weights(self, dtype: str, mesh: Mesh, *, stale: bool = False) -> Weights:
        """The policy as the sampler wants it. Where the base already is so, it is not copied."""
        base = jax.device_put(self.base, weight_shardings(self.base, mesh, decoding=True))
        policy = self.past[0] if stale and self.past else self.policy
        return base | model_weights.for_decoding(policy, dtype, mesh)

    def shift_past(self, dtype: str, mesh: Mesh) -> Weights | None:
        """Before a step's updates: keeps the policy, and returns the copy that sampled the step."""
        if not self.past:
            return None
        self.past.append(model_weights.frozen(self.policy, dtype, mesh))
        return self.past.pop(0)
