"""Collects a step's batch: takes prompts, samples, scores, and applies the flat-group policy."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from grpo_jax.engine.engine import Engine
from grpo_jax.engine.requests import Key, Sample, Sampling, stacked, texts
from grpo_jax.records.batch import FLAT, Batch, Prompts, Rollouts, Selection, objects
from grpo_jax.rollout import scoring
from grpo_jax.rollout.config import RolloutConfig
from grpo_jax.rollout.curriculum import Curriculum
from grpo_jax.rollout.episodes import EpisodeConfig, Episodes
from grpo_jax.rollout.prompts import Prompt, Renderer
from grpo_jax.rollout.selection import ShapingConfig, select
from grpo_jax.rollout.steps import Steps
from grpo_jax.rollout.trees import TreeConfig, sample_trees
from grpo_jax.tasks.process import StepScorer
from grpo_jax.tasks.scorer import Replies, Scorer, TrainerState
from grpo_jax.tasks.task import Task

# Independent streams of random numbers, from one seed.
TRAINING, EVALUATION, VALIDATION, MINIBATCHES, WARM_START, DIFFICULTY = range(6)


@dataclasses.dataclass(frozen=True)
class Collector:
    """Turns a task's prompts into scored groups, with whatever engine it is handed.

    Attributes:
      max_steps: The length of the run, which reward functions may read.
      keeps_entropy: Whether each token's entropy is kept, and not only each rollout's mean.
    """

    task: Task
    renderer: Renderer
    config: RolloutConfig
    shaping: ShapingConfig
    episode: EpisodeConfig
    tree: TreeConfig
    steps: Steps
    step_scorer: StepScorer | None
    seed: int
    max_steps: int
    keeps_entropy: bool = False

    def collect(
        self, engine: Engine, step: int, position: int, curriculum: Curriculum
    ) -> tuple[Batch, Selection, int, dict[str, float]]:
        """Returns a step's groups, their selection, the next data position and logged metrics."""
        config, wanted = self.config, self.config.prompts_per_step
        logged: dict[str, float] = {}

        def sample(prompts: Sequence[Prompt], number: int, seeds: np.ndarray) -> Batch:
            part, metrics = self.sample_groups(
                engine,
                prompts,
                config.group_size,
                config.sampling,
                self.task.scorer,
                key=(self.seed, TRAINING, step, number),
                finished_steps=step - 1,
                seeds=seeds,
                training=True,
            )
            logged.update(metrics)
            return part

        def next_prompts() -> list[Prompt]:
            nonlocal position
            examples, position = curriculum.draw(self.task, self.seed, position, wanted)
            return self.renderer.render(examples)

        seeds = group_seeds((self.seed, TRAINING, step), config.max_rounds * wanted)
        prompts, seeds = next_prompts(), seeds.reshape(-1, wanted)
        batch = sample(prompts, 0, seeds[0])
        selection = select(batch, self.shaping, config)
        for number in range(1, config.max_rounds):
            if config.flat_groups in ("keep", "skip") or selection.accepted.sum() == wanted:
                break
            if config.flat_groups == "resample":
                batch = batch.with_groups(sample(next_prompts(), number, seeds[number]))
            else:
                flat = np.flatnonzero(selection.outcome == FLAT)
                more = sample([prompts[i] for i in flat], number, seeds[0, flat])
                batch = batch.with_rollouts(more, flat)
            selection = select(batch, self.shaping, config)
        return batch, selection, position, logged

    def sample_groups(
        self,
        engine: Engine,
        prompts: Sequence[Prompt],
        size: int,
        sampling: Sampling,
        scorer: Scorer,
        *,
        key: Key,
        finished_steps: int,
        seeds: np.ndarray | None = None,
        training: bool = False,
    ) -> tuple[Batch, dict[str, float]]:
        """Samples and scores a group for each prompt. Also returns what the rewards logged.

        `key` ends with the sampling round. `seeds` are those of the groups' environments. Only in
        `training` do rollouts branch, and get second or step scores.
        """
        examples = [prompt.example for prompt in prompts for _ in range(size)]
        tokens = [prompt.tokens for prompt in prompts]
        keys = [[(*key, i, j) for j in range(size)] for i in range(len(prompts))]
        play, level = None, None
        if self.task.stages:
            seeds = (group_seeds(key, len(prompts)) if seeds is None else seeds).repeat(size)
            play = Episodes(self.episode, self.renderer, examples, seeds.tolist(), sampling)
            samples = play.play(engine, tokens, keys)
        elif training and self.tree.depth:
            samples, level = sample_trees(engine, tokens, keys, sampling, self.tree, self.steps)
        else:
            samples = sample_independently(engine, tokens, keys, sampling)
        rollouts = self._rollouts(samples, size, key[-1], sampling.max_new_tokens, play, level)

        episodes = play.episodes if play else []
        last_turns = zip(episodes or [None] * len(samples), rollouts.text, strict=True)
        replies = Replies(
            examples,
            [episode.actions[-1] if episode else text for episode, text in last_turns],
            [sample.tokens.tolist() for sample in samples],
            TrainerState(finished_steps, self.max_steps),
            episodes,
        )
        twice = training and self.config.score_twice
        rewards, logged = scoring.score(self.task, scorer, replies, size, twice=twice)
        if training and self.step_scorer:
            real = np.arange(sampling.max_new_tokens) < rollouts.length[:, None]
            by_step = scoring.score_steps(
                self.step_scorer, self.steps, replies, play.turn_ends if play else [], size, real
            )
            rewards = rewards._replace(step_rewards=by_step)
        rows = [(p.example.id, p.text, p.tokens, p.example.task, p.example.slice) for p in prompts]
        asked = Prompts(*map(objects, zip(*rows, strict=True)))
        return Batch(scorer.names, asked, rollouts, rewards), logged

    def _rollouts(
        self,
        samples: Sequence[Sample],
        size: int,
        number: int,
        span: int,
        play: Episodes | None,
        level: np.ndarray | None,
    ) -> Rollouts:
        length = np.array([len(sample.tokens) for sample in samples], np.int32)
        sampled, entropy = (stacked(samples, field, span) for field in ("sampled", "entropy"))
        of_episodes: dict[str, Any] = {}
        if play:
            of_episodes = {
                "observed": (np.arange(span) < length[:, None]) & ~sampled,
                "turns": np.array(list(map(len, play.turn_ends)), np.int32),
                "malformed": np.array([e.malformed if e else 0 for e in play.episodes], np.int32),
            }
        return Rollouts(
            group=np.arange(len(samples)) // size,
            round=np.full(len(samples), number, np.int32),
            text=objects(texts(self.renderer.tokenizer, samples)),
            tokens=stacked(samples, "tokens", span),
            length=length,
            finish=objects([sample.finish for sample in samples]),
            sampler_logp=stacked(samples, "logp", span),
            entropy=entropy.sum(axis=1) / sampled.sum(axis=1, dtype=np.float32),
            token_entropy=entropy if self.keeps_entropy else None,
            level=level,
            **of_episodes,
        )


def sample_independently(
    engine: Engine, prompts: Sequence[np.ndarray], keys: Sequence[Sequence[Key]], sampling: Sampling
) -> list[Sample]:
    """Returns a sample for each of each prompt's keys, in their order."""
    for prompt, group in zip(prompts, keys, strict=True):
        engine.submit(prompt, group, sampling)
    finished = {sample.key: sample for samples in iter(engine.run, []) for sample in samples}
    return [finished[key] for group in keys for key in group]


def group_seeds(key: Sequence[int], count: int) -> np.ndarray:
    """A seed for each group's environments, apart from the sampler's streams under that key."""
    return np.random.SeedSequence(list(key), spawn_key=(0,)).generate_state(count) >> 1
