"""Per-token estimates of the divergence from a reference policy."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from grpo_jax.objective._arrays import (
    MAX_EXPONENT,
    Scalar,
    as_float,
    check_choice,
    check_scalars,
    jitted,
    leading,
    masked_constant,
)

KL_ESTIMATORS = ("k1", "k2", "k3", "k3_value_k2_gradient")


@jitted("estimator")
def kl_estimate(
    logp: ArrayLike,
    ref_logp: ArrayLike,
    mask: ArrayLike | None = None,
    *,
    estimator: str = "k3",
    cap: Scalar | None = None,
) -> jax.Array:
    """Estimates KL(π‖π_ref) at tokens sampled from π. With x = logp − ref_logp:

    - `k1`: x. As a loss its gradient, 1, ignores the reference; it belongs in the reward.
    - `k2`: x²/2. Its gradient, x, is that of KL(π‖π_ref) in expectation.
    - `k3`: e⁻ˣ + x − 1 (DeepSeekMath, arXiv:2402.03300). Unbiased and never negative, but its
      gradient, 1 − e⁻ˣ, is that of KL(π_ref‖π) in expectation. It is constant below x = −20.
    - `k3_value_k2_gradient`: the value of `k3` with the gradient of `k2`.

    Args:
      logp: `[..., T]`; the only input differentiated.
      ref_logp: `[..., T]`.
      mask: `[..., T]`; all tokens by default. The result is 0 elsewhere.
      estimator: As above.
      cap: Clips the value to ±cap, which stops the gradient except in `k3_value_k2_gradient`.
    """
    check_choice("estimator", estimator, KL_ESTIMATORS)
    check_scalars(cap=cap)
    logp = as_float("logp", logp)
    if mask is None:
        mask = jnp.ones(logp.shape, bool)
    else:
        logp, mask = leading("logp", logp, mask)
    x = logp - masked_constant("ref_logp", ref_logp, mask)
    if estimator == "k1":
        value = x
    elif estimator == "k2":
        value = jnp.square(x) / 2
    else:
        bounded = jnp.maximum(x, -MAX_EXPONENT)
        value = jnp.expm1(-bounded) + bounded
    if cap is not None:
        value = jnp.clip(value, -cap, cap)
    if estimator == "k3_value_k2_gradient":
        constant = jax.lax.stop_gradient
        value = constant(value) + constant(x) * (x - constant(x))
    return value
