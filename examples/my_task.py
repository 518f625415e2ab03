"""A task of your own, learned from random weights: sort a few digits.

    grpo-jax train --config=quickstart --config.task.name=examples/my_task.py:sort_digits \
        --workdir=runs/sorting

The vocabulary is made from the rows, and the warm start imitates their answers. Add
`--config.task.options.length=6` for a harder task.
"""

import random


def sort_digits(rng: random.Random, *, length: int = 4) -> dict[str, str]:
    digits = rng.choices("0123456789", k=length)
    return {"prompt": " ".join(digits) + " sorted:", "answer": " ".join(sorted(digits))}
