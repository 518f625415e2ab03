"""A signal stops a run that is stuck, and the run resumes as if nothing had happened."""

import contextlib
import multiprocessing
import os
import re
import signal
import subprocess
import time

import pytest

from grpo_jax import UsageError
from grpo_jax.engine.engine import Engine
from grpo_jax.records.run import RunDirectory
from grpo_jax.training import interrupts, loop
from grpo_jax.training.checkpoints import saved_steps
from tests.support import history, start_command, tiny_flags, train_tiny, varied

SETTINGS = {"steps": 5, "checkpoint.every": 9, "eval.every": 0, "loss.kl_coef": 0.04}


class Trap:
    """Springs once, in the step after a callback has armed it."""

    def __init__(self, action, after=3):
        self.action, self.after, self.armed = action, after, after == 0

    def arm(self, step, metrics):
        self.armed = step == self.after

    def __call__(self):
        if self.armed:
            self.armed = False
            self.action()


def hang(number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    time.sleep(30)
    pytest.fail("the run waited for a call that hangs")


def swallow():
    with contextlib.suppress(KeyboardInterrupt):
        hang()


def backtrack():
    with subprocess.Popen(["sh", "-c", f"sleep 0.2; kill {os.getpid()}"]):
        re.match(r"(a+)+b", "a" * 30)  # for about a minute, in which no other thread runs
    pytest.fail("the run waited for a regular expression")


def refuse():
    raise ConnectionError("the judge is down")


@pytest.fixture(autouse=True)
def quick_nudges(monkeypatch):
    monkeypatch.setattr(interrupts, "_NUDGE_SECONDS", 0.05, raising=False)
    monkeypatch.setattr(interrupts, "_NUDGES", 10_000, raising=False)  # giving up would end pytest


def stops_and_resumes(tmp_path, trap, settings, stop=KeyboardInterrupt, **given):
    with pytest.raises(stop):
        train_tiny(tmp_path / "run", settings, callbacks=[trap.arm], **given)
    assert saved_steps(tmp_path / "run" / "checkpoints")[-1:] == [trap.after]
    status = RunDirectory(tmp_path / "run").read_summary()["status"]
    assert status == ("interrupted" if stop is KeyboardInterrupt else "failed")
    for name in ("run", "whole"):
        train_tiny(tmp_path / name, settings, **given)
    assert history(tmp_path / "run") == history(tmp_path / "whole")


def scorer(trap):
    def score(completion_ids, **_):
        trap()
        return varied(completion_ids)

    return [score]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "settings", "said"),
    [
        (hang, {}, "SIGTERM: stopping"),
        (lambda: hang(signal.SIGINT), {"rollout.max_lag": 2}, "SIGINT: stopping"),
        (swallow, {"eval.every": 4}, "SIGTERM: stopping"),
        (backtrack, {}, "SIGTERM: stopping"),
    ],
    ids=["SIGTERM", "Ctrl-C, with a lag", "caught by the reward", "a regular expression"],
)
def test_a_signal_breaks_into_a_reward(tmp_path, capsys, action, settings, said):
    trap = Trap(action)
    stops_and_resumes(tmp_path, trap, SETTINGS | settings, rewards=scorer(trap))
    assert capsys.readouterr().err.count(said) == 1


def test_a_signal_in_the_first_evaluation_keeps_the_warm_start(tmp_path):
    trap = Trap(hang, after=0)
    stops_and_resumes(tmp_path, trap, SETTINGS | {"eval.every": 4}, rewards=scorer(trap))


def test_a_judge_that_cannot_be_reached_loses_no_step(tmp_path):
    trap = Trap(refuse)
    stops_and_resumes(tmp_path, trap, SETTINGS, UsageError, rewards=scorer(trap))


@pytest.mark.parametrize(
    ("action", "stop"), [(hang, KeyboardInterrupt), (lambda: [][0], IndexError)]
)
def test_a_stop_in_the_middle_of_sampling_keeps_the_lagging_rollouts(
    tmp_path, monkeypatch, action, stop
):
    trap, run = Trap(action), Engine.run
    monkeypatch.setattr(Engine, "run", lambda *args, **how: (run(*args, **how), trap())[0])
    settings = SETTINGS | {"rollout.max_lag": 2}
    stops_and_resumes(tmp_path, trap, settings, stop, rewards=[varied])


