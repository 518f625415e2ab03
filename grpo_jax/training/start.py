"""A run's state as it begins, and as a checkpoint holds it."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from grpo_jax import terminal
from grpo_jax.models import weights
from grpo_jax.models.sharding import placed
from grpo_jax.training.checkpoints import Checkpoints
from grpo_jax.training.config import RunConfig
from grpo_jax.training.critic import Critic
from grpo_jax.training.setup import Setup
from grpo_jax.training.state import State
from grpo_jax.training.update import Learner
from grpo_jax.training.warm_start import warm_start


def new_state(setup: Setup, check_interrupt: Callable[[], None] = lambda: None) -> State:
    state = warmed_state(setup, check_interrupt)
    for name, part in _derived(setup.config, setup.learner, state.policy).items():
        setattr(state, name, part)
    return state


def warmed_state(setup: Setup, check_interrupt: Callable[[], None] = lambda: None) -> State:
    """The policy alone, as it is before step 1."""
    config = setup.config
    state = State(
        weights.initial_policy(setup.source, config.model.lora_rank, setup.mesh, config.seed),
        setup.base(config.seed),
    )
    if config.warm_start.steps:
        with terminal.progress("warm start", 0, config.warm_start.steps) as show:
            for step in warm_start(setup, state):
                show(step, "")
                check_interrupt()
    return state


def state_shapes(config: RunConfig, learner: Learner) -> State:
    """The state as shapes with their shardings."""
    a, mesh, rank = learner.model.architecture, learner.mesh, config.model.lora_rank
    freeze = functools.partial(weights.frozen, dtype=learner.model.dtype, mesh=mesh)
    policy = weights.policy_shapes(a, rank, mesh)
    base = jax.eval_shape(freeze, weights.policy_shapes(a, 0, mesh)) if rank else {}
    parts = jax.eval_shape(functools.partial(_derived, config, learner), policy)
    return State(policy, placed(base, mesh), **placed(parts, mesh))


def saved_parts(config: RunConfig, state: State) -> dict[str, Any]:
    """What a checkpoint holds. The rest can be read again from the starting weights."""
    names = ["policy", "optimizer", "critic", "critic_optimizer", "past"]
    names += ["reference"] * _reference_changes(config)
    return {name: getattr(state, name) for name in names if jax.tree.leaves(getattr(state, name))}


def restored_state(setup: Setup, checkpoints: Checkpoints, step: int) -> State:
    config = setup.config
    state = state_shapes(config, setup.learner)
    parts, state.progress = checkpoints.restore(step, saved_parts(config, state))
    if state.reference and "reference" not in parts:
        parts["reference"] = setup.frozen_start(config.seed)
    for name, part in (parts | {"base": setup.base(config.seed)}).items():
        setattr(state, name, part)
    return state


def _reference_changes(config: RunConfig) -> bool:
    return bool(config.warm_start.steps or config.reference.refresh_every)


def _derived(config: RunConfig, learner: Learner, policy: Any) -> dict[str, Any]:
    """The parts of the state that start from the policy."""
    freeze = functools.partial(weights.frozen, policy, learner.model.dtype, learner.mesh)
    parts: dict[str, Any] = {"optimizer": learner.optimizer.init(policy)}
    if config.uses_reference:
        is_base = config.model.lora_rank and not _reference_changes(config)
        parts["reference"] = {} if is_base else freeze()
    if config.uses_critic:
        parts["critic"] = Critic(learner, None).initial(policy)
        parts["critic_optimizer"] = learner.optimizer.init(parts["critic"])
    return parts | {"past": [freeze() for _ in range(config.rollout.staleness)]}
