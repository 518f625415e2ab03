"""A researcher's own estimator, surrogate, loss, optimizer and recipe, from their own files."""

import contextlib
import json
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import grpo_jax
from grpo_jax import UsageError, objective, presets, terminal, user_code
from grpo_jax.cli.main import main
from grpo_jax.config import resolve
from grpo_jax.records.run import RunDirectory
from grpo_jax.study.audit.audit import verify
from tests.support import TINY, compilations, history, logs, records, tiny_flags, train_tiny, varied

EXAMPLES = Path(__file__).parents[1] / "examples"
POWER = f"{EXAMPLES}/my_estimator.py:power"
QUIET = {"eval.every": 0, "checkpoint.every": 0, "steps": 2}


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path):
    terminal.say_once.cache_clear()
    with contextlib.chdir(tmp_path):
        yield


def written(code, name="f"):
    Path("my.py").write_text(f"import jax.numpy as jnp\nimport numpy as np\n{code}\n")
    return f"my.py:{name}"


def stored(run):
    return RunDirectory(run).require_config()


# Estimators


def test_a_swept_exponent_is_recorded_verifies_and_compiles_once():
    source = (EXAMPLES / "my_estimator.py").read_text()
    counted = source.replace("    mean =", "    TRACES.append(1)\n    mean =")
    name = written(f"TRACES = []\n{counted}", "power")
    overrides = TINY | QUIET | {"advantage.estimator": name}
    train_tiny("first", QUIET | {"advantage.estimator": name}, rewards=[varied])
    with compilations() as compiled:
        table = grpo_jax.sweep(
            presets.quickstart(),
            "sweep",
            vary={"advantage.options.alpha": [0, 0.25, 1]},
            overrides=overrides,
            rewards=[varied],
        ).to_pydict()
    assert user_code.find("my.py:TRACES") == [1]
    assert compiled["optimizer"] == 0
    assert stored("first")["config"]["advantage"]["options"] == {"alpha": 0.5}
    assert table["advantage.options.alpha"] == [0, 0.25, 1]
    for alpha, run in zip(table["advantage.options.alpha"], table["run"], strict=True):
        record = records(f"sweep/{run}")[0]
        r = record.selection.reward.reshape(4, 4).astype(float)
        mean = r.mean(axis=1, keepdims=True)
        expected = (r - mean) / (mean + 1e-6) ** alpha
        np.testing.assert_allclose(record.credit.advantage, expected.ravel(), atol=1e-6)
        result = verify(RunDirectory(f"sweep/{run}"))
        assert (result.problems, result.unchecked) == ([], [])


def test_an_option_goes_to_the_variants_that_have_it(capsys):
    vary = [f"advantage.estimator=group,pass_at_k,{POWER}", "advantage.options.alpha=0,1"]
    assert (
        main(
            [
                "sweep",
                *tiny_flags(QUIET),
                "--seeds=1",
                "--workdir=s",
                "--vary",
                *vary,
                "advantage.normalization=std",
            ]
        )
        == 0
    )
    assert "warning" not in capsys.readouterr().err
    assert grpo_jax.load_sweep("s")["advantage.options.alpha"].to_pylist() == [None, None, 0, 1]
    assert "without being varied" not in Path("s/report.html").read_text()
    assert (
        main(["sweep", *tiny_flags(), "--dry-run", "--vary", vary[0], "advantage.options.beta=0,1"])
        == 2
    )
    assert "advantage.options.beta is not an option" in capsys.readouterr().err


def test_runs_that_differ_only_in_what_their_estimator_does_not_read_are_trained_once(capsys):
    assert (
        main(
            [
                "sweep",
                "--config=quickstart",
                "--dry-run",
                "--vary",
                f"advantage.estimator=group,pass_at_k,{POWER}",
            ]
        )
        == 0
    )
    out, err = capsys.readouterr()
    assert (len(out.splitlines()), err) == (4 * (3 + 1 + 1), "")


