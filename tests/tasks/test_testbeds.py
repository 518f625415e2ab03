"""The generated tasks `chain` and `search`."""

import collections
import itertools
import random

import numpy as np
import pytest
from scipy.sparse.csgraph import shortest_path

from grpo_jax.errors import UsageError
from grpo_jax.tasks import Reply, Step, chain, search
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.loading import load_task

GRID = "4 #0,1 #2,2 >0,3 1,1"


def rows(task, count=300, **options):
    rng = random.Random(0)
    return [task.problem(rng, **options) for _ in range(count)]


def solves(row, text):
    if "grid" in row:
        return search.reward([Reply(text)], [row["grid"]])[0]
    return chain.reward([Reply(text)], [row["answer"]])[0]


def test_a_chain_applies_the_same_permutations_in_every_row():
    table = {}
    for row in rows(chain, 2000, length=1, values=5, operations=2):
        step, *before = row["prompt"].split()
        for old, new in zip(before, row["answer"].split(), strict=True):
            assert table.setdefault((step[-1], old), new) == new
    assert len({(letter, new) for (letter, _), new in table.items()}) == len(table) == 2 * 2 * 5

    for row in rows(chain, length=12, values=5, operations=2):
        *steps, a, b = row["prompt"].split()
        whole = []
        for step in steps:
            a, b = table[step[-1], a], table[step[-1], b]
            whole.append((step, a, b))
        words = row["demonstration"].split()
        written = list(zip(words[::3], words[1::3], words[2::3], strict=True))
        assert written == [line for line in whole if line in written]
        assert written[-1] == whole[-1]
        assert row["answer"] == f"{a} {b}"
        assert row["working"] == ", ".join(map(" ".join, whole))


def test_a_chains_demonstrations_write_half_of_the_steps():
    made = rows(chain, 1000)
    written = sum(len(row["demonstration"].split()) / 3 - 1 for row in made)
    optional = sum(len(row["prompt"].split()) - 3 for row in made)
    assert written / optional == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        (Reply("2A a1 b1 1C a5 b7"), True),
        (Reply("a5 b7"), True),
        (Reply("2A a5 b7 1C a1 b1"), False),
        (Reply("1C a5 b1"), False),
        (Reply("2A a5 b7", truncated=True), False),
        (Reply(""), False),
    ],
)
def test_only_a_chains_last_state_is_scored(reply, right):
    assert chain.reward([reply], ["a5 b7"]) == [right]


@pytest.mark.parametrize(
    ("steps", "scores"),
    [
        (["3A a1 b1", " 1C a3 b3", ""], [1, 1, None]),
        (["3A a1 b1", " 2B a2 b9", " 1C a3 b3"], [1, 0, None]),
        (["2B a2 b2", " 2B a2 b2"], [1, 0]),
        (["3A a1 b1", ""], [1, 0]),
    ],
)
def test_a_chains_steps_score_until_one_is_wrong_repeated_or_missing(steps, scores):
    assert chain.step_rewards([steps], ["3A a1 b1, 2B a2 b2, 1C a3 b3"]) == [scores]


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("right 1,2 up 0,2 right 0,3", True),
        ("right 1,2 right 1,3 up 0,3", True),
        ("left 1,0 up 0,0 down 1,0 right 1,1 right 1,2 up 0,2 right 0,3", True),
        ("up 0,1 down 1,1 right 1,2 up 0,2 right 0,3", True),  # into a wall and back
        ("up 0,1 right 0,2 right 0,3", False),  # through a wall
        ("right 1,2 up 0,2 left 0,1 down 1,1 right 1,2 up 0,2 right 0,3", False),
        ("right 1,2 right 1,3 right 1,4 up 0,4 left 0,3", False),  # off the grid
        ("right 1,2 up 0,3", False),  # a jump
        ("right 1,2 right 0,2 right 0,3", False),  # a move that does not lead to its cell
        ("right 1,2 up 0,2 right 0,3 down 1,3", False),
        ("right 1,2 up 0,2 right 0,3 down", False),
        ("right 1,2 up 0,2", False),
        ("", False),
    ],
)
def test_a_route_must_be_open_and_end_on_the_goal(text, right):
    assert search.reward([Reply(text)], [GRID]) == [right]


