import numpy as np

from grpo_jax import presets
from tests.rollout.collecting import collected
from tests.support import setup_of, write_checkpoint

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
    return setup_of(presets.files(), values | (settings or {}), examples=rows, rewards=rewards)


def test_a_chat_episode_is_one_transcript_whose_observations_get_no_loss(tmp_path):
    seen = []

    def listens(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    settings = {"rollout.stop_strings": list("aeiouAEIOU")}
    setup = chat_setup(tmp_path, ["a", "b", "c", "d"], settings, ["environment", listens])
    (_, _, rollouts, rewards), _, _, credit = collected(setup)
    assert set(rollouts.finish) >= {"done", "length"}
    assert len(set(rollouts.turns)) > 2
    assert not (credit.mask & rollouts.observed).any()
    assert (credit.mask | rollouts.observed).sum() == rollouts.length.sum()
    starts = {}
    for row in np.flatnonzero(rollouts.turns > 1):
        assert [m["role"] for m in seen[row][:3]] == ["assistant", "user", "assistant"]
        said = seen[row][1]["content"]
        starts.setdefault(rollouts.group[row], set()).add(said.rstrip("."))
        # The template's own "</s>" is a special token, which decodes to nothing. The text's is not.
        assert f"<user>{said}<assistant>" in rollouts.text[row]
        assert rollouts.malformed[row] == 1
    assert [len(texts) for texts in starts.values()] == [1] * len(starts)
    assert len(set.union(*starts.values())) > 1
    done = rollouts.finish == "done"
    np.testing.assert_array_equal(rewards.score[done], 0.5 * rollouts.turns[done])


def test_a_failing_environment_ends_its_own_episodes_and_a_flood_is_cut(tmp_path):
    from grpo_jax.user_code import load_module

    kinds = ["raises", "hangs", "floods", "fine"]
    setup = chat_setup(tmp_path, kinds, {"episode.timeout": 1.0, "episode.max_turns": 2})
    (_, prompts, rollouts, rewards), selection, _, _ = collected(setup)
    rows = {kind: np.array([kind in p for p in prompts.text])[rollouts.group] for kind in kinds}
    failed = rows["raises"] | rows["hangs"]
    np.testing.assert_array_equal(rollouts.finish == "error", failed)
    np.testing.assert_array_equal(np.isnan(selection.reward), failed)
    assert all("KeyError" in extra for extra in rewards.extra[rows["raises"]])
    assert all("no answer in 1 s" in extra for extra in rewards.extra[rows["hangs"]])
    assert all(
        f"<user>{'x' * 12} [cut]<assistant>" in text for text in rollouts.text[rows["floods"]]
    )
    assert set(rollouts.finish[rows["floods"]]) == {"turns"}
    assert load_module(f"{tmp_path}/envs.py").closed.count("fine") == 4


def test_tools_are_described_by_the_template_or_else_in_the_system_message(tmp_path):
    native = "{% for t in tools or [] %}<{{ t.function.name }}>{% endfor %}"
    native += "{% for m in messages %}{{ m.content }}{% endfor %}"
    texts = []
    for name, options in [("native", {"template": native}), ("plain", {})]:
        values = {"model.name": write_checkpoint(tmp_path / name, **options), "eval.every": 0}
        values |= {"task.tools": "calculator", "mesh.fsdp": 1}
        setup = setup_of(presets.files(), values, examples=[{"prompt": "1+1", "answer": 2}])
        texts.append(setup.collector.renderer.render(setup.collector.task.train)[0].text)
    assert texts[0] == "<calculator>1+1"
    assert texts[1].startswith("<s><system>You can call these tools")
    assert '"name": "calculator"' in texts[1]
