"""A vocabulary made from a task, and the tokenizer that it gives."""

import json
import string
from types import SimpleNamespace

import pytest

from grpo_jax.errors import UsageError
from grpo_jax.models.source import ModelConfig, open_model
from grpo_jax.tasks import maze
from grpo_jax.tasks.config import TaskConfig
from grpo_jax.tasks.loading import load_task
from grpo_jax.tasks.vocabulary import UNKNOWN, make_vocabulary
from grpo_jax.user_code import name_of

SUMS = [{"prompt": f"{a} + {b} =", "answer": (a + b) % 10} for a in range(10) for b in range(10)]
GLUED = [{"prompt": f"é{n}=", "answer": f"{n}\n{n}"} for n in range(50)]
CHAT = {"prompt": [{"role": "user", "content": "1 + 1 ="}], "answer": 2}


class Echo:
    def step(self, action):
        return "Again, please!"


def vocabulary(rows=None, tokens="auto", prompt=(), hold_out=True, **settings):
    task = load_task(TaskConfig(**settings), hold_out=hold_out, examples=rows)
    framing = SimpleNamespace(**{"system": "", "instruction": "", "prefill": ""} | dict(prompt))
    return make_vocabulary(task, tokens, framing)


def tokenizer(vocabulary):
    return open_model(ModelConfig(), json.loads(json.dumps(vocabulary))).tokenizer


def round_trip(vocabulary, text):
    made = tokenizer(vocabulary)
    return made.decode([[*made.encode([text], add_special=True)[0], 0]])[0]


def test_the_maze_keeps_its_words_in_their_order():
    for settings in ({}, {"environment": "maze"}, {"environment": name_of(Echo)}):
        assert vocabulary(name="maze", **settings) == maze.VOCABULARY
    assert " ".join(maze.VOCABULARY) == (
        "up down left right path: u d ud l ul dl udl r ur dr udr lr ulr dlr udlr"
    )
    assert vocabulary(name="maze", prompt={"instruction": "go up"}) == (*maze.VOCABULARY, "go")


def test_a_small_closed_set_of_words_gives_words_and_anything_else_characters():
    assert vocabulary(SUMS) == ("+", *string.digits, "=", UNKNOWN)
    assert vocabulary(SUMS, "characters") == (" ", "+", *string.digits, "=", UNKNOWN)
    assert vocabulary(GLUED) == ("\n", " ", *string.digits, "=", "é", UNKNOWN)
    assert " " in vocabulary([*SUMS, {"prompt": "1 + 11 =", "answer": 2}])


def test_rows_of_two_kinds_that_alternate_are_both_read():
    rows = [{"prompt": f"{'ab'[n % 2]}{n}", "answer": 1} for n in range(100_000)]
    assert {"a", "b"} <= {*vocabulary(rows, hold_out=False)}


def test_every_task_of_a_mix_is_covered():
    mixed = vocabulary(mix=[{"name": "maze"}, {"name": "arithmetic"}])
    for text in ("dr lr path:", "right down", "What is 3 * -17? Reply with only the number."):
        assert round_trip(mixed, text) == text


@pytest.mark.parametrize("tokens", ["words", "characters"])
def test_demonstrations_and_what_is_added_to_prompts_are_covered(tokens):
    rows = [row | {"demonstration": "so it is"} for row in SUMS]
    made = vocabulary(rows, tokens, {"system": "Add.", "instruction": "Now", "prefill": ":"})
    assert round_trip(made, "Add. 1 + 2 = Now: so it is") == "Add. 1 + 2 = Now: so it is"


def test_an_environment_may_say_anything():
    made = vocabulary(SUMS, environment=name_of(Echo))
    assert round_trip(made, "Again, please!\n") == "Again, please!\n"


def test_what_the_sample_missed_is_one_token_and_one_warning(capsys):
    assert round_trip(vocabulary(GLUED), "1ß2ø") == f"1{UNKNOWN}2{UNKNOWN}"
    assert capsys.readouterr().err.count("warning: 'ß' is not in the vocabulary") == 1
    with pytest.raises(UsageError, match=r"'jump'.*model\.tokens=characters"):
        round_trip(maze.VOCABULARY, "jump")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rows": [*SUMS, CHAT], "train_size": 5}, r"examples, row 101: .*messages.*model\.name"),
        (
            {"name": name_of(lambda rng: CHAT | {"prompt": CHAT["prompt"] * rng.randint(1, 99)})},
            r"row \d+: .*messages",
        ),
        ({"rows": GLUED, "tokens": "words"}, r"could never write '\d+\\n\d+'"),
        ({"rows": SUMS, "tokens": "words", "environment": name_of(Echo)}, "tokens=characters"),
        ({"name": "maze", "tokens": "characters", "environment": "maze"}, "tokens=words"),
    ],
)
def test_what_cannot_work_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        vocabulary(**arguments)


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        (SUMS, "1 + 2 = 3"),
        (GLUED, " é1  2\n="),
        ([{"prompt": f"<eos>{n} . '", "answer": 1} for n in range(9)], "<eos>1 . '"),
    ],
)
def test_transformers_reads_the_saved_tokenizer_alike(tmp_path, rows, text):
    from transformers import AutoTokenizer

    ours = tokenizer(vocabulary(rows))
    ours.save(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for written in (text, f"{text} ßø"):
        assert [theirs(written)["input_ids"]] == ours.encode([written], add_special=True)
    assert theirs.decode([*theirs(text)["input_ids"], 0], skip_special_tokens=True) == text
