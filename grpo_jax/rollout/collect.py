"""Collects a step's batch: takes prompts, samples, scores, and applies the flat-group policy."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from grpo_jax import hosts
from grpo_jax.errors import UsageError
from grpo_jax.models.transformer import Weights
from grpo_jax.records.batch import ACCEPTED, FLAT, SURPLUS, Batch, objects
from grpo_jax.rollout import credit
from grpo_jax.rollout.prompts import Prompt, Renderer
from grpo_jax.rollout.sampler import FINISHES, Sampler, Sampling
from grpo_jax.settings import check, setting
from grpo_jax.tasks import Scorer, Task

# Independent streams of random numbers, from one seed.
TRAINING, EVALUATION, VALIDATION, MINIBATCHES = range(4)


@dataclasses.dataclass(frozen=True)
class RolloutConfig:
    prompts_per_step: int = setting(8, "Groups in a step's batch.", least=1)
    group_size: int = setting(8, "Rollouts of each prompt.", least=2)
    max_new_tokens: int = setting(256, "The longest completion, with its stop token.", least=1)
    temperature: float = setting(1.0, "Of sampling, and of the trained probabilities.", least=0)
    top_p: float = setting(1.0, "Sample from the likeliest tokens of this mass.", least=0, most=1)
    stop_strings: tuple[str, ...] = setting((), "Texts that end a rollout, and stay part of it.")
    ignore_stop: bool = setting(False, "Sample to full length, for benchmarks.")
    flat_groups: str = setting(
        "keep",
        "Groups whose rollouts all score the same stay in the denominators (keep), leave (skip), "
        "are replaced by new prompts (resample), or get more rollouts (extend).",
        choices=("keep", "skip", "resample", "extend"),
    )
    flat_on: str = setting(
        "reward",
        "Judge flatness on the shaped reward, or on the first raw component.",
        choices=("reward", "correctness"),
    )
    max_rounds: int = setting(4, "The most sampling rounds in a step.", least=1)
    score_twice: bool = setting(False, "Score every rollout again, to measure a judge's noise.")
    wave_size: int | None = setting(
        None, "The most rollouts decoded at once; unset fits them to memory.", least=1
    )

    def __post_init__(self) -> None:
        check(self)
        for name in ("temperature", "top_p"):
            if getattr(self, name) == 0:
                raise UsageError(f"{name} must be above 0, or a group's rollouts are all the same")
        if not all(self.stop_strings):
            raise UsageError("stop_strings must not hold an empty string")

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            self.max_new_tokens, self.temperature, self.top_p, self.ignore_stop, self.stop_strings
        )


@dataclasses.dataclass(frozen=True)
class Collector:
    """Attributes:
    max_steps: The length of the run, which reward functions may read.
    """

    task: Task
    renderer: Renderer
    sampler: Sampler
    config: RolloutConfig
    shaping: credit.ShapingConfig
    seed: int
    max_steps: int

    def collect(
        self, weights: Weights, step: int, position: int
    ) -> tuple[Batch, int, dict[str, float]]:
        """Returns every group sampled for a step, the next data position, and logged metrics."""
        config, wanted = self.config, self.config.prompts_per_step
        logged: dict[str, float] = {}

        def sample(prompts: Sequence[Prompt], number: int) -> Batch:
            part, metrics = self.sample_groups(
                weights,
                prompts,
                config.group_size,
                config.sampling,
                self.task.scorer,
                key=(self.seed, TRAINING, step, number),
                finished_steps=step - 1,
                pad_to=wanted,
                score_twice=config.score_twice,
            )
            logged.update(metrics)
            return part.replace(round=np.full(len(part.group), number, np.int32))

        def next_prompts(number: int) -> list[Prompt]:
            examples = self.task.draw(self.seed, position + number * wanted, wanted)
            return self.renderer.render(examples)

        prompts = next_prompts(0)
        batch = shaped(sample(prompts, 0), self.shaping)
        for number in range(1, config.max_rounds):
            useful = informative(batch, config)
            if config.flat_groups in ("keep", "skip") or useful.sum() >= wanted:
                break
            if config.flat_groups == "resample":
                batch = batch.with_groups(sample(next_prompts(number), number))
            else:
                flat = np.flatnonzero(~useful)
                batch = batch.with_rollouts(sample([prompts[i] for i in flat], number), flat)
            batch = shaped(batch, self.shaping)
        return judged(batch, config), position + len(batch.outcome), logged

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
        score_twice: bool = False,
    ) -> tuple[Batch, dict[str, float]]:
        """Samples and scores a group for each prompt. Nothing is shaped or judged yet."""
        samples = self.sampler.sample(
            weights, [prompt.tokens for prompt in prompts], size, sampling, key, pad_to=pad_to
        )
        finish = objects(FINISHES)[samples.finish]
        rows = zip(samples.tokens.tolist(), samples.length.tolist(), strict=True)
        ids = [tokens[:length] for tokens, length in rows]
        texts = self.sampler.tokenizer.decode(
            [
                tokens[:-1] if why == "stop" else tokens
                for tokens, why in zip(ids, finish, strict=True)
            ]
        )
        asked = [prompt.example for prompt in prompts]
        examples = [example for example in asked for _ in range(size)]

        def score_own_share() -> dict[str, Any]:
            own = hosts.share(len(prompts))
            rows = slice(own.start * size, own.stop * size)
            arguments = examples[rows], texts[rows], ids[rows]
            scores, *again = (
                scorer.score(*arguments, step=finished_steps, max_steps=self.max_steps)
                for _ in range(1 + score_twice)
            )
            extras = [
                json.dumps(dict(zip(scores.extras, values, strict=True)), default=str)
                for values in zip(*scores.extras.values(), strict=True)
            ]
            return {
                "rewards": scores.values.tolist(),
                "rescored": again[0].values.tolist() if again else [],
                "extra": extras or [None] * len(scores.values),
                "answer": list(map(self.task.vote_key, examples[rows], texts[rows])),
                "metrics": scores.metrics,
            }

        shares = hosts.from_all(score_own_share)

        def joined(name: str) -> list[Any]:
            return [item for share in shares for item in share[name]]

        batch = Batch(
            components=scorer.names,
            prompt_id=objects([example.id for example in asked]),
            prompt=objects([prompt.text for prompt in prompts]),
            prompt_tokens=objects([prompt.tokens for prompt in prompts]),
            task=objects([example.task for example in asked]),
            slice=objects([example.slice for example in asked]),
            weights=scorer.weights(asked),
            correctness=scorer.correctness_columns(asked),
            outcome=np.full(len(asked), ACCEPTED, object),
            group=np.repeat(np.arange(len(asked)), size),
            round=np.zeros(len(ids), np.int32),
            text=objects(texts),
            answer=objects(joined("answer")),
            tokens=samples.tokens,
            length=samples.length,
            mask=np.arange(sampling.max_new_tokens) < samples.length[:, None],
            old_logp=samples.logp,
            entropy=samples.entropy,
            finish=finish,
            rewards=np.array(joined("rewards"), np.float32),
            reward=np.zeros(len(ids), np.float32),
            advantage=np.zeros(len(ids), np.float32),
            extra=objects(joined("extra")),
            rescored=np.array(joined("rescored"), np.float32) if score_twice else None,
        )
        logged = [share["metrics"] for share in shares]
        return batch, {
            name: float(np.mean([part[name] for part in logged if name in part]))
            for name in dict.fromkeys(joined("metrics"))
        }


def shaped(batch: Batch, shaping: credit.ShapingConfig) -> Batch:
    """Fills in `reward`."""
    reward = credit.shape_rewards(
        shaping,
        components=batch.rewards,
        weights=batch.weights[batch.group],
        group=batch.group,
        output_tokens=batch.length,
        input_tokens=np.array([len(tokens) for tokens in batch.prompt_tokens])[batch.group],
        turns=np.ones_like(batch.length),
        max_new_tokens=batch.tokens.shape[1],
    )
    return batch.replace(reward=reward)


def informative(batch: Batch, config: RolloutConfig) -> np.ndarray:
    """[B] the groups that the flat-group policy does not count as flat."""
    return batch.varies(batch.reward if config.flat_on == "reward" else batch.score)


def judged(batch: Batch, config: RolloutConfig) -> Batch:
    """Fills in `outcome`."""
    useful = informative(batch, config) | (config.flat_groups == "keep")
    needed = np.cumsum(useful) <= config.prompts_per_step
    outcome = np.where(useful, np.where(needed, ACCEPTED, SURPLUS), FLAT)
    return batch.replace(outcome=outcome.astype(object))


def credited(
    batch: Batch,
    advantage: credit.AdvantageConfig,
    shaping: credit.ShapingConfig,
    reference: Callable[[Batch], np.ndarray] | None = None,
) -> Batch:
    """Fills in `advantage` and `mask`, from the accepted groups alone.

    KL in the reward needs `ref_logp`: `reference` computes it, unless the batch holds it.
    """
    if shaping.kl_coef and batch.ref_logp is None and reference is not None:
        batch = batch.replace(ref_logp=reference(batch))
    if not batch.accepted.any():
        return batch
    part, rows = batch.select(batch.accepted), batch.accepted[batch.group]
    values, trained = credit.assign_credit(
        advantage,
        shaping,
        reward=part.reward,
        components=part.rewards,
        weights=part.weights[part.group],
        group=part.group,
        mask=np.arange(part.tokens.shape[1]) < part.length[:, None],
        truncated=part.finish == "length",
        old_logp=part.old_logp,
        ref_logp=part.ref_logp,
    )
    advantages, mask = np.zeros((len(rows), *values.shape[1:]), np.float32), batch.mask.copy()
    advantages[rows], mask[rows] = values, trained
    return batch.replace(advantage=advantages, mask=mask)
