import numpy as np
import pytest

from grpo_jax.records.alerts import find_alerts

CONFIG = {"task": {"eval_rewards": "maze"}, "rollout": {"prompts_per_step": 16}}
STEPS = 200


def simulate(seed=0, *, train=(0.3, 0.7), held_out=None, prompts=16, count=128, **trends):
    """Logs of a noisy run. Each trend passes through its values at even intervals."""
    rng = np.random.default_rng(seed)

    def at(values, step):
        return np.interp(step, np.linspace(0, STEPS, len(values)), values)

    def rates(mean, size):  # prompts differ in difficulty
        return rng.beta(2 * mean + 1e-6, 2 * (1 - mean) + 1e-6, size)

    trends = {"completion_length": [20], "entropy": [0.6], "truncated_share": [0.02]} | trends
    metrics = []
    for step in range(1, STEPS + 1):
        passed = rng.binomial(8, rates(at(train, step), prompts)) / 8
        line = {name: at(values, step) * rng.lognormal(0, 0.15) for name, values in trends.items()}
        line |= {"all_failed_share": (passed == 0).mean(), "all_solved_share": (passed == 1).mean()}
        line |= {"informative_share": ((passed > 0) & (passed < 1)).mean()}
        metrics.append(line | {"step": step, "reward": passed.mean()})
    evaluations = [
        {"step": step, "count": count, "pass@1": rates(at(held_out or train, step), count).mean()}
        for step in range(0, STEPS + 1, 20)
    ]
    return metrics, evaluations


def kinds(logs, config=CONFIG):
    return [alert.kind for alert in find_alerts(config, *logs)]


@pytest.mark.parametrize(("prompts", "count"), [(2, 16), (16, 128)])
@pytest.mark.parametrize("train", [(0.3, 0.3), (0.1, 0.8), (0.1, 0.8, 0.8, 0.8, 0.8)])
def test_honest_runs_are_quiet(train, prompts, count):
    config = CONFIG | {"rollout": {"prompts_per_step": prompts}}
    for seed in range(10):
        assert not kinds(simulate(seed, train=train, prompts=prompts, count=count), config)


@pytest.mark.parametrize(
    ("run", "kind", "words"),
    [
        ({"train": (0.3, 0.8), "held_out": (0.3, 0.3)}, "loophole", "audit RUN --step"),
        ({"train": (0.1, 0.5, 0.85), "held_out": (0.1, 0.5, 0.3)}, "loophole", "rose from"),
        ({"train": (0.5, 1, 1)}, "informative_share", "harder prompts"),
        ({"train": (0.5, 0, 0)}, "informative_share", "easier prompts"),
        ({"train": (0, 0)}, "informative_share", "No group in the first 10 steps"),
        ({"train": (0.3,), "completion_length": (20, 90)}, "length", "running away"),
        ({"train": (0.3,), "completion_length": (20, 1, 1)}, "length", "collapsing"),
        ({"completion_length": (20, 35), "truncated_share": (0, 0.6)}, "length", "cut off"),
        ({"entropy": (0.6, 0.4, 3)}, "entropy", "running away"),
        ({"train": (0.3,), "entropy": (0.6, 0.01, 0.01)}, "entropy", "collapsing"),
    ],
)
def test_each_fault_is_told_once(run, kind, words):
    (alert,) = find_alerts(CONFIG, *simulate(**run))
    assert alert.kind == kind
    assert words in alert.message


@pytest.mark.parametrize(
    "run",
    [
        {"completion_length": (20, 60)},  # longer and better
        {"completion_length": (20, 2), "entropy": (0.6, 0.01)},  # shorter, surer and better
        {"train": (0.2, 0.6), "held_out": (0.6, 0.6)},  # sampling catches up with greedy decoding
    ],
)
def test_changes_that_come_with_learning_are_no_fault(run):
    assert not kinds(simulate(**run))


def test_a_loophole_needs_an_independent_scorer():
    logs = simulate(train=(0.3, 0.8), held_out=(0.3, 0.3))
    assert not kinds(logs, {"task": {"eval_rewards": ""}})
    assert kinds(logs, {"task": {"mix": [{"eval_rewards": "maze"}]}}) == ["loophole"]


def test_a_graded_scorer_that_rises_or_a_penalty_that_falls_is_no_loophole():
    metrics, evaluations = simulate(train=(0.3, 0.8), held_out=(0, 0))
    assert not kinds((metrics, [e | {"reward": e["step"] / 400} for e in evaluations]))
    assert not kinds(([m | {"shaping": m["reward"] - 0.3} for m in metrics], evaluations))


@pytest.mark.filterwarnings("error")
def test_missing_and_odd_values_are_passed_over():
    lines = [{"step": step, "reward": None, "entropy": "high"} for step in range(60)]
    assert not kinds((lines, [{"step": 0}, {"step": 50, "pass@1": 0.5, "count": 4}]))
    assert not kinds(([], []), {})
