"""How far should the ratio be free to move when a batch is reused?"""

from ml_collections import ConfigDict

from grpo_jax import presets


def get_config() -> ConfigDict:
    config = presets.quickstart()
    # With one update per batch the ratio is always 1, and nothing is clipped.
    config.update.minibatches = 2
    config.update.epochs = 4
    return config


def get_sweep() -> list[dict[str, object]]:
    return [
        {"loss.clip_low": low, "loss.clip_high": high, "seed": seed}
        for low, high in ((0.2, 0.2), (0.05, 0.05), (0.2, 0.28), (None, None))
        for seed in range(5)
    ]
