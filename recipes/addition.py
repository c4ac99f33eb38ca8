"""The quickstart task: two-digit additions."""

import re


def questions():
    return [{"prompt": f"What is {a} + {b}?", "total": a + b} for a in range(10, 100) for b in range(10, 100)]


def correct(texts, total, truncated):
    """1 for a finished reply whose last number is the sum."""
    last_numbers = [re.findall(r"\d+", text)[-1:] for text in texts]
    return [float(last == [str(answer)] and not cut) for last, answer, cut in zip(last_numbers, total, truncated)]
