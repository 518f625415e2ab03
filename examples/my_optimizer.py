"""Your own optimizer: Muon for the layers' matrices, and AdamW for the rest.

grpo-jax train --config=quickstart --workdir=runs/muon \
    --config.optimizer.name=examples/my_optimizer.py:muon

`--config.optimizer.name=muon` is Optax's as it comes. This one's updates have AdamW's size.
"""

import jax
import optax.contrib


def muon(learning_rate, *, beta=0.95, rms=0.2):
    def axes(path, weight):  # matrices are [out, in]; None means AdamW
        hidden = weight.ndim == 2 and "layers" in jax.tree_util.keystr(path)
        return optax.contrib.MuonDimensionNumbers(1, 0) if hidden else None

    return optax.contrib.muon(
        learning_rate,
        beta=beta,
        consistent_rms=rms,
        muon_weight_dimension_numbers=lambda params: jax.tree.map_with_path(axes, params),
    )
