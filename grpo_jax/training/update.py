"""Turns a batch with advantages into optimizer updates."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from grpo_jax import hosts, objective
from grpo_jax.models.packing import Microbatch, Packer
from grpo_jax.models.passes import batch_logp, slot_logp
from grpo_jax.models.prefixes import power_of_two
from grpo_jax.models.transformer import Transformer, Weights
from grpo_jax.records.batch import Batch
from grpo_jax.training.gradient import (
    LossFunction,
    Targets,
    accumulated,
    microbatch_gradient,
    zero_gradient,
)
from grpo_jax.training.optimizer import Optimizer
from grpo_jax.training.state import State


@dataclasses.dataclass
class Minibatch:
    """One update's rollouts, laid out once for all epochs. Lists have an entry per microbatch."""

    microbatches: list[Microbatch]
    targets: list[Targets]
    ref_logp: list[jax.Array | None]
    old_logp: list[jax.Array | None]  # None while the policy is still the one that sampled
    tokens: int


class Outcome(NamedTuple):
    """One update's results, still on the device."""

    sums: list[dict[str, jax.Array]]
    tokens: int
    grad_norm: jax.Array


@dataclasses.dataclass(frozen=True)
class Learner:
    """Attributes:
    function: A user's replacement for `token_losses`.
    """

    model: Transformer
    mesh: Mesh
    packer: Packer
    optimizer: Optimizer
    loss: objective.LossConfig
    temperature: float = 1.0
    function: LossFunction | None = None

    def learn(
        self,
        state: State,
        batch: Batch,
        rate: float,
        parts: Sequence[np.ndarray],
        epochs: int,
        old_policy: Weights | None = None,
    ) -> list[Outcome]:
        """Updates once for each part, a boolean selection of groups, in each epoch.

        Ratios are to `old_policy`, which by default is the policy as it is now.
        """
        minibatches = []
        for groups in parts:
            part = batch.select(groups)
            arrays = part.group, part.tokens, part.mask, part.advantage, part.old_logp
            minibatches.append(self.lay_out(state, list(part.prompt_tokens), *arrays))
        # The first update's own forward pass gives its old log-probabilities.
        old = state.base | (old_policy or state.policy)
        for later in minibatches[old_policy is None :]:
            later.old_logp = [self._logp(old, micro) for micro in later.microbatches]
        return [self.update(state, mini, rate) for _ in range(epochs) for mini in minibatches]

    def lay_out(
        self,
        state: State,
        prompts: Sequence[np.ndarray],
        group: np.ndarray,
        tokens: np.ndarray,
        mask: np.ndarray,
        advantages: np.ndarray,
        sampler_logp: np.ndarray,
    ) -> Minibatch:
        """Fixes an update's denominators, then packs only the rollouts that can contribute."""
        mask, weights = _weigh(mask, advantages, self.loss)
        needed = mask
        if self.function is None and self.loss.vanishes_at_zero_advantage:
            needed = mask & advantages.reshape(len(mask), -1).any(axis=1, keepdims=True)
        microbatches = self.packer.pack(prompts, group, tokens, needed)
        whole = Targets(mask, advantages, weights, sampler_logp)
        reference = state.reference_weights() if self.loss.uses_reference else None
        return Minibatch(
            microbatches,
            targets=[Targets(*map(micro.gather, whole)) for micro in microbatches],
            ref_logp=[self._logp(reference, m) if reference else None for m in microbatches],
            old_logp=[None] * len(microbatches),
            tokens=int(mask.sum()),
        )

    def gradient(self, state: State, mini: Minibatch) -> tuple[Weights, list[dict[str, jax.Array]]]:
        """The update's gradient, and each microbatch's part of the loss and diagnostics."""
        # The weights stand for the aggregation, which must not make the program differ.
        loss = dataclasses.replace(self.loss, aggregation="token_mean")
        total, sums = None, []
        for i, micro in enumerate(mini.microbatches):
            targets, old = mini.targets[i], mini.old_logp[i]
            grads, logp, part = microbatch_gradient(
                self.model,
                self.mesh,
                self.function,
                state.policy,
                state.base,
                micro.packed,
                targets,
                targets.sampler_logp if old is None else hosts.fetch(old),
                old is None,
                mini.ref_logp[i],
                loss,
                self.temperature,
            )
            if old is None:
                mini.old_logp[i] = logp
            sums.append(part)
            total = accumulated(total, grads)
            del grads
        return zero_gradient(self.mesh, state.policy) if total is None else total, sums

    def update(self, state: State, mini: Minibatch, rate: float) -> Outcome:
        grads, sums = self.gradient(state, mini)
        state.policy, state.optimizer, norm = self.optimizer.apply(
            state.policy, state.optimizer, grads, rate
        )
        return Outcome(sums, mini.tokens, norm)

    def reference_logp(self, state: State, batch: Batch) -> np.ndarray:
        """[R, T] for the accepted rollouts, and zero for the rest."""
        mask = batch.mask & batch.accepted[batch.group, None]
        packed = self.packer.pack(list(batch.prompt_tokens), batch.group, batch.tokens, mask)
        return batch_logp(self.model, state.reference_weights(), packed, mask, self.temperature)

    def _logp(self, weights: Weights, micro: Microbatch) -> jax.Array:
        return slot_logp(self.model, weights, micro.packed, self.temperature)


def summarize(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """Waits for the updates, and returns the means of their losses, diagnostics and norms."""
    outcomes = hosts.fetch(outcomes)
    applied = [o for o in outcomes if np.isfinite(o.grad_norm)]
    line: dict[str, Any] = dict.fromkeys(("loss", "kl", "clip_fraction", "grad_norm"))
    line["updates_skipped"] = len(outcomes) - len(applied)
    if not applied:
        return line
    totals = {"loss": 0.0, "clip_fraction": 0.0, "computed_tokens": 0.0}
    for part in (part for outcome in applied for part in outcome.sums):
        for name, value in part.items():
            totals[name] = totals.get(name, 0.0) + float(value)
    # Rollouts that were not computed are never clipped, but say nothing about the rest.
    computed, tokens = totals.pop("computed_tokens"), max(1, sum(o.tokens for o in applied))
    return line | {
        **{name: total / max(1, computed) for name, total in totals.items()},
        "loss": totals["loss"] / len(applied),
        "clip_fraction": totals["clip_fraction"] / tokens,
        "grad_norm": float(np.mean([o.grad_norm for o in applied])),
    }


def _weigh(
    mask: np.ndarray, advantages: np.ndarray, loss: objective.LossConfig
) -> tuple[np.ndarray, np.ndarray]:
    """The trained tokens and their weights. Rows are padded, so that few shapes compile."""
    rows = len(mask)
    padding = (0, power_of_two(rows) - rows)
    mask, weights = _token_weights(
        np.pad(mask, (padding, (0, 0))),
        np.pad(advantages, [padding] + [(0, 0)] * (advantages.ndim - 1)),
        rows,
        loss,
    )
    return np.asarray(mask)[:rows], np.asarray(weights)[:rows]


@jax.jit
def _token_weights(
    mask: Any, advantages: Any, rows: int, loss: objective.LossConfig
) -> tuple[jax.Array, jax.Array]:
    mask = objective.trained_tokens(mask, advantages, loss)
    counts = objective.Denominators(rows, mask.sum())
    return mask, objective.token_weights(mask, loss, denominators=counts)
