"""Samples groups of completions, in waves that fit memory."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from grpo_jax import hosts
from grpo_jax.engine import decoding
from grpo_jax.models import prefixes, sharding
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.models.transformer import KeysValues, Transformer, Weights
from grpo_jax.rollout import samples
from grpo_jax.rollout.samples import LENGTH, LOOK_EVERY, STOP, Samples, Sampling
from grpo_jax.rollout.staged import Director, StagedWave


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Attributes:
    wave_rows: The most rollouts decoded at once; None fits them to `memory` bytes a device.
    """

    model: Transformer
    mesh: Mesh
    tokenizer: Tokenizer
    memory: int = 2**30
    wave_rows: int | None = None

    def sample(
        self,
        weights: Weights,
        prompts: Sequence[np.ndarray],
        group_size: int,
        sampling: Sampling,
        key: Sequence[int],
        *,
        pad_to: int = 0,
        director: Director | None = None,
    ) -> Samples:
        """Samples `group_size` completions of each prompt.

        A token's random numbers depend on `key`, its rollout and its position, and not on the
        waves or the devices. `weights` are laid out for decoding. With `pad_to`, fewer prompts
        than that reuse the programs of that many. A `director` decodes each wave in stages.
        """
        span, total = sampling.max_new_tokens, len(prompts) * group_size
        stride = director.stride if director else 1
        blocks, rows = self.wave_shape(
            max(len(prompts), pad_to), group_size, max(map(len, prompts)), span, stride
        )
        # Rollout indices as blocks of one prompt each, with -1 for padding.
        ids = np.arange(total).reshape(-1, group_size)
        ids = np.pad(ids, ((0, 0), (0, -group_size % rows)), constant_values=-1).reshape(-1, rows)
        ids = np.pad(ids, ((0, -len(ids) % blocks), (0, 0)), constant_values=-1)
        out = Samples.empty(total, span)
        for wave_ids in ids.reshape(-1, blocks, rows):
            owners = np.where(wave_ids[:, 0] < 0, wave_ids[0, 0], wave_ids[:, 0]) // group_size
            first, count = owners[0], owners.max() - owners[0] + 1
            streams = (np.random.default_rng([*key, i]) for i in range(first, first + count))
            drawn = np.concatenate([s.random((group_size, span, 2), np.float32) for s in streams])
            uniforms = functools.partial(_of_rollouts, drawn, first * group_size)
            cache, hidden, lengths = self._prefill(weights, [prompts[i] for i in owners])
            heads = wave_ids[:, ::stride]
            wave = decoding.start(self.mesh, cache, hidden, lengths, uniforms(heads), heads < 0)
            if director is None:
                self._decode(weights, wave, heads, sampling, out)
            else:
                decode = functools.partial(decoding.decode, self.model, self.mesh, weights)
                regroup = functools.partial(decoding.narrow, self.mesh)
                director.direct(
                    StagedWave(
                        decode, regroup, wave, heads, uniforms, self.tokenizer, sampling, out
                    )
                )
        return out

    def wave_shape(
        self, prompts: int, group: int, longest: int, span: int, unit: int = 1
    ) -> tuple[int, int]:
        """Blocks and rows of a wave: as few waves as fit, all of one shape, in whole units."""
        a, shards = self.model.architecture, sharding.row_shards(self.mesh)
        cached = (
            2 * a.layers * a.kv_heads * a.head_size * (4 if self.model.dtype == "float32" else 2)
        )
        per_row = cached * span + 12 * a.vocab_size
        per_prompt = prompt_width(longest) * (2 * cached + 12 * a.mlp_width)
        fitting = self.memory * self.mesh.size // (per_row + per_prompt // group)
        # On a CPU, wider waves only fall out of the processor's cache.
        cap = 1024 if self.mesh.devices.flat[0].platform == "cpu" else 4096
        limit = max((self.wave_rows or min(fitting, cap * shards)) // shards // unit, 1)
        blocks_a_prompt = -(-(group // unit) // limit)
        rows = -(-(group // unit) // blocks_a_prompt)
        needed = -(-prompts * blocks_a_prompt // shards)
        waves = -(-needed // (limit // rows))
        return shards * -(-needed // waves), rows * unit

    def _prefill(
        self, weights: Weights, prompts: Sequence[np.ndarray]
    ) -> tuple[KeysValues, jax.Array, np.ndarray]:
        lengths = np.array([len(prompt) for prompt in prompts], np.int32)
        longest = prompt_width(int(lengths.max()))
        shards = np.split(prefixes.padded(prompts, longest), sharding.row_shards(self.mesh))
        parts = [prefixes.sort(shard) for shard in shards]
        width = prefixes.row_width(max(part.size() for part in parts))
        nodes, node_of = [], []
        for part in parts:
            flat, index = part.flatten(width)
            columns = np.minimum(np.arange(longest), part.length[:, None] - 1)
            nodes.append(flat)
            node_of.append(np.take_along_axis(index, columns, 1)[np.argsort(part.order)])
        cache, hidden = decoding.prefill(
            self.model,
            self.mesh,
            weights,
            np.stack(nodes),
            np.stack(node_of).astype(np.int32),
            prefixes.depth_bound(longest, width),
        )
        return cache, hidden, lengths

    def _decode(
        self,
        weights: Weights,
        wave: decoding.Wave,
        ids: np.ndarray,
        sampling: Sampling,
        out: Samples,
    ) -> None:
        """Decodes a wave to its end, and writes its rollouts `ids`[B, G] into `out`."""
        span, strings = sampling.max_new_tokens, sampling.searched_for
        rule, step = sampling.rule(self.tokenizer), 0
        while True:
            narrower = samples.narrower(ids, span, by_halves=sharding.is_one_cpu(self.mesh))
            until = min(step + LOOK_EVERY, span) if strings else span
            wave = decoding.decode(
                self.model, self.mesh, weights, wave, rule, ids < 0, until, narrower
            )
            rows, live, searched = wave.rows, ids >= 0, step
            reached, tokens, logp, length, entropy, done = hosts.fetch(
                (wave.step, rows.tokens, rows.logp, rows.length, rows.entropy, rows.done)
            )
            step, at = int(reached), ids[live]
            out.tokens[at], out.logp[at], out.length[at] = tokens[live], logp[live], length[live]
            out.entropy[at] = entropy[live] / length[live]
            out.finish[at] = np.where(done[live], STOP, LENGTH)
            if strings:
                samples.cut_at_strings(out, at, self.tokenizer, strings, searched)
            ids = np.where(live & (out.finish[ids] == LENGTH), ids, -1)
            if step == span or (ids < 0).all():
                return
            if samples.fits(ids, narrower):
                block, row, ids = samples.reblock(ids, narrower)
                wave = decoding.narrow(self.mesh, wave, block, row)


def prompt_width(longest: int) -> int:
    return -(-longest // 8) * 8 if longest <= 32 else prefixes.power_of_two(longest)


def _of_rollouts(values: np.ndarray, first: int, ids: np.ndarray) -> np.ndarray:
    return values[np.maximum(ids - first, 0)]
