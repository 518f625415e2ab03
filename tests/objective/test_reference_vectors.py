"""Every case in the reference file, computed by other libraries' own code, through ours.

Each runner pops the settings it uses, so one that this file does not understand fails the case.
"""

import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import pytest

from grpo_jax import objective

VECTORS = json.loads((Path(__file__).parents[1] / "data" / "reference_vectors.json").read_text())
GROUP_ESTIMATORS = {
    "mean_centred": {"normalization": "none"},
    "group_std": {"normalization": "std"},
    "batch_std": {"normalization": "batch_std"},
    "maxrl": {"normalization": "mean"},
    "leave_one_out": {"normalization": "none", "baseline": "leave_one_out"},
}


class Groups:
    """Pads rollouts with arbitrary group ids to `[B, G, ...]`, and back."""

    def __init__(self, ids):
        ids = list(ids)
        rows = np.unique(ids, return_inverse=True)[1]
        columns = np.array([ids[:i].count(group) for i, group in enumerate(ids)])
        self.index = rows, columns

    def pad(self, values):
        rows, columns = self.index
        dense = np.full((rows.max() + 1, columns.max() + 1, *values.shape[1:]), np.nan)
        dense[self.index] = values
        return dense.astype(values.dtype)


def take(settings, *names):
    return {name: settings.pop(name) for name in names if name in settings}


def advantage(settings, inputs):
    groups = Groups(inputs["group_ids"])
    scores = inputs.get("reward_components", inputs.get("rewards"))
    if settings.pop("missing", None) == "zero":
        scores = np.nan_to_num(scores)
    assert settings.pop("singleton", None) in (None, "zero")
    assert settings.pop("nonpositive_mean", None) in (None, "zero")
    rewards = components = groups.pad(scores)
    weights = settings.pop("reward_weights", None)
    if "reward_components" in inputs:
        rewards = objective.combine_rewards(components, weights)
    if penalty := settings.pop("length_penalty", None):
        rewards = rewards + objective.length_penalty(
            rewards,
            *(groups.pad(inputs[name]) for name in ("output_tokens", "input_tokens", "turns")),
            output_weight=penalty["output_tokens"],
            input_weight=penalty["input_tokens"],
            turn_weight=penalty["turns"],
        )
    lengths = groups.pad(inputs["mask"].sum(-1)) if "mask" in inputs else None
    options = {k: v for k, v in take(settings, "ddof", "eps").items() if v is not None}
    match settings.pop("estimator"):
        case "length_weighted":
            dense = objective.length_weighted_advantages(rewards, lengths, **options)
        case "token_whitened":
            dense = objective.token_whitened_advantages(rewards, lengths, **options)
        case "gdpo":
            lengths = lengths if settings.pop("whiten_over") == "tokens" else None
            dense = objective.gdpo_advantages(components, weights, lengths=lengths, **options)
        case "best_of_group":
            divisor = "std" if settings.pop("divide_by_std", False) else "none"
            dense = objective.best_of_group_advantages(rewards, normalization=divisor, **options)
        case "pass_at_k":
            dense = objective.pass_at_k_advantages(rewards, settings.pop("k"))
        case name:
            dense = objective.group_advantages(rewards, **GROUP_ESTIMATORS[name], **options)
    return {"advantages": np.asarray(dense)[groups.index]}


def token_advantage(settings, inputs):
    rewards, mask, gamma = inputs["token_rewards"], inputs["mask"], settings.pop("gamma")
    if settings.pop("estimator") == "gae":
        lam = settings.pop("lambda")
        raw, returns = objective.gae(rewards, inputs["values"], mask, gamma=gamma, lam=lam)
    else:
        raw = returns = objective.discounted_returns(rewards, mask, gamma=gamma)
    return {"advantages": objective.whiten_tokens(raw, mask), "returns": returns}


def overlong_penalty(settings, inputs):
    options = take(settings, "max_length", "buffer", "factor")
    floor = bool(settings.pop("floor", False))
    return {"penalty": objective.overlong_penalty(inputs["lengths"], floor=floor, **options)}


