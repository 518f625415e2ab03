"""Lays a batch out for the device: microbatches of packed rows, one row per batch shard."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from grpo_jax.models import prefixes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """D rows of L tree nodes, holding up to S rollouts each.

    Attributes:
      nodes: [D, 3, L]: each node's token, depth and subtree's end.
      edges: [D, 2, M]: each distinct prediction's node, and the token that follows it.
      counts: [D]: how many edges are in use.
      edge_of: [D, S, T]: the edge of each completion token.
      depth: A bound on the nodes' depth.
    """

    nodes: np.ndarray
    edges: np.ndarray
    counts: np.ndarray
    edge_of: np.ndarray
    depth: int = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Microbatch:
    packed: Packed
    rollouts: np.ndarray  # [D, S] index in the batch; -1 in an empty slot

    def gather(self, values: np.ndarray) -> np.ndarray:
        """[R, ...] -> [D, S, ...], with zeros in empty slots."""
        slots = values[self.rollouts]
        slots[self.rollouts < 0] = 0
        return slots

    def scatter(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Writes [D, S, ...] back into values[R, ...]."""
        used = self.rollouts >= 0
        values[self.rollouts[used]] = slots[used]


@dataclasses.dataclass(frozen=True)
class Packer:
    """Splits rollouts into microbatches whose shapes come from a small set.

    Attributes:
      shards: Rows in a microbatch.
      capacity: The most tokens in a row, unless one rollout alone is longer.
      rollouts: The usual number of rollouts in an update.
    """

    shards: int
    capacity: int
    rollouts: int

    def pack(
        self,
        prompts: Sequence[np.ndarray],
        group: np.ndarray,
        tokens: np.ndarray,
        mask: np.ndarray,
    ) -> list[Microbatch]:
        """Packs what is needed to score tokens[R, T] where `mask`, after prompts[group[R]].

        Rollouts with nothing to score are left out, and so is everything after the last score.
        """
        (chosen,) = np.nonzero(mask.any(axis=1))
        if not len(chosen):
            return []
        span = tokens.shape[1]
        lengths = np.array([len(prompt) for prompt in prompts])
        longest = int(lengths.max()) + span
        needed = np.logical_or.accumulate(mask[chosen, ::-1], axis=1)[:, ::-1]
        columns = lengths[group[chosen], None] + np.arange(span)
        sequences = prefixes.padded(prompts, longest)[group[chosen]]
        np.put_along_axis(sequences, columns, np.where(needed, tokens[chosen], prefixes.ABSENT), 1)
        everything = prefixes.sort(sequences)
        width, slots, cuts = self._split(everything.without_last(), span)
        cuts += cuts[-1:] * (-(len(cuts) - 1) % self.shards)

        rows = []
        for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            part = everything.cut(start, stop)
            rollouts = np.full(slots, -1)
            rollouts[: stop - start] = chosen[part.order]
            arrays = _row(part, columns[part.order], mask[chosen[part.order]], width, slots)
            rows.append((*arrays, rollouts))
        microbatches = []
        for first in range(0, len(rows), self.shards):
            fields = zip(*rows[first : first + self.shards], strict=True)
            nodes, edges, counts, edge_of, rollouts = map(np.stack, fields)
            packed = Packed(nodes, edges, counts, edge_of, prefixes.depth_bound(longest - 1, width))
            microbatches.append(Microbatch(packed, rollouts))
        return microbatches

    def _split(self, inputs: prefixes.Sorted, span: int) -> tuple[int, int, list[int]]:
        """Returns the narrowest rows that need no further microbatch, and where to cut."""
        total = np.cumsum(inputs.length - inputs.shared)
        rows = self.shards * -(-int(total[-1]) // (self.shards * self.capacity))
        width = prefixes.row_width(max(-(-int(total[-1]) // rows), int(inputs.length.max())))
        while True:
            # Slots are dense over the completion's span, so keep them in proportion to the row.
            slots = min(
                prefixes.power_of_two(self.rollouts), prefixes.power_of_two(64 * width // span)
            )
            cuts = [0]
            while (start := cuts[-1]) < len(total):
                room = total[start] - inputs.length[start] + width
                cuts.append(min(int(np.searchsorted(total, room, side="right")), start + slots))
            wider = prefixes.row_width(width + 1)
            if len(cuts) - 1 <= max(rows, -(-len(total) // slots)) or wider > self.capacity:
                return width, slots, cuts
            width = wider


def _row(
    part: prefixes.Sorted, columns: np.ndarray, mask: np.ndarray, width: int, slots: int
) -> tuple[np.ndarray, ...]:
    """One row's fields of `Packed`. `columns` are the completions' places in their sequences."""
    nodes, node_of = part.without_last().flatten(width)
    rollout, step = np.nonzero(mask)
    column = columns[rollout, step]
    _, first, edge = np.unique(
        part.nodes()[rollout, column], return_index=True, return_inverse=True
    )
    edges = np.zeros((2, width + slots), np.int32)
    edges[0, : len(first)] = node_of[rollout[first], column[first] - 1]
    edges[1, : len(first)] = part.tokens[rollout[first], column[first]]
    edge_of = np.zeros((slots, mask.shape[1]), np.int32)
    edge_of[rollout, step] = edge
    return nodes, edges, np.array(len(first), np.int32), edge_of
