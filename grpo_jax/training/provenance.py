"""What `config.json` says about a run, and which changes a resumed run may make to it."""

import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Container
from typing import Any

import jax

import grpo_jax
from grpo_jax import hosts
from grpo_jax.config import fields, to_dict
from grpo_jax.errors import UsageError
from grpo_jax.records import files
from grpo_jax.records.run import RunDirectory
from grpo_jax.settings import OPERATIONAL, flatten
from grpo_jax.training.setup import Setup
from grpo_jax.training.throughput import peak_flops
from grpo_jax.user_code import source_fingerprint

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "transformers")
_FREE = (*OPERATIONAL, "steps", "episode.timeout")
# These may move, as long as the fingerprint shows the same content.
_LOCATIONS = {
    "model": ("model.name",),
    "data": ("task.train_file", "task.validation_file", "task.eval_file", "task.source_dir"),
}


def describe(setup: Setup) -> dict[str, Any]:
    """The document of a run that starts now, as it reads back from JSON."""
    task, function = setup.task, setup.learner.function
    versions = {"grpo_jax": grpo_jax.__version__, "python": platform.python_version()}
    document = {
        "config": to_dict(setup.config),
        "schedule_steps": setup.config.steps,
        "compute_dtype": setup.dtype,
        "fingerprints": {"data": task.fingerprint, "model": setup.source.fingerprint()},
        "grouping": "the rollouts of one drawn prompt; a prompt drawn twice makes two groups",
        "reference": _reference(setup),
        "chat_template": setup.source.tokenizer.chat_template,
        "vocabulary": None if setup.source.folder else task.vocabulary,
        "directory": os.getcwd(),  # where the config's relative paths start
        "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": {
            "kind": jax.devices()[0].device_kind,
            "count": setup.mesh.size,
            "hosts": jax.process_count(),
            "mesh": dict(setup.mesh.shape),
            "peak_flops": peak_flops(setup.config, setup.mesh),
        },
        "code": {
            "rewards": task.scorer.versions,
            "eval_rewards": task.eval_scorer.versions,
            "loss": function and source_fingerprint(function),
            "process": (scorer := setup.collector.step_scorer) and scorer.version,
            "environments": {name: stage.version for name, stage in task.stages.items()},
        },
        "checkpoints": None,  # where they are, if not in the run directory
        "changes": [],
    }
    return json.loads(files.to_json(document))


def check_hosts_agree(document: dict[str, Any]) -> None:
    """Hosts that differed would wait for each other for ever, or train on different things."""
    parts = ("config", "fingerprints", "compute_dtype", "code")
    first, *others = hosts.from_all(lambda: flatten({part: document[part] for part in parts}))
    for index, other in enumerate(others, 1):
        if differing := [key for key in first if first[key] != other[key]]:
            raise UsageError(f"host {index} differs from host 0 in {', '.join(differing)}")


def stored_settings(config: dict[str, Any]) -> dict[str, Any]:
    """A stored config by dotted key. A setting that is newer than the run has its default."""
    defaults = {key: field.default for key, field in fields().items()}
    return json.loads(files.to_json(defaults)) | flatten(config)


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
    changed = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in after.items()
        if before[key] != value and not key.startswith(free)
    ]
    if changed:
        _refuse(run, "; ".join(changed))


def check_resumable(run: RunDirectory, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuses any change to what is being trained, naming the key."""
    same = [kind for kind in _LOCATIONS if old["fingerprints"][kind] == new["fingerprints"][kind]]
    check_settings(run, old["config"], new["config"], same)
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
    return new | kept | {"changes": old["changes"] + changes}


def _reference(setup: Setup) -> str | None:
    if not setup.config.uses_reference:
        return None
    every, warmed = setup.config.reference.refresh_every, setup.config.warm_start.steps
    start = "the policy after its warm start" if warmed else "the initial model"
    return f"{start}, then the policy after every {every} steps" if every else start
