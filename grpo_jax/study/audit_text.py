"""The recorded groups as `grpo-jax audit` prints them: as JSON, or for reading."""

import hashlib
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from grpo_jax import terminal
from grpo_jax.records.batch import Batch

_SAMPLING = ("temperature", "top_p", "max_new_tokens", "stop_strings", "ignore_stop")


def group_records(document: dict[str, Any], step: int, batch: Batch) -> Iterator[dict[str, Any]]:
    """Yields a step's groups, each with the settings of `config.json` that it was made under."""
    config, template = document["config"], document.get("chat_template")
    fingerprint = template and hashlib.sha256(str(template).encode()).hexdigest()[:16]
    rollout = config.get("rollout", {})
    shared = {
        "template": config.get("prompt", {}) | {"chat_template": fingerprint},
        "sampling": {name: rollout.get(name) for name in _SAMPLING},
        "reward_versions": _code_at(document, step).get("rewards"),
    }
    for group, outcome in enumerate(batch.outcome):
        rows = np.flatnonzero(batch.group == group).tolist()
        yield {
            "step": step,
            "group": group,
            "prompt_id": batch.prompt_id[group],
            "task": batch.task[group],
            "slice": batch.slice[group],
            "prompt": batch.prompt[group],
            "prompt_tokens": batch.prompt_tokens[group].tolist(),
            "accepted": bool(batch.accepted[group]),
            "outcome": outcome,
            "weights": _by_component(batch, batch.weights[group]),
            **shared,
            "rollouts": [_rollout(batch, row) for row in rows],
        }


def describe_run(document: dict[str, Any], summary: dict[str, Any]) -> str:
    """What a reader must know to interpret the groups."""

    def section(name: str, start: str | tuple[str, ...] = "") -> str:
        values = document["config"].get(name, {}).items()
        return "  ".join(f"{name}.{k}={v}" for k, v in values if k.startswith(start))

    versions = document.get("code", {}).get("rewards", {})
    selected = summary.get("selected_step") if summary.get("eval") else None
    facts = {
        "group": document.get("grouping"),
        "sampling": section("rollout", ("group_size", "temperature", "top_p", "flat_groups")),
        "rewards": "  ".join(f"{name} ({version})" for name, version in versions.items()),
        "advantage": section("advantage", ("estimator", "normalization", "baseline")),
        "clipping": section("loss", "clip"),
        "KL": f"{section('loss', 'kl_')}  {section('shaping', 'kl_coef')}",
        "reference": document.get("reference") or "none",
        "evaluated": "nothing" if selected is None else f"the checkpoint of step {selected}",
    }
    return "\n".join(_labelled(f"{name:<11}", str(fact)) for name, fact in facts.items())


def describe_group(record: dict[str, Any]) -> str:
    """Model output is indented behind a bar, so that it cannot pass for a line of the audit."""
    names = "".join(f"  {key} {record[key]}" for key in ("task", "slice") if record[key])
    title = "step {step}  group {group}  {outcome}  prompt {prompt_id}".format(**record) + names
    lines = [_one_line(title), _labelled("  | ", record["prompt"], "  | ")]
    for number, rollout in enumerate(record["rollouts"]):
        raw = ", ".join(f"{name} {_figure(value)}" for name, value in rollout["rewards"].items())
        advantage = rollout["advantage"]
        if isinstance(advantage, list):
            advantage = f"{min(advantage):+.3f} to {max(advantage):+.3f}"
        else:
            advantage = f"{advantage:+.3f}"
        masked = "" if any(rollout["mask"]) else "  masked"
        lines.append(
            _one_line(
                f"  {number}: reward {_figure(rollout['reward'])} ({raw})  advantage {advantage}  "
                f"{len(rollout['tokens'])} tokens  {rollout['finish']}{masked}"
            )
        )
        lines.append(_labelled("     | ", rollout["text"], "     | "))
    return "\n".join(lines)


def _rollout(batch: Batch, row: int) -> dict[str, Any]:
    real = row, slice(batch.length[row])
    record = {
        "text": batch.text[row],
        "answer": batch.answer[row],
        "tokens": batch.tokens[real].tolist(),
        "mask": batch.mask[real].astype(int).tolist(),
        "old_logp": batch.old_logp[real].tolist(),
        "entropy": float(batch.entropy[row]),
        "rewards": _by_component(batch, batch.rewards[row]),
        "reward": float(batch.reward[row]),
        "advantage": batch.advantage[real if batch.advantage.ndim == 2 else row].tolist(),
        "finish": batch.finish[row],
        "round": int(batch.round[row]),
    }
    if batch.extra[row] is not None:
        record["extra"] = json.loads(batch.extra[row])
    if batch.rescored is not None:
        record["rescored"] = _by_component(batch, batch.rescored[row])
    for name in ("ref_logp", "observed", "level", "step_rewards", "values", "returns"):
        if (values := getattr(batch, name)) is not None:
            record[name] = (values[real] + 0).tolist()
    for name in ("turns", "malformed"):
        if (values := getattr(batch, name)) is not None:
            record[name] = int(values[row])
    return record


def _by_component(batch: Batch, values: np.ndarray) -> dict[str, float]:
    return dict(zip(batch.components, values.tolist(), strict=True))


def _code_at(document: dict[str, Any], step: int) -> dict[str, Any]:
    """The code that scored a step, which a resumed run may have changed since."""
    code = document.get("code", {})
    for change in reversed(document.get("changes", [])):
        if change["what"] == "code" and change["after_step"] >= step:
            code = change["from"]
    return code


def _figure(value: float) -> str:
    return "unscored" if math.isnan(value) else f"{value:.4g}"


def _one_line(text: str) -> str:
    return terminal.inert(text).replace("\n", "\\n")


def _labelled(label: str, text: str, indent: str = " " * 11) -> str:
    return label + terminal.inert(text).replace("\n", f"\n{indent}")
