"""The engine's three verbs. Inside, requests are decoded in waves that fit memory."""

import collections
import itertools
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from grpo_jax.engine.requests import Key, Request, Sample, Sampling, extended, unstarted
from grpo_jax.engine.wave import Wave, prompt_width
from grpo_jax.errors import UsageError
from grpo_jax.models import sharding
from grpo_jax.models.model import Model
from grpo_jax.models.transformer import Weights
from grpo_jax.models.weights import for_sampling


class Engine:
    """Turns requests into tokens: `set_weights`, `submit`, then `run` until it returns nothing.

    A sample's tokens depend on its key and the weights, not on its neighbours or the devices.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._weights: Weights | None = None
        self._waiting: list[Request] = []
        self._planned: collections.deque[tuple[list[Request], int, int]] = collections.deque()
        self._wave: Wave | None = None  # the last one, while its samples may be continued

    def set_weights(self, weights: Weights | None) -> None:
        """Samples with these weights from now on. None frees the engine's memory."""
        self._weights = self._wave = None
        if weights is not None:
            network = self._model.network
            self._weights = for_sampling(weights, network.dtype, self._model.mesh)

    def submit(
        self,
        tokens: Sequence[int] | np.ndarray,
        keys: Sequence[Key],
        sampling: Sampling,
        *,
        parent: Sample | None = None,
        pause_after: int | None = None,
        pause_at: Sequence[int] = (),
        continuations: int = 0,
    ) -> None:
        """Asks for one sample for each key.

        Args:
          tokens: The prompt; or, with `parent`, what is appended to it before sampling goes on.
          keys: Tuples of whole numbers, such as (seed, step, prompt, rollout). A key decides its
            sample's random numbers. Several keys with a parent fork it.
          sampling: `max_new_tokens` counts all that follows the prompt.
          parent: A sample to continue.
          pause_after: Pause once so many more tokens are sampled.
          pause_at: Pause after any of these tokens.
          continuations: How many samples may descend from each of these. If they are submitted
            before the next `run`, they reuse its KV cache. It changes only the speed.
        """
        _check_arguments(tokens, keys, pause_after)
        start = extended(parent, tokens) if parent else unstarted(tokens)
        a, span = self._model.network.architecture, sampling.max_new_tokens
        if not len(start.prompt) or len(start.tokens) > span:
            raise UsageError(f"a request needs a prompt, and at most {span} tokens after it")
        if len(start.prompt) + span > a.max_positions:
            raise UsageError(f"the prompt and {span} tokens exceed {a.max_positions} positions")
        if len(tokens) and not 0 <= np.min(tokens) <= np.max(tokens) < a.vocab_size:
            raise UsageError(f"token ids must be below the vocabulary's size, {a.vocab_size}")
        self._waiting.append(
            Request(start, keys, sampling, parent, pause_after, tuple(pause_at), continuations)
        )

    def run(self) -> list[Sample]:
        """Returns some samples that have finished or paused, or none once all are returned."""
        if self._weights is None:
            raise UsageError("the engine has no weights: call set_weights first")
        if self._wave and (requests := self._take(self._wave.holds)):
            self._wave.resume(requests)
        else:
            self._wave = None  # its cache goes before the next is allocated
            if not self._planned and self._waiting:
                self._plan(self._take(lambda request: True, same_size=True))
            if not self._planned:
                return []
            self._wave = Wave(self._model, self._weights, *self._planned.popleft())
        return self._wave.decode()

    def _take(self, wanted: Callable[[Request], bool], same_size: bool = False) -> list[Request]:
        """Takes the first waiting request that is wanted, and all that can be decoded with it."""
        taken: list[Request] = []
        left: list[Request] = []

        def kind(r: Request) -> object:
            return r.sampling, r.pause_at, r.continuations, same_size and len(r.keys)

        for request in self._waiting:
            fits = wanted(request) and (not taken or kind(request) == kind(taken[0]))
            (taken if fits else left).append(request)
        self._waiting = left
        return taken

    def _plan(self, requests: list[Request]) -> None:
        """Cuts requests into as few waves as fit, all of one shape."""
        first, sizes = requests[0], self._model.sizes
        unit = max(1, first.continuations)
        group = len(first.keys) * unit
        # A batch with fewer prompts than usual reuses the usual one's programs.
        prompts = max(len(requests), sizes.prompts * (group == sizes.group_size))
        longest = max(len(request.start.prompt) for request in requests)
        shards = sharding.row_shards(self._model.mesh)
        most = _most_rows(self._model, group, longest, first.sampling.max_new_tokens)
        limit = max(most // shards // unit, 1)
        blocks_a_prompt = -(-len(first.keys) // limit)
        rows = -(-len(first.keys) // blocks_a_prompt)
        needed = -(-prompts * blocks_a_prompt // shards)
        waves = -(-needed // (limit // rows))
        blocks = shards * -(-needed // waves)
        parts = [
            request._replace(keys=request.keys[i : i + rows])
            for request in requests
            for i in range(0, len(request.keys), rows)
        ]
        self._planned += [
            (parts[i : i + blocks], blocks, rows) for i in range(0, len(parts), blocks)
        ]


def _check_arguments(tokens: Any, keys: Any, pause_after: int | None) -> None:
    def whole(numbers: Iterable[Any]) -> bool:
        return all(issubclass(kind, int | np.integer) for kind in set(map(type, numbers)))

    ids = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not (isinstance(ids, Sequence) and whole(ids)):
        raise UsageError(f"tokens must be a list of token ids, got {reprlib.repr(tokens)}")
    tuples = isinstance(keys, Sequence) and all(isinstance(key, tuple) and key for key in keys)
    numbers = list(itertools.chain(*keys)) if tuples else []
    if not (numbers and whole(numbers) and min(numbers) >= 0):
        raise UsageError(
            f"keys must be a list of tuples of whole numbers from 0, got {reprlib.repr(keys)}"
        )
    if pause_after is not None and pause_after < 0:
        raise UsageError(f"pause_after must be at least 0, got {pause_after}")


def _most_rows(model: Model, group: int, longest: int, span: int) -> int:
    """How many samples' KV caches and logits fit the memory set aside for sampling."""
    a, mesh = model.network.architecture, model.mesh
    cached = (
        2 * a.layers * a.kv_heads * a.head_size * (4 if model.network.dtype == "float32" else 2)
    )
    per_row = cached * span + 12 * a.vocab_size
    per_prompt = prompt_width(longest) * (2 * cached + 12 * a.mlp_width)
    fitting = model.sizes.sampling_bytes * mesh.size // (per_row + per_prompt // group)
    # On a CPU, wider waves only fall out of the processor's cache.
    cap = 1024 if mesh.devices.flat[0].platform == "cpu" else 4096
    return model.sizes.wave_rows or min(fitting, cap * sharding.row_shards(mesh))
