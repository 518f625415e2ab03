"""The built-in rewards, and users' functions in TRL's calling convention."""

import asyncio
import functools
import math

import numpy as np
import pytest

from grpo_jax.errors import UsageError
from grpo_jax.functions import all_options
from grpo_jax.tasks import rewards
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.loading import load_task
from grpo_jax.tasks.scorer import Replies, TrainerState
from grpo_jax.user_code import name_of

CHAT = [{"role": "user", "content": "Three?"}]
ROWS = [
    {"question": "One?", "solution": "1", "Test Cases": [1]},
    {"question": "Two?", "solution": "2", "Test Cases": [2]},
    {"question": CHAT, "solution": "3", "Test Cases": [3]},
    {"question": "Four?", "solution": "4"},
]


def load(*rewards, **settings):
    names = ",".join(r if isinstance(r, str) else name_of(r) for r in rewards)
    return load_task(TaskConfig(**{"rewards": names} | settings), hold_out=False, examples=ROWS)


def score(*rewards, completions=("1", "x", "3", "4"), **settings):
    task = load(*rewards, **settings)
    ids = [[7, 0], [8, 0], [9, 0], [6]]
    return task.scorer.score(Replies(task.train[:], list(completions), ids, TrainerState(5, 20)))


def test_a_function_gets_the_keywords_of_trl():
    seen = {}

    def spy(**keywords):
        seen.update(keywords)
        return [0.0] * 4

    score(spy)
    assert seen["prompts"] == ["One?", "Two?", CHAT, "Four?"]
    assert seen["completions"] == ["1", "x", [{"role": "assistant", "content": "3"}], "4"]
    assert seen["completion_ids"] == [[7, 0], [8, 0], [9, 0], [6]]
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (5, 20)
    assert seen["solution"] == seen["answer"] == ["1", "2", "3", "4"]
    assert seen["Test Cases"] == seen["test_cases"] == [[1], [2], [3], None]


def test_none_is_unscored_and_logs_are_collected():
    def judge(log_metric, log_extra):
        log_metric("cost", 1)
        log_metric("cost", 3)
        log_extra("reason", list("abcd"))
        return [None, True, np.float32(0.5), 2]

    scores = score("exact", judge)
    np.testing.assert_equal(scores.values, [[1, np.nan], [0, 1], [1, 0.5], [1, 2]])
    assert (scores.metrics, scores.extras) == ({"cost": 2}, {"reason": list("abcd")})


def test_any_callable_is_a_reward():
    class Constant:
        def __call__(self, completions, **_):
            return np.ones(len(completions))

    def scaled(completions, scale):
        return [scale] * len(completions)

    rewards = [Constant(), *(functools.partial(scaled, scale=s) for s in (2, 3)), lambda: (4,) * 4]
    assert load(*rewards).scorer.names == ("Constant", "scaled", "scaled_2", "lambda")
    assert score(*rewards).values.tolist() == [[1, 2, 3, 4]] * 4


def test_a_function_cannot_change_the_data():
    def vandal(prompts, completions, test_cases):
        prompts[2].append("more")
        test_cases[0].clear()
        completions[0] = "changed"
        return [0] * 4

    assert score(vandal, "exact").values[0, 1] == 1
    assert (len(CHAT), ROWS[0]["Test Cases"]) == (1, [1])


def test_async_functions_run_concurrently_even_inside_a_running_loop():
    both_started = asyncio.Barrier(2)

    async def judge(completions):
        await asyncio.wait_for(both_started.wait(), 20)
        return [1] * len(completions)

    async def notebook():
        return score(judge, judge)

    assert asyncio.run(notebook()).values.tolist() == [[1, 1]] * 4
    assert score(judge, judge).values.shape == (4, 2)  # the barrier is still on its own loop


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([1.0], "returned 1 rewards for 4 completions on the batch that starts with"),
        (1.0, "returned 1.0, not a list"),
        (None, "returned None, not a list"),
        (
            [0, math.inf, 0, 0],
            "returned inf, not None or a number finite in float32, on the prompt 'Two?'",
        ),
        ([0, 0, -1e39, 0], "'Three?' (examples, row 3)"),
        ([0, "1", 0, 0], "returned '1'"),
        ([[1, 2]] * 4, "returned [1, 2]"),
    ],
)
def test_bad_returns_are_refused_and_never_broadcast(returned, message):
    def broken(**_):
        return returned

    with pytest.raises(UsageError, match="The reward function broken") as refusal:
        score(broken)
    assert message in str(refusal.value)


def raises_on_letters(completions, **_):
    return [float(text) if isinstance(text, str) else 0 for text in completions]


async def raises_later(**keywords):
    return raises_on_letters(**keywords)


@pytest.mark.parametrize("function", [raises_on_letters, raises_later])
def test_an_exception_names_the_function_its_line_and_the_prompt(function):
    where = r"\(test_rewards\.py, line \d+\) on the prompt 'Two\?' \(examples, row 2\)"
    with pytest.raises(UsageError, match=rf"{function.__name__} raised ValueError.*{where}"):
        score(function)


