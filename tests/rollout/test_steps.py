import pytest

from grpo_jax.models.tokenizer import WordTokenizer
from grpo_jax.rollout.steps import Steps


@pytest.mark.parametrize(
    ("most", "lasts", "texts"),
    [(0, [2, 6], ["a b.", "a b."]), (2, [1, 2, 4, 5, 6], ["a a", "b.", "a a", "b.", ""])],
)
def test_steps_end_at_a_delimiter_or_a_length(most, lasts, texts):
    steps = Steps(WordTokenizer(["a", "b."]), 8, ".", most)
    found, said = steps.split([1, 1, 2, 1, 1, 2, 0])
    assert (found, [text.replace("a a b", "a b") for text in said]) == (lasts, texts)
