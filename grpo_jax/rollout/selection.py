"""From a step's raw scores to its rewards, and the settings that shape them.

Arrays are NumPy, with a row for each of R rollouts, as in `credit.py`.
"""

import dataclasses

import jax
import numpy as np

from grpo_jax import objective
from grpo_jax.objective.settings import Settings
from grpo_jax.rollout.grid import Grid, on_host
from grpo_jax.settings import setting

_LENGTH_WEIGHTS = ("length_output", "length_input", "length_turns")
PENALTIES = (*_LENGTH_WEIGHTS, "overlong_factor", "malformed", "kl_coef")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShapingConfig(Settings):
    """Changes to the weighted sum of reward components, applied in this order."""

    reward_min: float | None = setting(None, "Floor on the summed reward, before penalties.")
    reward_max: float | None = setting(None, "Cap on the summed reward, before penalties.")
    length_output: float = setting(
        0.0, "Length penalty weight of output tokens.", least=0, zero_is_off=True
    )
    length_input: float = setting(
        0.0, "Length penalty weight of input tokens.", least=0, zero_is_off=True
    )
    length_turns: float = setting(0.0, "Length penalty weight of turns.", least=0, zero_is_off=True)
    overlong_factor: float = setting(
        0.0, "Penalty for reaching the length limit.", least=0, zero_is_off=True
    )
    overlong_buffer: float = setting(
        0.2, "Share of the length limit over which that penalty ramps up.", above=0, most=1
    )
    malformed: float = setting(
        0.0, "Penalty for each malformed turn of an episode.", least=0, zero_is_off=True
    )
    kl_coef: float = setting(
        0.0, "Weight of the KL to the reference, in the reward.", least=0, zero_is_off=True
    )
    kl_estimator: str = setting("k1", "How that KL is estimated.", choices=("k1", "k2", "k3"))
    mask_truncated: bool = setting(
        False, "Whether rollouts cut off at the length limit are left out of the loss."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_order("reward_min", "reward_max")
        if not self.is_on("overlong_factor"):
            self._refuse_ignored("overlong_buffer", "while overlong_factor is 0")
        if not self.is_on("kl_coef"):
            self._refuse_ignored("kl_estimator", "while kl_coef is 0")


def shape_rewards(
    shaping: ShapingConfig,
    *,
    components: np.ndarray,
    weights: np.ndarray,
    group: np.ndarray,
    output_tokens: np.ndarray,
    input_tokens: np.ndarray,
    turns: np.ndarray,
    max_new_tokens: int,
    malformed: np.ndarray | None = None,
    length: np.ndarray | None = None,
) -> np.ndarray:
    """Returns float32 rewards `[R]`, NaN where no component is scored.

    A group's result does not depend on the other groups. KL in the reward is left to
    `assign_credit`, since it needs log-probabilities.

    Args:
      shaping: What to apply.
      components: `[R, K]` raw scores; NaN means unscored.
      weights: `[K]` or `[R, K]`.
      group: `[R]`.
      output_tokens: `[R]`, like `input_tokens`, `turns` and `malformed`.
      max_new_tokens: The limit at which the overlong penalty is complete.
      length: `[R]` the tokens that count towards that limit, if more than `output_tokens`.
    """
    grid = Grid(group)
    counts = {"output_tokens": output_tokens, "input_tokens": input_tokens, "turns": turns}
    counts["length"] = output_tokens if length is None else length
    if shaping.is_on("malformed"):
        counts["malformed"] = np.zeros_like(turns) if malformed is None else malformed
    with on_host():
        rewards = _shape(
            shaping,
            *grid.spread_components(components, weights),
            {name: grid.spread(name, values) for name, values in counts.items()},
            float(max_new_tokens),
        )
    return grid.gather(rewards)


def trained_mask(shaping: ShapingConfig, mask: np.ndarray, truncated: np.ndarray) -> np.ndarray:
    return mask & ~np.asarray(truncated, bool)[:, None] if shaping.mask_truncated else mask


@jax.jit
def _shape(
    shaping: ShapingConfig,
    components: jax.Array,
    weights: jax.Array,
    counts: dict[str, jax.Array],
    limit: jax.Array,
) -> jax.Array:
    rewards = objective.combine_rewards(components, weights)
    rewards = objective.clip_rewards(rewards, shaping.reward_min, shaping.reward_max)
    malformed, length = counts.pop("malformed", None), counts.pop("length")
    if any(map(shaping.is_on, _LENGTH_WEIGHTS)):
        rewards += objective.length_penalty(
            rewards,
            **counts,
            output_weight=shaping.length_output,
            input_weight=shaping.length_input,
            turn_weight=shaping.length_turns,
        )
    if shaping.is_on("overlong_factor"):
        buffer = shaping.overlong_buffer * limit
        rewards += objective.overlong_penalty(length, limit, buffer, factor=shaping.overlong_factor)
    return rewards if malformed is None else rewards - shaping.malformed * malformed
