"""Your own surrogate: a quadratic penalty in place of the clip.

grpo-jax train --config=quickstart --workdir=runs/quadratic --config.update.minibatches=4 \
    --config.loss.surrogate=examples/my_surrogate.py:quadratic

The KL term, the entropy bonus and the aggregation still apply.
"""


def quadratic(ratio, advantages, *, reach=0.2):
    """A loss for each token, which is least where the ratio is 1 ± `reach`."""
    return -advantages * ratio + abs(advantages) * (ratio - 1) ** 2 / (2 * reach)
