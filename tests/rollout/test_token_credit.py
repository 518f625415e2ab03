import numpy as np
import pytest

from grpo_jax.models.tokenizer import WordTokenizer
from grpo_jax.rollout import judging
from grpo_jax.rollout.branching import TreeConfig
from grpo_jax.rollout.credit import AdvantageConfig
from grpo_jax.rollout.shaping import ShapingConfig
from grpo_jax.rollout.steps import ProcessConfig, Steps
from tests.records.batches import make_batch

NAN = np.nan
PLAIN = {"normalization": "none"}


def credited(batch, advantage, shaping=None, process=None, tree=None):
    return judging.credited(
        batch,
        AdvantageConfig(**advantage),
        ShapingConfig(**shaping or {}),
        ProcessConfig(**process or {}),
        TreeConfig(**tree or {}),
    )


def test_step_scores_are_pooled_summed_onwards_and_mixed_with_the_outcome():
    steps = [[NAN, 1, NAN, 1], [1, NAN, 0, 0]]
    batch = make_batch([[1, 0]], length=[4, 3], step_rewards=steps)
    # The scores 1, 1, 1, 0 have mean 3/4 and std √3/4.
    process = np.array([[2, 2, 1, 1], [-2, -3, -3, 0]]) / np.sqrt(3)
    outcome = np.array([[0.5] * 4, [-0.5] * 3 + [0]])
    mixed = credited(batch, PLAIN, process={"weight": 0.5, "outcome_weight": 2})
    np.testing.assert_allclose(mixed.advantage, 0.5 * process + 2 * outcome, atol=1e-5)


def test_a_segment_is_credited_against_its_siblings():
    batch = make_batch([[1, 0, 1, 1, 0, 0, NAN, 1]], width=3, length=[3] * 8)
    batch = batch.replace(level=np.tile(np.arange(3, dtype=np.int8), (8, 1)))
    advantage = credited(batch, PLAIN | {"estimator": "tree"}, tree={"depth": 2}).advantage
    root = (3 / 4 - 1 / 3) / 2
    expected = [
        [root, -0.25, 0.5],
        [root, -0.25, -0.5],
        [root, 0.25, 0],
        [root, 0.25, 0],
        [-root, -0.5, 0],
        [-root, -0.5, 0],
        [0, 0, 0],
        [-root, 0.5, 0],
    ]
    np.testing.assert_allclose(advantage, expected, atol=1e-6)


def test_gae_steps_over_observations_and_leaves_out_the_unscored():
    values = [[0.5, 9, 0.25], [0.5, 0, 0], [7, 7, 7]]
    batch = make_batch([[1, 0, NAN]], width=3, length=[3, 1, 3], values=values)
    batch = batch.replace(observed=np.array([[0, 1, 0], [0] * 3, [0] * 3], bool))
    settings = PLAIN | {"estimator": "gae", "baseline": "none", "gamma": 0.5, "lam": 0.5}
    result = credited(batch, settings)
    last = 1 - 0.25
    gains = np.array([0.5 * 0.25 - 0.5 + 0.25 * last, last, -0.5])
    trained = np.array([[1, 0, 1], [1, 0, 0], [0, 0, 0]], bool)
    np.testing.assert_allclose(result.returns[trained], gains + np.array([0.5, 0.25, 0.5]))
    whitened = (gains - gains.mean()) / gains.std(ddof=1)
    np.testing.assert_allclose(result.advantage[trained], whitened, atol=1e-4)
    assert not result.advantage[~trained].any()


def test_turns_observations_and_malformed_calls_are_charged():
    batch = make_batch([[1, 1]], length=[4, 2], turns=[2, 1], malformed=[1, 0])
    batch = batch.replace(observed=np.array([[0, 1, 1, 0], [0] * 4], bool))
    shaping = ShapingConfig(length_output=0.1, length_input=0.3, length_turns=0.2, malformed=0.5)
    # Both wrote 2 tokens. With the prompt's 1, they read 3 and 1.
    expected = [1 - 0.1 - 0.3 - 0.2 - 0.5, 1 - 0.1 - 0.3 / 3 - 0.2 / 2]
    assert judging.shaped(batch, shaping).reward == pytest.approx(expected)
    overlong = ShapingConfig(overlong_factor=1.0, overlong_buffer=0.5)
    assert judging.shaped(batch, overlong).reward.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("most", "lasts", "texts"),
    [(0, [2, 6], ["a b.", "a b."]), (2, [1, 2, 4, 5, 6], ["a a", "b.", "a a", "b.", ""])],
)
def test_steps_end_at_a_delimiter_or_a_length(most, lasts, texts):
    steps = Steps(WordTokenizer(["a", "b."]), 8, ".", most)
    found, said = steps.split([1, 1, 2, 1, 1, 2, 0])
    assert (found, [text.replace("a a b", "a b") for text in said]) == (lasts, texts)
