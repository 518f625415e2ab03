"""Does the untrained model score on GSM8K as MaxRL reports? (arXiv:2602.02710, Fig. 4)"""

from ml_collections import ConfigDict

from configs.full_scale import maxrl_gsm8k
from experiments.figures.harness.claims import Claim
from grpo_jax.tasks import rewards

PUBLISHED = {1: 0.07, 32: 0.54}  # pass@k on GSM8K-Platinum, read off the paper's plot
TOLERANCE = {1: 0.05, 32: 0.15}
GROUP_SIZES = (2, 4, 8, 16)
QUESTIONS_AT_ONCE = 2
# The model seldom boxes its answer. The paper's Math-Verify then takes the last expression, while
# our `math` refuses a last sentence with several numbers.
JUDGED = "last number"
SCORERS = {JUDGED: rewards.last_number, "strict verifier": rewards.math}


def get_config() -> ConfigDict:
    config = maxrl_gsm8k.get_config()
    config.task.eval_size = 32  # the test questions with the lowest hashes
    config.eval.samples = 32
    config.rollout.max_new_tokens = 512  # the paper allows 2,048, which a CPU spends on loops
    config.rollout.wave_size = 32 * QUESTIONS_AT_ONCE
    return config


def _near_published(k: int) -> list[Claim]:
    """Two one-sided tests over questions. The scores agree if both hold."""
    ours, theirs = (lambda question: question[k]), (lambda _: PUBLISHED[k])
    text = f"pass@{k} is at most {TOLERANCE[k]}"
    return [
        Claim(f"{text} below the paper's", ours, theirs, -TOLERANCE[k]),
        Claim(f"{text} above the paper's", theirs, ours, -TOLERANCE[k]),
    ]


CLAIMS = [claim for k in PUBLISHED for claim in _near_published(k)]
