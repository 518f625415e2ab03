"""Does MaxRL approach cross-entropy as the group grows? (arXiv:2602.02710, Figs. 2, 8 and 9)"""

import dataclasses

from experiments.figures.harness.claims import Claim, Measure
from experiments.figures.harness.search import Protocol


@dataclasses.dataclass(frozen=True)
class Problem:
    classes: int = 100
    dimensions: int = 32
    noise: float = 0.2
    batch_size: int = 64
    steps: int = 500
    momentum: float = 0.9
    held_out: int = 4096


@dataclasses.dataclass(frozen=True)
class Method:
    group_size: int | None  # None is cross-entropy, which samples nothing
    normalization: str = "mean"


PROBLEM = Problem()
SMOKE = Problem(classes=4, steps=10, held_out=64)
EXACT = "cross-entropy"
METHODS = {
    EXACT: Method(None),
    "MaxRL 4": Method(4),
    "MaxRL 32": Method(32),
    "MaxRL 256": Method(256),
    "GRPO 256": Method(256, "std"),
    "REINFORCE 256": Method(256, "none"),
}
PROTOCOL = Protocol(rates=(1.0, 3.0, 10.0, 30.0, 100.0))
PROBED = (EXACT, "MaxRL 256", "GRPO 256", "REINFORCE 256")
BINS = 5  # of the pass rate, for gradient norms


def _gap(method: str) -> Measure:
    return lambda seed: abs(seed[EXACT]["pass@1"][-1] - seed[method]["pass@1"][-1])


def _norm(method: str, index: int) -> Measure:
    return lambda norms: norms[method][index]


LEARNING_CLAIMS = [
    Claim(
        f"The pass@1 gap to cross-entropy is wider with groups of {small} than of {large}",
        _gap(f"MaxRL {small}"),
        _gap(f"MaxRL {large}"),
    )
    for small, large in ((4, 32), (32, 256))
]
GRADIENT_CLAIMS = [
    Claim(
        "MaxRL's gradient is larger at pass rates below 0.2 than at 0.4 to 0.6",
        _norm("MaxRL 256", 0),
        _norm("MaxRL 256", 2),
    ),
    Claim(
        "GRPO's is larger at 0.4 to 0.6 than below 0.2", _norm("GRPO 256", 2), _norm("GRPO 256", 0)
    ),
    Claim(
        "GRPO's is larger at 0.4 to 0.6 than above 0.8", _norm("GRPO 256", 2), _norm("GRPO 256", 4)
    ),
]
