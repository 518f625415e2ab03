"""The training loop. Every method runs through it; they differ only in settings."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from grpo_jax import hosts, terminal
from grpo_jax.errors import UsageError
from grpo_jax.models import weights
from grpo_jax.models.sharding import placed
from grpo_jax.records.batch import Batch
from grpo_jax.rollout import collect
from grpo_jax.rollout.diagnostics import batch_statistics
from grpo_jax.training.checkpoints import Checkpoints
from grpo_jax.training.evaluation import evaluate
from grpo_jax.training.interrupts import Interrupted
from grpo_jax.training.journal import Journal
from grpo_jax.training.setup import Setup
from grpo_jax.training.state import State
from grpo_jax.training.update import summarize
from grpo_jax.training.warm_start import warm_start


@dataclasses.dataclass
class Trainer:
    """Attributes:
    horizon: The steps over which the learning rate's schedule runs.
    check_interrupt: Raises if the run should stop. Called only where the state is whole.
    """

    setup: Setup
    journal: Journal
    checkpoints: Checkpoints
    horizon: int
    check_interrupt: Callable[[], None]

    def train(self, state: State, title: str) -> None:
        config, progress = self.setup.config, state.progress
        try:
            with terminal.progress(title, progress.step, config.steps) as show:
                self._evaluate_and_save(state)
                self.journal.start_clock()
                while progress.step < config.steps:
                    self.check_interrupt()
                    line = self._step(state)
                    show(progress.step, self.journal.status(line))
                    self._evaluate_and_save(state)
        except (Interrupted, UsageError) as stop:
            # Such as a reward function that raised: keep the steps so far for when it is mended.
            if self.journal.step == progress.step > 0 and not isinstance(stop.__cause__, OSError):
                with contextlib.suppress(UsageError):
                    self._save(state)
            raise

    def _step(self, state: State) -> dict[str, Any]:
        setup, config, progress = self.setup, self.setup.config, state.progress
        step, started = progress.step + 1, time.perf_counter()
        rate = config.optimizer.rate(step, self.horizon)

        batch, position, logged = setup.collector.collect(
            state.decoding_weights(setup.dtype, setup.mesh), step, progress.position
        )
        collected = time.perf_counter()
        reference = functools.partial(setup.learner.reference_logp, state)
        batch = collect.credited(batch, config.advantage, config.shaping, reference)
        progress.step, progress.position = step, position
        self.journal.record(step, batch)
        parts = self._minibatches(batch, step)
        outcomes = setup.learner.learn(state, batch, rate, parts, config.update.epochs)
        # While the device works:
        statistics = batch_statistics(batch, config.eval.success, mixed=len(config.task.mix) > 1)
        results = summarize(outcomes)

        progress.rollouts += len(batch.group)
        progress.tokens += int(batch.length.sum())
        progress.groups_accepted += int(batch.accepted.sum())
        progress.groups_discarded += int((~batch.accepted).sum())
        progress.updates += len(outcomes) - results["updates_skipped"]
        progress.updates_skipped += results["updates_skipped"]
        timings = {
            "collect_seconds": collected - started,
            "update_seconds": time.perf_counter() - collected,
        }
        line = results | statistics | {"learning_rate": rate} | timings
        return self.journal.log_step(progress, batch, line, logged)

    def _minibatches(self, batch: Batch, step: int) -> list[np.ndarray]:
        """Deals the accepted groups out at random, as boolean selections."""
        config, groups = self.setup.config, np.flatnonzero(batch.accepted)
        if config.update.minibatches > 1:
            np.random.default_rng([config.seed, collect.MINIBATCHES, step]).shuffle(groups)
        parts = np.array_split(groups, config.update.minibatches)
        return [np.isin(np.arange(len(batch.outcome)), part) for part in parts if len(part)]

    def _evaluate_and_save(self, state: State) -> None:
        setup, config, step = self.setup, self.setup.config, state.progress.step

        def due(every: int) -> bool:
            return every > 0 and (step % every == 0 or step == config.steps)

        splits = (
            ("validation", setup.task.validation, collect.VALIDATION),
            ("eval", setup.task.test, collect.EVALUATION),
        )
        for log, examples, stream in splits:
            if due(config.eval.every) and len(examples) and not self.journal.evaluated(log, step):
                policy = state.decoding_weights(setup.dtype, setup.mesh)
                line = evaluate(
                    setup.collector,
                    policy,
                    examples,
                    config.eval,
                    stream,
                    step,
                    self.check_interrupt,
                )
                del policy
                self.journal.log_evaluation(log, line, state.progress)
        worth_keeping = step > 0 or config.steps == 0 or config.warm_start.steps > 0
        if (due(config.checkpoint.every) and worth_keeping) or step == self.journal.best_step:
            self._save(state)

    def _save(self, state: State) -> None:
        hosts.from_leader(self.journal.flush)
        parts = {"policy": state.policy, "optimizer": state.optimizer}
        if _saves_reference(self.setup):
            parts["reference"] = state.reference
        parts = {name: tree for name, tree in parts.items() if jax.tree.leaves(tree)}
        self.checkpoints.save(parts, state.progress, self.journal.best_step)


def _saves_reference(setup: Setup) -> bool:
    """Until a warm start changes them, the reference is the starting weights, read again."""
    return setup.config.uses_reference and setup.config.warm_start.steps > 0


def new_state(setup: Setup, check_interrupt: Callable[[], None] = lambda: None) -> State:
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
    if config.uses_reference:
        unchanged_adapters = config.model.lora_rank and not config.warm_start.steps
        state.reference = (
            {} if unchanged_adapters else weights.frozen(state.policy, setup.dtype, setup.mesh)
        )
    state.optimizer = setup.learner.optimizer.init(state.policy)
    return state


def restored_state(setup: Setup, checkpoints: Checkpoints, step: int) -> State:
    config, mesh = setup.config, setup.mesh
    policy = weights.policy_shapes(setup.source.architecture, config.model.lora_rank, mesh)
    optimizer = placed(jax.eval_shape(setup.learner.optimizer.init, policy), mesh)
    shapes = {"policy": policy} | ({"optimizer": optimizer} if jax.tree.leaves(optimizer) else {})
    if _saves_reference(setup):
        freeze = functools.partial(weights.frozen, dtype=setup.dtype, mesh=setup.mesh)
        shapes["reference"] = placed(jax.eval_shape(freeze, policy), mesh)
    parts, progress = checkpoints.restore(step, shapes)
    reference = parts.get("reference")
    if reference is None and setup.config.uses_reference:
        reference = {} if setup.config.model.lora_rank else setup.frozen_start(config.seed)
    optimizer = parts.get("optimizer", optimizer)
    return State(parts["policy"], setup.base(config.seed), reference, optimizer, progress)
