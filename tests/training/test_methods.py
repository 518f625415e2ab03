"""Each method beyond one-shot GRPO, through the one trainer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax import UsageError
from grpo_jax.cli.main import main
from grpo_jax.records.run import RunDirectory
from grpo_jax.study.audit.audit import verify
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.loading import load_task
from grpo_jax.training import state
from grpo_jax.training.learner import Sequences
from grpo_jax.training.method import load_method
from tests.support import (
    assert_trees_close,
    history,
    logs,
    random_like,
    records,
    tiny_flags,
    tiny_setup,
    train_tiny,
    varied,
)

QUIET = {"eval.every": 0, "checkpoint.every": 0}
EPISODES = {"task.environment": "maze", "episode.turn_tokens": 1, "shaping.malformed": 0.1}
MODES = {
    "resample": {"rollout.flat_groups": "resample"},
    "extend": {"rollout.flat_groups": "extend", "rollout.flat_on": "correctness"},
    "curriculum": {
        "task.train_size": 6,
        "curriculum.retire_after": 1,
        "curriculum.favor_middle": 1,
    },
    "episodes": EPISODES | {"process.rewards": "environment", "shaping.length_turns": 0.1},
    "process": {"process.rewards": "maze", "rollout.step_tokens": 1},
    "tree": {"tree.depth": 1, "advantage.estimator": "tree", "rollout.step_tokens": 2},
    "critic": {"recipe": "ppo", "shaping.kl_coef": 0.05, "update.minibatches": 2},
    "refresh": {"loss.kl_coef": 0.1, "reference.refresh_every": 3},
    "stale": {"rollout.staleness": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_method_resumes_exactly_and_verifies(tmp_path, mode):
    for name, steps in [("whole", 6), ("parts", 4), ("parts", 6)]:
        train_tiny(tmp_path / name, MODES[mode] | {"steps": steps})
    assert history(tmp_path / "parts") == history(tmp_path / "whole")
    assert verify(RunDirectory(tmp_path / "parts")).problems == []
    assert any(record.credit.advantage.any() for record in records(tmp_path / "parts"))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_a_method_is_the_same_on_four_devices(tmp_path, mode):
    settings = MODES[mode] | QUIET | {"optimizer.name": "sgd", "optimizer.learning_rate": 0.02}
    train_tiny(tmp_path / "one", settings)
    train_tiny(tmp_path / "four", settings | {"mesh.fsdp": 2, "mesh.tensor": 2})
    for one, four in zip(records(tmp_path / "one"), records(tmp_path / "four"), strict=True):
        np.testing.assert_array_equal(one.batch.rollouts.tokens, four.batch.rollouts.tokens)
        np.testing.assert_allclose(one.credit.advantage, four.credit.advantage, atol=2e-3)
    for one, four in zip(logs(tmp_path / "one"), logs(tmp_path / "four"), strict=True):
        assert one.keys() == four.keys()
        for name in ("loss", "grad_norm", "value_loss"):
            assert one.get(name, 0) == pytest.approx(four.get(name, 0), rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("settings", [{}, {"model.lora_rank": 2}])
def test_the_critics_values_and_gradient_are_those_of_a_plain_pass(tmp_path, settings):
    settings = settings | QUIET | {"recipe": "ppo", "update.microbatch_tokens": 128, "steps": 2}
    summary = train_tiny(tmp_path, settings, rewards=[varied])
    (_, prompts, rollouts, _), _, (_, _, old, *_), (_, mask, returns) = records(tmp_path)[-1]
    config, model, _ = tiny_setup(settings)
    method = load_method(config, model.mesh, 1)
    parts = state.starting_parts(config, model, method, state.initial_policy(model))
    parts |= {"base": state.frozen_base(model), "critic": random_like(parts["critic"])}
    learner = state.assemble(config, model, method, parts, state.Progress()).critic
    assert summary["bytes_per_device"]["critic"] > summary["bytes_per_device"]["optimizer"]
    whole = np.concatenate([np.stack(prompts.tokens)[rollouts.group], rollouts.tokens], axis=1)

    def values_of(critic):
        def attend(q, k, v, layer, cache):
            return jax.nn.dot_product_attention(q, k, v, scale=1.0, is_causal=True), None

        positions = np.broadcast_to(np.arange(whole.shape[1]), whole.shape)
        hidden, _ = learner.model.network.apply(learner.base | critic, whole, positions, attend)
        return (hidden @ critic["head"]["scale"] + critic["head"]["bias"])[:, -9:-1]

    def loss(critic):
        values = values_of(critic)
        clipped = jnp.clip(values, old - 0.2, old + 0.2)
        errors = jnp.maximum((values - returns) ** 2, (clipped - returns) ** 2)
        return jnp.sum(errors * mask) / mask.sum() / 2

    expected = jax.jit(values_of)(learner.trained) * mask
    sequences = Sequences(prompts.tokens, rollouts.group, rollouts.tokens)
    np.testing.assert_allclose(
        learner.predict(sequences, mask, learner.weights), expected, atol=1e-4
    )
    grads, _ = learner.gradient(
        learner.minibatch(sequences, *learner.loss.targets(mask, returns), old)
    )
    assert_trees_close(grads, jax.jit(jax.grad(loss))(learner.trained), 1e-4)


def test_stale_rollouts_come_from_older_weights_and_ratios_follow_the_setting(tmp_path):
    settings = QUIET | {"optimizer.learning_rate": 1e-2, "rollout.staleness": 2}
    train_tiny(tmp_path / "still", settings | {"optimizer.learning_rate": 0.0}, rewards=[varied])
    for old in ("sampler", "current"):
        train_tiny(tmp_path / old, settings | {"update.old_policy": old}, rewards=[varied])
    still, stale = (
        [r.batch.rollouts.sampler_logp for r in records(tmp_path / name)]
        for name in ("still", "sampler")
    )
    assert [np.array_equal(a, b) for a, b in zip(still, stale, strict=True)] == [True] * 3 + [False]
    sampler, current = logs(tmp_path / "sampler")[-1], logs(tmp_path / "current")[-1]
    assert sampler["sampler_gap"] < 1e-5 < current["sampler_gap"]
    assert sampler["clip_fraction"] > 0 == current["clip_fraction"]


@pytest.mark.parametrize("rank", [0, 2])
def test_a_refreshed_reference_is_the_policy_again(tmp_path, rank):
    settings = {"loss.kl_coef": 0.1, "reference.refresh_every": 2, "model.lora_rank": rank}
    train_tiny(tmp_path, QUIET | settings | {"warm_start.steps": 0}, rewards=[varied])
    assert [line["kl"] > 1e-8 for line in logs(tmp_path)] == [False, True, False, True]


def test_a_rollout_budget_ends_the_run_and_may_grow(tmp_path):
    settings = {"steps": 50, "rollout.flat_groups": "resample", "eval.every": 50}
    for budget in (100, 100, 200):
        summary = train_tiny(tmp_path, settings | {"max_rollouts": budget})
        totals = [line["total_rollouts"] for line in logs(tmp_path)]
        assert totals[-2] < budget <= totals[-1] == summary["rollouts"]
        assert summary["eval"]["step"] == len(totals)
        assert verify(RunDirectory(tmp_path)).problems == []
    with pytest.raises(UsageError, match="max_rollouts was 200"):
        train_tiny(tmp_path, settings | {"max_rollouts": 100})


def test_a_users_step_scorer_gets_the_steps_and_its_faults_are_named(tmp_path):
    file = tmp_path / "steps.py"
    file.write_text(
        "def downs(steps, **_): return [[s.count('down') for s in each] for each in steps]\n"
        "def short(steps): return [[] for _ in steps]\n"
    )
    settings = QUIET | {"rollout.step_tokens": 2, "steps": 1}
    train_tiny(tmp_path / "good", settings | {"process.rewards": f"{file}:downs"})
    (record,) = records(tmp_path / "good")
    rollouts, by_step = record.batch.rollouts, record.batch.rewards.step_rewards
    downs = [text.count("down") for text in rollouts.text]
    np.testing.assert_array_equal(np.nansum(by_step, axis=1), downs)
    assert np.isnan(by_step[rollouts.length > 1, 0]).all()
    with pytest.raises(UsageError, match=r"short returned 0 rewards for \d steps"):
        train_tiny(tmp_path / "bad", settings | {"process.rewards": f"{file}:short"})


def test_a_curriculum_that_has_retired_everything_says_so(tmp_path, capsys):
    settings = QUIET | {"task.train_size": 4, "curriculum.retire_after": 1}
    train_tiny(tmp_path, settings, rewards=[lambda completions, **_: [1.0] * len(completions)])
    assert "retired every prompt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tree.depth": 2}, "two or more whole trees"),
        ({"tree.depth": 1}, "rollout.step_tokens"),
        ({"rollout.max_lag": 1, "rollout.staleness": 1}, "set one of them to 0"),
        ({"rollout.max_lag": 1, "update.old_policy": "sampler"}, "use current or recorded"),
        ({"advantage.estimator": "tree"}, "needs a tree.depth"),
        ({"process.rewards": "mase"}, "process.rewards must be one of maze"),
        ({"process.rewards": "environment"}, "needs task.environment"),
        ({"task.rewards": "model:/nowhere"}, "task.rewards: /nowhere is not a folder"),
        ({"task.environment": "maze"}, "one move a turn"),
        (EPISODES | {"task.eval_rewards": "maze"}, "only the last move"),
        ({"task.maze_hidden": True}, "needs task.environment"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        tiny_setup(settings)


def test_difficulty_writes_the_prompts_that_can_teach(tmp_path, capsys):
    rewards, target = tmp_path / "rewards.py", tmp_path / "kept.jsonl"
    # Of each prompt's four samples, 0, 1, 2 and 4 are right in turn.
    rewards.write_text(
        "def fixed(prompts):\n"
        "    return [float(i % 4 < (0, 1, 2, 4)[i // 4 % 4]) for i in range(len(prompts))]\n"
    )
    flags = tiny_flags({"task.rewards": f"{rewards}:fixed"})
    command = ["difficulty", *flags, "--samples=4", "--limit=8", f"--to={target}"]
    assert main(command) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    # Of the 6 pairs of 4 samples, 3 are mixed with one success and 4 with two.
    assert ["2", "29%", "58%"] in rows
    assert ["4", "50%", "100%"] in rows
    kept = load_task(TaskConfig(train_file=str(target)), hold_out=False).train
    first = tiny_setup().collector.task.train[:8]
    assert [(e.id, e.answer) for e in kept] == [
        (first[i].id, first[i].answer) for i in (1, 2, 5, 6)
    ]
    assert [float(e.columns["pass_rate"]) for e in kept] == [0.25, 0.5, 0.25, 0.5]
    assert main(command) == 2


def test_difficulty_says_how_to_keep_the_tasks_own_reward(tmp_path, capsys):
    everything = ["--min-rate=0", "--max-rate=1", f"--to={tmp_path / 'kept.jsonl'}"]
    assert main(["difficulty", *tiny_flags(), "--samples=4", "--limit=8", *everything]) == 0
    assert "--config.task.rewards=maze" in capsys.readouterr().err
