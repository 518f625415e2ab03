"""Collects a step's batch: takes prompts, samples, scores, and applies the flat-group policy."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from grpo_jax.models.transformer import Weights
from grpo_jax.records.batch import ACCEPTED, Batch, objects
from grpo_jax.rollout import grading
from grpo_jax.rollout.branching import Branching, TreeConfig
from grpo_jax.rollout.config import RolloutConfig
from grpo_jax.rollout.curriculum import Curriculum
from grpo_jax.rollout.episodes import EpisodeConfig, Episodes
from grpo_jax.rollout.judging import informative, judged, shaped
from grpo_jax.rollout.prompts import Prompt, Renderer
from grpo_jax.rollout.sampler import Sampler
from grpo_jax.rollout.samples import FINISHES, Sampling
from grpo_jax.rollout.shaping import ShapingConfig
from grpo_jax.rollout.steps import Steps
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.process import StepScorer
from grpo_jax.tasks.scoring import Rollouts, Scorer, TrainerState
from grpo_jax.tasks.task import Task

# Independent streams of random numbers, from one seed.
TRAINING, EVALUATION, VALIDATION, MINIBATCHES, WARM_START, DIFFICULTY = range(6)


@dataclasses.dataclass(frozen=True)
class Collector:
    """Attributes:
    max_steps: The length of the run, which reward functions may read.
    """

    task: Task
    renderer: Renderer
    sampler: Sampler
    config: RolloutConfig
    shaping: ShapingConfig
    episode: EpisodeConfig
    tree: TreeConfig
    steps: Steps
    step_scorer: StepScorer | None
    seed: int
    max_steps: int

    def collect(
        self, weights: Weights, step: int, position: int, curriculum: Curriculum
    ) -> tuple[Batch, int, dict[str, float]]:
        """Returns every group sampled for a step, the next data position, and logged metrics."""
        config, wanted = self.config, self.config.prompts_per_step
        logged: dict[str, float] = {}

        def sample(prompts: Sequence[Prompt], number: int, seeds: np.ndarray) -> Batch:
            part, metrics = self.sample_groups(
                weights,
                prompts,
                config.group_size,
                config.sampling,
                self.task.scorer,
                key=(self.seed, TRAINING, step, number),
                finished_steps=step - 1,
                pad_to=wanted,
                seeds=seeds,
                training=True,
            )
            logged.update(metrics)
            return part.replace(round=np.full(len(part.group), number, np.int32))

        def next_prompts() -> list[Prompt]:
            nonlocal position
            examples, position = curriculum.draw(self.task, self.seed, position, wanted)
            return self.renderer.render(examples)

        seeds = group_seeds((self.seed, TRAINING, step), config.max_rounds * wanted)
        prompts, seeds = next_prompts(), seeds.reshape(-1, wanted)
        batch = shaped(sample(prompts, 0, seeds[0]), self.shaping)
        for number in range(1, config.max_rounds):
            useful = informative(batch, config)
            if config.flat_groups in ("keep", "skip") or useful.sum() >= wanted:
                break
            if config.flat_groups == "resample":
                batch = batch.with_groups(sample(next_prompts(), number, seeds[number]))
            else:
                flat = np.flatnonzero(~useful)
                more = sample([prompts[i] for i in flat], number, seeds[0, flat])
                batch = batch.with_rollouts(more, flat)
            batch = shaped(batch, self.shaping)
        return judged(batch, config), position, logged

    def episodes(self, examples: Sequence[Example], seeds: np.ndarray) -> Episodes | None:
        """What plays a rollout of each example, if the task has an environment."""
        if not (stages := self.task.stages):
            return None
        span = self.config.max_new_tokens
        return Episodes(self.episode, stages, self.renderer, examples, seeds.tolist(), span)

    def sample_groups(
        self,
        weights: Weights,
        prompts: Sequence[Prompt],
        size: int,
        sampling: Sampling,
        scorer: Scorer,
        *,
        key: Sequence[int],
        finished_steps: int,
        pad_to: int = 0,
        seeds: np.ndarray | None = None,
        training: bool = False,
    ) -> tuple[Batch, dict[str, float]]:
        """Samples and scores a group for each prompt. Nothing is shaped or judged yet.

        `seeds` are those of the groups' environments. Only in `training` do rollouts branch, and
        get second or step scores.
        """
        asked = [prompt.example for prompt in prompts]
        examples = [example for example in asked for _ in range(size)]
        seeds = group_seeds(key, len(asked)) if seeds is None else seeds
        play, count = self.episodes(examples, np.repeat(seeds, size)), len(examples)
        tree = Branching(self.tree, self.steps, count) if training and self.tree.depth else None
        tokens = [prompt.tokens for prompt in prompts]
        out = self.sampler.sample(
            weights, tokens, size, sampling, key, pad_to=pad_to, director=play or tree
        )
        real = np.arange(sampling.max_new_tokens) < out.length[:, None]
        texts = out.texts(self.sampler.tokenizer, np.arange(count), np.zeros(count, int))
        episodes = play.episodes if play else []
        rollouts = Rollouts(
            examples,
            [e.actions[-1] if e else t for e, t in zip(episodes, texts, strict=True)]
            if play
            else texts,
            [ids[:n] for ids, n in zip(out.tokens.tolist(), out.length.tolist(), strict=True)],
            TrainerState(finished_steps, self.max_steps),
            episodes,
        )
        twice = training and self.config.score_twice
        scores, logged = grading.grade(self.task, scorer, rollouts, size, twice=twice)
        if training and self.step_scorer:
            scores["step_rewards"] = grading.grade_steps(
                self.step_scorer, self.steps, rollouts, play.turn_ends if play else [], size, real
            )
        if play:
            scores["observed"] = play.observed
            scores["turns"] = np.array(list(map(len, play.turn_ends)), np.int32)
            scores["malformed"] = np.array([e.malformed if e else 0 for e in episodes], np.int32)
        batch = Batch(
            components=scorer.names,
            prompt_id=objects([example.id for example in asked]),
            prompt=objects([prompt.text for prompt in prompts]),
            prompt_tokens=objects(tokens),
            task=objects([example.task for example in asked]),
            slice=objects([example.slice for example in asked]),
            weights=scorer.weights(asked),
            correctness=scorer.correctness_columns(asked),
            outcome=np.full(len(asked), ACCEPTED, object),
            group=np.repeat(np.arange(len(asked)), size),
            round=np.zeros(count, np.int32),
            text=objects(texts),
            tokens=out.tokens,
            length=out.length,
            mask=real & ~play.observed if play else real,
            old_logp=out.logp,
            entropy=out.entropy,
            finish=objects(FINISHES)[out.finish],
            reward=np.zeros(count, np.float32),
            advantage=np.zeros(count, np.float32),
            level=tree.levels(real) if tree else None,
            **scores,
        )
        return batch, logged


def group_seeds(key: Sequence[int], count: int) -> np.ndarray:
    """A seed for each group's environments, apart from the sampler's streams under that key."""
    return np.random.SeedSequence(list(key), spawn_key=(0,)).generate_state(count) >> 1
