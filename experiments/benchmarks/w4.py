"""W4: W2 as a sweep of 3 normalisations × 3 seeds × 50 steps."""

from as_config import workload_config
from ml_collections import ConfigDict
from workloads import WORKLOADS


def get_config() -> ConfigDict:
    return workload_config("W4")


def get_sweep() -> list[dict[str, object]]:
    return [
        {"advantage.normalization": divisor, "seed": seed}
        for divisor, seed in WORKLOADS["W4"].sweep
    ]
