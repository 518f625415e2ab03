"""An environment of your own: guess a number, and hear whether it is higher or lower.

grpo-jax train --config=files --config.task.train_file=questions.csv \
  --config.task.environment=examples/guessing_game.py:GuessingGame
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