def group_filter(settings, inputs):
    groups = Groups(inputs["group_ids"])
    flat = np.asarray(objective.flat_groups(groups.pad(inputs["rewards"])))
    return {"keep": ~flat[groups.index[0]]}


def kl(settings, inputs):
    options = {"estimator": settings.pop("kl_estimator"), "cap": settings.pop("kl_cap", None)}
    value, pullback = jax.vjp(
        lambda logp: objective.kl_estimate(logp, inputs["ref_logp"], **options), inputs["logp"]
    )
    return {"kl": value, "grad_logp": pullback(np.ones_like(value))[0]}


def kl_in_reward(settings, inputs):
    options = {"kl_coef": settings.pop("kl_coef"), "estimator": settings.pop("kl_estimator")}
    return {"token_rewards": objective.kl_in_reward(**inputs, **options)}


def value_loss(settings, inputs):
    clip = settings.pop("value_clip", None)

    def loss(values):
        losses = objective.value_losses(**inputs | {"values": values}, value_clip=clip)
        return objective.aggregate(losses, inputs["mask"])

    value, grad = jax.jit(jax.value_and_grad(loss))(inputs["values"])
    return {"loss": value, "grad_values": grad}


def loss_config(settings):
    fields = dict.fromkeys(("weight_min", "weight_max", "sampler_max"))  # absent means off
    if correction := settings.pop("sampler_correction", None):
        fields["sampler_correction"] = f"{correction['level']}_{correction['mode']}"
        fields["sampler_min"], fields["sampler_max"] = correction.get("min"), correction.get("max")
    for field in dataclasses.fields(objective.LossConfig):
        if field.name in settings:
            value = settings.pop(field.name)
            if value is not None or field.type == float | None:
                fields[field.name] = value
    return objective.LossConfig(**fields)


def policy_loss(settings, inputs):
    config = loss_config(settings)
    parts = settings.pop("microbatches", None) or [list(range(len(inputs["mask"])))]
    averaged = settings.pop("normaliser", None) == "per_microbatch"
    skips_empty = settings.pop("empty_rows", None) == "skip"

    def denominators(rows):
        mask = objective.trained_tokens(inputs["mask"][rows], inputs["advantages"][rows], config)
        counted = objective.count_denominators(mask)
        return counted._replace(sequences=mask.any(-1).sum()) if skips_empty else counted

    def loss(logp):
        total = 0.0
        for rows in map(np.array, parts):
            batch = {name: values[rows] for name, values in (inputs | {"logp": logp}).items()}
            if len(parts) > 1 or skips_empty:
                batch["denominators"] = denominators(rows if averaged else slice(None))
            total += objective.policy_loss(**batch, config=config)[0]
        return total / len(parts) if averaged else total

    value, grad = jax.jit(jax.value_and_grad(loss))(inputs["logp"])
    results = {"loss": value, "grad_logp": grad}
    if config.sampler_correction != "none":
        results["sampler_weights"] = objective.sampler_weights(
            inputs["old_logp"],
            inputs["sampler_logp"],
            inputs["mask"],
            correction=config.sampler_correction,
            low=config.sampler_min,
            high=config.sampler_max,
        )
    return results


RUNNERS = {
    runner.__name__: runner
    for runner in (
        advantage,
        token_advantage,
        overlong_penalty,
        group_filter,
        kl,
        kl_in_reward,
        value_loss,
        policy_loss,
    )
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["id"])
def test_matches_the_reference(case, dtype):
    settings = dict(case["settings"])
    inputs = {name: np.array(values, dtype) for name, values in case["inputs"].items()}
    with jax.enable_x64(dtype == "float64"):
        results = RUNNERS[case["kind"]](settings, inputs)
    assert not {name: value for name, value in settings.items() if value is not None}
    tolerance = VECTORS["schema"]["tolerance"][dtype]
    for name, expected in case["expected"].items():
        assert np.shape(results[name]) == np.shape(expected), name
        np.testing.assert_allclose(results[name], expected, **tolerance, err_msg=name)
