"""Writes docs/config.md from the settings' own descriptions: `python docs/write_config.py`."""

import itertools
from pathlib import Path

from grpo_jax.config import fields

PAGE = Path(__file__).with_name("config.md")
INTRODUCTION = """\
# Settings

<!-- Written by write_config.py from the source. Change the descriptions there. -->

Set any of these as `--config.KEY=VALUE`, as `config.KEY = VALUE` on a preset, or as an axis of a
[sweep](sweeps.md). A preset applies first, then the [recipe](objectives.md), then what you
set on the config, then flags and axes.
`none` unsets a setting that can be unset. A list is written `'["a", "b"]'`. The defaults below are
those before any preset; [presets.py](../grpo_jax/presets.py) shows what each preset changes.

| Preset | Model | Task |
|---|---|---|
| `quickstart` | Two random layers, with a supervised warm start | 4×4 mazes |
| `chain`, `search` | The same, with a longer warm start | The [reasoning testbeds](testbeds.md) |
| `arithmetic` | SmolLM2-135M-Instruct | Sums, differences and products |
| `gsm8k` | SmolLM2-135M-Instruct | GSM8K; offline, set `task.source_dir` |
| `files` | SmolLM2-135M-Instruct | Your files |
"""


def page() -> str:
    parts = [INTRODUCTION]
    for section, group in itertools.groupby(fields().items(), lambda kv: kv[0].rpartition(".")[0]):
        rows = [f"## {section or 'The run'}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in group:
            value = field.metadata["default"]
            shown = f"`{value}`".replace("\n", "\\n")
            default = "unset" if value in (None, "", (), {}) else shown
            choices = ", ".join(f"`{c}`" for c in field.metadata.get("choices", ()) if c != "")
            own = ", or your own" * field.metadata["code"]
            meaning = field.metadata["doc"] + (f" One of {choices}{own}." if choices else "")
            rows.append(f"| `{key}` | {default} | {meaning} |")
        parts.append("\n".join(rows) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
