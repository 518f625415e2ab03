"""Does MaxRL keep more of pass@k than GRPO and RLOO? (arXiv:2602.02710, Figs. 3 and 5)"""

from configs.figures.maze import maze_config
from experiments.figures.harness.claims import Claim
from experiments.figures.harness.measures import after
from experiments.figures.harness.search import Protocol
from experiments.figures.harness.study import Study

GROUP_SIZES = (4, 16)
# As in the paper's code, only the advantage differs: every loss is a mean over tokens.
METHODS: dict[str, dict[str, object]] = {
    "MaxRL": {"advantage.normalization": "mean"},
    "GRPO": {"advantage.normalization": "std", "advantage.ddof": 1},
    "RLOO": {"advantage.normalization": "none", "advantage.baseline": "leave_one_out"},
}


def variant(method: str, group_size: int) -> str:
    return f"{method} {group_size}"


STUDY = Study(
    maze_config(
        {
            "warm_start.steps": 50,
            "steps": 120,
            "eval.every": 120,
            "eval.samples": 32,
            "eval.metric": "pass@8",
        }
    ),
    variants={
        variant(method, size): settings | {"rollout.group_size": size}
        for method, settings in METHODS.items()
        for size in GROUP_SIZES
    },
    protocol=Protocol(rates=(3e-5, 1e-4, 3e-4)),
    claims=[
        Claim(
            f"MaxRL ends at a higher pass@8 than {other}, with groups of {size}",
            after(variant("MaxRL", size), "pass@8"),
            after(variant(other, size), "pass@8"),
        )
        for size in GROUP_SIZES
        for other in ("GRPO", "RLOO")
    ],
)
