"""A new loss from the library's parts: a quadratic penalty in place of the clip.

    grpo-jax train --config=quickstart --workdir=runs/custom --config.update.minibatches=4 \
        --config.loss.function=examples/custom_loss.py:quadratic_loss

The function has the signature of `token_losses` and returns per-token losses. The trainer
weights and sums them, so every aggregation, microbatch size and mesh works unchanged.
"""

from grpo_jax import objective


def quadratic_loss(logp, old_logp, advantages, mask, config, *, ref_logp=None, **unused):
    """Returns −Aρ + |A|·(ρ − 1)²/2ε, which is least at ρ = 1 ± ε and pulls overshoots back."""
    ratio = objective.importance_ratio(logp, old_logp, mask, level=config.ratio_level)
    gain = objective.token_advantages(advantages, mask)
    losses = -gain * ratio + abs(gain) * (ratio - 1) ** 2 / (2 * config.clip_high)
    if config.uses_reference:
        losses += config.kl_coef * objective.kl_estimate(logp, ref_logp, mask)
    return losses
