"""W4: W2 as a sweep of 3 normalisations × 3 seeds × 50 steps."""

from ml_collections import ConfigDict
from workloads import WORKLOADS

from configs import workload_config


def get_config() -> ConfigDict:
    return workload_config("W4")


def get_sweep() -> list[dict[str, object]]:
    return [
        {"advantage.normalization": divisor, "seed": seed}
        for divisor, seed in WORKLOADS["W4"].sweep
    ]
