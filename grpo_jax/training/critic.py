"""PPO's critic: a second model with a scalar head, which learns each token's return."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from grpo_jax import hosts, objective
from grpo_jax.models.packing import Packed
from grpo_jax.models.passes import batch_values, slot_values
from grpo_jax.models.sharding import constrained
from grpo_jax.models.transformer import Transformer, Weights
from grpo_jax.records.batch import Batch
from grpo_jax.training.gradient import accumulated
from grpo_jax.training.state import State
from grpo_jax.training.update import Learner


@dataclasses.dataclass(frozen=True)
class Critic:
    """It shares the policy's layout, minibatches and kind of optimizer, but no trained weights."""

    learner: Learner
    value_clip: float | None

    @property
    def model(self) -> Transformer:
        a = self.learner.model.architecture
        return self.learner.model.clone(architecture=dataclasses.replace(a, tied=True))

    def initial(self, policy: Weights) -> Weights:
        """A copy of what the policy trains, with a head of zeros in place of its output matrix."""
        return _initial(self.learner.mesh, self.model.architecture.width, policy)

    def values(self, state: State, batch: Batch) -> np.ndarray:
        """[R, T] for the accepted rollouts, and zero for the rest."""
        mask = batch.mask & batch.accepted[batch.group, None]
        packed = self.learner.packer.pack(
            list(batch.prompt_tokens), batch.group, batch.tokens, mask
        )
        return batch_values(self.model, state.base | state.critic, packed, mask)

    def gradient(self, state: State, batch: Batch) -> tuple[Weights | None, list[jax.Array]]:
        """Of the mean value loss over tokens, with each microbatch's part of that loss."""
        assert batch.values is not None
        assert batch.returns is not None
        mask = batch.mask & ~np.isnan(batch.reward)[:, None]
        weights = mask.astype(np.float32) / max(1, int(mask.sum()))
        prompts, total, losses = list(batch.prompt_tokens), None, []
        for micro in self.learner.packer.pack(prompts, batch.group, batch.tokens, mask):
            targets = tuple(map(micro.gather, (batch.values, batch.returns, weights)))
            loss, grads = value_gradient(
                self.model,
                self.learner.mesh,
                state.critic,
                state.base,
                micro.packed,
                targets,
                self.value_clip,
            )
            total = accumulated(total, grads)
            losses.append(loss)
            del grads
        return total, losses

    def learn(
        self, state: State, batch: Batch, rate: float, parts: Sequence[np.ndarray], epochs: int
    ) -> dict[str, float | None]:
        """Updates as `Learner.learn` does, and returns figures for the step's log."""
        losses = []
        for groups in [*parts] * epochs:
            grads, loss = self.gradient(state, batch.select(groups))
            if grads is not None:
                state.critic, state.critic_optimizer, _ = self.learner.optimizer.apply(
                    state.critic, state.critic_optimizer, grads, rate
                )
                losses.append(loss)
        sums = [sum(map(float, loss)) for loss in hosts.fetch(losses)]
        return {"value_loss": float(np.mean(sums)) if sums else None}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _initial(mesh: Mesh, width: int, policy: Weights) -> Weights:
    body = {
        name: {k: v for k, v in tree.items() if k != "lm_head"} for name, tree in policy.items()
    }
    head = {"scale": jnp.zeros(width), "bias": jnp.zeros(())}
    return constrained(jax.tree.map(jnp.copy, body) | {"head": head}, mesh)


@functools.partial(jax.jit, static_argnums=(0, 1))
def value_gradient(
    model: Transformer,
    mesh: Mesh,
    critic: Weights,
    base: Weights,
    packed: Packed,
    targets: tuple[Any, ...],
    value_clip: float | None,
) -> tuple[jax.Array, Weights]:
    old_values, returns, weights = targets

    def total(critic: Weights) -> jax.Array:
        values = slot_values(model, base | critic, packed)
        losses = objective.value_losses(
            values, old_values, returns, weights > 0, value_clip=value_clip
        )
        return jnp.sum(losses * weights)

    loss, grads = jax.value_and_grad(total)(critic)
    return loss, constrained(grads, mesh)
