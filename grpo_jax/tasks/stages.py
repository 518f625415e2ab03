"""From `task.environment` and `task.tools` to the stage on which episodes are played."""

import copy
import functools
import inspect
from typing import Any

from grpo_jax import functions
from grpo_jax.errors import UsageError
from grpo_jax.tasks import calculator, columns, maze, search, tools, trl_environment
from grpo_jax.tasks.coding import running
from grpo_jax.tasks.config import TaskConfig, split_list
from grpo_jax.tasks.environment import Environment, Stage
from grpo_jax.tasks.example import Example

_INPUTS = ("seed", "prompt")
_ENVIRONMENTS = {"maze": maze.Walk, "search": search.Walk}
_TOOLS = {"calculator": calculator.calculator, "python": running.python}


def load_environment(config: TaskConfig) -> functions.Function:
    name, options = config.environment, config.options
    return functions.load(
        "task.environment", name, _ENVIRONMENTS, _INPUTS, options=options, columns=True
    )


def load_pool(config: TaskConfig) -> trl_environment.Pool | None:
    """The instances of the task's environment, if that is written for TRL."""
    return trl_environment.pool_of(load_environment(config)) if config.environment else None


def load_stage(
    config: TaskConfig, example: Example, pool: trl_environment.Pool | None
) -> Stage | None:
    """Loads the code, and checks that it can play examples like this one."""
    names = split_list(config.tools)  # a tool's parameters are the model's to fill
    given = [functions.load("task.tools", name, _TOOLS, (), columns=True).code for name in names]
    if running.python in given:
        running.require_sandbox()
    if not config.environment:
        return tools.stage(given) if given else None
    if pool:
        return trl_environment.stage(pool, given)
    make = load_environment(config)
    if given:
        raise UsageError(
            "task.environment and task.tools cannot both be set, unless the environment is "
            "written for TRL."
        )
    columns.check_inputs(make, _INPUTS, example)
    if inspect.isclass(make.code) and not callable(getattr(make.code, "step", None)):
        raise make.fault("has no method step(action), nor reset(**row) as for TRL.")

    def start(example: Example, seed: int) -> Environment:
        keywords = columns.keywords(*example.columns)
        row = {key: example.columns[name] for key, name in keywords.items()}
        values = {"seed": seed} | row | {"prompt": example.prompt}
        return columns.call(
            make, {key: functools.partial(copy.deepcopy, value) for key, value in values.items()}
        )

    if make.code not in _ENVIRONMENTS.values():
        return Stage(start, make.version)
    try:
        first: Any = start(example, 0)
    except UsageError as error:
        raise UsageError(f"{example.where}: {error}") from None
    return Stage(start, make.version, instant=True, words=first.words, answers_only=True)
