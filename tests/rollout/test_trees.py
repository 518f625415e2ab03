import numpy as np
import pytest

from grpo_jax.rollout.steps import Steps
from tests.rollout.collecting import collected
from tests.support import tiny_setup, varied


@pytest.mark.parametrize("wave_size", [None, 4])
def test_a_trees_leaves_share_their_segments_and_then_part(wave_size):
    settings = {"tree.depth": 2, "tree.fork_every": 2, "rollout.step_tokens": 1}
    settings |= {"rollout.group_size": 8, "rollout.wave_size": wave_size, "warm_start.steps": 0}
    rollouts = collected(
        tiny_setup(settings | {"rollout.ignore_stop": True}, rewards=[varied])
    ).batch.rollouts
    np.testing.assert_array_equal(rollouts.level, np.tile([0, 0, 1, 1, 2, 2, 2, 2], (32, 1)))
    for shared, leaves in [(2, 4), (4, 2), (8, 1)]:
        prefixes = rollouts.tokens[:, :shared].reshape(-1, leaves, shared)
        assert (prefixes == prefixes[:, :1]).all()
        assert (prefixes[::2, 0] != prefixes[1::2, 0]).any(axis=1).all()


def test_a_tree_forks_at_delimiters_and_copies_a_rollout_that_ends_early():
    settings = {"tree.depth": 1, "rollout.step_delimiter": "u", "warm_start.steps": 0}
    setup = tiny_setup(settings | {"rollout.prompts_per_step": 16}, rewards=[varied])
    rollouts, words = (
        collected(setup).batch.rollouts,
        (*setup.model.source.tokenizer.words, "", "", ""),
    )
    early = 0
    for row in range(0, 64, 2):
        trunk = rollouts.tokens[row][rollouts.sampled[row] & (rollouts.level[row] == 0)]
        np.testing.assert_array_equal(trunk, rollouts.tokens[row + 1, : len(trunk)])
        assert not any("u" in words[token] for token in trunk[:-1])
        if "u" not in words[trunk[-1]]:
            assert rollouts.length[row] == rollouts.length[row + 1] == len(trunk)
            early += 1
    assert 0 < early < 16


def test_a_tree_does_not_fork_after_a_blank_step(monkeypatch):
    settings = {"tree.depth": 1, "rollout.step_delimiter": "u", "warm_start.steps": 0}
    setup = tiny_setup(settings | {"rollout.prompts_per_step": 16}, rewards=[varied])
    monkeypatch.setattr(Steps, "is_blank", lambda self, piece: "d" not in piece)
    rollouts = collected(setup).batch.rollouts
    forked = rollouts.level.any(axis=1)
    trunks = [row[level == 0] for row, level in zip(rollouts.tokens, rollouts.level, strict=True)]
    texts = np.array(setup.model.source.tokenizer.decode(trunks))
    assert forked.any()
    assert all("d" in text for text in texts[forked])
