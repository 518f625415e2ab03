"""From a step's rewards to its advantages: the objective's functions, applied to flat rollouts.

Arrays are NumPy, with a row for each of R rollouts; `group` `[R]` holds sorted ids from 0, and
groups may be uneven. The result is deterministic, so that an audit can replay it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax import objective
from grpo_jax.errors import UsageError
from grpo_jax.objective.advantages import BASELINES, NORMALIZATIONS
from grpo_jax.objective.settings import Settings
from grpo_jax.rollout.grid import Grid, on_host
from grpo_jax.rollout.shaping import PENALTIES, ShapingConfig, trained_mask
from grpo_jax.settings import setting

ESTIMATORS = (
    "group",
    "length_weighted",
    "token_whitened",
    "gdpo",
    "pass_at_k",
    "best_of_group",
    "discounted_return",
    "tree",
    "gae",
)
_OWNERS = {
    "k": ("pass_at_k",),
    "gamma": ("discounted_return", "gae"),
    "lam": ("gae",),
    "whiten_over": ("gdpo",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdvantageConfig(Settings):
    """How rewards become advantages. `normalization` and `baseline` apply to each estimator."""

    estimator: str = setting("group", "The kind of advantage.", choices=ESTIMATORS)
    normalization: str = setting("std", "What the advantage is divided by.", choices=NORMALIZATIONS)
    baseline: str = setting("mean", "What is subtracted from the reward.", choices=BASELINES)
    ddof: int = setting(0, "0 for the population std, 1 for the sample std.", choices=(0, 1))
    eps: float = setting(1e-6, "Added to the divisor.", least=0)
    min_std: float = setting(0.0, "Floor under the std, for near-uniform groups.", least=0)
    k: int = setting(2, "Attempts allowed (pass_at_k).", least=1)
    gamma: float = setting(1.0, "Discount per token (discounted_return, gae).", least=0, most=1)
    lam: float = setting(0.95, "How little the critic is trusted (gae).", least=0, most=1)
    whiten_over: str = setting(
        "sequences", "What the last standardisation counts (gdpo).", choices=("sequences", "tokens")
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, owners in _OWNERS.items():
            if self.estimator not in owners:
                self._refuse_ignored(name, f"unless estimator is {' or '.join(owners)}")
        if self.estimator == "gae" and (self.normalization, self.baseline) != ("none", "none"):
            raise ValueError(
                "estimator: gae needs normalization and baseline to be none, since the critic "
                "takes their place; recipe=ppo sets all three"
            )
        if self.normalization not in ("std", "batch_std"):
            self._refuse_ignored("min_std", "unless normalization is std or batch_std")
        if self.estimator in ("length_weighted", "best_of_group"):
            self._refuse_ignored("baseline", f"on {self.estimator}, which has its own")
        if self.estimator == "pass_at_k" and self.normalization != "none":
            raise ValueError(
                "normalization: must be none for the pass_at_k estimator, "
                "whose weights a divisor would cancel"
            )

    @property
    def divisor(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("normalization", "ddof", "eps", "min_std")}


def check_credit(
    advantage: AdvantageConfig, shaping: ShapingConfig, *, group_size: int | None = None
) -> None:
    """Refuses settings that are valid apart but not together. Call it before compiling."""
    conflicts = {
        "gdpo": ((*PENALTIES, "reward_min", "reward_max"), "reads the unshaped components"),
        "pass_at_k": (PENALTIES, "needs rewards of 0 or 1"),
        "tree": (("kl_coef",), "credits shared segments; use loss.kl_coef"),
    }
    names, reason = conflicts.get(advantage.estimator, ((), ""))
    for name in filter(shaping.is_on, names):
        raise UsageError(
            f"shaping.{name}: cannot be used with advantage.estimator={advantage.estimator}, "
            f"which {reason}"
        )
    if advantage.estimator == "pass_at_k" and group_size is not None and advantage.k > group_size:
        raise UsageError(
            f"advantage.k: expected at most the group size, {group_size}; got {advantage.k}"
        )


def returns_differ_by_token(advantage: AdvantageConfig, shaping: ShapingConfig) -> bool:
    """Without a discount or KL in the reward, every token's return is its rollout's reward."""
    uneven = shaping.is_on("kl_coef") or advantage.gamma != 1
    return advantage.estimator == "discounted_return" and uneven


def assign_credit(
    advantage: AdvantageConfig,
    shaping: ShapingConfig,
    *,
    reward: np.ndarray,
    components: np.ndarray,
    weights: np.ndarray,
    group: np.ndarray,
    mask: np.ndarray,
    truncated: np.ndarray,
    old_logp: np.ndarray | None = None,
    ref_logp: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns float32 advantages and the boolean mask `[R, T]` to train on.

    Advantages are `[R]`, or `[R, T]` from `discounted_return` with a discount or KL in the
    reward. That estimator charges KL token by token; the others subtract a rollout's total from
    its reward. `reward` comes from `shape_rewards`, and `old_logp` and `ref_logp` `[R, T]` are
    needed when `shaping.kl_coef` is not 0.

    Raises:
      UsageError: The rewards do not suit the estimator, or `check_credit` objects.
    """
    check_credit(advantage, shaping)
    check_rewards(advantage, shaping, reward, components, weights)
    grid, mask = Grid(group), np.asarray(mask, bool)
    trained = trained_mask(shaping, mask, truncated)
    by_token = returns_differ_by_token(advantage, shaping)
    inputs: dict[str, Any] = {
        "rewards": grid.spread("reward", reward, np.nan),
        "lengths": grid.spread("mask", trained.sum(-1)),
    }
    if advantage.estimator == "gdpo":
        inputs["components"], inputs["weights"] = grid.spread_components(components, weights)
    if by_token:
        inputs["trained"] = grid.spread_tokens("mask", trained, mask.shape)
    if shaping.is_on("kl_coef"):
        for name, values in (("old_logp", old_logp), ("ref_logp", ref_logp), ("mask", mask)):
            inputs[name] = grid.spread_tokens(name, values, mask.shape)
    with on_host():
        advantages = grid.gather(_advantages(advantage, shaping, inputs))
    return (advantages[:, : mask.shape[1]] if by_token else advantages), trained


