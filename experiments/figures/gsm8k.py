"""A real model on GSM8K, untrained: pass@k beside MaxRL's, and the share of flat groups."""

import dataclasses
import functools
from typing import Any

import numpy as np
from grpo_jax.training.start import warmed_state

from configs.figures import gsm8k as config
from experiments.figures.harness.claims import judge
from experiments.figures.harness.plots import Curve, Panel, doubling, mean_curve
from experiments.figures.harness.session import Session
from grpo_jax import UsageError, terminal
from grpo_jax.config import resolve, to_dict
from grpo_jax.models.transformer import Weights
from grpo_jax.objective import flat_groups, theory
from grpo_jax.rollout.collect import EVALUATION
from grpo_jax.training.setup import Setup, prepare

# A random model on mazes, which needs no download.
_SMOKE = {
    "model.name": "",
    "model.layers": 1,
    "model.width": 16,
    "task.name": "maze",
    "task.eval_size": 2,
    "prompt.instruction": "",
    "rollout.max_new_tokens": 12,
}


def run(session: Session) -> None:
    flags = (_SMOKE if session.smoke else {}) | dict(session.overrides)
    settings = resolve(config.get_config(), flags)
    if settings.eval.samples < (most := max(*config.PUBLISHED, *config.GROUP_SIZES)):
        raise UsageError(f"eval.samples must be at least {most}")
    setup = prepare(settings)
    texts, cut = _sample(session, setup)
    right = {
        name: ~cut
        & [[check(q, t) == 1 for t in row] for q, row in zip(setup.task.test, texts, strict=True)]
        for name, check in config.SCORERS.items()
    }
    counts = {f"right: {name}": marks.sum() for name, marks in right.items()}
    session.table("rollouts", [{"sampled": cut.size, "cut off": cut.sum()} | counts])

    ks, samples = settings.eval.sizes(), settings.eval.samples
    passes = {
        name: np.transpose([theory.pass_at_k(samples, marks.sum(axis=1), k) for k in ks])
        for name, marks in right.items()
    }
    by_question = [dict(zip(ks, row, strict=True)) for row in passes[config.JUDGED]]
    session.table("verdicts", judge(config.CLAIMS, by_question))

    paper = Curve("paper", list(config.PUBLISHED), list(config.PUBLISHED.values()), kind="points")
    scores = [*(mean_curve(name, ks, rows) for name, rows in passes.items()), paper]
    against_k = Panel(f"pass@k on {len(cut)} questions", "k", scores, doubling(ks))
    session.figure("gsm8k", [against_k, _flat(right[config.JUDGED])])


def _sample(session: Session, setup: Setup) -> tuple[np.ndarray, np.ndarray]:
    """The rollouts' texts[questions, samples], and which were cut off.

    Questions are stored as they finish.
    """
    settings, collector, questions = setup.config, setup.collector, setup.task.test
    sampling = dataclasses.replace(
        settings.rollout.sampling, temperature=settings.eval.temperature, top_p=settings.eval.top_p
    )

    @functools.cache
    def weights() -> Weights:
        return warmed_state(setup).decoding_weights(setup.dtype, setup.mesh)

    def answer(first: int) -> dict[str, Any]:
        asked = questions[first : first + config.QUESTIONS_AT_ONCE]
        batch, _ = collector.sample_groups(
            weights(),
            collector.renderer.render(asked),
            settings.eval.samples,
            sampling,
            setup.task.eval_scorer,
            key=(settings.seed, EVALUATION, first, 0),
            finished_steps=0,
        )
        terminal.say(f"[{first + len(asked)}/{len(questions)}] questions sampled")
        return {"text": batch.text, "cut": batch.finish == "length"}

    results = [
        session.remembered(f"questions/{i}", to_dict(settings), functools.partial(answer, i))
        for i in range(0, len(questions), config.QUESTIONS_AT_ONCE)
    ]
    texts, cut = (np.concatenate([r[key] for r in results]) for key in ("text", "cut"))
    return texts.reshape(len(questions), -1), cut.reshape(len(questions), -1)


def _flat(right: np.ndarray) -> Panel:
    sizes, rates = config.GROUP_SIZES, right.mean(axis=1)
    measured = [
        np.mean(flat_groups(right[:, : right.shape[1] // n * n].reshape(len(right), -1, n)), axis=1)
        for n in sizes
    ]
    forms = {"closed form, each question's rate": rates, "closed form, mean rate": rates.mean()}
    curves = [mean_curve(config.JUDGED, sizes, np.transpose(measured))] + [
        Curve(label, sizes, [theory.flat_probability(p, n).mean() for n in sizes], kind="reference")
        for label, p in forms.items()
    ]
    return Panel("Share of flat groups", "group size", curves, doubling(sizes))
