"""What `config.json` says about a run, and which changes a resumed run may make to it."""

import importlib.metadata
import math
import os
import platform
import sys
from collections.abc import Container
from pathlib import Path
from typing import Any

import jax

import grpo_jax
from grpo_jax import hosts
from grpo_jax.config import defaults, fields, to_dict
from grpo_jax.errors import UsageError
from grpo_jax.models.model import Model
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory, first_format
from grpo_jax.rollout.collect import Collector
from grpo_jax.settings import OPERATIONAL, flatten
from grpo_jax.training.config import RunConfig
from grpo_jax.training.throughput import peak_flops
from grpo_jax.user_code import without_hashes

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers")
_FREE = (*OPERATIONAL, "steps", "episode.timeout")
# These may move, as long as the fingerprint shows the same content.
_LOCATIONS = {
    "model": ("model.name",),
    "data": ("task.train_file", "task.validation_file", "task.eval_file", "task.source_dir"),
}


def describe(config: RunConfig, model: Model, collector: Collector) -> dict[str, Any]:
    """The document of a run that starts now, as it reads back from JSON."""
    task = collector.task
    versions = {"grpo_jax": grpo_jax.__version__, "python": platform.python_version()}
    document = {
        "config": to_dict(config),
        "first_format": files.FORMAT_VERSION,
        "schedule_steps": config.steps,
        "compute_dtype": model.network.dtype,
        "fingerprints": {"data": task.fingerprint, "model": model.source.fingerprint()},
        "grouping": "the rollouts of one drawn prompt; a prompt drawn twice makes two groups",
        "reference": _reference(config),
        "chat_template": model.source.tokenizer.chat_template,
        "vocabulary": model.source.vocabulary,
        "directory": os.getcwd(),  # where the config's relative paths start
        "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": {
            "kind": jax.devices()[0].device_kind,
            "count": model.mesh.size,
            "hosts": jax.process_count(),
            "mesh": dict(model.mesh.shape),
            "peak_flops": peak_flops(config, model.mesh),
        },
        "code": {
            "rewards": task.scorer.versions,
            "eval_rewards": task.eval_scorer.versions,
            **method_versions(config),
            "process": (scorer := collector.step_scorer) and scorer.version,
            "environments": {name: stage.version for name, stage in task.stages.items()},
        },
        "checkpoints": None,  # where they are, if not in the run directory
        "changes": [],
    }
    return files.as_json(document)


def method_versions(config: RunConfig) -> dict[str, str | None]:
    """Fingerprints of the user's own estimator, surrogate, loss function and optimizer."""
    functions = [*config.advantage.functions, *config.loss.functions, *config.optimizer.functions]
    own = {function.key: function.version for function in functions if not function.built_in}
    return {"loss": own.pop("loss.function", None), **own}


def edited_functions(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The parts of the method whose fingerprints differ between two runs' `code`."""
    return [
        key
        for key, now in new.items()
        if isinstance(now, str) and old.get(key, now) != now and key != "process"
    ]


def check_hosts_agree(document: dict[str, Any]) -> None:
    """Hosts that differed would wait for each other for ever, or train on different things."""
    parts = ("config", "fingerprints", "compute_dtype", "code")
    first, *others = hosts.from_all(lambda: flatten({part: document[part] for part in parts}))
    for index, other in enumerate(others, 1):
        if differing := [key for key in first if first[key] != other[key]]:
            raise UsageError(f"host {index} differs from host 0 in {', '.join(differing)}")


def stored_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config by dotted key. A setting that is newer than the run has its default."""
    return files.as_json(defaults()) | flatten(config)


def stored_values(document: dict[str, Any]) -> dict[str, Any]:
    """A run's settings by dotted key, with its files and modules found from any directory."""
    directory = document["directory"]
    if directory not in sys.path:
        sys.path.append(directory)
    return _located(flatten(document["config"]), directory)


def _located(values: dict[str, Any], directory: str, section: str = "") -> dict[str, Any]:
    def path(text: str) -> str:
        return str(Path(directory, text)) if text and Path(directory, text).exists() else text

    def locate(key: str, value: Any) -> Any:
        if key.endswith(("_file", "source_dir", "model.name")):
            return path(value)
        if key in fields() and fields()[key].metadata["code"]:
            names = (name.strip().rpartition(":") for name in value.split(","))
            return ",".join(
                f"model:{path(name)}"
                if file == "model"
                else (path(file) if file.endswith(".py") else file) + colon + name
                for file, colon, name in names
            )
        return (
            [_located(entry, directory, "task.") for entry in value] if key == "task.mix" else value
        )

    return {key: locate(section + key, value) for key, value in values.items()}


def check_settings(
    run: RunDirectory, old: dict[str, Any], new: dict[str, Any], moved: Container[str] = _LOCATIONS
) -> None:
    """Refuses a config that differs in what is trained. The kinds in `moved` may be elsewhere."""
    before, after = stored_settings(old), flatten(new)
    free = _FREE + tuple(key for kind, keys in _LOCATIONS.items() if kind in moved for key in keys)
    if before["eval.every"] and after["eval.every"]:
        free += ("eval.every",)
    if (after["max_rollouts"] or math.inf) >= (before["max_rollouts"] or math.inf):
        free += ("max_rollouts",)
    # An option that only one of them has was added to its function, or taken from it.
    changed = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if without_hashes(before.get(key, value)) != without_hashes(value)
        and not key.startswith(free)
    ]
    if changed:
        _refuse(run, "; ".join(changed))


def check_resumable(run: RunDirectory, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuses any change to what is being trained, naming the key."""
    same = [kind for kind in _LOCATIONS if old["fingerprints"][kind] == new["fingerprints"][kind]]
    before, rewards = old["config"], new["config"]["task"]["rewards"]
    if first_format(old) == 1 and list(old["code"]["rewards"]) == list(new["code"]["rewards"]):
        # That format did not store the rewards given from Python, only their names.
        before = before | {"task": before["task"] | {"rewards": rewards}}
    check_settings(run, before, new["config"], same)
    for kind in _LOCATIONS.keys() - same:
        keys = [key for key in _LOCATIONS[kind] if flatten(new["config"])[key]] or ["task"]
        _refuse(run, f"the content of its {kind} ({', '.join(keys)}) has changed")
    if list(old["code"]["rewards"]) != list(new["code"]["rewards"]):
        _refuse(run, f"its rewards (task.rewards) were {', '.join(old['code']['rewards'])}")


def _refuse(run: RunDirectory, difference: str) -> None:
    raise UsageError(f"{run.path} holds another run: {difference}. Use a new workdir")


def resumed(old: dict[str, Any], new: dict[str, Any], step: int) -> dict[str, Any]:
    """The document of a run that goes on after `step`, with what that changed listed."""
    changes = [
        {"after_step": step, "what": key, "from": old[key], "to": new[key]}
        for key in ("code", "versions", "devices")
        if old[key] != new[key]
    ]
    kept = {key: old[key] for key in ("schedule_steps", "compute_dtype", "checkpoints")}
    return new | kept | {"first_format": first_format(old), "changes": old["changes"] + changes}


def _reference(config: RunConfig) -> str | None:
    if not config.uses_reference:
        return None
    every, warmed = config.reference.refresh_every, config.warm_start.steps
    start = "the policy after its warm start" if warmed else "the initial model"
    return f"{start}, then the policy after every {every} steps" if every else start