def test_an_estimator_gets_what_it_names_and_nothing_else_is_computed():
    seen = []

    def curious(
        rewards, components, lengths, mask, tokens, entropy, sampler_logp, old_logp, ref_logp, step
    ):
        seen.append({name: np.asarray(value) for name, value in locals().items() if name != "seen"})
        return np.nan_to_num(rewards)

    train_tiny("curious", QUIET | {"advantage.estimator": curious}, rewards=[varied])
    first, second = seen[-2:]
    rollouts = records("curious")[0].batch.rollouts
    assert (first["step"], second["step"], first["components"].shape) == (1, 2, (4, 4, 1))
    np.testing.assert_array_equal(first["tokens"].reshape(16, 8), rollouts.tokens)
    np.testing.assert_array_equal(first["lengths"].ravel(), rollouts.length)
    np.testing.assert_allclose(
        first["entropy"].sum(-1).ravel(), rollouts.entropy * rollouts.length, rtol=1e-5
    )
    np.testing.assert_array_equal(first["old_logp"], first["ref_logp"])
    assert not np.allclose(second["old_logp"], second["ref_logp"], atol=1e-3)
    np.testing.assert_allclose(second["old_logp"], second["sampler_logp"], atol=1e-4)
    assert verify(RunDirectory("curious")).problems == []

    with compilations() as ran:
        summary = train_tiny("plain", QUIET | {"advantage.estimator": POWER})
    assert "log-probs" not in ran
    assert summary["bytes_per_device"]["reference"] == 0
    assert records("plain")[0].batch.rollouts.token_entropy is None


def test_an_option_may_set_a_shape_or_decide_a_branch():
    name = written(
        "def f(rewards, *, top=2, scale=1.0, centre=True):\n"
        "    floor = jnp.sort(rewards)[:, -top, None]\n"
        "    return scale * ((rewards >= floor) - (0.5 if centre else 0))"
    )
    flags = {
        "advantage.options.top": "1",
        "advantage.options.centre": "false",
        "advantage.options.scale": "3",
    }
    train_tiny("run", QUIET | {"advantage.estimator": name} | flags, rewards=[varied])
    record = records("run")[0]
    rewards = record.selection.reward.reshape(4, 4)
    np.testing.assert_array_equal(
        record.credit.advantage, 3.0 * (rewards == rewards.max(1, keepdims=True)).ravel()
    )
    assert stored("run")["config"]["advantage"]["options"] == {
        "top": 1,
        "scale": 3.0,
        "centre": False,
    }
    with pytest.raises(UsageError, match=r"advantage\.options\.top was 1 and is now 2"):
        train_tiny("run", QUIET | {"advantage.estimator": name}, rewards=[varied])


def test_a_non_finite_advantage_stops_the_run_with_its_group_and_loses_nothing():
    code = "def f(rewards, step):\n    return rewards.at[2, 1].set(jnp.where(step == 4, {}, 0))"
    settings = {"advantage.estimator": written(code.format("jnp.inf")), "checkpoint.every": 0}
    with pytest.raises(
        UsageError, match=r"my\.py, line 3\) gave inf in step 4, for group 2 \(prompt '.* path:'"
    ):
        train_tiny("run", settings)
    written(code.format(0))
    train_tiny("run", settings)
    assert [change["after_step"] for change in stored("run")["changes"]] == [3]
    train_tiny("unbroken", settings)
    assert logs("run") == logs("unbroken")
    assert verify(RunDirectory("run")).problems == []


def test_nan_for_an_unscored_rollout_is_no_fault():
    def some(completion_ids):
        return [None if i % 3 == 0 else r for i, r in enumerate(varied(completion_ids))]

    train_tiny("run", QUIET | {"advantage.estimator": POWER}, rewards=[some])
    advantage = records("run")[0].credit.advantage
    assert not advantage[::3].any()
    assert advantage.any()


