import collections

import numpy as np
import pytest

from grpo_jax import UsageError
from grpo_jax.rollout.curriculum import Curriculum, CurriculumConfig
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.loading import load_task
from tests.records.batches import make_record

TASK = load_task(TaskConfig(name="arithmetic", train_size=4), hold_out=False)
IDS = [example.id for example in TASK.train]


def after(*steps, **settings):
    curriculum = Curriculum(CurriculumConfig(**settings), {})
    batches = [make_record(scores, prompt_id=IDS[: len(scores)]).batch for scores in steps]
    counts = [curriculum.observe(batch, 1.0) for batch in batches]
    return curriculum, counts[-1]


def test_a_prompt_retires_after_a_run_of_one_kind_and_returns_after_a_mixed_group():
    first, second = [[1, 1], [0, 0], [1, 1], [1, 1]], [[1, 1], [0, 0], [0, 0], [np.nan] * 2]
    curriculum, counts = after(first, second, retire_after=2)
    assert [curriculum.chance(i) for i in IDS] == [0.1, 0.1, 1, 1]
    assert counts == {"prompts_seen": 4, "retired_solved": 1, "retired_failed": 1}
    assert after(first, second, [[1, 0]], retire_after=2)[0].chance(IDS[0]) == 1


def test_graded_failures_that_differ_do_not_retire_a_prompt():
    assert after([[0.3, 0.6]], retire_after=1)[0].chance(IDS[0]) == 1


def test_prompts_are_taken_as_often_as_their_chances_say():
    curriculum, _ = after([[1, 1, 1, 1], [1, 0, 0, 0], [1, 1, 0, 0]], favor_middle=1.0, revisit=0.2)
    examples, position = curriculum.draw(TASK, 0, 0, 3000)
    counts = collections.Counter(example.id for example in examples)
    shares = [counts[i] / (position / 4) for i in IDS]
    assert shares == pytest.approx([0.2, 0.75, 1, 1], abs=0.04)


def test_without_a_curriculum_the_order_is_the_tasks():
    curriculum, counts = after([[1, 1]])
    assert (curriculum.draw(TASK, 3, 2, 5), counts) == ((TASK.draw(3, 2, 5), 7), {})


def test_running_out_of_prompts_is_said():
    curriculum, _ = after([[1, 1]] * 4, retire_after=1, revisit=0.0)
    with pytest.raises(UsageError, match=r"run out of prompts.*curriculum\.revisit"):
        curriculum.draw(TASK, 0, 0, 1)
