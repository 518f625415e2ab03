"""Episodes and trees, against one plain forward pass over each whole transcript."""

import numpy as np
import pytest

from grpo_jax import presets
from grpo_jax.config import resolve
from grpo_jax.rollout import judging
from grpo_jax.rollout.curriculum import Curriculum
from grpo_jax.training.setup import prepare
from grpo_jax.training.start import warmed_state
from tests.support import naive_logp, tiny_setup, varied, write_checkpoint

ENVIRONMENTS = """
import asyncio
from grpo_jax.tasks import Step
closed = []

class Echo:
    def __init__(self, seed, kind):
        self.seed, self.kind, self.turn = seed, kind, 0
    async def step(self, action):
        self.turn += 1
        if self.kind == "raises": raise KeyError("lost")
        if self.kind == "hangs": await asyncio.sleep(60)
        if self.kind == "floods": return "x" * 10**7, 1.0
        text = f"{self.seed % 100}</s>" + "." * (len(action) % 4)
        return Step(text, 0.5, sum(action.encode()) % 3 == 0, malformed=self.turn == 1)
    def close(self):
        closed.append(self.kind)
"""


def collected(setup):
    state = warmed_state(setup)
    weights = state.decoding_weights(setup.dtype, setup.mesh)
    batch, _, _ = setup.collector.collect(weights, 1, 0, Curriculum(setup.config.curriculum, {}))
    logp, entropy = naive_logp(
        setup.learner.model, state.policy, batch.prompt_tokens, batch.group, batch.tokens
    )
    np.testing.assert_allclose(batch.old_logp, logp * batch.sampled, atol=2e-5)
    if not setup.config.rollout.stop_strings:
        mean = (entropy * batch.sampled).sum(axis=1) / batch.output_tokens
        np.testing.assert_allclose(batch.entropy, mean, atol=1e-4)
    return batch


def chat_setup(folder, kinds, settings=None, rewards=None):
    (folder / "envs.py").write_text(ENVIRONMENTS)
    values = {
        "model.name": write_checkpoint(folder / "model"),
        "task.environment": f"{folder}/envs.py:Echo",
        "episode.turn_tokens": 6,
        "episode.observation_tokens": 12,
        "rollout.prompts_per_step": len(kinds),
        "rollout.group_size": 4,
        "rollout.max_new_tokens": 100,
        "eval.every": 0,
        "mesh.fsdp": 1,
    }
    rows = [{"prompt": [{"role": "user", "content": kind}], "kind": kind} for kind in kinds]
    return prepare(
        resolve(presets.files(), values | (settings or {})), examples=rows, rewards=rewards
    )


def test_a_chat_episode_is_one_transcript_whose_observations_get_no_loss(tmp_path):
    seen = []

    def listens(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    settings = {"rollout.stop_strings": list("aeiouAEIOU")}
    setup = chat_setup(tmp_path, ["a", "b", "c", "d"], settings, ["environment", listens])
    batch, config = collected(setup), setup.config
    assert set(batch.finish) >= {"done", "length"}
    assert len(set(batch.turns)) > 2
    batch = judging.credited(batch, config.advantage, config.shaping, config.process, config.tree)
    assert not (batch.mask & batch.observed).any()
    assert (batch.mask | batch.observed).sum() == batch.length.sum()
    starts = {}
    for row in np.flatnonzero(batch.turns > 1):
        assert [m["role"] for m in seen[row][:3]] == ["assistant", "user", "assistant"]
        said = seen[row][1]["content"]
        starts.setdefault(batch.group[row], set()).add(said.rstrip("."))
        # The template's own "</s>" is a special token, which decodes to nothing. The text's is not.
        assert f"<user>{said}<assistant>" in batch.text[row]
        assert batch.malformed[row] == 1
    assert [len(texts) for texts in starts.values()] == [1] * len(starts)
    assert len(set.union(*starts.values())) > 1
    done = batch.finish == "done"
    np.testing.assert_array_equal(batch.score[done], 0.5 * batch.turns[done])


def test_a_failing_environment_ends_its_own_episodes_and_a_flood_is_cut(tmp_path):
    from grpo_jax.user_code import load_module

    kinds = ["raises", "hangs", "floods", "fine"]
    setup = chat_setup(tmp_path, kinds, {"episode.timeout": 1.0, "episode.max_turns": 2})
    batch = collected(setup)
    rows = {kind: np.array([kind in p for p in batch.prompt])[batch.group] for kind in kinds}
    failed = rows["raises"] | rows["hangs"]
    np.testing.assert_array_equal(batch.finish == "error", failed)
    np.testing.assert_array_equal(np.isnan(batch.reward), failed)
    assert all("KeyError" in extra for extra in batch.extra[rows["raises"]])
    assert all("no answer in 1 s" in extra for extra in batch.extra[rows["hangs"]])
    assert all(f"<user>{'x' * 12} [cut]<assistant>" in text for text in batch.text[rows["floods"]])
    assert set(batch.finish[rows["floods"]]) == {"turns"}
    assert load_module(f"{tmp_path}/envs.py").closed.count("fine") == 4


def test_tools_are_described_by_the_template_or_else_in_the_system_message(tmp_path):
    native = "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}"
    native += "{% for m in messages %}{{ m.content }}{% endfor %}"
    texts = []
    for name, options in [("native", {"template": native}), ("plain", {})]:
        values = {"model.name": write_checkpoint(tmp_path / name, **options), "eval.every": 0}
        values |= {"task.tools": "calculator", "mesh.fsdp": 1}
        setup = prepare(resolve(presets.files(), values), examples=[{"prompt": "1+1", "answer": 2}])
        texts.append(setup.collector.renderer.render(setup.task.train)[0].text)
    assert texts[0] == "<calculator>1+1"
    assert texts[1].startswith("<s><system>You can call these tools")
    assert '"name": "calculator"' in texts[1]


@pytest.mark.parametrize("wave_size", [None, 4])
def test_a_trees_leaves_share_their_segments_and_then_part(wave_size):
    settings = {"tree.depth": 2, "tree.fork_every": 2, "rollout.step_tokens": 1}
    settings |= {"rollout.group_size": 8, "rollout.wave_size": wave_size, "warm_start.steps": 0}
    batch = collected(tiny_setup(settings | {"rollout.ignore_stop": True}, rewards=[varied]))
    np.testing.assert_array_equal(batch.level, np.tile([0, 0, 1, 1, 2, 2, 2, 2], (32, 1)))
    for shared, leaves in [(2, 4), (4, 2), (8, 1)]:
        prefixes = batch.tokens[:, :shared].reshape(-1, leaves, shared)
        assert (prefixes == prefixes[:, :1]).all()
        assert (prefixes[::2, 0] != prefixes[1::2, 0]).any(axis=1).all()


def test_a_tree_forks_at_delimiters_and_copies_a_rollout_that_ends_early():
    settings = {"tree.depth": 1, "rollout.step_delimiter": "u", "warm_start.steps": 0}
    setup = tiny_setup(settings | {"rollout.prompts_per_step": 16}, rewards=[varied])
    batch, words = collected(setup), (*setup.source.tokenizer.words, "", "", "")
    early = 0
    for row in range(0, 64, 2):
        trunk = batch.tokens[row][batch.sampled[row] & (batch.level[row] == 0)]
        np.testing.assert_array_equal(trunk, batch.tokens[row + 1, : len(trunk)])
        assert not any("u" in words[token] for token in trunk[:-1])
        if "u" not in words[trunk[-1]]:
            assert batch.length[row] == batch.length[row + 1] == len(trunk)
            early += 1
    assert 0 < early < 16
