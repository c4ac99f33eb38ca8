"""Programming tasks whose solution is one line, each with its tests."""

from itertools import cycle, product

_NAMES = ("f", "solve", "compute", "answer")
_NUMBERS = (-7, 0, 3, 12, 25, 101)
_LISTS = ([*range(40, 0, -1)], [3, 3, 6, 52, 0, 10], [])
_TEXTS = ("reinforcement", "the quick brown fox jumps over the lazy dog", "")

# The argument, what the function returns, a solution, and the inputs to test.
_KINDS = (
    ("x", "x plus {n}", lambda x, n: x + n, _NUMBERS),
    ("x", "{n} minus x", lambda x, n: n - x, _NUMBERS),
    ("x", "the remainder of x divided by {n}", lambda x, n: x % n, _NUMBERS),
    ("x", "the larger of x and {n}", max, _NUMBERS),
    ("x", "whether x is a multiple of {n}", lambda x, n: x % n == 0, range(1, 70)),
    ("s", "the first {n} characters of s", lambda s, n: s[:n], _TEXTS),
    ("s", "the last {n} characters of s", lambda s, n: s[-n:], _TEXTS),
    ("s", "s repeated {n} times", lambda s, n: s * n, _TEXTS),
    ("s", "s without its first {n} characters", lambda s, n: s[n:], _TEXTS),
    ("items", "the sum of items, plus {n}", lambda items, n: sum(items) + n, _LISTS),
    ("items", "a list of the items that are above {n}", lambda items, n: [i for i in items if i > n], _LISTS),
    ("items", "a list of each item times {n}", lambda items, n: [i * n for i in items], _LISTS),
)


def tasks():
    """No two ask for the same function, so a held-out one is new."""
    return [
        {
            "prompt": f"Write a Python function {name}({argument}) that returns {result.format(n=n)}.",
            "tests": [f"assert {name}({value!r}) == {solution(value, n)!r}" for value in inputs],
        }
        for ((argument, result, solution, inputs), n), name in zip(product(_KINDS, range(2, 34)), cycle(_NAMES))
    ]
