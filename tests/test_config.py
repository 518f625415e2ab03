import copy
import json
from pathlib import Path

import pytest
from ml_collections import ConfigDict

from docs import write_config
from grpo_jax import UsageError, presets
from grpo_jax.cli import options
from grpo_jax.config import changed, from_dict, idle, resolve, to_dict


def test_the_order_is_preset_then_recipe_then_config_then_flags():
    config = presets.quickstart()
    config.loss.kl_coef, config.loss.clip_high = 0.5, 0.1
    resolved = resolve(config, {"loss.clip_high": "0.3", "recipe": "dapo"})
    assert (resolved.loss.kl_coef, resolved.loss.clip_high) == (0.5, 0.3)
    assert resolved.rollout.flat_groups == "resample"
    assert resolved.optimizer.learning_rate == config.optimizer.learning_rate


@pytest.mark.parametrize(
    "passed_on", [lambda c: c, copy.deepcopy, lambda c: c.copy_and_resolve_references()]
)
@pytest.mark.parametrize(
    "write",
    [
        lambda c: setattr(c.loss, "kl_coef", 0.0),
        lambda c: setattr(c, "loss", ConfigDict({"kl_coef": 0.0})),
        lambda c: c.update({"loss": {"kl_coef": 0.0}}),
        lambda c: c.update_from_flattened_dict({"loss.kl_coef": 0.0}),
    ],
)
def test_what_the_user_wrote_beats_the_recipe_even_if_it_is_the_default(write, passed_on):
    config = presets.quickstart()
    config.recipe = "grpo"
    assert resolve(passed_on(config)).loss.kl_coef == 0.04
    write(config)
    loss = resolve(passed_on(config)).loss
    assert (loss.kl_coef, loss.aggregation) == (0, "sequence_mean")


def test_a_plain_config_dict_counts_as_written_unless_it_is_a_presets_copy():
    assert resolve(ConfigDict({"recipe": "grpo", "loss": {"kl_coef": 0.0}})).loss.kl_coef == 0
    copied = ConfigDict(presets.quickstart().to_dict() | {"recipe": "grpo"})
    copied.loss.aggregation = "constant"
    assert (resolve(copied).loss.kl_coef, resolve(copied).loss.aggregation) == (0.04, "constant")


def test_a_locked_preset_takes_a_function_and_its_options():
    def scaled(rewards, *, by=1.0, shift=0):
        return by * rewards + shift

    config = presets.quickstart()
    config.advantage.estimator = scaled
    config.advantage.options.by = 2
    config = copy.deepcopy(config).lock()
    config.advantage.options.shift = 1
    assert resolve(config).advantage.function(rewards=3) == 7
    config.advantage.options = {"by": 5}
    assert resolve(config).advantage.options == {"by": 5, "shift": 0}


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"advantage.k": 3}, "on advantage.estimator=group, which does not read it"),
        ({"optimizer.name": "lion", "optimizer.b2": 0.9}, "set optimizer.options.b2"),
        ({"loss.tau_pos": 2, "update.epochs": 2}, "on loss.surrogate=clip"),
        ({"loss.clip_high": 0.28}, "the ratio is always 1"),
        ({"loss.kl_cap": 1}, "while loss.kl_coef is 0"),
        ({"loss.clip_high": 0.28, "update.old_policy": "recorded"}, None),
        ({"advantage.estimator": lambda rewards, k: rewards * k, "advantage.k": 3}, None),
        ({"loss.surrogate": lambda logp, tau_pos: logp * tau_pos, "loss.tau_pos": 2}, None),
    ],
)
def test_a_setting_that_nothing_reads_is_named(settings, warning):
    config = presets.quickstart()
    warnings = idle([resolve(config, settings)], changed(config, settings))
    assert [warning in line for line in warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("loss.kl_coef", "0.04", 0.04),
        ("loss.clip_low", "none", None),
        ("advantage.normalization", "none", "none"),
        ("steps", "1e3", 1000),
        ("rollout.ignore_stop", "True", True),
        ("prompt.system", "007", "007"),
        ("rollout.stop_strings", "</answer>", ("</answer>",)),
        ("rollout.stop_strings", '["a,b", "\\n"]', ("a,b", "\n")),
    ],
)
def test_flags_are_read_as_their_settings_type(key, text, value):
    section, _, name = key.rpartition(".")
    resolved = to_dict(resolve(presets.quickstart(), {key: text}))
    assert resolved.get(section, resolved)[name] == value


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("loss.kl_coeff", 1, "did you mean loss.kl_coef"),
        ("group_size", 4, "did you mean rollout.group_size"),
        ("advantage.normalization", "stdev", r"advantage\.normalization.*stdev"),
        ("recipe", "ppo2", "recipe must be one of"),
        ("rollout.group_size", 1, r"rollout\.group_size must be at least 2"),
        ("rollout.temperature", 0, r"rollout\.temperature must be above 0"),
        ("rollout.top_p", 1.5, r"rollout\.top_p"),
        ("steps", "2.5", "steps must be a whole number"),
        ("optimizer.learning_rate", "nan", r"optimizer\.learning_rate must be finite"),
        ("update.minibatches", 17, r"update\.minibatches"),
        ("loss.kl_coef", -1, r"^loss\.kl_coef"),
        ("model.lora_alpha", 0, r"model\.lora_alpha must be above 0"),
        ("optimizer.b1", 1, r"optimizer\.b1 must be below 1"),
        ("eval.metric", "pass@3", r"eval\.metric"),
        ("prompt.template_args", "x=1", r"prompt\.template_args"),
    ],
)
def test_a_bad_setting_is_refused_by_name(key, value, message):
    with pytest.raises(UsageError, match=message):
        resolve(presets.quickstart(), {key: value})


def test_the_update_section_and_the_update_method_both_work():
    config = copy.deepcopy(presets.quickstart())
    config.update.minibatches = 2
    config.update({"steps": 7, "update": {"epochs": 3}})
    assert (config.update.minibatches, config.update.epochs, config.steps) == (2, 3, 7)
    assert resolve(config).update.minibatches == 2


def test_derived_values_follow_what_they_derive_from():
    resolved = resolve(presets.quickstart(), {"rollout.max_new_tokens": 40})
    assert resolved.loss.as_loss(resolved.rollout.max_new_tokens).length_constant == 40


@pytest.mark.parametrize("name", options.PRESETS)
def test_presets_survive_json_and_refuse_new_keys(name):
    config = getattr(presets, name)()
    resolved = resolve(config)
    assert from_dict(json.loads(json.dumps(to_dict(resolved)))) == resolved
    with pytest.raises(AttributeError, match="locked"):
        config.loss.kl_coeff = 1


def test_a_path_in_a_mix_is_stored_as_text():
    resolved = resolve(presets.files(), {"task.mix": [{"train_file": Path("a.csv")}]})
    assert json.loads(json.dumps(to_dict(resolved)))["task"]["mix"] == [{"train_file": "a.csv"}]


def test_the_manual_lists_the_current_settings():
    written = write_config.PAGE.read_text(encoding="utf-8")
    assert written == write_config.page(), "run python docs/write_config.py"
