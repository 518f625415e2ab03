"""Builds a run's task, model and collector from its settings, refusing what cannot work."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from jax.sharding import Mesh

from grpo_jax.errors import UsageError
from grpo_jax.kernels.matmul import resolve_dtype
from grpo_jax.kernels.tree_attention import choose_kernel
from grpo_jax.models import sharding, weights
from grpo_jax.models.model import Model
from grpo_jax.models.source import ModelSource, open_model
from grpo_jax.models.transformer import Transformer
from grpo_jax.records.files import FORMAT_VERSION
from grpo_jax.rollout.chat_warnings import chat_warnings
from grpo_jax.rollout.collect import Collector
from grpo_jax.rollout.prompts import Renderer
from grpo_jax.rollout.reward_model import RewardModel
from grpo_jax.rollout.steps import Steps
from grpo_jax.tasks.loading import load_task, sifted
from grpo_jax.tasks.process import load_step_scorer
from grpo_jax.tasks.task import Task
from grpo_jax.tasks.vocabulary import make_vocabulary
from grpo_jax.training.config import RunConfig
from grpo_jax.training.memory import choose_sizes
from grpo_jax.training.row_sizes import SHORT_PROMPTS, PromptLengths
from grpo_jax.training.teacher import NO_TEACHER, Teacher
from grpo_jax.training.warm_start import demonstration

T = TypeVar("T")


class Loaded:
    """The last of each kind of thing that was loaded, for a sweep's next run to use again."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[str, Any]] = {}

    def get(self, kind: str, depends_on: object, load: Callable[[], T]) -> T:
        key = repr(depends_on)  # unlike ==, this tells 1 from 1.0 and True
        if kind not in self._last or self._last[kind][0] != key:
            self._last.pop(kind, None)  # first, so that two are never in memory
            self._last[kind] = key, load()
        return self._last[kind][1]


def prepare(
    config: RunConfig, loaded: Loaded | None = None, version: int = FORMAT_VERSION, **data: Any
) -> tuple[Model, Collector]:
    """`open_inputs`, with the model sized to the devices."""
    mesh = sharding.make_mesh(config.mesh)
    source, collector = open_inputs(config, loaded, version, **data)
    return make_model(config, source, mesh), collector


def open_inputs(
    config: RunConfig, loaded: Loaded | None = None, version: int = FORMAT_VERSION, **data: Any
) -> tuple[ModelSource, Collector]:
    """A run's starting model, data and rewards. It opens no device.

    `data` are the examples given from Python, as `load_task` takes them. Calls with one `loaded`
    must have the same `data`. `version` is the format in which the run began.
    """
    loaded, hold_out = loaded or Loaded(), config.eval.every > 0
    of_task = config.task, config.prompt.template, hold_out, config.model.compute_dtype
    task = loaded.get("task", of_task, lambda: open_task(config, hold_out=hold_out, **data))
    if config.eval.select == "best" and not len(task.validation):
        raise UsageError(
            "eval.select=best needs validation prompts: set task.validation_file or "
            "task.validation_size"
        )
    config.eval.check_metrics(task)
    if config.warm_start.steps:
        demonstration(task.train[0])
    of_text = of_task, task.fingerprint, config.prompt
    of_source = config.model, config.model.name or of_text  # a random model's words are the task's
    source = loaded.get(
        "source", (of_source, version), lambda: _checked(open_source(config, task), version)
    )
    of_prompts = of_source, of_text, config.rollout.max_new_tokens
    fitted, renderer = loaded.get("prompts", of_prompts, lambda: fit_prompts(config, task, source))
    return source, make_collector(config, fitted, source, renderer)


def _checked(source: ModelSource, format_version: int) -> ModelSource:
    source = dataclasses.replace(source, ignores_tied_head=format_version == 1)
    if source.folder is not None:
        weights.check_tensors(source)
    return source


