"""What a run compiles, and when."""

import time

import jax
import numpy as np
import pytest

from grpo_jax import compilation, presets, train
from grpo_jax.records.run import RunDirectory
from grpo_jax.training.row_sizes import PromptLengths, prompt_lengths
from grpo_jax.training.setup import make_model
from tests.support import records, setup_of, tiny_setup, train_tiny, varied

PAUSE = 0.5


def slow_to_trace():
    inner = jax.jit(lambda x: time.sleep(PAUSE) or x + 1)
    return jax.jit(lambda x: 2 * inner(x))


def test_nested_tracing_is_timed_once_and_a_cached_call_is_free():
    function, before, started = slow_to_trace(), compilation.spent(), time.perf_counter()
    function(np.ones(3))
    after = compilation.spent()
    assert after.programs == before.programs + 1
    assert PAUSE <= after.seconds - before.seconds <= time.perf_counter() - started
    function(np.zeros(3))
    assert compilation.spent() == after


def test_a_step_logs_its_compilations_apart_from_its_own_seconds(tmp_path):
    ended = {}

    def compile_in_step_five(step, line):
        ended[step] = time.perf_counter()
        if step == 4:
            slow_to_trace()(np.ones(3))

    settings = {"steps": 5, "eval.every": 0, "checkpoint.every": 0, "warm_start.steps": 0}
    train_tiny(tmp_path, settings, rewards=[varied], callbacks=[compile_in_step_five])
    last = RunDirectory(tmp_path).read("metrics")[-1]
    assert last["compilations"] == 1
    assert last["compile_seconds"] >= PAUSE
    assert last["step_seconds"] + last["compile_seconds"] < ended[5] - ended[3]
    assert last["step_seconds"] >= last["collect_seconds"] + last["update_seconds"] > 0


def flat_at_first(completion_ids, trainer_state, **_):
    """No gradient for three steps; then a few groups, and later nearly all, have one."""
    step = trainer_state.global_step + 1
    return [float(step > 3 and reward * 16 < 2 ** (step - 4)) for reward in varied(completion_ids)]


def late_compilations(workdir):
    return [line["compilations"] for line in RunDirectory(workdir).read("metrics")[3:]]


MODES = {
    "skip": {"rollout.flat_groups": "skip", "advantage.estimator": "discounted_return"},
    "resample": {"rollout.flat_groups": "resample", "update.minibatches": 2, "update.epochs": 2},
    "extend": {"rollout.flat_groups": "extend", "loss.aggregation": "prompt_mean"},
    "tree": {"tree.depth": 1, "advantage.estimator": "tree", "rollout.step_tokens": 2},
    "episodes": {"task.environment": "maze", "episode.turn_tokens": 1},
    "critic": {"recipe": "ppo", "shaping.kl_coef": 0.05, "rollout.flat_groups": "skip"},
    "schedules": {
        "loss.kl_coef": 0.1,
        "reference.refresh_every": 5,
        "optimizer.warmup_steps": 5,
        "optimizer.schedule": "cosine",
        "eval.every": 5,
        "checkpoint.every": 5,
    },
    "sharded": {"mesh.fsdp": 2, "mesh.tensor": 2, "rollout.flat_groups": "skip"},
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_nothing_compiles_after_step_three(tmp_path, mode):
    jax.clear_caches()
    settings = {"steps": 8, "warm_start.steps": 0, "eval.every": 0, "checkpoint.every": 0}
    train_tiny(tmp_path, settings | MODES[mode], rewards=[flat_at_first])
    assert late_compilations(tmp_path) == [0] * 5
    assert any(line["grad_norm"] for line in RunDirectory(tmp_path).read("metrics")[3:])


ROWS = [{"prompt": "a" * (150 if n == 10 else n), "answer": "b"} for n in range(1, 25)]
FROM_ROWS = {
    "model.name": "",
    "model.width": 32,
    "rollout.prompts_per_step": 3,
    "rollout.group_size": 4,
    "rollout.max_new_tokens": 12,
    "update.microbatch_tokens": 128,
    "loss.kl_coef": 0.1,
    "eval.every": 0,
    "checkpoint.every": 0,
    "mesh.fsdp": 1,
    "steps": 8,
}


@pytest.mark.slow
def test_a_late_rollout_that_is_longer_than_the_usual_row_compiles_nothing(tmp_path):
    jax.clear_caches()
    train(presets.files(), tmp_path, overrides=FROM_ROWS, examples=ROWS, rewards=[varied])
    longest = [max(map(len, record.batch.prompts.tokens)) for record in records(tmp_path)]
    assert max(longest[:3]) < 30 < 128 < max(longest[3:])
    assert late_compilations(tmp_path) == [0] * 5


def test_prompt_lengths_find_a_rare_long_prompt():
    rows = [{"prompt": "a" * (200 if i == 7 else 10) + f"{i:03}"} for i in range(640)]
    collector = setup_of(presets.files(), FROM_ROWS, [varied], examples=rows).collector
    (short,) = collector.renderer.render(collector.task.train[:1])
    usual = len(short.tokens)
    assert prompt_lengths(collector.task, collector.renderer) == (usual, int(1.25 * (usual + 190)))


def test_the_usual_row_does_not_grow_with_the_length_limit():
    def sizes(limit):
        settings = {"rollout.prompts_per_step": 16, "rollout.max_new_tokens": limit}
        config, model, _ = tiny_setup(settings)
        return make_model(config, model.source, model.mesh, prompts=PromptLengths(50, 80)).sizes

    short, long = sizes(128), sizes(1280)
    assert (short.microbatch_tokens, short.other_width) == (384, 0)
    assert (long.microbatch_tokens, long.other_width) == (384, 1408)  # 80 + 1279, rounded up
