import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from grpo_jax.tasks import check_math_answer, final_answer, symbolic
from grpo_jax.tasks.verifier import canonical_answer

# Model-written and model-labelled.
LABELLED = (Path(__file__).parents[1] / "data" / "math_answers.jsonl").read_text().splitlines()


@pytest.mark.parametrize("case", [json.loads(line) for line in LABELLED], ids=lambda c: c["why"])
def test_labelled_answers(case):
    assert check_math_answer(case["completion"], case["reference"]) is case["correct"]


def test_only_the_reference_value_passes():
    completions = ["$1,200.00", "12000", "1200 or 7", ""]
    assert [check_math_answer(c, "1200") for c in completions] == [True, False, False, False]


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("1 200", "1200"),
        ("1,20,000", "120000"),
        (r"1,\!200", "1200"),
        ("-$5", "-5"),
        ("$-5", "-5"),
        ("€3.50", "3.5"),
        ("1.5 million", "1,500,000"),
        (r"2\frac{1}{2}", "2.5"),
        ("2 1/2", "5/2"),
        ("2½", "2.5"),
        (r"\frac12", ".5"),
        (r"1.2 \times 10^{3}", "1200"),
        ("1.2e-3", "0.0012"),
        ("25%", "25"),
        ("25 percent", "0.25"),
        (r"90^\circ", "90"),
        (r"12 \text{ cm}^2", "12"),
        ("12km", "12"),
        ("18 dollars per day", "18"),
        ("$18 a day", "18"),
        ("Twenty-one", "21"),
        ("１８", "18"),
        ("007", "7"),
        ("3 + 4 = 7", "7"),
        ("0.333333", "1/3"),
        (r"\textbf{(B)}", "B"),
        (r"\text{Evelyn}", "evelyn"),
        (r"\sqrt{16}", "4"),
        (r"2^{10}", "1024"),
        ("5²", "25"),
        (r"\frac{\sqrt{2}}{2}", r"\frac{1}{\sqrt{2}}"),
        ("(x+1)^2", "x^2 + 2x + 1"),
        (r"\{2, 1\}", r"\{1, 2\}"),
        (r"\left(3, \frac{\pi}{2}\right)", r"(3, \pi/2)"),
        (r"x = 2 \text{ or } x = 1", "1, 2"),
        (r"0.5\pi", r"\frac{\pi}{2}"),
        (r"2\sqrt{3} \text{ cm}", r"\sqrt{12}"),
        (r"\begin{pmatrix} 1 \\ 0.5 \end{pmatrix}", r"\begin{pmatrix}1\\1/2\end{pmatrix}"),
    ],
)
def test_equal_answers_pass(answer, reference):
    assert check_math_answer(rf"So we get \boxed{{{answer}}}.", reference)


@pytest.mark.parametrize(
    ("answer", "reference"),
    [
        ("2x", "2"),
        ("2i", "2"),
        (r"2\pi", "2"),
        ("5²", "52"),
        ("5!", "5"),
        ("3,5", "35"),
        ("18 20", "38"),
        ("18 million", "18"),
        ("18 or more", "18"),
        ("not 18", "18"),
        (r"\pm 5", "5"),
        ("x > 5", "5"),
        ("x >= 5", "5"),
        ("x = 4 or x = 5", "5"),
        ("x = 4, x = 5", "5"),
        (r"18 \text{ (or 20)}", "18"),
        (r"\sqrt{2} \text{ or 3}", r"\sqrt{2}"),
        ("3 pm", "3 am"),
        ("0.333", "1/3"),
        ("0.0000001", "0.0000002"),
        ("25%", "0.25%"),
        ("listen", "silent"),
        ("(2, 1)", "(1, 2)"),
        ("1, 200", "1200"),
    ],
)
def test_different_answers_fail(answer, reference):
    assert not check_math_answer(rf"\boxed{{{answer}}}", reference)


@pytest.mark.parametrize(
    "completion",
    [
        "18",
        "She makes $18 every day.",
        "9 * 2 equals 18.",
        "9 * 2 is 18.",
        "She sells 9 eggs.\nThat makes 9 * 2 = 18 dollars.",
        "The answer is 18. I checked it 3 times.",
        "The answer is 18, because 9 * 2 is that.",
        "**Answer:** 18",
        "The final answer is $18$.",
        r"<answer>\boxed{18}</answer>",
        "<answer>The answer is 18.</answer>",
        "<answer>She makes 18 dollars.</answer>",
        "#### Step 1\n9 eggs\n#### 2. Multiply\nWe get \\boxed{18}",
        "#### 18\nI hope that helps.",
        "\\boxed{18}\n#### 18.0",
        r"She sells \boxed{9} eggs. Therefore she makes \boxed{18}.",
        r"\boxed{20}. Wait, the answer is 18.",
        r"Put the answer in \boxed{}: \boxed{18}",
        r"$\boxed 18$",
        r"9 eggs at 2 each</think>\boxed{18}",
    ],
)
def test_the_final_answer_is_found(completion):
    assert check_math_answer(completion, "18")


