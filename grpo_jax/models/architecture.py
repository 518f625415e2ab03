"""A transformer's shape, and its translation from and to a Hugging Face `config.json`."""

import dataclasses
import math
from typing import Any

import numpy as np

from grpo_jax.errors import UsageError

_LLAMA3_KEYS = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that distinguishes one supported checkpoint from another."""

    vocab_size: int
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int
    max_positions: int = 2**20
    tied: bool = True
    norm_eps: float = 1e-6
    rope_theta: float = 10_000.0
    rope_llama3: tuple[float, ...] | None = None  # values of _LLAMA3_KEYS
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    def fingerprint(self) -> str:
        """The text that stored runs hash. A field after `qk_norm` is left out at its default."""
        fields = dataclasses.fields(self)
        always = [field.name for field in fields].index("qk_norm")
        shown = [
            f"{field.name}={getattr(self, field.name)!r}"
            for i, field in enumerate(fields)
            if i <= always or getattr(self, field.name) != field.default
        ]
        return f"Architecture({', '.join(shown)})"

    def rope_frequencies(self) -> np.ndarray:
        """Radians per position for each pair of a head's features."""
        exponents = np.arange(0, self.head_size, 2, dtype=np.float32) / np.float32(self.head_size)
        frequencies = 1 / np.float32(self.rope_theta) ** exponents
        if self.rope_llama3 is None:
            return frequencies
        # Llama 3 keeps the high frequencies, divides the low ones by `factor`, and blends between.
        factor, low, high, context = self.rope_llama3
        turns = context * frequencies / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        return (frequencies * (kept + (1 - kept) / factor)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Family:
    """How one `model_type` reads its `config.json`, beyond the sizes that all of them name alike.

    Attributes:
      defaults: Transformers' values for keys that the file may leave out.
      switches: Fields of `Architecture` that are on if the named key is true in the file.
      fixed: Fields of `Architecture` that are the same for the whole family.
    """

    defaults: dict[str, Any]
    switches: dict[str, str] = dataclasses.field(default_factory=dict)
    fixed: dict[str, Any] = dataclasses.field(default_factory=dict)


_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
FAMILIES = {
    "llama": Family(
        defaults={"max_position_embeddings": 2048},
        switches=_ATTENTION_BIAS | {"mlp_bias": "mlp_bias"},
    ),
    "qwen2": Family(defaults={"max_position_embeddings": 32768}, fixed={"qkv_bias": True}),
    "qwen3": Family(
        defaults={"max_position_embeddings": 32768, "head_dim": 128},
        switches=_ATTENTION_BIAS,
        fixed={"qk_norm": True},
    ),
}


def from_config(config: dict[str, Any], source: str, *, scalar_head: bool = False) -> Architecture:
    """Reads a `config.json` of any Transformers release. What is not supported is refused."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise UsageError(
            f"{source}: model_type {name!r} is not supported; use one of {', '.join(FAMILIES)}"
        )
    family = FAMILIES[name]
    config = config | {key: value for key, value in family.defaults.items() if not config.get(key)}
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    partial = rope.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    classes = config.get("architectures") or []
    kinds = (
        ("ForSequenceClassification", "ForTokenClassification") if scalar_head else "ForCausalLM"
    )
    unsupported = {
        "architectures": not all(each.endswith(kinds) for each in classes),
        "hidden_act": config.get("hidden_act", "silu") not in ("silu", "swish"),
        "quantization_config": config.get("quantization_config") is not None,
        "use_sliding_window": bool(config.get("use_sliding_window")),
        "layer_types": bool(set(config.get("layer_types") or []) - {"full_attention"}),
        "rope_interleaved": bool(config.get("rope_interleaved")),
        "attention_dropout": bool(config.get("attention_dropout")),
    }
    for key, refused in unsupported.items():
        if refused:
            raise UsageError(f"{source}: {key}={config[key]!r} is not supported")
    if rope_type not in ("default", "llama3"):
        raise UsageError(f"{source}: rope_type {rope_type!r} (rope_scaling) is not supported")
    if partial not in (None, 1):
        raise UsageError(f"{source}: partial_rotary_factor={partial!r} is not supported")
    switched = {field: bool(config.get(key)) for field, key in family.switches.items()}
    try:
        heads = config["num_attention_heads"]
        return Architecture(
            vocab_size=config["vocab_size"],
            layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            mlp_width=config["intermediate_size"],
            max_positions=config["max_position_embeddings"],
            tied=scalar_head or config.get("tie_word_embeddings", False),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            rope_theta=float(rope.get("rope_theta", config.get("rope_theta", 10_000.0))),
            rope_llama3=tuple(rope[k] for k in _LLAMA3_KEYS) if rope_type == "llama3" else None,
            **(family.fixed | switched),
        )
    except KeyError as error:
        raise UsageError(f"{source}: the setting {error} is missing") from None


def llama_config(architecture: Architecture) -> dict[str, Any]:
    """The `config.json` of a model that started from random weights."""
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": architecture.vocab_size,
        "num_hidden_layers": architecture.layers,
        "hidden_size": architecture.width,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_dim": architecture.head_size,
        "intermediate_size": architecture.mlp_width,
        "max_position_embeddings": architecture.max_positions,
        "tie_word_embeddings": architecture.tied,
        "rms_norm_eps": architecture.norm_eps,
        "rope_theta": architecture.rope_theta,
    }
