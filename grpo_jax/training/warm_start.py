"""Supervised training on a task's demonstrations, before the first step."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from grpo_jax.errors import UsageError
from grpo_jax.models import prefixes
from grpo_jax.objective import LossConfig
from grpo_jax.rollout.collect import WARM_START, group_seeds
from grpo_jax.training.optimizer import Optimizer, OptimizerConfig
from grpo_jax.training.setup import Setup
from grpo_jax.training.state import State

_ORDER = 2**32  # added to the seed, so that the prompts are not those of the first steps


def warm_start(setup: Setup, state: State) -> Iterator[int]:
    """Trains `state.policy`, yielding after each step.

    On the policy's own probabilities, the gradient of the policy loss with every advantage 1 is
    that of cross-entropy. So this is the ordinary update, and shares its compiled programs.
    """
    config, rollout = setup.config.warm_start, setup.config.rollout
    learner = dataclasses.replace(
        setup.learner,
        optimizer=Optimizer(OptimizerConfig(), setup.mesh),
        loss=LossConfig(length_constant=1.0),
        temperature=1.0,
        function=None,
    )
    tokenizer, size = setup.source.tokenizer, config.batch_size
    state.optimizer = learner.optimizer.init(state.policy)
    for step in range(config.steps):
        examples = setup.task.draw(setup.config.seed + _ORDER, step * size, size)
        for example in examples:
            if example.demonstration is None:
                raise UsageError(f"{example.where}: warm_start.steps needs a demonstration here")
        prompts = [prompt.tokens for prompt in setup.collector.renderer.render(examples)]
        texts = tokenizer.encode([str(e.demonstration) for e in examples], add_special=False)
        targets = [np.array([*ids, *tokenizer.stop_ids[:1]]) for ids in texts]
        seeds = group_seeds((setup.config.seed, WARM_START, step), size)
        if play := setup.collector.episodes(examples, seeds):
            out = play.replay([target.tolist() for target in targets])
            tokens = out.tokens
            mask = (np.arange(tokens.shape[1]) < out.length[:, None]) & ~play.observed
        else:
            longest, span = max(map(len, targets)), rollout.max_new_tokens
            tokens = prefixes.padded(
                targets, span if longest <= span else prefixes.power_of_two(longest)
            )
            mask = tokens != prefixes.ABSENT
        mini = learner.lay_out(
            state,
            prompts,
            np.arange(size),
            tokens,
            mask=mask,
            advantages=np.ones(size, np.float32),
            sampler_logp=np.zeros(tokens.shape, np.float32),
        )
        learner.update(state, mini, config.learning_rate).grad_norm.block_until_ready()
        yield step + 1
    state.optimizer = None
