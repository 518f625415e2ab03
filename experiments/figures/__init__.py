"""The papers' figures. Each script has a `run(session)`, and a config in `configs/figures/`."""

NAMES = (
    "theory",
    "maxrl_classification",
    "maxrl_maze",
    "dr_grpo",
    "dapo",
    "gspo",
    "deepseekmath",
    "ppo",
    "gsm8k",
)
