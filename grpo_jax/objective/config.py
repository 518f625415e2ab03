"""The settings of the policy loss."""

import dataclasses

from grpo_jax.objective.kl import KL_ESTIMATORS
from grpo_jax.objective.ratios import RATIO_LEVELS, SAMPLER_CORRECTIONS
from grpo_jax.objective.settings import Settings
from grpo_jax.objective.surrogates import SURROGATES
from grpo_jax.settings import setting

AGGREGATIONS = ("token_mean", "sequence_mean", "constant")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig(Settings):
    """Chooses y = w·surrogate + kl_coef·KL − entropy_coef·entropy, and how it is averaged.

    w is the sampler correction. A surrogate reads only its own settings, so the others can stay
    fixed while `surrogate` is swept. None turns a bound off.

    This is a pytree: pass it to a jitted function as an ordinary argument. Changing a number
    does not retrace, unless that turns a term on or off.
    """

    surrogate: str = setting("clip", "The per-token policy loss.", choices=SURROGATES)
    ratio_level: str = setting(
        "token", "Whether the ratio is a token's own or its rollout's mean.", choices=RATIO_LEVELS
    )
    clip_low: float | None = setting(
        0.2, "How far the ratio (clip) or log-ratio (gmpo) may fall.", least=0
    )
    clip_high: float | None = setting(
        0.2, "How far the ratio (clip) or log-ratio (gmpo) may rise.", least=0
    )
    dual_clip: float | None = setting(
        None, "Cap on the ratio where the advantage is negative (clip).", above=1
    )
    weight_min: float | None = setting(None, "Floor on the detached ratio (cispo).", least=0)
    weight_max: float | None = setting(
        5.0, "Cap on the detached ratio (cispo, dppo_detached).", above=0
    )
    tau_pos: float = setting(1.0, "Gate temperature for positive advantages (sapo).", above=0)
    tau_neg: float = setting(1.05, "Gate temperature for negative advantages (sapo).", above=0)
    shift_low: float | None = setting(
        0.2, "How far a token's probability may fall (dppo, dppo_detached).", least=0
    )
    shift_high: float | None = setting(
        0.2, "How far a token's probability may rise (dppo, dppo_detached).", least=0
    )
    drift_coef: float = setting(
        0.0,
        "Weight of the squared log-ratio, added to any surrogate.",
        least=0,
        zero_is_off=True,
    )
    drop_zero_advantage: bool = setting(
        False, "Whether tokens with advantage 0 leave the mask, and so the token count."
    )
    aggregation: str = setting(
        "token_mean", "How per-token losses become one number.", choices=AGGREGATIONS
    )
    length_constant: float | None = setting(
        None, "The length by which the constant aggregation divides.", above=0
    )
    kl_coef: float = setting(
        0.0, "Weight of the KL to the reference policy.", least=0, zero_is_off=True
    )
    kl_estimator: str = setting("k3", "How the KL term is estimated.", choices=KL_ESTIMATORS)
    kl_cap: float | None = setting(None, "Bound on the size of a token's KL term.", above=0)
    kl_times_ratio: bool = setting(
        False, "Whether the KL term is multiplied by the ratio, which corrects k3's gradient."
    )
    entropy_coef: float = setting(0.0, "Weight of the entropy bonus.", zero_is_off=True)
    sampler_correction: str = setting(
        "none",
        "How to reweight for the gap between the sampler's and the trainer's probabilities.",
        choices=SAMPLER_CORRECTIONS,
    )
    sampler_min: float | None = setting(None, "Lower bound on the sampler weight.", least=0)
    sampler_max: float | None = setting(2.0, "Upper bound on the sampler weight.", above=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_order("weight_min", "weight_max")
        self._check_order("sampler_min", "sampler_max")

    @property
    def uses_reference(self) -> bool:
        """Whether the loss needs `ref_logp`."""
        return self.is_on("kl_coef")

    @property
    def uses_entropy(self) -> bool:
        """Whether the loss needs `entropy`."""
        return self.is_on("entropy_coef")

    @property
    def vanishes_at_zero_advantage(self) -> bool:
        """Whether a rollout whose advantages are all 0 adds nothing to the loss or gradient."""
        regularised = self.uses_reference or self.uses_entropy or self.is_on("drift_coef")
        return self.drop_zero_advantage or not regularised


DEFAULT = LossConfig()


def check_config(config: object) -> None:
    if not isinstance(config, LossConfig):
        raise ValueError(f"config: expected a LossConfig, got {type(config).__name__}")
