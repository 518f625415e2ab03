"""How a Hugging Face checkpoint holds our parameters: their names there, and checked reading."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors
from flax import traverse_util

from grpo_jax.errors import UsageError
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.source import ModelSource
from grpo_jax.models.transformer import STACKS, shapes_of

Name = tuple[str, ...]
Index = tuple[slice, ...]

# What comes before the names of the text model's tensors, and the name of its output matrix.
_PREFIXES = {
    "model.": "lm_head.weight",
    "model.language_model.": "lm_head.weight",
    "language_model.model.": "language_model.lm_head.weight",
}
# Parts that predict no next token from text: a vision tower, and multi-token prediction.
_OTHER_PARTS = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
_COMPARED_ROWS = 4096


def tensor_name(name: Name, layer: int | None = None, prefix: str = "model.") -> str:
    """The Hugging Face name of a parameter, or of one layer of a stacked one, but for experts."""
    if name[0] not in STACKS:
        return _PREFIXES[prefix] if name[0] == "lm_head" else f"{prefix}{name[0]}.weight"
    stack, module = name[:2]
    if name[-1] == "router":
        module = "mlp.gate"
    elif module in ("gate_proj", "up_proj", "down_proj"):
        module = f"mlp.{module}"
    elif not module.endswith("layernorm"):
        module = f"{'self_attn' if stack == 'layers' else 'linear_attn'}.{module}"
    if name[1] not in ("A_log", "dt_bias"):
        module += ".bias" if name[-1] == "bias" else ".weight"
    return f"{prefix}layers.{layer}.{module}"


def _is_expert(name: Name) -> bool:
    return "experts" in name and name[-1] != "router"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one checkpoint names its tensors.

    Attributes:
      architecture: The shape.
      prefix: Of the text model's tensors, which is longer in a multimodal checkpoint.
      fused: Whether a layer's experts are two tensors, instead of three for each expert.
      unread: The tensors of other parts than the text model, which an export passes on.
    """

    architecture: Architecture
    prefix: str = "model."
    fused: bool = False
    unread: tuple[str, ...] = ()

    def name(self, name: Name, layer: int | None = None) -> str:
        return tensor_name(name, layer, self.prefix)

    def expert_name(self, matrix: str, layer: int, expert: int | None = None) -> str:
        """The tensor that holds one expert's matrix."""
        experts = f"{self.prefix}layers.{layer}.mlp.experts"
        if self.fused:
            return f"{experts}.{'down_proj' if matrix == 'down_proj' else 'gate_up_proj'}"
        return f"{experts}.{expert}.{matrix}.weight"

    def export(self, params: Mapping[str, Any]) -> Iterator[dict[str, np.ndarray]]:
        """The checkpoint's tensors, one parameter's at a time."""
        flat = traverse_util.flatten_dict(params)
        for name, array in flat.items():
            value = np.asarray(array)
            if self.fused and name[-2:] == ("experts", "up_proj"):
                value = np.concatenate([flat[*name[:-1], "gate_proj"], value], axis=2)
            if not (self.fused and name[-2:] == ("experts", "gate_proj")):
                yield {key: value[at] for key, at in self._places(name).items()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor that the checkpoint must hold."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, like in traverse_util.flatten_dict(shapes_of(self.architecture)).items():
            shape = like.shape
            if self.fused and name[-2:] in (("experts", "gate_proj"), ("experts", "up_proj")):
                shape = (*shape[:2], 2 * shape[2], shape[3])
            shapes |= {key: shape[len(at) :] for key, at in self._places(name).items()}
        return shapes

    def _places(self, name: Name) -> dict[str, tuple[int, ...]]:
        """Each of a parameter's tensors, and its index in the parameter."""
        if name[0] not in STACKS:
            return {self.name(name): ()}
        layers = list(enumerate(self.architecture.layer_numbers(name[0])))
        if not _is_expert(name):
            return {self.name(name, layer): (i,) for i, layer in layers}
        if self.fused:
            return {self.expert_name(name[-1], layer): (i,) for i, layer in layers}
        experts = range(self.architecture.experts)
        return {self.expert_name(name[-1], n, e): (i, e) for i, n in layers for e in experts}


@dataclasses.dataclass(frozen=True)
class Files:
    """A checkpoint's open files."""

    where: str  # for errors
    tensors: dict[str, Any]  # lazy slices, by Hugging Face name
    layout: Layout

    def read(self, name: Name, shape: tuple[int, ...], index: Index) -> np.ndarray:
        """Part of a parameter whose whole shape is `shape`, in float32."""
        if name[0] not in STACKS:
            return self._part(self.layout.name(name), index)
        layers = self.layout.architecture.layer_numbers(name[0])[index[0]]
        if _is_expert(name):
            return np.stack([self._experts(name[-1], n, shape[1:], index[1:]) for n in layers])
        return np.stack([self._part(self.layout.name(name, n), index[1:]) for n in layers])

    def _experts(self, matrix: str, layer: int, shape: tuple[int, ...], index: Index) -> np.ndarray:
        if not self.layout.fused:
            keys = (self.layout.expert_name(matrix, layer, e) for e in range(shape[0])[index[0]])
            return np.stack([self._part(key, index[1:]) for key in keys])
        first = shape[1] if matrix == "up_proj" else 0  # its rows follow gate_proj's
        rows = range(first, first + shape[1])[index[1]]
        key = self.layout.expert_name(matrix, layer)
        return self._part(key, (index[0], slice(rows.start, rows.stop), index[2]))

    def _part(self, key: str, index: Index) -> np.ndarray:
        values = self.tensors[key][index].astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise UsageError(
                f"{self.where}: the tensor {key} holds NaN or infinity. Download the model "
                "again, or use one that was saved before its training diverged"
            )
        return values

    def check(self, source: ModelSource) -> None:
        """Refuses a tensor that is missing or does not fit, and one that nothing reads."""
        where, tensors, expected = self.where, self.tensors, self.layout.shapes()
        for key, shape in expected.items():
            if key not in tensors:
                raise UsageError(f"{where} lacks the tensor {key}")
            if (got := tuple(tensors[key].get_shape())) != shape:
                raise UsageError(f"{where}: {key} has shape {got}, but config.json implies {shape}")
            if (kind := tensors[key].get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise UsageError(f"{where}: {key} has the unsupported type {kind}")
        table, head = (self.layout.name((name,)) for name in ("embed_tokens", "lm_head"))
        known = {*expected, *self.layout.unread, head}
        tied = head in tensors and head not in expected and not source.ignores_tied_head
        if source.scalar_head:
            known |= {"score.weight", "score.bias"}
        elif tied and not self._equal(head, table):
            raise UsageError(
                f"{where}: config.json ties {head} to {table}, but the two differ. Set "
                "tie_word_embeddings to false there, to use both"
            )
        for key in sorted(tensors.keys() - known):
            if not key.endswith("rotary_emb.inv_freq"):  # old releases saved RoPE's frequencies
                raise UsageError(
                    f"{where} has the tensor {key}, which config.json does not account for"
                )

    def _equal(self, one: str, other: str) -> bool:
        shape = self.tensors[one].get_shape()
        starts = range(0, shape[0], _COMPARED_ROWS)
        parts = ((slice(i, min(i + _COMPARED_ROWS, shape[0])),) for i in starts)
        return shape == self.tensors[other].get_shape() and all(
            np.array_equal(self._part(one, rows), self._part(other, rows)) for rows in parts
        )


@contextlib.contextmanager
def open_files(source: ModelSource) -> Iterator[Files]:
    """Opens a checkpoint that holds exactly the source's architecture, and refuses any other."""
    with contextlib.ExitStack() as stack:
        tensors = {}
        for path in source.weight_files():
            try:
                file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
            except (OSError, safetensors.SafetensorError) as error:
                raise UsageError(f"model.name: cannot read {path}: {error}") from None
            tensors.update({name: file.get_slice(name) for name in file.keys()})  # noqa: SIM118
        if source.adapter:
            tensors = source.adapter.merged(tensors)
        layout = Layout(
            source.architecture,
            prefix=next((p for p in _PREFIXES if f"{p}embed_tokens.weight" in tensors), "model."),
            fused=any(key.endswith("experts.gate_up_proj") for key in tensors),
            unread=tuple(filter(_OTHER_PARTS.match, tensors)),
        )
        files = Files(f"model.name: {source.folder}", tensors, layout)
        files.check(source)
        yield files


def layout_of(source: ModelSource) -> Layout:
    """The layout of a model's files; for random weights, the one that Transformers writes."""
    if source.folder is None:
        return Layout(source.architecture)
    with open_files(source) as files:
        return files.layout
