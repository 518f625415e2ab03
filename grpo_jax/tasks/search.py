"""Finding a corner of a grid with walls, by one of many routes and within the length limit.

The prompt `#0,1 #2,2 >0,3 1,1` lists the cells that are walls, the goal and the start, each as row
and column. A reply names each move and the cell that it leads to: `right 1,2 up 0,2 right 0,3`. It
may step back out of a dead end. A wall is one: a route that enters it must go straight back.

Demonstrations find walls by walking into them. A small model soon learns to check the cell that it
is on, whereas checking four neighbours takes four attention heads, which only some seeds grow.

As an environment, the grid takes a move a turn and answers with the cell.
"""

import functools
import itertools
import math
import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from grpo_jax.tasks.draws import below, shuffled, weighted
from grpo_jax.tasks.environment import Step
from grpo_jax.tasks.reply import Reply

Cell = tuple[int, int]

_MOVES = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_NEAREST = 3  # moves from the start to the goal
_OPEN_SHARE = 0.75  # of the free cells, which the goal must be connected to
_MOST_WALLS = 0.35  # with more, few large grids are that open


def problem(
    rng: random.Random, *, size: int = 8, walls: float = 0.2, pull: float = 3.0, cells: bool = True
) -> dict[str, Any]:
    """A row whose demonstration is a depth-first search that often heads the wrong way.

    A demonstration stops after 3 × `size` moves, whether or not it has found the goal. The answer
    is a shortest route.

    Args:
      rng: Makes every random choice.
      size: Cells along each side. The shortest route has 3 to 2 × (`size` − 1) moves, mostly many.
      walls: The share of cells that are walls.
      pull: How many times likelier a demonstration is to move towards the goal than away.
      cells: Whether a route names its cells. In an episode the environment does.
    """
    if size < 3 or not 0 <= walls <= _MOST_WALLS or pull <= 0:
        raise ValueError(f"size must be at least 3, walls 0 to {_MOST_WALLS}, and pull above 0")
    goal, blocked, nearer = _grid(rng, size, walls)
    routes = {goal: [goal]}
    for cell, next_cell in nearer.items():
        routes[cell] = [cell, *routes[next_cell]]
    farthest = min(2 * (size - 1), max(map(len, routes.values())) - 1)
    distances = range(min(_NEAREST, farthest), farthest + 1)
    distance = distances[weighted(rng, distances)]  # far starts are likelier
    starts = [cell for cell, route in routes.items() if len(route) == distance + 1]
    start = starts[below(rng, len(starts))]
    words = [*(f"#{_name(cell)}" for cell in sorted(blocked)), f">{_name(goal)}", _name(start)]
    return {
        "prompt": " ".join(words),
        "answer": _spelt(routes[start], cells),
        "demonstration": _spelt(list(_explore(rng, start, goal, blocked, size, pull)), cells),
        "slice": f"up to {math.ceil(distance / 4) * 4}",
        "grid": f"{size} {' '.join(words)}",
    }


def reward(replies: Sequence[Reply], grid: Sequence[str]) -> list[bool]:
    """1 if every move names its cell, no wall is crossed, and the reply ends on the goal."""
    return [_arrives(*pair) for pair in zip((r.answer for r in replies), grid, strict=True)]


def _arrives(text: str, grid: str) -> bool:
    words, walk = text.split(), Walk(grid)
    for move, name in zip(words[::2], words[1::2], strict=False):
        if not walk.move(move) or _name(walk.cell) != name:
            return False
    return len(words) % 2 == 0 and walk.arrived


class Walk:
    """A grid as an environment. A turn is one move, and one that is not allowed wastes it."""

    def __init__(self, grid: str) -> None:
        size, *self._walls, self._goal, start = grid.split()
        row, column = map(int, start.split(","))
        self._size, self._before, self.cell = int(size), (row, column), (row, column)

    @property
    def words(self) -> tuple[str, ...]:
        names = (_name(divmod(index, self._size)) for index in range(self._size**2))
        return (*_MOVES, *(mark + name for name in names for mark in ("", "#")))

    @property
    def arrived(self) -> bool:
        return f">{_name(self.cell)}" == self._goal

    @property
    def _in_wall(self) -> bool:
        return f"#{_name(self.cell)}" in self._walls

    def move(self, move: str) -> bool:
        """Makes the move if it is allowed."""
        reached = _around(self.cell, self._size).get(move)
        if reached is None or (self._in_wall and reached != self._before):
            return False
        self._before, self.cell = self.cell, reached
        return True

    def step(self, action: str) -> Step:
        self.move(move := action.strip())
        seen = "#" * self._in_wall + _name(self.cell)
        return Step(seen, float(self.arrived), self.arrived, move not in _MOVES)


def _grid(rng: random.Random, size: int, walls: float) -> tuple[Cell, set[Cell], dict[Cell, Cell]]:
    """A goal, the walls, and each connected cell's next one towards the goal, nearest first."""
    while True:
        goal = below(rng, 2) * (size - 1), below(rng, 2) * (size - 1)
        cells = (divmod(index, size) for index in shuffled(rng, size**2)[: round(walls * size**2)])
        blocked, nearer, queue = set(cells) - {goal}, dict[Cell, Cell](), [goal]
        for cell in queue:
            for other in _around(cell, size).values():
                if other != goal and other not in blocked and other not in nearer:
                    nearer[other] = cell
                    queue.append(other)
        if len(queue) >= _OPEN_SHARE * (size**2 - len(blocked)):
            return goal, blocked, nearer


def _explore(
    rng: random.Random, start: Cell, goal: Cell, blocked: Collection[Cell], size: int, pull: float
) -> Iterator[Cell]:
    def far(cell: Cell) -> int:
        return abs(cell[0] - goal[0]) + abs(cell[1] - goal[1])

    stack, seen = [start], {start}
    for _ in range(3 * size + 1):
        yield (here := stack[-1])
        if here == goal:
            return
        new = [cell for cell in _around(here, size).values() if cell not in seen]
        if here in blocked or not new:
            stack.pop()
            continue
        weights = [pull if far(cell) < far(here) else 1 for cell in new]
        stack.append(goal if goal in new else new[weighted(rng, weights)])
        seen.add(stack[-1])


@functools.cache
def _around(cell: Cell, size: int) -> dict[str, Cell]:
    """The cell that each move leads to, walls included."""
    cells = {move: (cell[0] + down, cell[1] + right) for move, (down, right) in _MOVES.items()}
    return {move: cell for move, cell in cells.items() if min(cell) >= 0 and max(cell) < size}


def _spelt(route: Sequence[Cell], cells: bool) -> str:
    moves = {step: move for move, step in _MOVES.items()}
    pairs = itertools.pairwise(route)
    return " ".join(moves[b[0] - a[0], b[1] - a[1]] + f" {_name(b)}" * cells for a, b in pairs)


def _name(cell: Cell) -> str:
    return f"{cell[0]},{cell[1]}"
