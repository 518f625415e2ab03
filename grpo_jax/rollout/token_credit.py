"""Advantages that differ along a rollout: from step scores, from a tree, or from a critic."""

import jax
import jax.numpy as jnp
import numpy as np

from grpo_jax import objective
from grpo_jax.records.batch import Batch
from grpo_jax.rollout.branching import TreeConfig
from grpo_jax.rollout.credit import AdvantageConfig
from grpo_jax.rollout.grid import Grid, on_host
from grpo_jax.rollout.shaping import ShapingConfig


def from_steps(batch: Batch, trained: np.ndarray, config: AdvantageConfig) -> np.ndarray:
    """[R, T] DeepSeekMath's process supervision."""
    grid, shape = Grid(batch.group), trained.shape
    with on_host():
        advantages = objective.process_advantages(
            grid.spread_tokens("step_rewards", batch.step_rewards, shape),
            grid.spread_tokens("mask", trained, shape),
            ddof=config.ddof,
            eps=config.eps,
            min_std=config.min_std,
        )
    return grid.gather(advantages)[:, : shape[1]]


def from_tree(batch: Batch, config: AdvantageConfig, tree: TreeConfig) -> np.ndarray:
    """[R, T] each segment against its siblings, by the mean reward of the leaves under it."""
    assert batch.level is not None
    scored = ~np.isnan(batch.reward)
    advantages = np.zeros(batch.level.shape, np.float32)
    for level in range(tree.depth + 1):
        leaves = tree.leaves(level)
        total = np.nansum(batch.reward.reshape(-1, leaves), axis=1, dtype=np.float64)
        count = scored.reshape(-1, leaves).sum(axis=1)
        worth = np.where(count > 0, total / np.maximum(count, 1), np.nan)
        grid = Grid(np.arange(len(worth)) // tree.branches if level else batch.group[::leaves])
        with on_host():
            by_segment = objective.group_advantages(
                grid.spread("reward", worth, np.nan), baseline=config.baseline, **config.divisor
            )
        by_leaf = np.repeat(grid.gather(by_segment), leaves) * scored
        advantages += by_leaf[:, None] * (batch.level == level)
    return advantages


def from_critic(
    batch: Batch,
    trained: np.ndarray,
    config: AdvantageConfig,
    shaping: ShapingConfig,
    step_rewards: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """[R, T] whitened GAE, and the critic's targets. KL and step scores are paid by the token."""
    grid, shape = Grid(batch.group), trained.shape
    by_token = {"mask": trained & ~np.isnan(batch.reward)[:, None], "values": batch.values}
    if step_rewards is not None:
        by_token["step_rewards"] = np.nan_to_num(step_rewards)
    if shaping.is_on("kl_coef"):
        by_token |= {"old_logp": batch.old_logp, "ref_logp": batch.ref_logp}
    inputs = {name: grid.spread_tokens(name, values, shape) for name, values in by_token.items()}
    with on_host():
        advantages, returns = _gae(config, shaping, grid.spread("reward", batch.reward), inputs)
    return grid.gather(advantages)[:, : shape[1]], grid.gather(returns)[:, : shape[1]]


@jax.jit
def _gae(
    config: AdvantageConfig, shaping: ShapingConfig, reward: jax.Array, inputs: dict[str, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    mask = inputs["mask"] != 0
    rewards = objective.terminal_rewards(reward, mask) + inputs.get("step_rewards", 0.0)
    if shaping.is_on("kl_coef"):
        logps = inputs["old_logp"], inputs["ref_logp"], mask
        rewards -= shaping.kl_coef * objective.kl_estimate(*logps, estimator=shaping.kl_estimator)
    gains, returns = objective.gae(
        rewards, inputs["values"], mask, gamma=config.gamma, lam=config.lam
    )
    return objective.whiten_tokens(gains, mask), jnp.where(mask, returns, 0.0)
