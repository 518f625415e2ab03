"""A step's device programs at the largest shapes that its settings allow, without any array.

Each walk hands its programs in order to a function that compiles or lowers them. That function
returns the program's results as shapes, which the next program takes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from grpo_jax.engine import decoding
from grpo_jax.models import prefixes, sharding, weights
from grpo_jax.models.packing import Packed, Packer
from grpo_jax.models.passes import slot_logp, slot_values
from grpo_jax.rollout import sampler as sampling
from grpo_jax.rollout.samples import NARROW_FROM
from grpo_jax.training import critic, evaluation, gradient, optimizer, update
from grpo_jax.training.config import RunConfig
from grpo_jax.training.state import State


class Program(NamedTuple):
    name: str
    function: Any  # jitted
    arguments: tuple[Any, ...]
    held: Any  # the arrays on the device when it starts, beside the state


Build = Callable[[Program], Any]


def longest_prompt(config: RunConfig, max_positions: int) -> int:
    return min(config.prompt.max_tokens, max_positions - config.rollout.max_new_tokens)


def largest_wave(config: RunConfig, sampler: sampling.Sampler) -> tuple[int, int]:
    """Blocks and rows of the wave with the most rollouts, in training or in evaluation."""
    batches = [(config.rollout.prompts_per_step, config.rollout.group_size)]
    if config.eval.every:
        prompts = -(-evaluation.ROLLOUTS_AT_ONCE // config.eval.samples)
        batches.append((min(prompts, config.task.eval_size or prompts), config.eval.samples))
    longest = longest_prompt(config, sampler.model.architecture.max_positions)
    span = config.rollout.max_new_tokens
    waves = [sampler.wave_shape(prompts, group, longest, span) for prompts, group in batches]
    return max(waves, key=lambda wave: wave[0] * (wave[1] * span + longest))


def largest_microbatch(config: RunConfig, learner: update.Learner) -> Packed:
    """The shapes of the widest rows that the packer can make."""
    packer, span = learner.packer, config.rollout.max_new_tokens
    longest = longest_prompt(config, learner.model.architecture.max_positions) + span - 1
    rounds = config.rollout.max_rounds if config.rollout.flat_groups == "extend" else 1
    rollouts = rounds * config.rollout.prompts_per_step * config.rollout.group_size
    width = max(longest, min(packer.capacity, -(-rollouts // packer.shards) * longest))
    # One rollout that fills a row has the shapes of any other row as wide.
    (micro,) = Packer(1, width, packer.rollouts).pack(
        [np.zeros(width - span + 1, np.int32)],
        np.zeros(1, int),
        np.zeros((1, span), np.int32),
        np.ones((1, span), bool),
    )
    row = dataclasses.replace(
        micro.packed, depth=prefixes.depth_bound(longest, prefixes.row_width(width))
    )
    return jax.tree.map(lambda x: _shape(packer.shards, *x.shape[1:], dtype=x.dtype), row)


def walk_sampling(config: RunConfig, sampler: sampling.Sampler, state: State, build: Build) -> None:
    """Follows `State.decoding_weights` and `Sampler.sample`."""
    model, mesh, span = sampler.model, sampler.mesh, config.rollout.max_new_tokens
    base = jax.tree.map(
        lambda old, new: old if old.sharding.is_equivalent_to(new.sharding, old.ndim) else new,
        state.base,
        sharding.placed(state.base, mesh, decoding=True),
    )
    copy = Program("copy", weights.frozen, (state.policy, model.dtype, mesh, True), base)
    policy = base | build(copy)

    blocks, rows = largest_wave(config, sampler)
    shards, longest = (
        sharding.row_shards(mesh),
        longest_prompt(config, model.architecture.max_positions),
    )
    width, padded = prefixes.row_width(blocks // shards * longest), sampling.prompt_width(longest)
    nodes, node_of = _shape(shards, 3, width), _shape(shards, blocks // shards, padded)
    arguments: tuple[Any, ...] = (
        model,
        mesh,
        policy,
        nodes,
        node_of,
        prefixes.depth_bound(padded, width),
    )
    cache, hidden = build(Program("prefill", decoding.prefill, arguments, policy))

    uniforms, done = (
        _shape(blocks, rows, span, 2, dtype="float32"),
        _shape(blocks, rows, dtype=bool),
    )
    arguments = (mesh, cache, hidden, _shape(blocks), uniforms, done)
    wave = build(Program("start", decoding.start, arguments, (policy, cache, hidden)))

    filtered = config.rollout.top_p < 1 or (config.eval.every and config.eval.top_p < 1)
    rule = decoding.Rule(1.0, 0.5 if filtered else None, _shape(1), greedy=False)
    if config.task.multi_turn or config.tree.depth:
        counts = _shape(blocks, rows)
        wave = wave._replace(rows=wave.rows._replace(given=counts, limit=counts))
    arguments = (model, mesh, policy, wave, rule, done, span, rows // 4)
    wave = build(Program("decode", decoding.decode, arguments, (policy, wave)))
    if rows >= 4 and span >= NARROW_FROM:
        arguments = (mesh, wave, _shape(blocks), _shape(blocks, rows // 4))
        build(Program("narrow", decoding.narrow, arguments, (policy, wave)))


def walk_update(config: RunConfig, learner: update.Learner, state: State, build: Build) -> None:
    """Follows `Learner.learn`."""
    model, mesh, packed = learner.model, learner.mesh, largest_microbatch(config, learner)
    slots = _shape(*packed.edge_of.shape, dtype="float32")
    ref_logp = None
    if config.uses_reference:
        arguments: tuple[Any, ...] = (model, state.reference_weights(), packed, 1.0)
        ref_logp = build(Program("reference", slot_logp, arguments, ()))
    if config.update.minibatches > 1 or config.rollout.staleness:
        build(Program("old policy", slot_logp, (model, state.base | state.policy, packed, 1.0), ()))

    advantages = slots if config.credits_tokens else _shape(*slots.shape[:2], dtype="float32")
    targets = gradient.Targets(_shape(*slots.shape, dtype=bool), advantages, slots, slots)
    loss = dataclasses.replace(learner.loss, aggregation="token_mean")
    arguments = (model, mesh, learner.function, state.policy, state.base, packed, targets, slots)
    arguments += (True, ref_logp if loss.uses_reference else None, loss, 1.0)
    # The sum of the earlier microbatches' gradients.
    total = sharding.placed(state.policy, mesh)
    build(Program("gradient", gradient.microbatch_gradient, arguments, total))

    numbers = learner.optimizer.numbers(config.optimizer.learning_rate)
    arguments = (config.optimizer.name, mesh, state.policy, state.optimizer, total, numbers)
    build(Program("optimizer", optimizer.take_step, arguments, total))

    if config.uses_critic:
        valuer = critic.Critic(learner, None).model
        build(Program("values", slot_values, (valuer, state.base | state.critic, packed), ()))
        arguments = (valuer, mesh, state.critic, state.base, packed, (slots,) * 3, 0.2)
        build(Program("critic", critic.value_gradient, arguments, state.critic))


def _shape(*sizes: int, dtype: Any = "int32") -> Any:
    """An array that comes from the host."""
    return jax.ShapeDtypeStruct(sizes, dtype)
