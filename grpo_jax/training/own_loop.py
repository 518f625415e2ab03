"""The model and the learner for a training loop of your own. `Engine` is the third part."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from grpo_jax import runtime
from grpo_jax.config import make_config, resolve
from grpo_jax.engine.requests import Sample, stacked
from grpo_jax.errors import UsageError
from grpo_jax.models import sharding, weights
from grpo_jax.models.model import Model
from grpo_jax.models.prefixes import power_of_two
from grpo_jax.models.source import open_model
from grpo_jax.models.transformer import Weights
from grpo_jax.objective.config import DEFAULT, LossConfig, check_config
from grpo_jax.training.learner import Learner, Sequences, summarize
from grpo_jax.training.losses import PolicyLoss
from grpo_jax.training.optimizer import Optimizer
from grpo_jax.training.setup import make_model
from grpo_jax.training.state import frozen_base, initial_policy
from grpo_jax.training.tracing import Bound


def load_model(
    name: str = "",
    *,
    vocabulary: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Model:
    """Opens a model for `Engine` and `PolicyLearner`.

    Args:
      name: A Hugging Face id or folder. Without one, the weights are random.
      vocabulary: The words of a random model, which reads them with spaces between.
      overrides: Settings by dotted key, such as `model.width`, `model.lora_rank`, `mesh.fsdp`
        and `seed`. The `rollout.*` sizes tell it what to leave memory for.
    """
    runtime.tune_compiler()
    config = resolve(make_config({"model.name": name}), overrides)
    if bool(config.model.name) == (vocabulary is not None):
        raise UsageError("load_model takes a model's name, or a vocabulary for a random one")
    source = open_model(config.model, None if vocabulary is None else list(vocabulary))
    return make_model(config, source, sharding.make_mesh(config.mesh))


class PolicyLearner:
    """Trains a model on samples, with the trainer's own packing, microbatches and sharding.

    Args:
      model: From `load_model`.
      optimizer: Any Optax transformation. Nothing else clips the gradient.
      loss: A KL term is measured from the starting weights.
      temperature: The one that the samples were drawn at.
    """

    def __init__(
        self,
        model: Model,
        optimizer: optax.GradientTransformation,
        loss: LossConfig = DEFAULT,
        *,
        temperature: float = 1.0,
    ) -> None:
        check_config(loss)
        policy, base = initial_policy(model), frozen_base(model)
        step = Optimizer(Bound(lambda: optimizer), 0.0, model.mesh)
        self._loss = PolicyLoss(loss, float(temperature))
        self._learner = Learner(model, self._loss, step, policy, base, step.init(policy))
        self._reference = None
        if loss.uses_reference:
            self._reference = base or weights.frozen(policy, model.network.dtype, model.mesh)

    @property
    def weights(self) -> Weights:
        """A copy of the policy as it is now, for `Engine.set_weights`."""
        return self._learner.base | jax.tree.map(jnp.copy, self._learner.trained)

    def update(
        self, samples: Sequence[Sample], advantages: ArrayLike, *, epochs: int = 1
    ) -> dict[str, Any]:
        """Takes `epochs` optimizer steps, with ratios to the policy before the first.

        Args:
          samples: Neighbours with the same prompt are a group.
          advantages: One for each sample, `[R]`; or for each token, `[R, T]` with padding.

        Returns:
          The means of `loss`, `grad_norm`, `clip_fraction` and the loss's other diagnostics.
        """
        longest = max((len(sample.tokens) for sample in samples), default=0)
        values, span = np.asarray(advantages, np.float32), max(16, power_of_two(longest))
        by_token = values.ndim == 2 and values.shape[1] >= longest
        if not longest or values.shape[:1] != (len(samples),) or not (values.ndim == 1 or by_token):
            raise UsageError(
                f"advantages must be [R] or [R, T] for the R={len(samples)} samples of up to "
                f"T={longest} tokens, got {values.shape}"
            )
        tokens, mask, logp = (
            stacked(samples, name, span) for name in ("tokens", "sampled", "logp")
        )
        if by_token:
            values = np.where(mask, np.pad(values[:, :longest], ((0, 0), (0, span - longest))), 0)
        if not np.isfinite(values).all():
            raise UsageError(
                f"the advantage of sample {np.argwhere(~np.isfinite(values))[0, 0]} is not finite"
            )
        prompts = [sample.prompt for sample in samples]
        starts = [not i or not np.array_equal(prompts[i - 1], p) for i, p in enumerate(prompts)]
        group = np.cumsum(starts) - 1
        sequences = Sequences([prompts[i] for i in np.flatnonzero(starts)], group, tokens)
        targets = self._loss.targets(group, mask, values, logp)
        mini = self._learner.minibatch(sequences, *targets, reference=self._reference)
        line = summarize([self._learner.update(mini, 0.0) for _ in range(epochs)])
        return {name: value for name, value in line.items() if name != "nll"}
