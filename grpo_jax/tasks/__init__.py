"""Prompts, data readers, reward functions and verifiers. Host code that never imports JAX."""

from grpo_jax.tasks.answers import final_answer
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.environment import Environment, Episode, Step
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.loading import load_task
from grpo_jax.tasks.scoring import Scorer, Scores
from grpo_jax.tasks.task import Task
from grpo_jax.tasks.verifier import check_math_answer

__all__ = [
    "Environment",
    "Episode",
    "Example",
    "Scorer",
    "Scores",
    "Step",
    "Task",
    "TaskConfig",
    "check_math_answer",
    "final_answer",
    "load_task",
]
