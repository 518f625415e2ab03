"""Plays multi-turn episodes: samples a turn of every rollout, then lets the environments answer.

Tokens are only ever appended. What the model sampled is never decoded and tokenised again.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from grpo_jax import hosts
from grpo_jax.rollout.prompts import Renderer
from grpo_jax.rollout.samples import DONE, ERROR, LENGTH, STOP, TURNS, Samples
from grpo_jax.rollout.staged import StagedWave
from grpo_jax.settings import Settings, setting
from grpo_jax.tasks.calls import attempt, attempt_all
from grpo_jax.tasks.environment import Environment, Episode, Stage, Step
from grpo_jax.tasks.example import Example
from grpo_jax.user_code import awaited, describe_error

_LONGEST_TOKEN = 64  # characters: more than so many for each allowed token are not even tokenised


@dataclasses.dataclass(frozen=True)
class EpisodeConfig(Settings):
    max_turns: int = setting(4, "The most turns of the model in an episode.", least=1)
    turn_tokens: int | None = setting(None, "The most tokens in one turn.", least=1)
    observation_tokens: int = setting(256, "A longer observation is cut, and marked.", least=1)
    timeout: float = setting(30.0, "Seconds that an environment has to answer a turn.", least=0.01)
    concurrency: int = setting(64, "The most environments that work at once on a host.", least=1)


class Episodes:
    """Directs the waves of one batch. Each host runs the environments of its share.

    Attributes:
      episodes: By rollout; None where its task has no environment.
      turn_ends: By rollout, the index of each turn's last token.
      observed: [R, T] the tokens that the environments wrote.
    """

    stride = 1

    def __init__(
        self,
        config: EpisodeConfig,
        stages: Mapping[str, Stage],
        renderer: Renderer,
        examples: Sequence[Example],
        seeds: Sequence[int],
        span: int,
    ) -> None:
        """Takes an example and a seed for each rollout."""
        self._config, self._renderer, self._span = config, renderer, span
        self._stages, self._examples, self._seeds = stages, examples, seeds
        self._environments: dict[int, Environment] = {}
        self.episodes = [Episode() if e.task in stages else None for e in examples]
        self.turn_ends: list[list[int]] = [[] for _ in examples]
        self.observed = np.zeros((len(examples), span), bool)

    def direct(self, wave: StagedWave) -> None:
        def sample(rollouts: np.ndarray, most: np.ndarray) -> None:
            wave.keep(rollouts)
            wave.gave(rollouts)
            wave.run(rollouts, most)

        self._play(wave.out, wave.rollouts, sample)

    def replay(self, demonstrations: Sequence[Sequence[int]]) -> Samples:
        """Plays each rollout's demonstration, as many tokens a turn as a turn may have."""
        out, left = Samples.empty(len(demonstrations), self._span), list(demonstrations)
        stop = self._renderer.tokenizer.stop_ids[:1]

        def recite(rollouts: np.ndarray, most: np.ndarray) -> None:
            for i, count in zip(rollouts, most, strict=True):
                turn, left[i] = left[i][:count] or stop, left[i][count:]
                out.append(i, turn)
                out.finish[i] = STOP if turn[-1] in stop else LENGTH

        self._play(out, np.arange(len(left)), recite)
        return out

    def _play(
        self, out: Samples, playing: np.ndarray, turn: Callable[[np.ndarray, np.ndarray], None]
    ) -> None:
        own = set(playing[hosts.share(len(playing))].tolist())
        whole, most = self._span + 1, self._config.turn_tokens
        try:
            while len(playing):
                starts = out.length[playing]
                limits = np.array([most if most and self.episodes[i] else whole for i in playing])
                turn(playing, limits)
                # The token budget ran out in the middle of these turns.
                cut = (out.finish[playing] == LENGTH) & (out.length[playing] - starts < limits)
                texts, actions = out.texts(self._renderer.tokenizer, playing, starts), {}
                for i, text, unfinished in zip(playing.tolist(), texts, cut, strict=True):
                    self.turn_ends[i].append(int(out.length[i]) - 1)
                    if episode := self.episodes[i]:
                        episode.messages.append({"role": "assistant", "content": text})
                        if not unfinished:
                            actions[i] = text
                mine = {i: action for i, action in actions.items() if i in own}
                shares = hosts.from_all(functools.partial(self._answers, mine))
                answers = (answer for share in shares for answer in share)
                playing = np.array([i for i, a in answers if self._goes_on(out, i, a)], int)
        finally:
            opened = [(i, self._environments.pop(i, None)) for i in own]
            self._call({i: e.close for i, e in opened if e and hasattr(e, "close")})

    def _answers(self, actions: Mapping[int, str]) -> list[tuple[int, Any]]:
        """Each rollout with its `Step`'s fields, or with an error's text."""
        results = self._call({i: functools.partial(self._step, i, a) for i, a in actions.items()})
        return [
            (i, describe_error(result)[:500] if isinstance(result, BaseException) else result)
            for i, result in zip(actions, results, strict=True)
        ]

    def _call(self, calls: Mapping[int, Callable[[], Any]]) -> list[Any]:
        if all(self._stage(i).instant for i in calls):
            return list(map(attempt, calls.values()))
        finished = [functools.partial(lambda call: awaited(call()), c) for c in calls.values()]
        return attempt_all(finished, self._config.timeout, self._config.concurrency)

    def _step(self, i: int, action: str) -> Step:
        if i not in self._environments:
            self._environments[i] = awaited(self._stage(i).start(self._examples[i], self._seeds[i]))
        returned = awaited(self._environments[i].step(action))
        if not isinstance(returned, tuple):
            raise TypeError(f"step must return a Step or a tuple, not {type(returned).__name__}")
        observation, reward, done, malformed = Step(*returned)
        texts: Sequence[Any] = (
            observation if isinstance(observation, list | tuple) else [observation]
        )
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("an observation must be a string or a list of strings")
        if not math.isfinite(np.float32(reward)):
            raise ValueError(f"the reward {reward} is not finite")
        longest = _LONGEST_TOKEN * self._config.observation_tokens
        texts = [text[: longest + 1].encode(errors="replace").decode() for text in texts or [""]]
        return Step(texts, float(reward), bool(done), bool(malformed))

    def _goes_on(self, out: Samples, i: int, answer: Any) -> bool:
        """Books an environment's answer, and appends its observation if a turn is left."""
        episode, stage = self.episodes[i], self._stage(i)
        assert episode is not None
        if isinstance(answer, str):
            episode.error, out.finish[i] = answer, ERROR
            return False
        step = Step(*answer)
        episode.rewards.append(step.reward)
        episode.malformed += step.malformed
        if step.done or len(episode.rewards) == self._config.max_turns:
            out.finish[i] = DONE if step.done else TURNS
            return False
        limit = self._config.observation_tokens
        shown = [self._renderer.observation(t, limit, _LONGEST_TOKEN) for t in step.observation]
        episode.messages += [{"role": stage.role, "content": text} for text, _ in shown]
        contents, start = [tokens for _, tokens in shown], out.length[i]
        stopped = out.finish[i] == STOP
        out.append(i, self._renderer.between_turns(self._examples[i], contents, stopped=stopped))
        self.observed[i, start : out.length[i]], out.finish[i] = True, LENGTH
        return out.length[i] < self._span

    def _stage(self, i: int) -> Stage:
        return self._stages[self._examples[i].task]
