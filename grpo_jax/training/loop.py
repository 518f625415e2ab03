"""The training loop. Every method runs through it; they differ only in settings."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from grpo_jax import hosts, terminal
from grpo_jax.errors import UsageError
from grpo_jax.models import weights
from grpo_jax.records.batch import Batch
from grpo_jax.rollout import collect, judging
from grpo_jax.rollout.curriculum import Curriculum
from grpo_jax.rollout.diagnostics import batch_statistics
from grpo_jax.training.checkpoints import Checkpoints
from grpo_jax.training.evaluation import evaluate
from grpo_jax.training.interrupts import Interrupted
from grpo_jax.training.journal import Journal
from grpo_jax.training.setup import Setup
from grpo_jax.training.start import saved_parts
from grpo_jax.training.state import State
from grpo_jax.training.throughput import model_flops
from grpo_jax.training.update import Outcome, summarize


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
                while not config.is_over(progress.step, progress.rollouts):
                    self.check_interrupt()
                    with self.journal.profiled(progress.step + 1):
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
        curriculum = Curriculum(config.curriculum, progress.prompts)

        sampler = state.decoding_weights(setup.dtype, setup.mesh, stale=True)
        batch, position, logged = setup.collector.collect(
            sampler, step, progress.position, curriculum
        )
        del sampler
        collected = time.perf_counter()
        batch = self._credited(state, batch)
        progress.step, progress.position = step, position
        self.journal.record(step, batch)
        outcomes, of_critic = self._update(state, batch, step, rate)
        # While the device works:
        statistics = batch_statistics(batch, config.eval.success, mixed=len(config.task.mix) > 1)
        statistics |= curriculum.observe(batch, config.eval.success)
        statistics["model_flops"] = model_flops(config, setup.source.architecture, batch)
        results = summarize(outcomes) | of_critic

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

    def _credited(self, state: State, batch: Batch) -> Batch:
        setup, config = self.setup, self.setup.config
        if config.shaping.kl_coef:
            batch = batch.replace(ref_logp=setup.learner.reference_logp(state, batch))
        if setup.critic:
            batch = batch.replace(values=setup.critic.values(state, batch))
        return judging.credited(
            batch, config.advantage, config.shaping, config.process, config.tree
        )

    def _update(
        self, state: State, batch: Batch, step: int, rate: float
    ) -> tuple[list[Outcome], dict[str, Any]]:
        setup, config = self.setup, self.setup.config
        parts, epochs, of_critic = self._minibatches(batch, step), config.update.epochs, {}
        sampler = state.shift_past(setup.dtype, setup.mesh)
        old_policy = sampler if config.update.old_policy == "sampler" else None
        outcomes = setup.learner.learn(state, batch, rate, parts, epochs, old_policy)
        if setup.critic:
            own_rate = config.critic.rate(config.optimizer, step, self.horizon)
            of_critic = setup.critic.learn(state, batch, own_rate, parts, epochs)
        if config.uses_reference and (every := config.reference.refresh_every) and not step % every:
            state.reference = weights.frozen(state.policy, setup.dtype, setup.mesh)
        return outcomes, of_critic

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
            return every > 0 and (
                step % every == 0 or config.is_over(step, state.progress.rollouts)
            )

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
        parts = saved_parts(self.setup.config, state)
        self.checkpoints.save(parts, state.progress, self.journal.best_step)
