"""Compiles a step's programs for a TPU slice that is not here, and adds up a chip's memory."""

import contextlib
import dataclasses
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

from grpo_jax.errors import UsageError
from grpo_jax.models import sharding
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.tokenizer import WordTokenizer
from grpo_jax.training import memory, programs
from grpo_jax.training.config import RunConfig
from grpo_jax.training.setup import sampler_and_learner
from grpo_jax.training.start import state_shapes

_STATE_REMEDY = "use more chips along mesh.fsdp or mesh.tensor, or set model.lora_rank"
_SAMPLING_REMEDY = "lower rollout.wave_size, rollout.max_new_tokens or prompt.max_tokens"
_UPDATE_REMEDY = (
    "set update.remat=true, lower update.microbatch_tokens, rollout.max_new_tokens or "
    "prompt.max_tokens, or raise mesh.tensor"
)


class Phase(NamedTuple):
    """Bytes on one chip while a program runs."""

    name: str
    held: int  # the state, and what earlier programs left
    working: int | None  # its results, temporaries and code; None if the compiler ran out
    remedy: str


class _OutOfMemory(Exception):
    """The compiler refused a program that is too large for the chip even alone."""


class Plan:
    """The sizes that the trainer would choose on these devices, and what they cost."""

    def __init__(self, config: RunConfig, a: Architecture, devices: Sequence[Any]) -> None:
        if programs.longest_prompt(config, a.max_positions) < 1:
            raise UsageError(
                f"rollout.max_new_tokens={config.rollout.max_new_tokens} leaves no room for a "
                f"prompt in the model's {a.max_positions} positions"
            )
        self.config, self.mesh = config, sharding.make_mesh(config.mesh, devices)
        dtype = config.model.compute_dtype.replace("auto", "bfloat16")
        self.sampler, self.learner = sampler_and_learner(
            config, a, self.mesh, WordTokenizer(()), dtype
        )
        self.state = state_shapes(config, self.learner)
        self.parts = {
            f.name: tree
            for f in dataclasses.fields(self.state)
            if f.name != "progress" and jax.tree.leaves(tree := getattr(self.state, f.name))
        }
        self.limit = memory.device_bytes(self.mesh) or 0

    def fits(self, phase: Phase) -> bool:
        return phase.working is not None and phase.held + phase.working <= self.limit

    def compile(self, report: Callable[[Phase, Any], None]) -> list[Phase]:
        """Compiles every program, and reports each with its executable as soon as it is known."""
        phases: list[Phase] = []

        def builder(remedy: str) -> programs.Build:
            def build(program: programs.Program) -> Any:
                lowered = program.function.lower(*program.arguments)
                compiled = _compiled(lowered)
                phases.append(self._phase(program, compiled, remedy))
                report(phases[-1], compiled)
                if compiled is None:
                    raise _OutOfMemory
                return jax.tree.map(
                    lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where),
                    lowered.out_info,
                    compiled.output_shardings,
                )

            return build

        with contextlib.suppress(_OutOfMemory):
            programs.walk_sampling(self.config, self.sampler, self.state, builder(_SAMPLING_REMEDY))
        with contextlib.suppress(_OutOfMemory):
            programs.walk_update(self.config, self.learner, self.state, builder(_UPDATE_REMEDY))
        return phases

    def _phase(self, program: programs.Program, compiled: Any, remedy: str) -> Phase:
        arrays = {id(x): x for x in jax.tree.leaves((self.parts, program.held))}
        held = sharding.bytes_per_device(list(arrays.values()))
        if (
            program.name in ("copy", "optimizer")
            or sharding.bytes_per_device(self.parts) > self.limit
        ):
            remedy = _STATE_REMEDY
        if compiled is None:
            return Phase(program.name, held, None, remedy)
        sizes = compiled.memory_analysis()
        from_host = sum(
            x.size * x.dtype.itemsize
            for x in jax.tree.leaves(program.arguments)
            if isinstance(x, jax.ShapeDtypeStruct) and x.sharding is None
        )
        results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        working = results + sizes.temp_size_in_bytes + sizes.generated_code_size_in_bytes
        return Phase(program.name, held, from_host + working, remedy)


def tpu_devices(topology: str) -> list[Any]:
    """Devices that can be compiled for. The environment must already be as `cli.plan` sets it."""
    if not re.fullmatch(r"(v5e|v6e):\d+x\d+", topology):
        raise UsageError(f"--topology={topology}: expected v5e or v6e and a shape, such as v5e:2x4")
    if not (importlib.util.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")):
        raise UsageError(
            "plan needs the TPU compiler, though no TPU. Install it, best in an environment of "
            f"its own: pip install 'jax[tpu]=={jax.__version__}'"
        )
    try:
        return topologies.get_topology_desc(topology, "tpu").devices
    except RuntimeError as error:
        raise UsageError(f"--topology={topology}: {str(error).splitlines()[0]}") from None


def _compiled(lowered: Any) -> Any:
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if "RESOURCE_EXHAUSTED" in str(error) and "hbm" in str(error).lower():
            return None
        raise