def test_the_audit_says_what_it_could_not_check(capsys, monkeypatch):
    train_tiny("lambda", QUIET | {"advantage.estimator": lambda rewards: rewards - 0.5})
    monkeypatch.setattr(user_code, "_OBJECTS", {})  # as in another process
    assert main(["audit", "lambda", "--verify", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["verified"] is False
    assert main(["audit", "lambda", "--verify"]) == 3
    out = capsys.readouterr().out
    assert out.startswith("verified in part: 2 steps")
    assert "not checked: the advantages, since their code was not found" in out

    train_tiny(
        "file",
        QUIET | {"advantage.estimator": written("def f(rewards): return rewards")},
        rewards=[varied],
    )
    with contextlib.chdir("lambda"):  # from anywhere
        assert verify(RunDirectory("../file")).unchecked == []
    written("def f(rewards): return -rewards")
    result = verify(RunDirectory("file"))
    assert result.problems == []
    assert result.unchecked[0].startswith("the advantages of steps 1 to 2, since")


# Surrogates and losses


def test_a_surrogate_of_ones_own_equals_the_built_in_that_it_spells_out():
    name = written(
        "def f(ratio, advantages, clip_low, *, high=0.2):\n"
        "    bounded = jnp.clip(ratio, 1 - clip_low, 1 + high)\n"
        "    return -jnp.minimum(ratio * advantages, bounded * advantages)"
    )
    shared = QUIET | {
        "update.epochs": 4,
        "loss.kl_coef": 0.1,
        "loss.entropy_coef": 0.01,
        "loss.clip_low": 0.1,
    }
    train_tiny("ours", shared | {"loss.clip_high": 0.05}, rewards=[varied])
    train_tiny(
        "theirs", shared | {"loss.surrogate": name, "loss.options.high": 0.05}, rewards=[varied]
    )
    for ours, theirs in zip(logs("ours"), logs("theirs"), strict=True):
        assert (ours["clip_fraction"] > 0, theirs["clip_fraction"]) == (True, None)
        for figure in ("loss", "kl", "grad_norm"):
            assert theirs[figure] == pytest.approx(ours[figure], rel=1e-3)
    with compilations() as compiled:
        train_tiny(
            "other",
            shared | {"loss.surrogate": name, "loss.options.high": 0.3, "steps": 1},
            rewards=[varied],
        )
    assert compiled["gradient"] == 0


def test_the_examples_surrogate_and_loss_function_are_one_method(capsys):
    shared = QUIET | {"update.epochs": 2}
    train_tiny(
        "a", shared | {"loss.surrogate": f"{EXAMPLES}/my_surrogate.py:quadratic"}, rewards=[varied]
    )
    train_tiny(
        "b",
        shared | {"loss.function": f"{EXAMPLES}/custom_loss.py:quadratic_loss"},
        rewards=[varied],
    )
    for a, b in zip(logs("a"), logs("b"), strict=True):
        assert (a["loss"], a["grad_norm"]) == pytest.approx(
            (b["loss"], b["grad_norm"]), rel=1e-3, abs=1e-6
        )
        assert b["clip_fraction"] is None
    assert "warning" not in capsys.readouterr().err


def test_a_loss_that_depends_on_the_split_is_named_and_its_settings_raise_no_false_warning(capsys):
    def top_fifth(logp, old_logp, advantages, mask, config, *, entropy, share=0.2, **others):
        threshold = jnp.nanquantile(jnp.where(mask, entropy, jnp.nan), config.tau_pos - share)
        return objective.token_losses(logp, old_logp, advantages, mask, config)[0] * (
            entropy >= threshold
        )

    train_tiny(
        "run", QUIET | {"loss.function": top_fifth, "loss.tau_pos": 0.9, "loss.options.share": 0.3}
    )
    said = capsys.readouterr().err
    assert "depends on the other rollouts of its microbatch" in said
    assert "no effect" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model.lora_rank": 2},
        {"rollout.staleness": 1},
        {"recipe": "ppo"},
        {"loss.kl_coef": 0.1},
    ],
)
def test_kl_in_the_reward_is_exactly_zero_while_the_policy_is_the_reference(settings):
    settings = settings | {
        "shaping.kl_coef": 0.1,
        "model.compute_dtype": "bfloat16",
        "warm_start.steps": 0,
    }
    train_tiny("run", QUIET | settings, rewards=[lambda completions: [0.0] * len(completions)])
    assert not any(record.credit.advantage.any() for record in records("run"))
    assert [line["grad_norm"] for line in logs("run")] == [0, 0]


# Optimizers and recipes


