"""Decides whether a completion's final answer equals a reference."""

import re


def final_answer(completion: str) -> str | None:
    numbers = re.findall(r"-?\d+", completion)
    return numbers[-1] if numbers else None


def canonical_answer(completion: str) -> str | None:
    return final_answer(completion)


def has_one_marked_answer(completion: str) -> bool:
    return completion.count("\\boxed{") == 1


def check_math_answer(completion: str, reference: str) -> bool:
    return final_answer(completion) == reference
