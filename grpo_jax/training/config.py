"""A run's settings, typed and checked. Each section belongs to the code that reads it."""

import dataclasses
import math
from typing import Any

from grpo_jax.errors import UsageError
from grpo_jax.models.sharding import MeshConfig
from grpo_jax.models.source import ModelConfig
from grpo_jax.objective import LossConfig
from grpo_jax.recipes import RECIPES
from grpo_jax.rollout.branching import TreeConfig
from grpo_jax.rollout.config import RolloutConfig
from grpo_jax.rollout.credit import AdvantageConfig, check_credit, returns_differ_by_token
from grpo_jax.rollout.curriculum import CurriculumConfig
from grpo_jax.rollout.episodes import EpisodeConfig
from grpo_jax.rollout.prompts import PromptConfig
from grpo_jax.rollout.shaping import ShapingConfig
from grpo_jax.rollout.steps import ProcessConfig
from grpo_jax.settings import Settings, setting
from grpo_jax.tasks.config import TaskConfig, split_list
from grpo_jax.training.optimizer import OptimizerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainerLossConfig(LossConfig):
    """`LossConfig`, and the one setting that only the trainer reads."""

    function: str = setting("", "A `file.py:function` to use in place of `token_losses`.")

    def __post_init__(self) -> None:
        self.as_loss(1)

    def as_loss(self, max_new_tokens: int) -> LossConfig:
        """The loss itself. Dr. GRPO's constant defaults to the length limit."""
        fields = {f.name: getattr(self, f.name) for f in dataclasses.fields(LossConfig)}
        if self.length_constant is None:
            fields["length_constant"] = max_new_tokens
        return LossConfig(**fields)


@dataclasses.dataclass(frozen=True)
class UpdateConfig(Settings):
    minibatches: int = setting(1, "Updates in one pass over a batch; groups stay whole.", least=1)
    epochs: int = setting(1, "Passes over a batch.", least=1)
    old_policy: str = setting(
        "sampler",
        "With stale rollouts, ratios are to the weights that sampled, or to the current ones.",
        choices=("sampler", "current"),
    )
    microbatch_tokens: int | None = setting(
        None, "Tokens a device takes before gradients accumulate; unset fits memory.", least=1
    )
    remat: bool | None = setting(
        None, "Recompute layers in the backward pass; unset does so when memory needs it."
    )


@dataclasses.dataclass(frozen=True)
class CriticConfig(Settings):
    learning_rate: float | None = setting(None, "Unset is ten times the policy's.", least=0)
    value_clip: float | None = setting(0.2, "How far values move on one batch.", least=0)

    def rate(self, optimizer: OptimizerConfig, step: int, horizon: int) -> float:
        """It follows the policy's schedule."""
        peak = 10 * optimizer.learning_rate if self.learning_rate is None else self.learning_rate
        return dataclasses.replace(optimizer, learning_rate=peak).rate(step, horizon)


@dataclasses.dataclass(frozen=True)
class ReferenceConfig(Settings):
    refresh_every: int = setting(
        0, "Steps after which the reference becomes the policy; 0 never.", least=0
    )


@dataclasses.dataclass(frozen=True)
class WarmStartConfig(Settings):
    steps: int = setting(0, "Supervised steps on demonstrations before step 1.", least=0)
    batch_size: int = setting(32, "Demonstrations in each.", least=1)
    learning_rate: float = setting(1e-5, "AdamW's rate during them.", least=0)


