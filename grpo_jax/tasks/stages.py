"""From `task.environment` and `task.tools` to the stage on which episodes are played."""

import copy
import inspect
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.tasks import calculator, maze, tools
from grpo_jax.tasks.config import TaskConfig, split_list
from grpo_jax.tasks.environment import Environment, Stage
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.user_rewards import column_keywords
from grpo_jax.user_code import Keywords, source_fingerprint
from grpo_jax.user_code import find as load_function


def load_stage(config: TaskConfig, example: Example) -> Stage | None:
    """Loads the user's code, and checks that it can play examples like this one."""
    if config.tools:
        built_in = {"calculator": calculator.calculator}
        return tools.stage([_named("tools", spec, built_in) for spec in split_list(config.tools)])
    if not config.environment:
        return None
    make = _named("environment", config.environment, {"maze": maze.Walk})
    if make is maze.Walk:
        maze.Walk(example)
        return Stage(lambda e, seed: maze.Walk(e), source_fingerprint(make), instant=True)

    keywords, available = Keywords(make), _arguments(example, 0)
    if missing := keywords.missing(available):
        raise UsageError(
            f"task.environment={config.environment} needs the argument {missing!r}, which is no "
            f"column of {example.where}. It can take: {', '.join(available)}."
        )
    if inspect.isclass(make) and not callable(getattr(make, "step", None)):
        raise UsageError(f"task.environment={config.environment} has no method step(action).")

    def start(example: Example, seed: int) -> Environment:
        return make(**keywords.taken(copy.deepcopy(_arguments(example, seed))))

    return Stage(start, source_fingerprint(make))


def _arguments(example: Example, seed: int) -> dict[str, Any]:
    columns = {key: example.columns[name] for key, name in column_keywords(example.columns).items()}
    return {"seed": seed} | columns | {"prompt": example.prompt}


def _named(setting: str, spec: str, built_in: dict[str, Any]) -> Any:
    if spec in built_in:
        return built_in[spec]
    if ":" not in spec:
        raise UsageError(
            f"task.{setting}: {spec!r} is neither built in ({', '.join(built_in)}) "
            "nor file.py:name."
        )
    try:
        return load_function(spec)
    except UsageError as error:
        raise UsageError(f"task.{setting}: {error}") from error