def test_a_signal_does_not_wait_for_an_environment(tmp_path):
    trap = Trap(lambda: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(30) or late.append(1))
    late = []

    class Slow:
        def step(self, action):
            trap()
            return "up", len(action), False

    settings = SETTINGS | {"task.environment": Slow, "task.rewards": "environment"}
    settings |= {"episode.turn_tokens": 1, "episode.max_turns": 2, "episode.timeout": 600}
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path, settings, callbacks=[trap.arm])
    assert (saved_steps(tmp_path / "checkpoints"), late) == ([0, 3], [])


def test_an_update_is_finished_first_even_after_a_second_ctrl_c(tmp_path, monkeypatch):
    def press_twice():
        for _ in range(2):
            signal.raise_signal(signal.SIGINT)

    trap, update = Trap(press_twice), loop.update
    monkeypatch.setattr(loop, "update", lambda *args: (update(*args), trap())[0])
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path, SETTINGS, callbacks=[trap.arm])
    assert saved_steps(tmp_path / "checkpoints") == [0, 4]


def test_a_third_ctrl_c_does_not_wait_and_the_handlers_are_restored():
    before, pressed = signal.getsignal(signal.SIGINT), []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred_interrupts():  # noqa: PT012
        for number in range(9):
            pressed.append(number)
            signal.raise_signal(signal.SIGINT)
    assert (len(pressed), signal.getsignal(signal.SIGINT)) == (3, before)


@pytest.mark.parametrize(("handler", "stops"), [(signal.SIG_DFL, True), (signal.SIG_IGN, False)])
def test_a_closed_terminal_stops_the_run_unless_it_is_under_nohup(handler, stops):
    before = signal.signal(signal.SIGHUP, handler)
    try:
        outcome = pytest.raises(KeyboardInterrupt) if stops else contextlib.nullcontext()
        with outcome, interrupts.deferred_interrupts():
            assert signal.getsignal(signal.SIGHUP) != signal.SIG_DFL
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, before)


def test_writing_to_a_closed_terminal_does_not_turn_the_stop_into_an_error():
    (window, terminal), stderr = os.openpty(), os.dup(2)
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.dup2(terminal, 2)
    os.close(window)
    try:
        with pytest.raises(KeyboardInterrupt), interrupts.deferred_interrupts():  # noqa: PT012
            signal.raise_signal(signal.SIGHUP)
            os.write(2, b"the progress bar")
    finally:
        signal.signal(signal.SIGHUP, before)
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(terminal)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_reward_can_terminate_a_process_of_its_own(capsys):
    with interrupts.deferred_interrupts():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
        child.start()
        child.terminate()
        child.join()
    assert (child.exitcode, capsys.readouterr().err) == (-signal.SIGTERM, "")


STUCK = """
import concurrent.futures, ctypes, os, signal, time

def native():
    lock = ctypes.create_string_buffer(128)
    ctypes.CDLL(None).pthread_mutex_lock(lock)
    os.system(f"(sleep 0.5; kill {{os.getpid()}}) &")
    ctypes.CDLL(None).pthread_mutex_lock(lock)

def pool():
    os.kill(os.getpid(), signal.SIGTERM)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(time.sleep, 600).result()

def score(completions, trainer_state, **_):
    if trainer_state.global_step == 3:
        {}()
    return [len(text) for text in completions]
"""


@pytest.mark.slow
@pytest.mark.parametrize("where", ["native", "pool"])
def test_the_command_saves_and_ends_although_a_reward_never_returns(tmp_path, where):
    (tmp_path / "reward.py").write_text(STUCK.format(where))
    flags = tiny_flags(SETTINGS | {"task.rewards": f"{tmp_path / 'reward.py'}:score"})
    process = start_command("train", *flags, f"--workdir={tmp_path / 'run'}")
    try:
        _, errors = process.communicate(timeout=180)
    finally:
        process.kill()
    assert process.returncode == 128 + signal.SIGTERM
    assert "SIGTERM: stopping" in errors
    assert "Traceback" not in errors
    assert saved_steps(tmp_path / "run" / "checkpoints") == [0, 3]