@pytest.mark.parametrize(
    "completion",
    [
        "17, 18, 19",
        "16\n17\n18",
        "It could be 17. It could be 18.",
        "The answer is not 18.",
        "The answer is 17 or 18.",
        "The answer is 17. The answer is 18.",
        "<answer>17</answer><answer>18</answer>",
        r"<answer>\boxed{17} \boxed{18}</answer>",
        "#### 17\n#### 18",
        r"\boxed{17}, \boxed{18}, \boxed{18}",
        r"\boxed{18} or 19",
        r"\boxed{18} (or maybe 19)",
        r"17 or \boxed{18}",
        r"\boxed{17}. Or the final answer is \boxed{18}",
        r"\boxed{18}. That is wrong, the answer is 20.",
        r"<think>\boxed{18}",
        "<answer>18",
        "So she makes 18 +",
        "9 * 2.",
    ],
)
def test_hedged_and_unfinished_answers_earn_nothing(completion):
    assert not check_math_answer(completion, "18")


def test_a_worked_solution_serves_as_the_reference():
    assert check_math_answer("1200", "She has 12 boxes of 100.\n#### 1,200")
    assert check_math_answer("0.5", r"Halving 1 gives $\boxed{\frac{1}{2}}$.")
    assert not check_math_answer("12", "She has 12 boxes of 100.\n#### 1,200")


EXPLOSIVE = {
    "tower": r"\boxed{9^{9^{9^{9^9}}}}",
    "digits": "9" * 5000,
    "factorial": r"\boxed{99999999!}",
    "tags": "<answer>" * 50_000,
    "boxes": r"\boxed{" * 50_000,
    "closed boxes": r"\boxed{" * 9000 + "}" * 9000,
    "many boxes": "".join(rf"\boxed{{{i}}}" for i in range(50_000)),
    "hashes": "#### so\n" * 50_000,
    "phrases": "answer is " * 50_000,
    "commas": "1," * 50_000,
    "spaces": "#### " + " " * 200_000 + "so",
}


@pytest.mark.parametrize("completion", EXPLOSIVE.values(), ids=EXPLOSIVE)
def test_explosive_input_is_wrong_without_symbolic_work(completion, monkeypatch):
    monkeypatch.delattr(symbolic, "equivalent")
    assert not check_math_answer(completion, "7")


def test_endless_computations_are_ended_off_the_main_thread_and_later_ones_still_run():
    endless = [rf"\boxed{{(({n}^{{9999}})^{{9999}})^{{9999}} + 1}}" for n in (3, 7)]
    with ThreadPoolExecutor(2) as threads:
        assert not any(threads.map(check_math_answer, endless, ["7", "7"], timeout=120))
    assert check_math_answer(r"\boxed{\sqrt{49}}", "7")


def test_model_text_is_never_executed(tmp_path):
    call = f"open({str(tmp_path / 'ran')!r}, 'w')"
    for answer in (call, rf"\text{{{call}}}", f"1 + {call}"):
        assert not check_math_answer(rf"\boxed{{{answer}}}", "x + 1")
    assert not list(tmp_path.iterdir())


@given(st.fractions(-(10**9), 10**9, max_denominator=1000))
def test_a_fraction_equals_itself_and_not_its_neighbour(value):
    written = rf"\boxed{{\frac{{{value.numerator:,}}}{{{value.denominator}}}}}"
    assert check_math_answer(written, str(value))
    assert not check_math_answer(written, str(value + Fraction(1, 10**9)))


@given(st.lists(st.sampled_from([*"01.,/-{}$% \n²", r"\boxed{", "####", "<answer>", r"\frac"])))
def test_no_text_raises(pieces):
    assert canonical_answer("".join(pieces)) != ""


def test_equal_numbers_share_a_canonical_answer():
    assert final_answer(r"So \boxed{ 1/2 }.") == "1/2"
    assert {canonical_answer(c) for c in (r"\boxed{0.50}", "#### 1/2", r"\frac12")} == {"1/2"}
    assert canonical_answer("I give up on this.") is None
