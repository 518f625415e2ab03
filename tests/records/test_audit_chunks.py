import errno
import hashlib
import os
import weakref

import jax
import numpy as np
import pyarrow.parquet as pq
import pytest

from grpo_jax.errors import UsageError
from grpo_jax.records import audit, chunks
from grpo_jax.records.audit import AuditWriter, read_records, recorded_steps
from tests.records.batches import make_record

NAN = float("nan")


@pytest.fixture(autouse=True)
def _no_timer(monkeypatch):
    monkeypatch.setattr(audit, "_SECONDS", float("inf"))


def write(directory, *spans):
    """A chunk for each span of steps, in which a step's first reward is its number."""
    writer = AuditWriter(directory, spans[0][0] - 1)
    for span in spans:
        for step in span:
            writer.add(step, make_record([[step, 0]]))
        writer.flush()
    writer.close()
    return sorted(directory.iterdir())


def first_rewards(directory, **options):
    return {step: r.selection.reward[0] for step, r in read_records(directory, **options)}


def test_every_field_comes_back(tmp_path):
    plain = make_record([[1, 0], [0, 0, 1]])
    rich = make_record(
        [[1, NAN, 0], [0.7]],
        reward_names=("a", "b"),
        components=[[1, 2], [NAN, NAN], [0, NAN], [0.7, -1]],
        rescored=[[1, 3], [NAN, 0], [0, 0], [0.5, 1]],
        weights=[[1, 0.5]] * 3 + [[0, 2]],
        correctness=[0, 0, 0, 1],
        outcome=["accepted", "flat"],
        round=[0, 0, 1, 0],
        length=[1, 2, 2, 1],
        width=2,
        mask=[[1, 0], [0, 0], [1, 1], [1, 0]],
        advantage=[[1, 0], [0, 0], [-1, -2], [0, 0]],
        ref_logp=[[-1, 0], [-2, -3], [-4, -5], [-6, 0]],
        old_logp=[[-2, 0], [-3, -4], [-5, -6], [-7, 0]],
        values=[[1, 0], [2, 3], [4, 5], [6, 0]],
        returns=[[2, 0], [3, 4], [5, 6], [7, 0]],
        token_entropy=[[3, 0], [4, 5], [6, 7], [8, 0]],
        step_rewards=[[1, 0], [NAN, 1], [0, NAN], [2, 0]],
        observed=[[0, 0], [0, 1], [0, 0], [0, 0]],
        level=[[0, 0], [0, 1], [0, 1], [0, 0]],
        turns=[1, 2, 1, 1],
        malformed=[0, 1, 0, 0],
        text=["", "\x1b[2J\x00", "迷路 🙂", "=1+1"],
        answer=[None, "", "x", None],
        extra=[None, '{"why": 1}', None, None],
    )
    written = [plain, make_record([[0, 1]]), rich, plain]
    writer = AuditWriter(tmp_path, 0)
    for step, record in enumerate(written, 1):
        writer.add(step, record)
    writer.close()
    assert recorded_steps(tmp_path) == [1, 2, 3, 4]
    for before, (_, after) in zip(written, read_records(tmp_path), strict=True):
        assert jax.tree.structure(after) == jax.tree.structure(before)
        pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
        for (path, value), read in pairs:
            np.testing.assert_equal(list(read), list(value), jax.tree_util.keystr(path))


def test_a_chunk_is_plain_parquet_without_padding(tmp_path):
    (path,) = write(tmp_path, [1, 2])
    assert path.name.split(".")[1] == hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    rows = pq.read_table(path).to_pylist()
    assert [row["step"] for row in rows] == [1, 2]
    assert [rollout["tokens"] for rollout in rows[0]["rollouts"]] == [[1], [5, 6]]


def test_half_a_surrogate_pair_is_spelt_out():
    content = chunks.encode([(1, make_record([[0, 1]], answer=["a\ud83d", None]))])
    assert chunks.decode(content)[0][1].batch.rewards.answer.tolist() == ["a\\ud83d", None]


@pytest.mark.parametrize("step", range(7))
def test_resuming_drops_later_steps_and_half_written_files(tmp_path, step):
    write(tmp_path, [1, 2, 3], [4, 5, 6])
    (tmp_path / "00000007-00000009.0123456789abcdef.parquet.77.partial").write_bytes(b"PAR1")
    AuditWriter(tmp_path, step).close()
    assert first_rewards(tmp_path) == {s: s for s in range(1, step + 1)}
    assert not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:50] + b"\xff\xfe" + b[52:]])
def test_a_damaged_chunk_is_named_and_the_rest_is_read(tmp_path, damage):
    _, middle, _ = write(tmp_path, [1], [2, 3], [4])
    middle.write_bytes(damage(middle.read_bytes()))
    problems = []
    assert first_rewards(tmp_path, steps={1, 4}, problems=problems) == {1: 1, 4: 4}
    assert not problems  # it was not opened
    assert first_rewards(tmp_path, problems=problems) == {1: 1, 4: 4}
    assert len(problems) == 1
    assert middle.name in problems[0]


def test_a_later_format_asks_for_an_upgrade(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(chunks, "FORMAT_VERSION", 99)
        write(tmp_path, [1])
    problems = []
    assert not first_rewards(tmp_path, problems=problems)
    assert "upgrade" in problems[0]


@pytest.mark.parametrize(("limit", "value"), [("_SECONDS", 0), ("_ROLLOUTS", 4), ("_TOKENS", 18)])
def test_records_reach_the_disk_and_leave_memory_unasked(tmp_path, monkeypatch, limit, value):
    monkeypatch.setattr(audit, limit, value)
    writer, alive = AuditWriter(tmp_path, 0), []
    for step in range(1, 21):
        writer.add(step, record := make_record([[0, 1]]))
        alive.append(weakref.ref(record.batch.rollouts.tokens))
    assert len(recorded_steps(tmp_path)) >= 18
    assert sum(tokens() is not None for tokens in alive) <= 4
    writer.close()


def test_a_full_disk_is_a_message_that_masks_no_other_error(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    writer = AuditWriter(tmp_path, 0)
    writer.add(1, make_record([[0, 1]]))
    for call in (writer.flush, writer.flush, writer.close):  # no checkpoint may follow a lost chunk
        with pytest.raises(UsageError, match="No space left"):
            call()
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        writer.close()
    assert not list(tmp_path.iterdir())
