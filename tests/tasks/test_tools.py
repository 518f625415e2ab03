import asyncio
import json
import math
import threading
import time
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_jax import UsageError
from grpo_jax.tasks import Step, maze, tools
from grpo_jax.tasks.calculator import calculator
from grpo_jax.tasks.calls import Calls
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.loading import load_task
from grpo_jax.tasks.process import load_step_scorer
from grpo_jax.tasks.scorer import Replies, TrainerState
from grpo_jax.user_code import name_of

# Open sides of a 2×2 maze whose path is: right, down.
MAZE = Example("id", "dr dl u u path:", "right down")


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        ("(12 + 3) * 4", "60"),
        ("0.1 + 0.2", "0.3"),
        ("1,200 / 8 =", "150"),
        ("2 ** 3 ** 2", "512"),
        ("-2^2", "-4"),
        ("2 ** -2", "0.25"),
        ("-7 % 3", "2"),
        ("10 - 4 - 3", "3"),
        ("7 // 2 × 3", "9"),
        ("2/3", "0.666666666667"),
        ("1 / (2 - 2)", "error: division by zero"),
        ("9 ** 9 ** 9", "error: the result is too large"),
        ("(" * 60 + "1", "error: nested too deeply"),
        ("1+" * 600, "error: more than 1000 characters"),
        ("__import__('os')", "error: unexpected '_'"),
        ("1 2", "error: unexpected '2'"),
        ("(1", "error: a bracket is not closed"),
        ("", "error: a number is missing"),
    ],
)
def test_the_calculator(expression, result):
    assert calculator(expression) == result


@given(st.lists(st.integers(-99, 99).filter(bool), min_size=4, max_size=4))
def test_the_calculator_keeps_precedence(numbers):
    a, b, c, d = numbers
    assert float(calculator(f"{a} - {b} / {c} * {d}")) == pytest.approx(a - Fraction(b, c) * d)


@given(st.text("0123456789.,+-*/%^() e²", max_size=30))
def test_the_calculator_answers_anything(text):
    assert calculator(text).startswith(("error: ", *"-0123456789"))


async def repeat(word: str, times: int = 2) -> list:
    """Repeats a word.

    Args:
        word: What to repeat.
        times: How often.
    """
    await asyncio.sleep(0)
    return [word] * times


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def xml_call(name, **arguments):
    values = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={name}>\n{values}</function>\n</tool_call>"


@pytest.fixture(scope="module")
def box():
    return tools.stage([calculator, repeat]).start(MAZE, 0)


@pytest.mark.parametrize(
    ("action", "observations"),
    [
        ("Let me see. " + call("calculator", expression="6*7"), ["42"]),
        (call("calculator", expression="1") + call("repeat", word="é"), ["1", '["é", "é"]']),
        ('{"name": "calculator", "parameters": {"expression": "2"}}', ["2"]),
        ('<tool_call>[{"name": "calculator", "arguments": {"expression": "3"}}]', ["3"]),
        (' [{"name": "calculator", "arguments": {"expression": "4"}}]', ["4"]),
        (xml_call("calculator", expression=5), ["5"]),
        (
            "<function_calls>\ncalculator(expression='6')\nrepeat(word=\"null\",\n times=1)\n",
            ["6", '["null"]'],
        ),
        (xml_call("repeat", word=" a\n\nb\n", times=1), ['[" a\\n\\nb\\n"]']),
    ],
)
def test_calls_as_each_family_writes_them(box, action, observations):
    assert box.step(action) == Step(observations)


@pytest.mark.parametrize(
    "action",
    [
        "<tool_call>six times seven</tool_call>",
        "<tool_call>[]</tool_call>",
        "<tool_call>" + "[" * 100_000,
        call("abacus"),
        call("calculator"),
        call("calculator", expression=5),
        call("repeat", word="a", times=True),
        call("repeat", word="a") * 17,
        '{"name": "repeat", "arguments": [1]}',
        xml_call("abacus", beads=1),
        xml_call("repeat", word="a", times="twice"),
        *(
            f"<function_calls>{text}</function_calls>"
            for text in (
                *("", "repeat('a')", "repeat(word=str(1))", "repeat(word=b'a')", "repeat(word='a"),
                *("repeat(word='a')\nimport os", "repeat(**{'word': 'a'})", "-" * 100_000 + "1"),
            )
        ),
    ],
    ids=range(19),
)
def test_a_malformed_call_is_an_observation(box, action):
    step = box.step(action)
    assert (step.malformed, step.done, step.observation[:7]) == (True, False, "error: ")


