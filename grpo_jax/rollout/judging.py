"""From a batch's scores to what is trained on. Pure functions, which an audit replays."""

import numpy as np

from grpo_jax.records.batch import ACCEPTED, FLAT, SURPLUS, Batch
from grpo_jax.rollout import credit, token_credit
from grpo_jax.rollout.branching import TreeConfig
from grpo_jax.rollout.config import RolloutConfig
from grpo_jax.rollout.shaping import ShapingConfig, shape_rewards, trained_mask
from grpo_jax.rollout.steps import ProcessConfig


def shaped(batch: Batch, shaping: ShapingConfig) -> Batch:
    """Fills in `reward`."""
    prompt_tokens = np.array([len(tokens) for tokens in batch.prompt_tokens])[batch.group]
    reward = shape_rewards(
        shaping,
        components=batch.rewards,
        weights=batch.weights[batch.group],
        group=batch.group,
        output_tokens=batch.output_tokens,
        input_tokens=prompt_tokens + batch.length - batch.output_tokens,
        turns=np.ones_like(batch.length) if batch.turns is None else batch.turns,
        malformed=batch.malformed,
        length=batch.length,
        max_new_tokens=batch.tokens.shape[1],
    )
    return batch.replace(reward=reward)


def informative(batch: Batch, config: RolloutConfig) -> np.ndarray:
    """[B] the groups that the flat-group policy does not count as flat."""
    return batch.varies(batch.reward if config.flat_on == "reward" else batch.score)


def judged(batch: Batch, config: RolloutConfig) -> Batch:
    """Fills in `outcome`."""
    useful = informative(batch, config) | (config.flat_groups == "keep")
    needed = np.cumsum(useful) <= config.prompts_per_step
    outcome = np.where(useful, np.where(needed, ACCEPTED, SURPLUS), FLAT)
    return batch.replace(outcome=outcome.astype(object))


def credited(
    batch: Batch,
    advantage: credit.AdvantageConfig,
    shaping: ShapingConfig,
    process: ProcessConfig,
    tree: TreeConfig,
) -> Batch:
    """Fills in `advantage`, `mask` and a critic's `returns`, from the accepted groups alone."""
    if not batch.accepted.any():
        return batch
    part, rows = batch.select(batch.accepted), batch.accepted[batch.group]
    weights, truncated = part.weights[part.group], part.finish == "length"
    trained = trained_mask(shaping, part.sampled, truncated)

    def spread(values: np.ndarray) -> np.ndarray:
        whole = np.zeros((len(rows), *values.shape[1:]), np.float32)
        whole[rows] = values
        return whole

    mask = batch.mask.copy()
    mask[rows] = trained
    if advantage.estimator == "gae":
        by_step = None if part.step_rewards is None else process.weight * part.step_rewards
        part = part.replace(reward=process.outcome_weight * part.reward)
        values, returns = token_credit.from_critic(part, trained, advantage, shaping, by_step)
        return batch.replace(advantage=spread(values), returns=spread(returns), mask=mask)
    if advantage.estimator == "tree":
        credit.check_rewards(advantage, shaping, part.reward, part.rewards, weights)
        values = token_credit.from_tree(part, advantage, tree) * trained
    else:
        values, _ = credit.assign_credit(
            advantage,
            shaping,
            reward=part.reward,
            components=part.rewards,
            weights=weights,
            group=part.group,
            mask=part.sampled,
            truncated=truncated,
            old_logp=part.old_logp,
            ref_logp=part.ref_logp,
        )
    if part.step_rewards is not None:
        values = process.outcome_weight * values.reshape(len(values), -1) * trained
        values += process.weight * token_credit.from_steps(part, trained, advantage)
    return batch.replace(advantage=spread(values), mask=mask)