@jax.jit
def _advantages(
    config: AdvantageConfig, shaping: ShapingConfig, inputs: dict[str, jax.Array]
) -> jax.Array:
    rewards, lengths = inputs["rewards"], inputs["lengths"]
    divisor = config.divisor
    options: dict[str, Any] = divisor | {"baseline": config.baseline}
    penalty = jnp.zeros((*rewards.shape, 1), rewards.dtype)
    if shaping.is_on("kl_coef"):
        logps = inputs["old_logp"], inputs["ref_logp"], inputs["mask"]
        penalty = -shaping.kl_coef * objective.kl_estimate(*logps, estimator=shaping.kl_estimator)
    if "trained" in inputs:
        mask = (inputs["trained"] != 0) & ~jnp.isnan(rewards)[..., None]
        final = objective.terminal_rewards(objective.group_advantages(rewards, **options), mask)
        returns = objective.discounted_returns(final + penalty, mask, gamma=config.gamma)
        return objective.whiten_tokens(returns, mask)
    rewards += penalty.sum(-1)
    match config.estimator:
        case "length_weighted":
            return objective.length_weighted_advantages(rewards, lengths, **divisor)
        case "token_whitened" | "discounted_return":  # undiscounted, a return is the reward
            return objective.token_whitened_advantages(rewards, lengths, **options)
        case "gdpo":
            options["lengths"] = lengths if config.whiten_over == "tokens" else None
            return objective.gdpo_advantages(inputs["components"], inputs["weights"], **options)
        case "pass_at_k":
            return objective.pass_at_k_advantages(rewards, config.k, baseline=config.baseline)
        case "best_of_group":
            return objective.best_of_group_advantages(rewards, **divisor)
        case _:
            return objective.group_advantages(rewards, **options)


def check_rewards(
    advantage: AdvantageConfig,
    shaping: ShapingConfig,
    reward: np.ndarray,
    components: np.ndarray,
    weights: np.ndarray,
) -> None:
    if advantage.estimator == "pass_at_k":
        graded = np.setdiff1d(reward[~np.isnan(reward)], (0, 1))
        if graded.size:
            raise UsageError(
                f"advantage.estimator=pass_at_k needs rewards of 0 or 1, got {graded[0]:g}"
            )
    if advantage.normalization == "mean" and (shaping.reward_min is None or shaping.reward_min < 0):
        raw = components if advantage.estimator == "gdpo" else np.nansum(components * weights, -1)
        if np.any(raw < 0):
            raise UsageError(
                "advantage.normalization=mean divides by the mean reward, so rewards must not be "
                f"negative; got {np.nanmin(raw):g}. Shift them, or set shaping.reward_min=0"
            )
