"""Mazes that a small model can learn from random weights.

A prompt lists the cells row by row, each as the initials of its open sides, and ends with `path:`.
The completion is a list of moves from the top left cell to the bottom right one. As an
environment, the maze answers each move with the cell that it leads to.
"""

import functools
import math
import random
from collections.abc import Sequence

from grpo_jax.errors import UsageError
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.draws import below
from grpo_jax.tasks.environment import Step
from grpo_jax.tasks.example import Example, Prompt, digest
from grpo_jax.tasks.reply import Reply
from grpo_jax.tasks.source import Pools, Source

MOVES = ("up", "down", "left", "right")
SEPARATOR = "path:"
# Bit i of a cell is set when it is open towards MOVES[i]; move i ^ 1 is the opposite of move i.
_CELLS = ["".join(m[0] for i, m in enumerate(MOVES) if bits >> i & 1) for bits in range(16)]
VOCABULARY = (*MOVES, SEPARATOR, *_CELLS[1:])


def load(config: TaskConfig, hold_out: bool) -> Source:
    def make(rng: random.Random, where: str) -> Example:
        prompt, route = generate(config.maze_size, rng)
        path, length = " ".join(route), str(len(route))
        columns = {"answer": path, "maze": prompt}
        shown = f"{prompt.split()[0]} {SEPARATOR}" if config.maze_hidden else prompt
        return Example(digest(prompt), shown, path, columns, length, config.label, path, where)

    pools = Pools.of(config, hold_out)
    train, validation, test = pools.splits(make, "maze")
    return Source(
        train,
        validation,
        test,
        fingerprint=digest(repr(("maze", config.maze_size, pools, train[0].prompt))),
        default_reward="maze",
        vocabulary=VOCABULARY,
    )


def generate(size: int, rng: random.Random) -> tuple[str, list[str]]:
    """Returns a maze grown from its first cell by randomised Prim, and its shortest path."""
    walls = _walls(size)
    cells = [0] * size**2
    entered_by: dict[int, tuple[int, int]] = {}
    frontier = list(walls[0])
    while len(entered_by) < len(cells) - 1:
        cell, move, neighbour = frontier.pop(below(rng, len(frontier)))
        if not cells[neighbour]:
            cells[cell] |= 1 << move
            cells[neighbour] = 1 << (move ^ 1)
            entered_by[neighbour] = cell, move
            frontier += [wall for wall in walls[neighbour] if not cells[wall[2]]]
    route, cell = [], len(cells) - 1
    while cell:
        cell, move = entered_by[cell]
        route.append(MOVES[move])
    return " ".join([*(_CELLS[bits] for bits in cells), SEPARATOR]), route[::-1]


def walk(maze: Prompt, completion: str) -> tuple[list[str], bool]:
    """Follows a completion until the goal, a wall or a word that is no move.

    Returns:
      The words read, the last of them included, and whether they reached the goal.
    """
    cells, steps = _layout_of(maze)
    words, cell, goal = completion.split(), 0, len(cells) - 1
    for count, word in enumerate(words, 1):
        if not _is_open(cells, steps, cell, word):
            return words[:count], False
        cell += steps[word]
        if cell == goal:
            return words[:count], True
    return words, False


def reward(
    replies: Sequence[Reply], prompts: Sequence[Prompt], maze: Sequence[str] | None = None
) -> list[bool]:
    """1 for reaching the goal before any wall. What follows the goal is ignored.

    The column `maze` holds the whole maze, where the prompt may show only its first cell.
    """
    rows = zip(replies, prompts, maze or prompts, strict=True)
    return [walk(whole or prompt, reply.answer)[1] for reply, prompt, whole in rows]


def route_taken(example: Example, answer: str) -> str | None:
    """The moves that `reward` reads."""
    return " ".join(walk(example.columns.get("maze") or example.prompt, answer)[0]) or None


def step_rewards(
    steps: Sequence[Sequence[str]],
    reference_answers: Sequence[str | None],
    prompts: Sequence[Prompt],
    maze: Sequence[str] | None = None,
) -> list[list[float | None]]:
    """1 for each step that keeps to the shortest path, and 0 for the first that leaves it or stops.

    Steps after that one, or after the goal, get None. So no detour can earn anything.
    """
    for prompt, whole in zip(prompts, maze or prompts, strict=True):
        _layout_of(whole or prompt)
    return list(map(_follow, steps, reference_answers))


def _follow(steps: Sequence[str], path: str | None) -> list[float | None]:
    route = (path or "").split()
    scores: list[float | None] = []
    for step in steps:
        moves = step.split()[: len(route)]
        right = bool(moves) and moves == route[: len(moves)]
        scores.append(float(right) if route else None)
        route = route[len(moves) :] if right else []
    return scores


class Walk:
    """A maze as an environment. A turn is one move, and walking into a wall wastes it."""

    words = VOCABULARY

    def __init__(self, prompt: Prompt, maze: str | None = None) -> None:
        self._cells, self._steps = _layout_of(maze or prompt)
        self._cell = 0

    def step(self, action: str) -> Step:
        move = action.strip()
        if _is_open(self._cells, self._steps, self._cell, move):
            self._cell += self._steps[move]
        arrived = self._cell == len(self._cells) - 1
        return Step(self._cells[self._cell], float(arrived), arrived, move not in MOVES)


@functools.cache
def _walls(size: int) -> list[list[tuple[int, int, int]]]:
    """Returns each cell's inner walls, as (cell, move, neighbour)."""
    return [
        [
            (row * size + column, move, (row + down) * size + column + right)
            for move, (down, right) in enumerate([(-1, 0), (1, 0), (0, -1), (0, 1)])
            if 0 <= row + down < size and 0 <= column + right < size
        ]
        for row in range(size)
        for column in range(size)
    ]


def _is_open(cells: list[str], steps: dict[str, int], cell: int, move: str) -> bool:
    return move in steps and move[0] in cells[cell] and 0 <= cell + steps[move] < len(cells)


def _layout_of(maze: Prompt) -> tuple[list[str], dict[str, int]]:
    if not isinstance(maze, str) or (layout := _layout(maze)) is None:
        raise UsageError("`maze` needs a maze as its prompt.")
    return layout


@functools.lru_cache(maxsize=1024)
def _layout(prompt: str) -> tuple[list[str], dict[str, int]] | None:
    """Returns a maze's cells and how far each move goes in that list, or None for other text."""
    *cells, last = prompt.split(" ")
    size = math.isqrt(len(cells))
    if last != SEPARATOR or size < 2 or size**2 != len(cells):
        return None
    return cells, dict(zip(MOVES, (-size, size, -1, 1), strict=True))