def test_a_grid_answers_each_move_with_its_cell_and_wastes_one_that_is_not_allowed():
    walk = search.Walk(GRID)
    turns = [
        ("up", Step("#0,1")),
        ("right", Step("#0,1")),  # through a wall
        (" down", Step("1,1")),
        ("1,2", Step("1,1", malformed=True)),
        ("right", Step("1,2")),
        ("right", Step("1,3")),
        ("right", Step("1,3")),  # off the grid
        ("up", Step("0,3", 1.0, True)),
    ]
    assert [(action, walk.step(action)) for action, _ in turns] == turns
    assert {"up", "down", "left", "right", "0,0", "#3,3"} < set(walk.words)


def test_routes_without_cells_are_the_same_moves():
    for full, moves in zip(rows(search, 20), rows(search, 20, cells=False), strict=True):
        assert moves["grid"] == full["grid"]
        for column in ("answer", "demonstration"):
            assert moves[column].split() == full[column].split()[::2]


@pytest.mark.parametrize("options", [{}, {"size": 3, "walls": 0.35}, {"size": 5, "walls": 0}])
def test_a_searchs_answer_is_a_shortest_route(options):
    for row in rows(search, 30, **options):
        size, *walls, goal, start = row["grid"].split()
        cells = itertools.product(range(int(size)), repeat=2)
        free = {f"{r},{c}": (r, c) for r, c in cells if f"#{r},{c}" not in walls}
        points, names = np.array(list(free.values())), list(free)
        adjacent = np.abs(points[:, None] - points).sum(-1) == 1
        moves = shortest_path(adjacent, indices=names.index(start))[names.index(goal[1:])]
        assert len(row["answer"].split()) == 2 * moves > 0
        assert solves(row, row["answer"])


def test_a_searchs_demonstrations_backtrack_and_a_better_strategy_exists():
    def within_limit(made):
        return np.mean([solves(r, " ".join(r["demonstration"].split()[:32])) for r in made])

    made = rows(search)
    cells = [row["demonstration"].split()[1::2] for row in made]
    assert np.mean([len(set(route)) < len(route) for route in cells]) > 0.2
    arrived = [row for row in made if len(row["demonstration"].split()) < 2 * 3 * 8]
    assert len(arrived) > 50
    assert all(solves(row, row["demonstration"]) for row in arrived)
    assert within_limit(rows(search, pull=1e6)) > within_limit(made) + 0.2


@pytest.mark.parametrize("task", [chain, search])
def test_the_commonest_answers_solve_few_prompts(task):
    made = rows(task, 1500)
    commonest = collections.Counter(row["answer"] for row in made[300:]).most_common(32)
    assert np.mean([any(solves(row, text) for text, _ in commonest) for row in made[:300]]) < 0.1


@pytest.mark.parametrize(
    ("name", "options", "most"), [("chain", {"length": 200}, 202), ("search", {"size": 12}, 31)]
)
def test_a_testbed_loads_by_name_with_its_options_and_reward(name, options, most):
    task = load_task(TaskConfig(name=name, options=options), hold_out=False)
    assert 0.9 * most < max(len(task.train[i].prompt.split()) for i in range(40)) <= most
    assert task.scorer.names == (name,)


@pytest.mark.parametrize(
    ("name", "options"), [("chain", {"operations": 27}), ("search", {"walls": 0.9})]
)
def test_an_impossible_option_is_named(name, options):
    with pytest.raises(UsageError, match=next(iter(options))):
        load_task(TaskConfig(name=name, options=options), hold_out=False)
