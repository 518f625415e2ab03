"""Where a model comes from: a Hugging Face id, a folder, or random weights. Loads no weights."""

import dataclasses
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_jax import terminal
from grpo_jax.errors import UsageError
from grpo_jax.models import adapters
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.families import from_config, text_config
from grpo_jax.models.tokenizer import HuggingFaceTokenizer, Tokenizer, WordTokenizer
from grpo_jax.settings import Needs, Settings, setting

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
# The last is how Qwen3.5 names its shards.
_WEIGHT_FILES = ["model.safetensors", "model-*.safetensors", "model.safetensors-*.safetensors"]
_RANDOM: Needs = (lambda run: not run.model.name, "on a pretrained model")


@dataclasses.dataclass(frozen=True)
class ModelConfig(Settings):
    name: str = setting(
        "", "Hugging Face id or folder, of a model or a PEFT adapter; empty means random weights."
    )
    compute_dtype: str = setting(
        "auto",
        "Type of matrix products' operands; `auto` is bfloat16 where that is faster.",
        choices=("auto", "float32", "bfloat16"),
    )
    attention: str = setting(
        "auto",
        "`auto` uses a fused kernel on a TPU or GPU, where one takes the model.",
        choices=("auto", "portable"),
    )
    lora_rank: int = setting(0, "Rank of LoRA adapters; 0 trains all weights.", least=0)
    lora_alpha: float | None = setting(
        None,
        "Adapters are scaled by alpha / rank; unset means alpha = rank.",
        above=0,
        needs=(lambda run: run.model.lora_rank, "while model.lora_rank is 0"),
    )
    tokens: str = setting(
        "auto",
        "A random model's tokens; `auto` is words where the task has a small, closed set of them.",
        choices=("auto", "words", "characters"),
        needs=_RANDOM,
    )
    layers: int = setting(2, "Layers of a random model.", least=1, needs=_RANDOM)
    width: int = setting(64, "Width of a random model.", least=2, needs=_RANDOM)
    heads: int = setting(4, "Attention heads of a random model.", least=1, needs=_RANDOM)
    kv_heads: int | None = setting(
        None, "Its key heads; unset means `heads`.", least=1, needs=_RANDOM
    )
    mlp_width: int | None = setting(
        None, "Its MLP width; unset means 4 × `width`.", least=1, needs=_RANDOM
    )
    experts: int = setting(
        0, "Experts in each of its layers, each of `mlp_width`; 0 is dense.", least=0, needs=_RANDOM
    )
    active_experts: int = setting(
        2,
        "How many of them each token uses.",
        least=1,
        needs=(lambda run: run.model.experts, "while model.experts is 0"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.width % (2 * self.heads):
            raise UsageError(f"width must be a multiple of twice the {self.heads} heads")
        if self.heads % (self.kv_heads or self.heads):
            raise UsageError(f"kv_heads must divide the {self.heads} heads")
        if 0 < self.experts < self.active_experts:
            raise UsageError(f"active_experts must be at most the {self.experts} experts")

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_rank and self.lora_alpha else 1.0


@dataclasses.dataclass(frozen=True)
class ModelSource:
    """A model's shape and tokenizer, and the folder of its weights if it has any."""

    architecture: Architecture
    tokenizer: Tokenizer
    folder: Path | None
    scalar_head: bool = False
    vocabulary: tuple[str, ...] | None = None  # of a random model
    adapter: adapters.Adapter | None = None  # is added to the folder's weights as they are read
    ignores_tied_head: bool = False  # as runs of format 1 did, even if it is not the embedding

    def weight_files(self) -> list[Path]:
        assert self.folder is not None
        index = self.folder / "model.safetensors.index.json"
        names = ["model.safetensors"]
        if index.exists() and not (self.folder / names[0]).exists():
            names = sorted(set(read_json(index).get("weight_map", {}).values()))
        for name in names:
            if not (self.folder / name).is_file():
                raise UsageError(
                    f"{self.folder / name} is missing; only safetensors weights are read"
                )
        return [self.folder / name for name in names]

    def fingerprint(self) -> str:
        """A hash of the shape, the tokenizer and 64 samples of each weight file."""
        digest = hashlib.sha256(self.architecture.fingerprint().encode())
        digest.update(self.tokenizer.fingerprint().encode())
        paths = self.weight_files() if self.folder else []
        if self.adapter:
            digest.update(repr([(k, x.scale) for k, x in self.adapter.factors().items()]).encode())
            paths.append(self.adapter.weight_file())
        for path in paths:
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(64):
                    file.seek(size * sample // 64)
                    digest.update(file.read(2**16))
        return digest.hexdigest()[:16]


def open_model(
    config: ModelConfig, vocabulary: Sequence[str] | None, *, weights: bool = True
) -> ModelSource:
    """Finds the model, downloading its weights only if asked. `vocabulary` is the task's."""
    if config.name:
        folder = _fetch(config.name, _SMALL_FILES)
        if adapter := _find_adapter(config.name, folder, weights=weights):
            folder = _fetch_base(adapter, _SMALL_FILES)
        settings = read_json(folder / "config.json")
        architecture = from_config(settings, f"model.name={config.name}")
        generation = folder / "generation_config.json"
        stops = [
            settings,
            text_config(settings),
            read_json(generation) if generation.exists() else {},
        ]
        own = adapter.folder if adapter and any(adapter.folder.glob("tokenizer*.json")) else folder
        tokenizer = HuggingFaceTokenizer(own, [s.get("eos_token_id") for s in stops])
        if weights:
            files = _SMALL_FILES + _WEIGHT_FILES
            folder = _fetch_base(adapter, files) if adapter else _fetch(config.name, files)
        return ModelSource(architecture, tokenizer, folder, adapter=adapter)
    if vocabulary is None:
        raise UsageError("model.name is empty, so the model needs a vocabulary")
    words = WordTokenizer(vocabulary)
    architecture = Architecture(
        vocab_size=-(-len(words.words) // 8) * 8,
        layers=config.layers,
        width=config.width,
        heads=config.heads,
        kv_heads=config.kv_heads or config.heads,
        head_size=config.width // config.heads,
        mlp_width=config.mlp_width or 4 * config.width,
    )
    if config.experts:  # as in Qwen3-MoE
        architecture = dataclasses.replace(
            architecture,
            qk_norm=True,
            experts=config.experts,
            active_experts=config.active_experts,
            normalize_gates=config.active_experts > 1,  # or the router would get no gradient
        )
    return ModelSource(architecture, words, None, vocabulary=tuple(vocabulary))


def open_scoring_model(name: str) -> ModelSource:
    """A reward model: a supported family with Transformers' classification head."""
    folder = _fetch(name, _SMALL_FILES + _WEIGHT_FILES)
    architecture = from_config(read_json(folder / "config.json"), name, scalar_head=True)
    return ModelSource(architecture, HuggingFaceTokenizer(folder, []), folder, scalar_head=True)


def read_architecture(name: str, copy: Path | None = None) -> Architecture:
    """A model's shape from its `config.json` alone, or from a copy whose `_name_or_path` is it."""
    settings = read_json(copy) if copy and copy.is_file() else {}
    if settings.get("_name_or_path") != name:
        folder = _fetch(name, ["config.json", adapters.CONFIG])
        whole = (folder / "config.json").exists()
        if not whole and (adapter := _find_adapter(name, folder, weights=False)):
            folder = _fetch_base(adapter, ["config.json"])
        settings = read_json(folder / "config.json")
    return from_config(settings, f"model.name={name}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"model.name: cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise UsageError(f"model.name: {path} does not hold a JSON object")
    return value


def _find_adapter(name: str, folder: Path, *, weights: bool) -> adapters.Adapter | None:
    """The PEFT adapter in the folder of `name`, unless that holds a whole model."""
    if not (folder / adapters.CONFIG).exists():
        return None
    has_config = (folder / "config.json").exists()
    if has_config and any(_fetch(name, ["model.safetensors"]).glob("model.safetensors*")):
        terminal.say_once(
            f"warning: {name} holds both a whole model and an adapter, and only the model is "
            "read. To use the adapter, move its files to a folder of their own"
        )
        return None
    if weights:
        folder = _fetch(name, [*_SMALL_FILES, adapters.WEIGHTS])
    return adapters.Adapter(folder, read_json(folder / adapters.CONFIG))


def _fetch_base(adapter: adapters.Adapter, patterns: list[str]) -> Path:
    where = f"base_model_name_or_path in {adapter.folder / adapters.CONFIG}"
    try:
        folder = _fetch(adapter.base, patterns, adapter.revision)
    except UsageError as error:
        raise UsageError(f"{error}. That is the {where}") from None
    if not (folder / "config.json").exists():
        raise UsageError(f"model.name: {adapter.base} is not a whole model. That is the {where}")
    return folder


def _fetch(name: str, patterns: list[str], revision: str | None = None) -> Path:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or name.startswith((".", "~", os.sep)) or name.count("/") > 1:
        raise UsageError(f"model.name: {name} is not a folder")
    import huggingface_hub.utils

    huggingface_hub.utils.disable_progress_bars()
    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
            )
        )
    except Exception as error:  # the client raises its own, its HTTP library's and OS errors
        reason = str(error).strip().splitlines()[0] if str(error).strip() else repr(error)
        raise UsageError(
            f"model.name: {name} is not a folder and could not be downloaded: {reason}"
        ) from None