def test_a_call_in_python_may_hold_the_words_of_json_or_of_python():
    turn = "<function_calls>f(a=[true, None], b={'c': null, 'd': -1.5})</function_calls>"
    chat = [{"role": "assistant", "content": turn}, {"role": "tool", "content": ""}]
    (made,) = tools.with_calls(chat)[0]["tool_calls"]
    assert made["function"]["arguments"] == {"a": [True, None], "b": {"c": None, "d": -1.5}}


def test_a_turn_without_a_call_is_the_answer(box):
    assert box.step('It is 42, or {"value": 42}.').done
    assert box.step('[{"name": "Oslo", "people": 700000}]').done


def test_a_tool_that_cannot_be_described_is_refused():
    with pytest.raises(UsageError, match=r"task\.tools.*docstring"):
        tools.stage([lambda x: x])


def attempt_all(functions, seconds, at_once):
    calls, results = Calls(at_once), {}
    for i, function in enumerate(functions):
        calls.start(i, function, seconds)
    while calls:
        results |= calls.finished(0.01)
    return [results[i] for i in range(len(functions))]


def test_calls_run_together_and_a_hung_one_holds_up_no_other():
    together, never = threading.Barrier(3), threading.Event()
    calls = [never.wait, lambda: 1 / 0, *[lambda: together.wait(5) >= 0] * 3]
    hung, raised, *rest = attempt_all(calls, seconds=0.5, at_once=4)
    never.set()
    assert (type(hung), type(raised), rest) == (TimeoutError, ZeroDivisionError, [True] * 3)


def test_a_calls_time_starts_with_the_call():
    results = attempt_all([lambda: time.sleep(0.15)] * 5, seconds=0.6, at_once=1)
    assert results == [None] * 5


def test_an_answer_is_judged_by_when_it_came_and_not_by_when_it_is_read():
    calls = Calls(2)
    calls.start("early", lambda: 1, 0.2)
    calls.start("late", lambda: time.sleep(0.25), 0.2)
    time.sleep(0.4)
    results = calls.finished()
    assert (results["early"], type(results["late"])) == (1, TimeoutError)


def test_the_maze_answers_each_move_with_its_cell():
    walk = maze.Walk(MAZE.prompt)
    assert [walk.step(move) for move in ("up", "ud", "right", "down")] == [
        Step("dr"),
        Step("dr", malformed=True),
        Step("dl"),
        Step("u", 1.0, done=True),
    ]


@pytest.mark.parametrize(
    ("steps", "scores"),
    [
        (["right", "down", "up", ""], [1, 1, None, None]),
        (["down", "up", "right", "down"], [0, None, None, None]),
        (["right", ""], [1, 0]),
        (["right down left"], [1]),
    ],
)
def test_maze_steps_score_up_to_the_first_mistake(steps, scores):
    rollouts = Replies([MAZE], [""], [[]], TrainerState(0, 1), steps=[steps])
    scores = pytest.approx([math.nan if s is None else s for s in scores], nan_ok=True)
    assert load_step_scorer("maze", None).score_steps(rollouts) == [scores]


def test_an_environment_gets_its_options_and_the_columns_that_it_names():
    class Game:
        def __init__(self, seed, answer=None, *, lives=3):
            self.given = seed, answer, lives

        def step(self, action):
            return Step(done=True)

    config = TaskConfig(name="arithmetic", environment=name_of(Game), options={"lives": "5"})
    task = load_task(config, hold_out=False)
    assert config.functions[0].options["lives"] == 5
    assert task.stages["arithmetic"].start(task.train[0], 7).given == (7, task.train[0].answer, 5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"environment": "mase"}, "task.environment must be one of maze, .*'mase'"),
        ({"tools": "math:pi"}, "is a float, not a function"),
        ({"environment": "{file}:Needy"}, "needs the argument 'level'"),
        ({"environment": "{file}:Still"}, "has no method step"),
        ({"environment": "maze", "tools": "calculator"}, "cannot both be set"),
        ({"rewards": "environment"}, "needs task.environment"),
        ({"name": "arithmetic", "environment": "maze"}, "needs a maze"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, message):
    file = tmp_path / "envs.py"
    file.write_text("class Still: pass\nclass Needy:\n def __init__(self, level): pass\n")
    settings = {"name": "maze"} | {key: value.format(file=file) for key, value in settings.items()}
    with pytest.raises(UsageError, match=message):
        load_task(TaskConfig(**settings), hold_out=False)