@dataclasses.dataclass(frozen=True)
class EvalConfig(Settings):
    every: int = setting(50, "Steps between evaluations; 0 holds nothing out.", least=0)
    samples: int = setting(8, "Rollouts of each held-out prompt.", least=1)
    temperature: float = setting(1.0, "Of evaluation; 0 is greedy.", least=0)
    top_p: float = setting(1.0, "Of evaluation.", least=0, most=1)
    success: float = setting(1.0, "A rollout is right if its first reward is at least this.")
    select: str = setting(
        "last",
        "The checkpoint that stands for the run: the last, or the best on validation prompts.",
        choices=("last", "best"),
    )
    metric: str = setting("pass@1", "What selection and comparisons go by.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric not in self.metrics():
            raise UsageError(f"metric must be one of {', '.join(self.metrics())}")

    def sizes(self) -> list[int]:
        """The k of each pass@k and maj@k: powers of two, and all the samples."""
        return sorted({2**n for n in range(self.samples.bit_length())} | {self.samples})

    def best_step(self, validation: list[dict[str, Any]]) -> int | None:
        """Under `select=best`, the earliest step with the best score in the validation log."""
        scored = [line for line in validation if line.get(self.metric) is not None]
        if self.select != "best" or not scored:
            return None
        return max(scored, key=lambda line: line[self.metric])["step"]

    def metrics(self) -> list[str]:
        return [f"{kind}@{k}" for kind in ("pass", "maj") for k in self.sizes()] + ["reward"]


@dataclasses.dataclass(frozen=True)
class CheckpointConfig(Settings):
    every: int = setting(50, "Steps between checkpoints; 0 saves only if interrupted.", least=0)
    keep: int = setting(1, "How many of the latest are kept, beside a selected one.", least=1)
    directory: str = setting(
        "", "A folder or `gs://` path for checkpoints, under the run's name; unset is the workdir."
    )


@dataclasses.dataclass(frozen=True)
class LoggingConfig(Settings):
    tensorboard: bool = setting(True, "Write TensorBoard events into the run directory.")
    wandb_project: str = setting("", "Also log to this Weights & Biases project.")
    profile_step: int = setting(0, "Write a profiler trace of this step; 0 does not.", least=0)
    peak_tflops: float | None = setting(
        None, "One device's peak rate, for utilisation; unset knows some TPUs and GPUs.", least=0
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig(Settings):
    seed: int = setting(0, "Of the weights, the prompt order and sampling.", least=0)
    steps: int = setting(100, "Rollout batches, each with its updates.", least=0)
    max_rollouts: int | None = setting(
        None, "Also stop after the step that has sampled so many training rollouts.", least=1
    )
    recipe: str = setting("", "A published method's settings.", choices=("", *RECIPES))
    model: ModelConfig
    task: TaskConfig
    prompt: PromptConfig
    curriculum: CurriculumConfig
    rollout: RolloutConfig
    episode: EpisodeConfig
    tree: TreeConfig
    process: ProcessConfig
    shaping: ShapingConfig
    advantage: AdvantageConfig
    loss: TrainerLossConfig
    reference: ReferenceConfig
    critic: CriticConfig
    update: UpdateConfig
    optimizer: OptimizerConfig
    warm_start: WarmStartConfig
    mesh: MeshConfig
    eval: EvalConfig
    checkpoint: CheckpointConfig
    logging: LoggingConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        check_credit(self.advantage, self.shaping, group_size=self.rollout.group_size)
        if self.update.minibatches > self.rollout.prompts_per_step:
            raise UsageError(
                f"update.minibatches={self.update.minibatches} is more than the "
                f"rollout.prompts_per_step={self.rollout.prompts_per_step} groups to share out"
            )
        if self.eval.select == "best" and not (self.eval.every and self.checkpoint.every):
            raise UsageError("eval.select=best needs eval.every and checkpoint.every above 0")
        self._check_methods()

    def _check_methods(self) -> None:
        size, tree, process = self.rollout.group_size, self.tree, self.process
        if size == 1 and (not self.uses_critic or self.rollout.flat_groups != "keep"):
            raise UsageError(
                "rollout.group_size must be at least 2, got 1: a group of one is always flat. "
                "Only recipe=ppo with rollout.flat_groups=keep learns from it"
            )
        if tree.depth and (size % tree.leaves() or size == tree.leaves()):
            raise UsageError(
                f"rollout.group_size={size} must hold two or more whole trees, and tree.depth and "
                f"tree.branches give each {tree.leaves()} rollouts"
            )
        if tree.depth and self.task.multi_turn:
            raise UsageError("tree.depth: episodes cannot fork, since their environments cannot")
        if self.advantage.estimator == "tree" and not tree.depth:
            raise UsageError("advantage.estimator=tree needs a tree.depth above 0")
        if process.outcome_weight != 1 and not process.rewards:
            raise UsageError("process.outcome_weight has no effect without process.rewards")
        if process.rewards == "environment" and not all(
            p.environment for p, _ in self.task.parts()
        ):
            raise UsageError("process.rewards=environment needs task.environment")
        for part, _ in self.task.parts():
            if part.maze_hidden and not part.environment:
                raise UsageError("task.maze_hidden needs task.environment=maze to explore it")
            if part.environment == "maze":
                self._check_maze_episodes(part)

    def _check_maze_episodes(self, task: TaskConfig) -> None:
        moves, episode = 2 * (task.maze_size - 1), self.episode
        if episode.max_turns < moves or not (self.model.name or episode.turn_tokens == 1):
            raise UsageError(
                "task.environment=maze takes one move a turn: set episode.turn_tokens=1, and "
                f"episode.max_turns to at least {moves}"
            )
        if "maze" in split_list(f"{task.rewards},{task.eval_rewards}"):
            raise UsageError("the reward `maze` would see only the last move: use `environment`")

    def is_over(self, step: int, rollouts: int) -> bool:
        """Whether a run that has come so far has used its steps or its rollouts."""
        return step >= self.steps or rollouts >= (self.max_rollouts or math.inf)

    @property
    def credits_tokens(self) -> bool:
        """Whether advantages differ along a rollout."""
        if returns_differ_by_token(self.advantage, self.shaping):
            return True
        return bool(self.process.rewards) or self.advantage.estimator in ("gae", "tree")

    @property
    def uses_critic(self) -> bool:
        return self.advantage.estimator == "gae"

    @property
    def uses_reference(self) -> bool:
        return bool(self.loss.kl_coef or self.shaping.kl_coef)

    @property
    def loss_config(self) -> LossConfig:
        return self.loss.as_loss(self.rollout.max_new_tokens)
