"""A real model on GSM8K, untrained: pass@k beside MaxRL's, and the share of flat groups."""

import functools
from typing import Any

import numpy as np

from configs.figures import gsm8k as config
from experiments.figures.harness.claims import Claim, judge
from experiments.figures.harness.plots import Curve, Panel, doubling, mean_curve
from experiments.figures.harness.session import Session
from grpo_jax import Engine, UsageError, terminal
from grpo_jax.config import resolve, to_dict
from grpo_jax.objective import flat_groups, theory
from grpo_jax.rollout.collect import EVALUATION
from grpo_jax.training.config import RunConfig
from grpo_jax.training.setup import prepare
from grpo_jax.training.warm_start import warm_start

ABOUT = """MaxRL's paper (arXiv:2602.02710) gives the scores of untrained SmolLM2-360M-Instruct on
GSM8K-Platinum. Here that model answers 32 of GSM8K's test questions 32 times each, with the paper's
instruction and sampling, but in at most 512 tokens where the paper allows 2,048. The 7% that are
cut off count as wrong. The model seldom boxes its answer, so the claims score its last number,
which is close to the paper's Math-Verify. That choice was made after reading four questions'
answers. Intervals are over questions. Offline, `--config.task.source_dir` names a folder with
GSM8K's two JSONL files."""
PUBLISHED = {1: 0.07, 32: 0.54}  # pass@k on GSM8K-Platinum, read off the paper's plot
TOLERANCE = {1: 0.05, 32: 0.15}
GROUP_SIZES = (2, 4, 8, 16)
# The model seldom boxes its answer. The paper's Math-Verify then takes the last expression, while
# our `math` refuses a last sentence with several numbers.
JUDGED = "last number"
REWARDS = {JUDGED: "last_number", "strict verifier": "math"}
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


def _near_published(k: int) -> list[Claim]:
    """Two one-sided tests over questions. The scores agree if both hold."""
    ours, theirs = (lambda question: question[k]), (lambda _: PUBLISHED[k])
    text, paper = f"pass@{k} is at most {TOLERANCE[k]}", f"About {PUBLISHED[k]}"
    return [
        Claim(f"{text} below the paper's", ours, theirs, -TOLERANCE[k], paper=paper),
        Claim(f"{text} above the paper's", theirs, ours, -TOLERANCE[k], paper=paper),
    ]


CLAIMS = [claim for k in PUBLISHED for claim in _near_published(k)]


def run(session: Session) -> None:
    flags = (_SMOKE if session.smoke else {}) | dict(session.overrides)
    settings = resolve(config.get_config(), flags | {"task.eval_rewards": list(REWARDS.values())})
    if settings.eval.samples < (most := max(*PUBLISHED, *GROUP_SIZES)):
        raise UsageError(f"eval.samples must be at least {most}")
    scores, cut = _sample(session, settings)
    right = {name: ~cut & (scores[..., i] == 1) for i, name in enumerate(REWARDS)}
    counts = {f"right: {name}": marks.sum() for name, marks in right.items()}
    session.table("rollouts", [{"sampled": cut.size, "cut off": cut.sum()} | counts])

    ks, samples = settings.eval.sizes(), settings.eval.samples
    passes = {
        name: np.transpose([theory.pass_at_k(samples, marks.sum(axis=1), k) for k in ks])
        for name, marks in right.items()
    }
    by_question = [dict(zip(ks, row, strict=True)) for row in passes[JUDGED]]
    session.conclude(judge(CLAIMS, by_question), unit="questions")

    paper = Curve("paper", list(PUBLISHED), list(PUBLISHED.values()), kind="points")
    curves = [*(mean_curve(name, ks, rows) for name, rows in passes.items()), paper]
    against_k = Panel(f"pass@k on {len(cut)} questions", "k", curves, doubling(ks))
    session.figure("gsm8k", [against_k, _flat(right[JUDGED])])


def _sample(session: Session, settings: RunConfig) -> tuple[np.ndarray, np.ndarray]:
    """The rollouts' rewards[questions, samples, REWARDS], and which rollouts were cut off.

    Questions are stored as they finish, with the rollouts' texts.
    """
    model, collector = prepare(settings)
    questions = collector.task.test

    @functools.cache
    def engine() -> Engine:
        policy, base = warm_start(settings.warm_start, model, collector)
        loaded = Engine(model)
        loaded.set_weights(base | policy)
        return loaded

    def answer(first: int) -> dict[str, Any]:
        asked = questions[first : first + config.QUESTIONS_AT_ONCE]
        (_, _, rollouts, rewards), _ = collector.sample_groups(
            engine(),
            collector.renderer.render(asked),
            settings.eval.samples,
            settings.eval.sampling(settings.rollout.sampling),
            collector.task.eval_scorer,
            key=(settings.seed, EVALUATION, first, 0),
            finished_steps=0,
        )
        terminal.say(f"[{first + len(asked)}/{len(questions)}] questions sampled")
        cut = rollouts.finish == "length"
        return {"text": rollouts.text, "rewards": rewards.components, "cut": cut}

    results = [
        session.remembered(f"questions/{i}", to_dict(settings), functools.partial(answer, i))
        for i in range(0, len(questions), config.QUESTIONS_AT_ONCE)
    ]
    scores, cut = (np.concatenate([r[key] for r in results]) for key in ("rewards", "cut"))
    return scores.reshape(len(questions), -1, len(REWARDS)), cut.reshape(len(questions), -1)


def _flat(right: np.ndarray) -> Panel:
    sizes, rates = GROUP_SIZES, right.mean(axis=1)
    measured = [
        np.mean(flat_groups(right[:, : right.shape[1] // n * n].reshape(len(right), -1, n)), axis=1)
        for n in sizes
    ]
    forms = {"closed form, each question's rate": rates, "closed form, mean rate": rates.mean()}
    curves = [mean_curve(JUDGED, sizes, np.transpose(measured))] + [
        Curve(label, sizes, [theory.flat_probability(p, n).mean() for n in sizes], kind="reference")
        for label, p in forms.items()
    ]
    return Panel("Share of flat groups", "group size", curves, doubling(sizes))
