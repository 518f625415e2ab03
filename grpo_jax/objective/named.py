"""The surrogates that `loss.surrogate` names, each written as a user writes theirs.

A surrogate names the arrays `[..., T]` and the loss settings that it needs, and returns a loss for
each token. Returned as a `Surrogate`, they also say which tokens were clipped.
"""

from collections.abc import Callable
from typing import Any

from jax import Array

from grpo_jax.objective import surrogates
from grpo_jax.objective.surrogates import Surrogate

INPUTS = (
    "ratio",
    "log_ratio",
    "advantages",
    "mask",
    "logp",
    "old_logp",
    "ref_logp",
    "sampler_logp",
    "entropy",
)
Bound = float | None


def clip(
    ratio: Array,
    advantages: Array,
    mask: Array,
    clip_low: Bound,
    clip_high: Bound,
    dual_clip: Bound,
) -> Surrogate:
    return surrogates.clipped_surrogate(
        ratio, advantages, mask, clip_low=clip_low, clip_high=clip_high, dual_clip=dual_clip
    )


def cispo(
    ratio: Array, logp: Array, advantages: Array, mask: Array, weight_min: Bound, weight_max: Bound
) -> Surrogate:
    return surrogates.cispo_surrogate(
        ratio, logp, advantages, mask, weight_min=weight_min, weight_max=weight_max
    )


def sapo(ratio: Array, advantages: Array, mask: Array, tau_pos: float, tau_neg: float) -> Surrogate:
    return surrogates.sapo_surrogate(ratio, advantages, mask, tau_pos=tau_pos, tau_neg=tau_neg)


def gmpo(
    log_ratio: Array, advantages: Array, mask: Array, clip_low: Bound, clip_high: Bound
) -> Surrogate:
    return surrogates.gmpo_surrogate(
        log_ratio, advantages, mask, clip_low=clip_low, clip_high=clip_high
    )


def dppo(
    ratio: Array,
    logp: Array,
    old_logp: Array,
    advantages: Array,
    mask: Array,
    shift_low: Bound,
    shift_high: Bound,
) -> Surrogate:
    return surrogates.dppo_surrogate(
        ratio, logp, old_logp, advantages, mask, shift_low=shift_low, shift_high=shift_high
    )


def dppo_detached(
    ratio: Array,
    logp: Array,
    old_logp: Array,
    advantages: Array,
    mask: Array,
    shift_low: Bound,
    shift_high: Bound,
    weight_max: Bound,
) -> Surrogate:
    bounds = {"shift_low": shift_low, "shift_high": shift_high, "weight_max": weight_max}
    return surrogates.dppo_surrogate(
        ratio, logp, old_logp, advantages, mask, detached=True, **bounds
    )


SURROGATES: dict[str, Callable[..., Any]] = {
    "clip": clip,
    "cispo": cispo,
    "sapo": sapo,
    "gmpo": gmpo,
    "reinforce": surrogates.reinforce_surrogate,
    "dppo": dppo,
    "dppo_detached": dppo_detached,
}
