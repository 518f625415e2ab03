"""An environment of your own: guess a number, and hear whether it is higher or lower.

    grpo-jax train --config=files --config.task.train_file=questions.csv --workdir=runs/guessing \
        --config.task.environment=examples/guessing_game.py:GuessingGame \
        --config.episode.turn_tokens=8

The file needs only a `prompt` column, with rows like "Game 1. Guess my number from 1 to 9."
Make them differ, since repeats of a prompt stay in one split.
"""

import random
import re

from grpo_jax.tasks import Step


class GuessingGame:
    def __init__(self, seed: int) -> None:  # it may also take `prompt`, and any column
        self.secret = random.Random(seed).randint(1, 9)

    def step(self, action: str) -> Step:
        if not (digit := re.search(r"[1-9]", action)):
            return Step("Name a number from 1 to 9.", malformed=True)
        if int(digit[0]) == self.secret:
            return Step(reward=1.0, done=True)
        return Step("Higher." if int(digit[0]) < self.secret else "Lower.")