@pytest.mark.parametrize("name", [f"{EXAMPLES}/my_optimizer.py:muon", "lion"])
def test_an_optimizer_trains_and_resumes_exactly(name):
    for run, steps in [("whole", 4), ("parts", 2), ("parts", 4)]:
        train_tiny(run, {"optimizer.name": name, "steps": steps, "eval.every": 0}, rewards=[varied])
    assert history("parts") == history("whole")
    assert logs("whole")[-1]["total_updates"] == 4


def test_a_recipe_is_a_dictionary_from_a_file_a_module_or_python(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    recipe = {"advantage.estimator": POWER, "advantage.options.alpha": 1.0, "steps": 7}
    Path("recipe_book.py").write_text(f"MINE = {json.dumps(recipe)}")
    for name in ("recipe_book.py:MINE", "recipe_book:MINE", recipe):
        config = presets.quickstart()
        config.recipe = name
        run = resolve(config, {"advantage.options.alpha": 2})
        assert (run.advantage.estimator, run.advantage.options, run.steps) == (
            POWER,
            {"alpha": 2},
            7,
        )
        assert resolve(config, {"advantage.estimator": "group"}).advantage.options == {}


# Bad input


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [
        (
            "advantage.estimator",
            "def f(reward): ...",
            r"names the input 'reward'.*may name: rewards, components",
        ),
        (
            "advantage.estimator",
            "def f(rewards): return rewards.sum(-1)",
            r"\[B, G\] = \(4, 4\).*not \(4,\)",
        ),
        ("advantage.estimator", "def f(rewards): pass", "must return advantages.*not NoneType"),
        ("advantage.estimator", "def f(rewards, values): return rewards", "the critic's targets"),
        (
            "advantage.estimator",
            "def f(rewards): return rewards.maen()",
            "failed with AttributeError",
        ),
        ("advantage.estimator", "def f(levels): ...", r"needs a tree\.depth"),
        (
            "loss.surrogate",
            "def f(ratios): ...",
            "names the input 'ratios'.*may name: ratio, log_ratio",
        ),
        (
            "loss.surrogate",
            "def f(ratio): return ratio.mean()",
            r"a loss per token, \(8, 7\), got \(\)",
        ),
        ("loss.function", "def f(a, b, c, d, e, *, values): ...", "names the input 'values'"),
        ("loss.function", "def f(a, b, c, d, e): return a.sum(-1)", "a loss per token"),
        ("optimizer.name", "def f(lr): ...", "names the input 'lr'.*may name: learning_rate"),
        ("optimizer.name", "def f(learning_rate): return 3", "must return an Optax transformation"),
    ],
)
def test_a_bad_function_is_refused_before_training_with_its_file_and_line(key, code, message):
    with pytest.raises(UsageError, match=rf"^{key}=my\.py:f \(my\.py, line 3\) .*{message}"):
        train_tiny("run", {key: written(code)})
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"advantage.options.alhpa": 1},
            r"alhpa is not an option.*my_estimator\.py, line \d+\) has alpha",
        ),
        ({"advantage.options.alpha": "high"}, r"advantage\.options\.alpha must be a number"),
        ({"advantage.options.alpha": float("nan")}, "must be a finite number"),
        ({"loss.options.alpha": 1}, r"did you mean advantage\.options\.alpha"),
        ({"advantage.options.normalization": "none"}, r"did you mean advantage\.normalization"),
        ({"advantage.alpha": 1}, r"own option is advantage\.options\.alpha"),
        (
            {"advantage.estimator": "power"},
            r"one of group, .*file\.py:name or package\.module:name",
        ),
        ({"advantage.estimator": "no_such_module:f"}, "No module named 'no_such_module'"),
        ({"optimizer.name": "adamww"}, r"optimizer\.name must be one of adamw"),
        ({"recipe": POWER}, "must be a dictionary"),
    ],
)
def test_a_bad_name_or_option_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        resolve(presets.quickstart(), {"advantage.estimator": POWER} | settings)


def test_a_sweep_refuses_a_variant_of_the_wrong_shape_before_it_trains_any(capsys):
    name = written("def f(rewards): return rewards.sum()")
    assert (
        main(["sweep", *tiny_flags(), "--workdir=s", "--vary", f"advantage.estimator=group,{name}"])
        == 2
    )
    assert "must return advantages" in capsys.readouterr().err
    assert not Path("s").exists()
