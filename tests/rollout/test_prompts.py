from unittest import mock

import pytest

from grpo_jax import UsageError, presets
from grpo_jax.config import resolve
from grpo_jax.models.source import ModelConfig, open_model
from grpo_jax.rollout.prompts import PromptConfig, Renderer
from grpo_jax.tasks import tools
from grpo_jax.tasks.calculator import calculator
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.example import Example
from grpo_jax.tasks.loading import load_task
from grpo_jax.training.setup import Loaded, open_inputs
from grpo_jax.training.warm_start import _demonstrations
from tests.rollout.speaking import chat_setup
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


def test_where_roles_must_alternate_several_observations_share_a_message(tmp_path):
    strict = (
        "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('Roles must alternate') }}{% endif %}{% endfor %}"
    )
    render = renderer(tmp_path, template=strict + TEMPLATE)
    render.stages["sums"] = tools.stage([calculator])
    *observations, expected = render.tokenizer.encode(
        ["1", "2", "3", "<user>1\n2\n3</s><assistant>"], add_special=False
    )
    example = Example("id", "Add.", task="sums")
    assert render.between_turns(example, observations, stopped=True) == expected


@pytest.mark.parametrize(
    ("stops", "chat", "expected"), [([1, 2], True, 2), ([1, 2], False, 1), ([1], True, 1)]
)
def test_a_demonstration_ends_as_the_template_ends_a_turn(tmp_path, stops, chat, expected):
    template = TEMPLATE.replace("</s>", "<end>\n")  # EOS is 1, and <end> is 2
    write_checkpoint(tmp_path, {"eos_token_id": stops}, template=template)
    config = resolve(presets.files(), {"model.name": str(tmp_path), "prompt.chat": chat})
    rows = [{"prompt": "2+2?", "answer": "4"}]
    _, collector = open_inputs(config, examples=rows, eval_examples=[{**rows[0], "prompt": "3+1?"}])
    sequences, mask = _demonstrations(collector, collector.task.train[:1], 0)
    assert sequences.tokens[mask].tolist()[1:] == [expected]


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


def fitted(folder, prompts, **overrides):
    """The task of a run on these prompts, evaluated on the last two."""
    write_checkpoint(folder)
    rows = [{"prompt": prompt, "answer": "1"} for prompt in prompts]
    settings = {"model.name": str(folder), "prompt.max_tokens": 40} | overrides
    config = resolve(presets.files(), settings)
    return open_inputs(config, examples=rows, eval_examples=rows[-2:])[1].task


def test_overlong_prompts_are_counted_up_front_with_their_template_or_skipped(tmp_path):
    # The template adds 19 tokens: two special ones, "<user>" and "<assistant>".
    prompts = ["x" * n for n in (22, 1, 21, 23)]
    with pytest.raises(UsageError, match=r"3 of the 6 rows.*\n.*row 1: .*41 tokens.*max_tokens=40"):
        fitted(tmp_path, prompts)
    task = fitted(tmp_path, prompts, **{"task.bad_rows": "skip"})
    assert [[len(e.prompt) for e in split] for split in (task.train, task.test)] == [[1, 21], [21]]
    assert task.notes[-1].startswith("Skipped 3 of the 6 rows")


def test_messages_count_their_template_even_where_text_has_none(tmp_path):
    template = "x" * 200 + TEMPLATE
    rows = [{"prompt": p, "answer": 1} for p in ("x", [{"role": "user", "content": "x"}])]
    (source,) = load_task(TaskConfig(), hold_out=False, examples=rows).sources.values()
    render = renderer(tmp_path, template, chat=False, max_tokens=200)
    assert [index for index, _ in render.overlong(source, "train")] == [1]


def test_a_huge_text_is_never_tokenised_whole(tmp_path):
    render, huge = renderer(tmp_path), "ab cd " * 2_400_000
    with mock.patch.object(render.tokenizer, "encode", wraps=render.tokenizer.encode) as encode:
        with pytest.raises(UsageError, match=r"row 7.*at least.*prompt\.max_tokens=1024"):
            rendered(render, huge)
        assert render.observation(huge, 4, 64)[0] == "ab cd [cut]"
    assert max(len(call.args[0][0]) for call in encode.call_args_list) < 100_000


def test_a_huge_demonstration_is_refused_by_its_start(tmp_path):
    rows = [{"prompt": "Say it.", "answer": "1", "demonstration": "ab cd " * 2_400_000}]
    collector = chat_setup(tmp_path, rows).collector
    tokenizer = collector.renderer.tokenizer
    refusal = pytest.raises(UsageError, match=r"row 1: the demonstration .* 8,192 positions")
    with mock.patch.object(tokenizer, "encode", wraps=tokenizer.encode) as encode, refusal:
        _demonstrations(collector, collector.task.train[:], 0)
    assert max(len(call.args[0][0]) for call in encode.call_args_list) < 100_000


def test_a_long_text_that_fits_is_tokenised_whole(tmp_path):
    render = renderer(tmp_path, None, adds_bos=False, room=10**6, max_tokens=40_000)
    assert len(rendered(render, "ab" * 40_000).tokens) == 40_000


def test_the_date_setting_is_what_a_template_takes_for_today(tmp_path):
    template = (
        "\n{% if strftime_now is defined %}{% set style = '%A %-m/%Y-%m-%d' %}"
        '{{ strftime_now("%d %b %Y") + ", " + strftime_now(style) }}{% endif %}'
    )
    render = renderer(tmp_path, template + TEMPLATE, date="2024-02-29")
    assert rendered(render, "x").text == (
        "\n29 Feb 2024, Thursday 2/2024-02-29<s><user>x</s><assistant>"
    )


def test_runs_of_a_sweep_each_get_their_own_prompt_template():
    loaded, rows = Loaded(), [{"nums": [2, 5, 1], "target": 11}]
    settings = {"model.name": "", "eval.every": 0, "task.rewards": "format"}
    for template, text in [("Make {target}", "Make 11"), ("Use {nums}", "Use [2, 5, 1]")]:
        config = resolve(presets.files(), settings | {"prompt.template": template})
        _, collector = open_inputs(config, loaded, examples=rows)
        assert collector.renderer.render(collector.task.train)[0].text == text


def test_a_prompt_that_leaves_no_room_for_its_completion_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"row 7.*max_position_embeddings"):
        rendered(renderer(tmp_path, room=19), "x")
