"""Whole runs on small mazes."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from grpo_jax import UsageError, evaluate
from grpo_jax.recipes import RECIPES
from grpo_jax.records.run import RunDirectory
from grpo_jax.training import checkpoints, learner
from grpo_jax.training.state import initial_policy
from grpo_jax.training.warm_start import warm_start
from tests.support import compilations, logs, naive_logp, records, tiny_setup, train_tiny, varied

QUIET = {"eval.every": 0, "checkpoint.every": 0}


def test_a_run_directory_holds_what_the_manual_says(tmp_path):
    summary = train_tiny(tmp_path, {"steps": 5, "loss.kl_coef": 0.04})
    metrics, evaluations = logs(tmp_path), logs(tmp_path, "eval")
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5]
    assert [(line["step"], line["count"]) for line in evaluations] == [(s, 4) for s in (0, 2, 4, 5)]
    assert checkpoints.saved_steps(tmp_path / "checkpoints") == [0, 5]
    budget = {"rollouts": 80, "groups_accepted": 20, "updates": 5, "eval_rollouts": 64}
    assert budget.items() <= summary.items()
    assert metrics[0]["kl"] == pytest.approx(0, abs=1e-9)  # the reference follows the warm start
    assert metrics[-1]["kl"] > 1e-5  # and does not follow the policy
    assert max(line["sampler_gap"] for line in metrics) < 1e-5
    assert json.loads((tmp_path / "config.json").read_text())["config"]["loss"]["kl_coef"] == 0.04
    trained = {id for record in records(tmp_path) for id in record.batch.prompts.id}
    assert not trained & {example.id for example in tiny_setup().collector.task.test}
    repeated = evaluate(tmp_path, overrides={"mesh.fsdp": 1})
    assert repeated.items() <= evaluations[-1].items()


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [name for name in RECIPES if name != "distill"])
def test_every_recipe_learns_mazes(tmp_path, recipe):
    settings = {"recipe": recipe, "steps": 40, "update.minibatches": 4, "checkpoint.every": 0}
    settings |= {"rollout.prompts_per_step": 16, "warm_start.learning_rate": 5e-3}
    settings |= {"optimizer.learning_rate": 3e-4, "task.eval_share": 0.3, "task.eval_size": 40}
    train_tiny(tmp_path, settings | {"eval.every": 40, "eval.samples": 32})
    before, after = (line["pass@1"] for line in logs(tmp_path, "eval"))
    assert after > before + 0.1


def test_variants_with_one_seed_share_their_start_and_their_programs(tmp_path):
    train_tiny(tmp_path / "std", rewards=[varied])
    changes = {"advantage.normalization": "mean", "loss.aggregation": "constant"}
    with compilations() as compiled:
        train_tiny(tmp_path / "mean", changes | {"optimizer.learning_rate": 2e-3}, rewards=[varied])
    assert compiled["gradient"] == 0
    std, mean = records(tmp_path / "std"), records(tmp_path / "mean")
    np.testing.assert_array_equal(std[0].batch.rollouts.tokens, mean[0].batch.rollouts.tokens)
    assert not np.allclose(std[0].credit.advantage, mean[0].credit.advantage)
    assert [r.batch.prompts.id.tolist() for r in std] == [r.batch.prompts.id.tolist() for r in mean]
    assert logs(tmp_path / "std", "eval")[0] == logs(tmp_path / "mean", "eval")[0]


def test_each_step_draws_new_random_numbers(tmp_path):
    train_tiny(
        tmp_path,
        QUIET | {"task.train_size": 1, "warm_start.steps": 0, "optimizer.learning_rate": 0},
    )
    first, second = (record.batch for record in records(tmp_path)[:2])
    assert first.prompts.id.tolist() == second.prompts.id.tolist()
    assert not np.array_equal(first.rollouts.tokens, second.rollouts.tokens)


def test_the_warm_start_is_cross_entropy_on_the_demonstrations(monkeypatch):
    (config, model, collector), seen = tiny_setup({"warm_start.steps": 1}), {}
    gradient = learner.Learner.gradient

    def spy(self, mini):
        seen["policy"] = jax.tree.map(np.array, self.trained)
        grads, sums = gradient(self, mini)
        seen["grads"] = jax.tree.map(np.array, grads)
        return grads, sums

    monkeypatch.setattr(learner.Learner, "gradient", spy)
    warm_start(config.warm_start, model, collector)
    examples, tokenizer = collector.task.draw(2**32, 0, 8), model.source.tokenizer
    prompts = tokenizer.encode([e.prompt for e in examples], add_special=False)
    targets = tokenizer.encode([e.demonstration for e in examples], add_special=False)
    tokens = np.array([ids + [0] * (9 - len(ids)) for ids in targets])
    mask = np.arange(9) <= np.array([len(ids) for ids in targets])[:, None]

    def cross_entropy(policy):
        logp, _ = naive_logp(model.network, policy, prompts, range(8), tokens)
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
    recorded = records(tmp_path)
    assert summary["rollouts"] == sum(len(record.batch.rollouts.group) for record in recorded)
    assert (summary["groups_discarded"] > 0) == (policy != "keep")
    for (_, _, rollouts, _), selection, _, credit in recorded:
        useful, sizes = rollouts.varies(selection.reward), np.bincount(rollouts.group)
        assert not credit.advantage[~(useful & selection.accepted)[rollouts.group]].any()
        assert selection.accepted.sum() == (4 if policy == "keep" else min(4, useful.sum()))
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
    # It stops after three such steps. Resumed, it still does not count as finished.
    for steps in (3, 4):
        with pytest.raises(UsageError, match=rf"steep.* NaN or infinite in {steps} step"):
            train_tiny(tmp_path / "run", {"loss.function": f"{file}:steep"}, rewards=[varied])
        summary = RunDirectory(tmp_path / "run").read_summary()
        assert (summary["updates"], summary["updates_skipped"]) == (0, steps)
        assert checkpoints.saved_steps(tmp_path / "run" / "checkpoints") == [0, steps]
    assert "not finite" in capsys.readouterr().err
    assert len({line["pass@1"] for line in logs(tmp_path / "run", "eval")}) == 1


def test_kl_in_the_reward_moves_the_advantages(tmp_path):
    settings = {"shaping.kl_coef": 0.5, "advantage.normalization": "none"}
    train_tiny(tmp_path, QUIET | settings, rewards=[varied])
    batch, (reward, _), (old_logp, ref_logp, *_), credit = records(tmp_path)[-1]
    np.testing.assert_allclose(old_logp, batch.rollouts.sampler_logp, atol=1e-4)
    charged = (reward - 0.5 * (old_logp - ref_logp).sum(axis=1)).reshape(4, 4)
    assert np.abs(charged.ravel() - reward).max() > 1e-3
    expected = charged - charged.mean(axis=1, keepdims=True)
    np.testing.assert_allclose(credit.advantage, expected.ravel(), atol=1e-5)


def test_maxrl_refuses_negative_rewards(tmp_path):
    negative = [lambda completions, **_: [-1.0] * len(completions)]
    with pytest.raises(UsageError, match=r"advantage\.normalization=mean"):
        train_tiny(tmp_path, QUIET | {"recipe": "maxrl"}, rewards=negative)


def test_the_best_checkpoint_is_chosen_on_validation_and_kept(tmp_path):
    validation = {
        e.prompt for e in tiny_setup({"task.validation_size": 4}).collector.task.validation
    }

    def peaks(prompts, trainer_state, **_):
        return [float(trainer_state.global_step == (2 if p in validation else 4)) for p in prompts]

    settings = {"steps": 6, "task.validation_size": 4, "eval.select": "best", "checkpoint.every": 3}
    summary = train_tiny(tmp_path, settings, rewards=[peaks])
    assert (summary["selected_step"], summary["eval"]["pass@1"]) == (2, 0)
    assert checkpoints.saved_steps(RunDirectory(tmp_path).checkpoints) == [0, 2, 6]


def test_lora_keeps_no_second_copy_of_the_weights(tmp_path):
    settings = QUIET | {"loss.kl_coef": 0.1, "warm_start.steps": 0}
    full = tiny_setup(settings)
    size = 4 * sum(x.size for x in jax.tree.leaves(initial_policy(full.model)))
    sizes = train_tiny(tmp_path, settings | {"model.lora_rank": 2}, rewards=[varied])
    assert sizes["bytes_per_device"]["reference"] == 0
    assert sizes["bytes_per_device"]["optimizer"] < size / 4
    assert logs(tmp_path)[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert logs(tmp_path)[-1]["kl"] > 0


def test_running_out_of_memory_names_the_settings_to_lower(tmp_path, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(learner, "_gradient", exhausted)
    with pytest.raises(UsageError, match=r"out of memory.*update\.microbatch_tokens"):
        train_tiny(tmp_path)
    assert RunDirectory(tmp_path).read_summary()["status"] == "failed"
