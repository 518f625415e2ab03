"""The papers' figures. Each script holds its claims and protocol, and has a `run(session)`."""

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
