"""Builds a run's parts from its settings. Finds every fault it can before anything compiles."""

import dataclasses
import functools
from typing import Any

from jax.sharding import Mesh

from grpo_jax.errors import UsageError
from grpo_jax.kernels.matmul import resolve_dtype
from grpo_jax.kernels.tree_attention import choose_kernel
from grpo_jax.models import sharding, weights
from grpo_jax.models.architecture import Architecture
from grpo_jax.models.packing import Packer
from grpo_jax.models.source import ModelSource, open_model
from grpo_jax.models.tokenizer import Tokenizer
from grpo_jax.models.transformer import Transformer, Weights
from grpo_jax.records import dashboards
from grpo_jax.rollout.collect import Collector
from grpo_jax.rollout.prompts import Renderer
from grpo_jax.rollout.reward_model import RewardModel
from grpo_jax.rollout.sampler import Sampler
from grpo_jax.rollout.steps import Steps
from grpo_jax.tasks.loading import load_task
from grpo_jax.tasks.process import load_step_scorer
from grpo_jax.tasks.task import Task
from grpo_jax.training.config import RunConfig
from grpo_jax.training.critic import Critic
from grpo_jax.training.gradient import check_function
from grpo_jax.training.memory import plan_memory
from grpo_jax.training.optimizer import Optimizer
from grpo_jax.training.update import Learner
from grpo_jax.user_code import load_function


@dataclasses.dataclass(frozen=True)
class Setup:
    config: RunConfig
    task: Task
    source: ModelSource
    mesh: Mesh
    collector: Collector
    learner: Learner

    @property
    def dtype(self) -> str:
        return self.learner.model.dtype

    @property
    def critic(self) -> Critic | None:
        config = self.config
        return Critic(self.learner, config.critic.value_clip) if config.uses_critic else None

    def with_dtype(self, dtype: str) -> "Setup":
        """The same run in the compute type that `auto` chose on the machine where it began."""
        return assemble(self.config, self.task, self.mesh, self.source, dtype)

    def frozen_start(self, seed: int) -> Weights:
        """The starting weights in the compute type: LoRA's base, or the reference."""
        return {"params": weights.initial_params(self.source, self.mesh, seed, self.dtype)}

    def base(self, seed: int) -> Weights:
        return self.frozen_start(seed) if self.config.model.lora_rank else {}


def prepare(config: RunConfig, **data: Any) -> Setup:
    """`data` are the examples and rewards given from Python, as `load_task` takes them."""
    if config.logging.wandb_project:
        dashboards.require_wandb()
    mesh = sharding.make_mesh(config.mesh)
    task = open_task(config, hold_out=config.eval.every > 0, **data)
    if config.eval.select == "best" and not len(task.validation):
        raise UsageError(
            "eval.select=best needs validation prompts: set task.validation_file or "
            "task.validation_size"
        )
    if config.warm_start.steps and task.train[0].demonstration is None:
        raise UsageError(
            "warm_start.steps needs demonstrations: set task.demonstration_column, or no warm start"
        )
    return assemble(config, task, mesh, open_model(config.model, task.vocabulary))


def open_task(config: RunConfig, *, hold_out: bool, **data: Any) -> Task:
    models = functools.cache(functools.partial(_reward_model, "task.rewards", config))
    return load_task(config.task, hold_out=hold_out, open_model=models, **data)


def _reward_model(key: str, config: RunConfig, name: str) -> RewardModel:
    try:
        return RewardModel(name, config.model.compute_dtype)
    except UsageError as error:
        raise UsageError(f"{key}: {str(error).removeprefix('model.name: ')}") from None


def checked_renderer(config: RunConfig, source: ModelSource, task: Task) -> Renderer:
    a = source.architecture
    room = a.max_positions - config.rollout.max_new_tokens
    renderer = Renderer(source.tokenizer, config.prompt, room, a.vocab_size, task.stages)
    renderer.check_lengths(task)
    return renderer


def assemble(
    config: RunConfig, task: Task, mesh: Mesh, source: ModelSource, dtype: str | None = None
) -> Setup:
    if source.folder is not None:
        weights.check_tensors(source)
    renderer = checked_renderer(config, source, task)
    sampler, learner = sampler_and_learner(
        config, source.architecture, mesh, source.tokenizer, dtype
    )
    rollout, step_scorer = config.rollout, None
    if spec := config.process.rewards:
        models = functools.partial(_reward_model, "process.rewards", config)
        step_scorer = load_step_scorer(spec, models)
        step_scorer.check(task.train[0])
    vocab_size = source.architecture.vocab_size
    steps = Steps(source.tokenizer, vocab_size, rollout.step_delimiter, rollout.step_tokens)
    splits = config.tree.depth or (step_scorer and not task.stages)
    if splits and not (rollout.step_tokens or len(steps.delimiters)):
        raise UsageError(
            f"no token holds rollout.step_delimiter={rollout.step_delimiter!r}, so a rollout would "
            "be a single step. Change it, or set rollout.step_tokens"
        )
    collector = Collector(
        task,
        renderer,
        sampler,
        rollout,
        config.shaping,
        config.episode,
        config.tree,
        steps,
        step_scorer,
        config.seed,
        config.steps,
    )
    return Setup(config, task, source, mesh, collector, learner)


def sampler_and_learner(
    config: RunConfig, a: Architecture, mesh: Mesh, tokenizer: Tokenizer, dtype: str | None
) -> tuple[Sampler, Learner]:
    """The parts that run on the devices, sized to their memory."""
    if a.kv_heads % mesh.shape["tensor"]:
        raise UsageError(
            f"mesh.tensor={mesh.shape['tensor']} must divide the model's {a.kv_heads} key heads"
        )
    function = load_function(config.loss.function) if config.loss.function else None
    if function is not None:
        check_function(
            function, config.loss.function, config.loss_config, by_token=config.credits_tokens
        )

    dtype = resolve_dtype(dtype or config.model.compute_dtype, a.width)
    memory = plan_memory(config, a, mesh, dtype)
    kernel = choose_kernel(config.model.attention, mesh)
    model = Transformer(a, dtype, config.model.lora_scale, mesh=mesh, attention=kernel)
    rollout = config.rollout
    sampler = Sampler(model, mesh, tokenizer, memory.sampling_bytes, rollout.wave_size)
    packer = Packer(
        shards=sharding.row_shards(mesh),
        capacity=memory.microbatch_tokens,
        rollouts=-(-rollout.prompts_per_step // config.update.minibatches) * rollout.group_size,
    )
    learner = Learner(
        model.clone(remat=memory.remat),
        mesh,
        packer,
        Optimizer(config.optimizer, mesh),
        config.loss_config,
        rollout.temperature,
        function,
    )
    return sampler, learner
