import pytest

from grpo_jax import UsageError
from grpo_jax.models.source import ModelConfig, open_model
from grpo_jax.rollout.prompts import PromptConfig, Renderer
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.loading import load_task
from tests.support import TEMPLATE, write_checkpoint


def renderer(folder, template=TEMPLATE, adds_bos=True, room=4000, **settings):
    write_checkpoint(folder, template=template, adds_bos=adds_bos)
    tokenizer = open_model(ModelConfig(name=str(folder)), None).tokenizer
    return Renderer(tokenizer, PromptConfig(**settings), room, 272)


def rendered(renderer, prompt):
    return renderer.render([Example("id", prompt, where="train.csv, row 7")])[0]


def test_a_string_becomes_a_user_message_with_the_settings_around_it(tmp_path):
    settings = {"system": "Be brief.", "instruction": "Box it.", "prefill": "Sure:"}
    render = renderer(tmp_path, template_args='{"enable_thinking": false}', **settings)
    assert rendered(render, "2+2?").text == (
        "<s><system>Be brief.</s><user>2+2? Box it.</s><assistant><quick>Sure:"
    )


def test_messages_keep_their_own_system_prompt_and_are_not_changed(tmp_path):
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    text = rendered(renderer(tmp_path, system="other", instruction="I"), messages).text
    assert text == "<s><system>S</s><user>Q I</s><assistant>"
    assert messages[1]["content"] == "Q"


def test_without_a_template_a_string_stays_raw_and_messages_are_refused(tmp_path):
    render = renderer(tmp_path, template=None)
    assert rendered(render, "2+2=").text == "2+2="
    with pytest.raises(UsageError, match=r"row 7.*no chat template"):
        rendered(render, [{"role": "user", "content": "Q"}])


@pytest.mark.parametrize(
    ("options", "prompt", "count"),
    [
        ({}, "x", 1),
        ({"template": None}, "x", 1),
        ({"template": None}, "<s>x", 1),
        ({"adds_bos": False}, "x", 0),
    ],
)
def test_bos_is_never_doubled_or_invented(tmp_path, options, prompt, count):
    assert rendered(renderer(tmp_path, **options), prompt).tokens.tolist().count(0) == count


def test_an_overlong_prompt_is_found_up_front_counting_its_template(tmp_path):
    # The template adds 19 tokens: two special ones, "<user>" and "<assistant>".
    rows = [{"prompt": "x" * n, "answer": "1"} for n in (1, 21, 22)]
    render = renderer(tmp_path, max_tokens=40)
    render.check_lengths(load_task(TaskConfig(), hold_out=False, examples=rows[:2]))
    with pytest.raises(UsageError, match=r"41 tokens.*prompt\.max_tokens=40"):
        render.check_lengths(load_task(TaskConfig(), hold_out=False, examples=rows))


def test_a_prompt_that_leaves_no_room_for_its_completion_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"row 7.*max_position_embeddings"):
        rendered(renderer(tmp_path, room=19), "x")
