"""Supervised training on a task's demonstrations, before the first step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpo_jax import terminal
from grpo_jax.engine.requests import extended, stacked, unstarted
from grpo_jax.errors import NotFinite, UsageError
from grpo_jax.models.model import Model
from grpo_jax.models.prefixes import power_of_two
from grpo_jax.models.transformer import Weights
from grpo_jax.objective import LossConfig
from grpo_jax.rollout.collect import Collector
from grpo_jax.rollout.prompts import encode_bounded
from grpo_jax.rollout.recital import recite
from grpo_jax.tasks.example import Example
from grpo_jax.training.config import WarmStartConfig
from grpo_jax.training.interrupts import abandonable
from grpo_jax.training.learner import Learner, Sequences, summarize
from grpo_jax.training.losses import PolicyLoss
from grpo_jax.training.method import load_optimizer
from grpo_jax.training.method_config import OptimizerConfig
from grpo_jax.training.soundness import AS_LOADED, diverged
from grpo_jax.training.state import frozen_base, initial_policy

_ORDER = 2**32  # added to the seed, so that the prompts are not those of the first steps


def warm_start(
    config: WarmStartConfig,
    model: Model,
    collector: Collector,
    after_step: Callable[[dict[str, Any]], None] = lambda line: None,
) -> tuple[Weights, Weights]:
    """Returns what the policy trains as it is before step 1, and the base under it.

    On the policy's own probabilities, the gradient of the policy loss with every advantage 1 is
    that of cross-entropy. So this is the ordinary update, and shares its compiled programs.
    """
    policy, base = initial_policy(model), frozen_base(model)
    if not config.steps:
        return policy, base
    loss = PolicyLoss(LossConfig(length_constant=1.0))
    optimizer = load_optimizer(OptimizerConfig(), model.mesh)
    learner = Learner(model, loss, optimizer, policy, base, optimizer.init(policy))
    size, ones = config.batch_size, np.ones(config.batch_size, np.float32)
    with terminal.progress("warm start", 0, config.steps) as show:
        for step in range(config.steps):
            examples = collector.task.draw(model.seed + _ORDER, step * size, size)
            sequences, mask = abandonable(
                functools.partial(_demonstrations, collector, examples, step)
            )
            targets = loss.targets(sequences.group, mask, ones, np.zeros(mask.shape, np.float32))
            line = summarize(
                [learner.update(learner.minibatch(sequences, *targets), config.learning_rate)]
            )
            if line["updates_skipped"]:
                cause = diverged("warm_start", config.learning_rate) if step else AS_LOADED
                raise NotFinite(
                    f"the warm start's gradient is NaN or infinite in its step {step + 1}. {cause}"
                )
            after_step({"step": step + 1, "loss": line.get("nll"), "grad_norm": line["grad_norm"]})
            show(step + 1, f"loss {line.get('nll', np.nan):.3f}")
    return learner.trained, base


def demonstration(example: Example) -> str:
    """The text that the warm start teaches: the row's demonstration, or else its answer."""
    text = example.answer if example.demonstration is None else example.demonstration
    if text is None:
        raise UsageError(
            f"{example.where}: warm_start.steps needs a demonstration or an answer. Set "
            "task.demonstration_column, or warm_start.steps=0"
        )
    return text


def _demonstrations(
    collector: Collector, examples: Sequence[Example], step: int
) -> tuple[Sequences, np.ndarray]:
    renderer, sampling = collector.renderer, collector.config.sampling
    span, prompts = sampling.max_new_tokens, renderer.render(examples)
    context, written = renderer.room + span, list(map(demonstration, examples))
    encoded = encode_bounded(renderer.tokenizer, written, context, add_special=False)
    texts = [ids + renderer.stop_token(e) for ids, e in zip(encoded, examples, strict=True)]
    if collector.task.stages:
        samples = recite(collector, prompts, texts, step)
    else:
        samples = [extended(unstarted(()), text, sampled=True) for text in texts]
        longest = max(map(len, texts))
        if longest > context:
            where = examples[list(map(len, texts)).index(longest)].where
            raise UsageError(
                f"{where}: the demonstration is longer than the model's {context:,} positions. "
                "Shorten it, or remove the row"
            )
        if longest > span:
            terminal.say_once(
                f"warning: some demonstrations are longer than rollout.max_new_tokens={span}, so "
                "answers like them will be cut off"
            )
            span = power_of_two(longest)
    tokens, mask = (stacked(samples, field, span) for field in ("tokens", "sampled"))
    return Sequences([p.tokens for p in prompts], np.arange(len(prompts)), tokens), mask