def open_task(config: RunConfig, *, hold_out: bool, **data: Any) -> Task:
    models = functools.cache(functools.partial(_reward_model, "task.rewards", config))
    template = config.prompt.template
    return load_task(config.task, hold_out=hold_out, template=template, open_model=models, **data)


def open_source(config: RunConfig, task: Task, *, weights: bool = True) -> ModelSource:
    """The pretrained model, or a random one with a vocabulary made from the task."""
    model = config.model
    vocabulary = None if model.name else make_vocabulary(task, model.tokens, config.prompt)
    return open_model(model, vocabulary, weights=weights)


def make_model(
    config: RunConfig,
    source: ModelSource,
    mesh: Mesh,
    dtype: str = "",
    prompts: PromptLengths = SHORT_PROMPTS,
    teacher: Teacher = NO_TEACHER,
) -> Model:
    """Sizes a model's work to the devices. It loads no weights."""
    a, settings = source.architecture, config.model
    other = teacher.model.architecture if teacher.model else None
    for whose, shape in ("model", a), ("teacher", other):
        if shape and shape.kv_heads % (parts := mesh.shape["tensor"]):
            raise UsageError(
                f"mesh.tensor={parts} must divide the {whose}'s {shape.kv_heads} key heads"
            )
    if (replay := config.update.routing_replay) != "none" and not a.experts:
        raise UsageError(
            f"update.routing_replay={replay} needs a mixture of experts, not a dense model"
        )
    dtype = resolve_dtype(dtype or settings.compute_dtype, a.width)
    kernel = choose_kernel(settings.attention, mesh)
    network = Transformer(a, dtype, settings.lora_scale, mesh=mesh, attention=kernel)
    sizes = choose_sizes(config, a, mesh, dtype, prompts, other)
    return Model(source, network, mesh, sizes, settings.lora_rank, config.seed)


def fit_prompts(config: RunConfig, task: Task, source: ModelSource) -> tuple[Task, Renderer]:
    """Applies `task.bad_rows` to the prompts that are too long for the model or the settings."""
    a = source.architecture
    room = a.max_positions - config.rollout.max_new_tokens
    renderer = Renderer(source.tokenizer, config.prompt, room, a.vocab_size, task.stages)
    task = sifted(task, config.task, renderer.overlong)
    renderer.check(task)
    task.notes += chat_warnings(task, config.prompt, source.tokenizer)
    return task, renderer


def make_collector(
    config: RunConfig, task: Task, source: ModelSource, renderer: Renderer | None = None
) -> Collector:
    """A `renderer` comes with its task from `fit_prompts`, which is otherwise called here."""
    if renderer is None:
        task, renderer = fit_prompts(config, task, source)
    rollout, step_scorer = config.rollout, None
    if name := config.process.rewards:
        models = functools.partial(_reward_model, "process.rewards", config)
        step_scorer = load_step_scorer(name, models, config.task)
        step_scorer.check(task.train[0])
    vocab_size = source.architecture.vocab_size
    steps = Steps(source.tokenizer, vocab_size, rollout.step_delimiter, rollout.step_tokens)
    turns_only = len(task.stages) == len(task.sources)
    splits = (config.tree.depth and not turns_only) or (step_scorer and not task.stages)
    if splits and not (rollout.step_tokens or len(steps.delimiters)):
        raise UsageError(
            f"no token holds rollout.step_delimiter={rollout.step_delimiter!r}, so a rollout would "
            "be a single step. Change it, or set rollout.step_tokens"
        )
    return Collector(
        task,
        renderer,
        rollout,
        config.shaping,
        config.episode,
        config.tree,
        steps,
        step_scorer,
        config.sampling,
        seed=config.seed,
        max_steps=config.steps,
        keeps_entropy="entropy" in config.advantage.function.inputs,
    )


def _reward_model(key: str, config: RunConfig, name: str) -> RewardModel:
    try:
        return RewardModel(name, config.model.compute_dtype, config.prompt.date)
    except UsageError as error:
        raise UsageError(f"{key}: {str(error).removeprefix('model.name: ')}") from None
