"""Whole runs on small mazes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax import UsageError
from grpo_jax.recipes import RECIPES
from grpo_jax.records.run import RunDirectory
from grpo_jax.training import checkpoints, update
from grpo_jax.training.start import new_state
from grpo_jax.training.trained import evaluate_run
from tests.support import batches, logs, naive_logp, tiny_setup, train_tiny, varied

QUIET = {"eval.every": 0, "checkpoint.every": 0}


def test_a_run_directory_holds_what_the_manual_says(tmp_path):
    summary = train_tiny(tmp_path, {"steps": 5, "loss.kl_coef": 0.04})
    metrics, evaluations = logs(tmp_path), logs(tmp_path, "eval")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5]
    assert [(line["step"], line["count"]) for line in evaluations] == [(s, 4) for s in (0, 2, 4, 5)]
    assert checkpoints.saved_steps(tmp_path / "checkpoints") == [5]
    budget = {"rollouts": 80, "groups_accepted": 20, "updates": 5, "eval_rollouts": 64}
    assert budget.items() <= summary.items()
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-9)  # the reference follows the warm start
    assert metrics[-1]["kl"] > 1e-5  # and does not follow the policy
    assert max(line["sampler_gap"] for line in metrics) < 1e-5
    assert json.loads((tmp_path / "config.json").read_text())["config"]["loss"]["kl_coef"] == 0.04
    trained = {id for batch in batches(tmp_path) for id in batch.prompt_id}
    assert not trained & {example.id for example in tiny_setup().task.test}
    repeated = evaluate_run(tmp_path, None, {"mesh.fsdp": 1})
    assert repeated.items() <= evaluations[-1].items()


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns_mazes(tmp_path, recipe):
    settings = {"recipe": recipe, "steps": 40, "update.minibatches": 4, "checkpoint.every": 0}
    settings |= {"rollout.prompts_per_step": 16, "warm_start.learning_rate": 5e-3}
    settings |= {"optimizer.learning_rate": 3e-4, "task.eval_share": 0.3, "task.eval_size": 40}
    train_tiny(tmp_path, settings | {"eval.every": 40, "eval.samples": 32})
    before, after = (line["pass@1"] for line in logs(tmp_path, "eval"))
    assert after > before + 0.1


def test_variants_with_one_seed_share_their_start_and_their_programs(tmp_path):
    train_tiny(tmp_path / "std", rewards=[varied])
    compiled = update.microbatch_gradient._cache_size()
    changes = {"advantage.normalization": "mean", "loss.aggregation": "constant"}
    train_tiny(tmp_path / "mean", changes | {"optimizer.learning_rate": 2e-3}, rewards=[varied])
    assert update.microbatch_gradient._cache_size() == compiled
    std, mean = batches(tmp_path / "std"), batches(tmp_path / "mean")
    np.testing.assert_array_equal(std[0].tokens, mean[0].tokens)
    assert not np.allclose(std[0].advantage, mean[0].advantage)
    assert [b.prompt_id.tolist() for b in std] == [b.prompt_id.tolist() for b in mean]
    assert logs(tmp_path / "std", "eval")[0] == logs(tmp_path / "mean", "eval")[0]


def test_each_step_draws_new_random_numbers(tmp_path):
    train_tiny(
        tmp_path,
        QUIET | {"task.train_size": 1, "warm_start.steps": 0, "optimizer.learning_rate": 0},
    )
    first, second = batches(tmp_path)[:2]
    assert first.prompt_id.tolist() == second.prompt_id.tolist()
    assert not np.array_equal(first.tokens, second.tokens)


def test_the_warm_start_is_cross_entropy_on_the_demonstrations(monkeypatch):
    setup, seen = tiny_setup({"warm_start.steps": 1}), {}
    gradient = update.Learner.gradient

    def spy(self, state, mini):
        seen["policy"] = jax.tree.map(np.array, state.policy)
        grads, sums = gradient(self, state, mini)
        seen["grads"] = jax.tree.map(np.array, grads)
        return grads, sums

    monkeypatch.setattr(update.Learner, "gradient", spy)
    new_state(setup)
    examples, tokenizer = setup.task.draw(2**32, 0, 8), setup.source.tokenizer
    prompts = tokenizer.encode([e.prompt for e in examples], add_special=False)
    targets = tokenizer.encode([e.demonstration for e in examples], add_special=False)
    tokens = np.array([ids + [0] * (9 - len(ids)) for ids in targets])
    mask = np.arange(9) <= np.array([len(ids) for ids in targets])[:, None]

    def cross_entropy(policy):
        logp, _ = naive_logp(setup.learner.model, policy, prompts, range(8), tokens)
        return -jnp.sum(logp * mask) / mask.sum()

    expected = jax.jit(jax.grad(cross_entropy))(seen["policy"])
    jax.tree.map(lambda a, e: np.testing.assert_allclose(a, e, atol=1e-5), seen["grads"], expected)


def test_minibatches_and_epochs_reuse_a_batch_against_its_old_policy(tmp_path):
    settings = {"update.minibatches": 2, "update.epochs": 3, "optimizer.learning_rate": 1e-2}
    summary = train_tiny(tmp_path, QUIET | settings, rewards=[varied])
    assert summary["updates"] == 4 * 2 * 3
    assert all(line["clip_fraction"] > 0 for line in logs(tmp_path))
    assert all(line["sampler_gap"] < 1e-5 for line in logs(tmp_path))


def sometimes_flat(prompts, completion_ids, **_):
    scores = varied(completion_ids)
    return [s if sum(map(ord, p)) % 2 else 0.5 for p, s in zip(prompts, scores, strict=True)]


@pytest.mark.parametrize("policy", ["keep", "skip", "resample", "extend"])
def test_flat_group_policies(tmp_path, policy):
    settings = {"rollout.flat_groups": policy, "rollout.max_rounds": 3}
    summary = train_tiny(tmp_path, QUIET | settings, rewards=[sometimes_flat])
    recorded = batches(tmp_path)
    assert summary["rollouts"] == sum(len(batch.group) for batch in recorded)
    assert (summary["groups_discarded"] > 0) == (policy != "keep")
    for batch in recorded:
        useful, sizes = batch.varies(batch.reward), np.bincount(batch.group)
        assert not batch.advantage[~(useful & batch.accepted)[batch.group]].any()
        assert batch.accepted.sum() == (4 if policy == "keep" else min(4, useful.sum()))
        if policy == "resample":
            assert useful[:-4].sum() < 4
            assert useful.sum() >= 4 or len(useful) == 12
        else:
            assert len(useful) == 4
            assert set(sizes[~useful]) <= {12 if policy == "extend" else 4}


def test_an_all_flat_batch_steps_the_optimizer_only_if_kept(tmp_path):
    for policy, updates in [("keep", 4), ("skip", 0)]:
        settings = QUIET | {"rollout.flat_groups": policy}
        flat = [lambda completions, **_: [1.0] * len(completions)]
        assert train_tiny(tmp_path / policy, settings, rewards=flat)["updates"] == updates


def test_a_users_loss_replaces_ours_and_a_bad_gradient_is_skipped(tmp_path, capsys):
    file = tmp_path / "losses.py"
    file.write_text(
        "import jax.numpy as jnp\n"
        "def steep(logp, *args, **kwargs): return jnp.sqrt(logp - logp)\n"
        "def scalar(logp, *args, **kwargs): return logp.sum()\n"
    )
    with pytest.raises(UsageError, match=r"loss\.function.*a loss per token"):
        train_tiny(tmp_path / "bad", {"loss.function": f"{file}:scalar"})
    summary = train_tiny(tmp_path / "run", {"loss.function": f"{file}:steep"})
    assert (summary["updates"], summary["updates_skipped"]) == (0, 4)
    assert "not finite" in capsys.readouterr().err
    assert len({line["pass@1"] for line in logs(tmp_path / "run", "eval")}) == 1


def test_kl_in_the_reward_moves_the_advantages(tmp_path):
    settings = {"shaping.kl_coef": 0.5, "advantage.normalization": "none"}
    train_tiny(tmp_path, QUIET | settings, rewards=[varied])
    batch = batches(tmp_path)[-1]
    charged = (batch.reward - 0.5 * (batch.old_logp - batch.ref_logp).sum(axis=1)).reshape(4, 4)
    assert np.abs(charged.ravel() - batch.reward).max() > 1e-3
    expected = charged - charged.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(batch.advantage, expected.ravel(), atol=1e-5)


def test_maxrl_refuses_negative_rewards(tmp_path):
    negative = [lambda completions, **_: [-1.0] * len(completions)]
    with pytest.raises(UsageError, match=r"advantage\.normalization=mean"):
        train_tiny(tmp_path, QUIET | {"recipe": "maxrl"}, rewards=negative)


def test_the_best_checkpoint_is_chosen_on_validation_and_kept(tmp_path):
    validation = {e.prompt for e in tiny_setup({"task.validation_size": 4}).task.validation}

    def peaks(prompts, trainer_state, **_):
        return [float(trainer_state.global_step == (2 if p in validation else 4)) for p in prompts]

    settings = {"steps": 6, "task.validation_size": 4, "eval.select": "best", "checkpoint.every": 3}
    summary = train_tiny(tmp_path, settings, rewards=[peaks])
    assert (summary["selected_step"], summary["eval"]["pass@1"]) == (2, 0)
    assert checkpoints.saved_steps(RunDirectory(tmp_path).checkpoints) == [2, 6]


def test_lora_keeps_no_second_copy_of_the_weights(tmp_path):
    settings = QUIET | {"loss.kl_coef": 0.1, "warm_start.steps": 0}
    full = tiny_setup(settings)
    size = 4 * sum(x.size for x in jax.tree.leaves(new_state(full).policy))
    sizes = train_tiny(tmp_path, settings | {"model.lora_rank": 2}, rewards=[varied])
    assert sizes["bytes_per_device"]["reference"] == 0
    assert sizes["bytes_per_device"]["optimizer"] < size / 4
    assert logs(tmp_path)[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert logs(tmp_path)[-1]["kl"] > 0


def test_running_out_of_memory_names_the_settings_to_lower(tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(update, "microbatch_gradient", exhausted)
    with pytest.raises(UsageError, match=r"out of memory.*update\.microbatch_tokens"):
        train_tiny(tmp_path)
    assert RunDirectory(tmp_path).read_summary()["status"] == "failed"