def test_a_missing_column_is_refused_before_training():
    with pytest.raises(UsageError, match=r"needs the argument 'target'.*solution"):
        load(lambda completions, target, **_: [])


def test_data_without_answers_serves_rewards_that_need_none():
    rows = [{"prompt": "Write a poem."}]
    assert load_task(TaskConfig(rewards="format"), hold_out=False, examples=rows).train


def test_repeated_tags_earn_nothing_extra():
    answer = "<answer>1</answer>"
    scores = score("format", completions=[answer, answer * 3, "<answer></answer>", "1"])
    assert scores.values[:, 0].tolist() == [1, 0, 0, 0]
    think = "<think>a</think>"
    scores = score("think_format", completions=[think + "1", think * 2 + "1", think, "1" + think])
    assert scores.values[:, 0].tolist() == [1, 0, 0, 0]


def test_evaluation_has_its_own_scorer_only_if_asked():
    task = load(rewards="math, format", reward_weights="1, 0.25")
    assert task.eval_scorer.weights(task.train[:1]).tolist() == [[1, 0.25]]
    assert load(rewards="format", eval_rewards="exact").eval_scorer.names == ("exact",)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rewards": "maths"}, r"task\.rewards must be one of math, .*; got 'maths'"),
        ({"rewards": "mine.py"}, r"file\.py:name"),
        ({"rewards": "math:pi"}, "is a float, not a function"),
        ({"eval_rewards": "absent.py:f"}, r"task\.eval_rewards: Cannot read absent\.py"),
        ({"rewards": "math,format", "reward_weights": "1"}, "one weight for each"),
        ({"rewards": "maze"}, "needs a maze as its prompt"),
    ],
)
def test_bad_reward_settings_are_named(settings, message):
    with pytest.raises(UsageError, match=message):
        load(**settings)


def test_an_edit_takes_effect_and_changes_the_version(tmp_path):
    source = "SCALE = 1\nbrevity = lambda completion_ids: [-SCALE * len(i) for i in completion_ids]"
    (file := tmp_path / "mine.py").write_text(source)
    before = load("math", f"{file}:brevity").scorer.versions
    file.write_text(source.replace("1", "2"))
    after = load("math", f"{file}:brevity").scorer.versions
    assert score(f"{file}:brevity").values[:, 0].tolist() == [-4, -4, -4, -2]
    assert (before["math"], False) == (after["math"], before["brevity"] == after["brevity"])


def test_a_built_in_reward_is_a_function_like_any_other():
    scores = score("exact", "grpo_jax.tasks.rewards:exact", rewards.exact)
    assert scores.values.T.tolist() == [[1, 0, 1, 1]] * 3


def test_a_column_keeps_a_name_that_is_also_one_of_our_inputs():
    def own(reference_answers):
        return reference_answers

    rows = [{"prompt": "One?", "answer": "1", "reference_answers": 7}]
    task = load_task(TaskConfig(rewards=f"math,{name_of(own)}"), hold_out=False, examples=rows)
    scores = task.scorer.score(Replies(task.train[:], ["1"], [[0]], TrainerState(0, 1)))
    assert scores.values.tolist() == [[1, 7]]


def flat(completions, trainer_state=None, *, bonus=0.5, **_):
    return [bonus + trainer_state.global_step] * len(completions)


def by_column(solution="9", test_cases=[]):  # noqa: B006
    return [int(text) + len(cases or ()) for text, cases in zip(solution, test_cases, strict=True)]


def recorded(config):
    return all_options("task", config.functions, config.options)


class TestOptions:
    def test_a_parameter_with_a_default_is_one(self):
        assert recorded(TaskConfig(rewards=f"maze,model:judge,{name_of(flat)}")) == {"bonus": 0.5}
        assert score(flat).values[0, 0] == 5.5
        assert score(flat, options={"bonus": "2"}).values[0, 0] == 7

    def test_a_column_fills_a_parameter_whatever_its_default(self):
        options = recorded(TaskConfig(rewards=name_of(by_column)))
        assert score(by_column, options=options).values[:, 0].tolist() == [2, 3, 4, 4]

    def test_one_that_a_column_would_override_is_refused(self):
        with pytest.raises(UsageError, match=r"line \d+.*task\.options\.solution would have no"):
            load(by_column, options={"solution": "1"})

    def test_an_entry_of_a_mix_has_its_own_over_the_shared_ones(self):
        mix = [{"name": "maze", "options": {"bonus": 3}}, {"name": "arithmetic"}]
        config = TaskConfig(mix=mix, rewards=name_of(flat), options={"bonus": 1})
        assert recorded(config) == {"bonus": 1}
        task = load_task(config, hold_out=False)
        rollouts = Replies(task.draw(0, 0, 2), ["", ""], [[], []], TrainerState(0, 1))
        assert task.scorer.score(rollouts).values[:, 0].tolist() == [3, 1]

    def test_an_unknown_one_in_a_mix_is_refused(self):
        config = TaskConfig(mix=[{"name": "maze", "options": {"bonnus": 3}}], rewards=name_of(flat))
        with pytest.raises(UsageError, match=r"task\.mix\[0\]\.options\.bonnus .* has bonus"):
            recorded(config)
