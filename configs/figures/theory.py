"""The inputs of the exact figures."""

GROUP = (1.0, 0.0, 0.5, 0.0, 1.0, 0.25)
KINDS = {
    "Mixed": (1.0, 0.0, 0.0, 1.0),
    "All accepted: nothing to learn": (1.0, 1.0, 1.0, 1.0),
    "All rejected: nothing to learn": (0.0, 0.0, 0.0, 0.0),
}
NEAR_UNIFORM = (1.0, 1.0, 1.0, 0.99)
MIN_STD = 0.1
CLIP = 0.2
DIVISORS = {"std (GRPO)": "std", "none (Dr. GRPO)": "none", "mean (MaxRL)": "mean"}
GROUP_SIZES = (4, 8, 16)
SIMULATED_GROUPS = 2000
ORDERS = (2, 8, 32, 128)
