"""Plays demonstrations through their environments, for a warm start."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from grpo_jax.engine.requests import Key, Sample, Sampling, extended, unstarted
from grpo_jax.rollout.collect import WARM_START, Collector, group_seeds
from grpo_jax.rollout.driver import Driver
from grpo_jax.rollout.episodes import Environments
from grpo_jax.rollout.groups import Group, leaves
from grpo_jax.rollout.prompts import Prompt


def recite(
    collector: Collector, prompts: Sequence[Prompt], texts: Sequence[list[int]], step: int
) -> list[Sample]:
    """The episodes in which the model says each prompt's text, a turn at a time."""
    seeds = group_seeds((collector.seed, WARM_START, step), len(prompts)).tolist()
    groups = [Group((i,), prompt, 1, seeds[i]) for i, prompt in enumerate(prompts)]
    stops = [collector.renderer.stop_token(prompt.example) for prompt in prompts]
    engine: Any = _Recital({(i, 0): text for i, text in enumerate(texts)}, stops)
    with contextlib.closing(Environments(collector.episode, collector.renderer)) as environments:
        Driver(engine, environments, collector.config.sampling, collector.steps).finish(groups)
    return [segment.sample for segment in leaves(groups)]


class _Recital:
    """Stands in for the engine: each turn is the next piece of a demonstration."""

    stalled = False

    def __init__(self, texts: Mapping[Key, list[int]], stops: Sequence[list[int]]) -> None:
        """`stops` has each group's stop token."""
        self._left, self._stops = dict(texts), stops
        self._recited: list[Sample] = []

    @property
    def unfinished(self) -> int:
        return len(self._recited)

    def submit(self, tokens: Any, keys: Sequence[Key], sampling: Sampling, **how: Any) -> None:
        (key,), span = keys, sampling.max_new_tokens
        stop = self._stops[key[0]]
        sample = extended(how["parent"], tokens) if how["parent"] else unstarted(tokens, key)
        count = min(how["pause_after"] or span, span - len(sample.tokens))
        turn, self._left[key] = self._left[key][:count] or stop, self._left[key][count:]
        sample = extended(sample, turn, sampled=True)
        unstopped = "length" if len(sample.tokens) == span else "paused"
        self._recited.append(sample._replace(finish="stop" if turn[-1:] == stop else unstopped))

    def run(self, wait: bool) -> list[Sample]:
        recited, self._recited = self._recited, []
        return recited

    def release(self, sample: Sample) -> None:
        """It keeps no cache."""
