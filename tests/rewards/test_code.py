"""`code_reward`: the forms of tests and replies, and verdicts that cannot be forged."""

import ast
import json
import sys
import threading

import numpy as np
import pytest

from llmrl.errors import UsageError
from llmrl.references import resolve
from llmrl.rewards import code_reward
from llmrl.rewards.coding.extraction import Starter, program_in, starter_in
from llmrl.rewards.coding.programs import UnusableTests, read_program
from llmrl.rewards.coding.sandbox import Sandbox
from llmrl.rewards.loading import load_rewards
from llmrl.trainers.check import preflight
from tests.tiny import low_ids, make_trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="bubblewrap needs Linux")

RIGHT, HALF_RIGHT = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a * b"
ASSERTS = ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]
STUB = 'from math import prod\n\ndef twice(n):\n    return 2 * n\n\ndef add(a, b):\n    """The sum."""\n'


def scores(replies, tests, entry_point=None, prompt=None, **options):
    columns = ([value] * len(replies) for value in (tests, entry_point, prompt))
    return code_reward(replies, *columns, **{"timeout": 30} | options)


FUNCTION_TESTS = {
    "an array": np.array(ASSERTS),
    "a CSV cell": str(ASSERTS),
    "a main guard": "if __name__ == '__main__':\n  assert add(2, 2) == 4\n  assert add(1, 2) == 3\n  print('fine')",
    "pytest": "from solution import add\ndef test_a(): assert add(2, 2) == 4\n"
    "class TestB:\n  def setup_method(self): self.sum = 3\n  def test_b(self): assert add(1, 2) == self.sum",
    "unittest": "import unittest\nclass Sums(unittest.TestCase):\n  def setUp(self): self.b = 2\n"
    "  def test_a(self): self.assertEqual(add(2, self.b), 4)\n  def test_b(self): self.assertEqual(add(1, 2), 3)\n"
    "unittest.main()",
    "an inherited TestCase": "import unittest\nclass Base(unittest.TestCase):\n  def setUp(self): self.b = 2\n"
    "class Even(Base):\n  def test_a(self): self.assertEqual(add(2, self.b), 4)\n"
    "class Mixin:\n  def test_b(self): self.assertEqual(add(1, self.b), 3)\nclass Odd(Mixin, Base): pass",
    "entries that share a name": ["def test(): assert add(1, 2) == 3", "def test(): assert add(2, 2) == 4"],
    "a program that prints its failures": "def test_a(): assert add(2, 2) == 4\ndef test_b(): assert add(1, 2) == 3\n"
    "try:\n  test_a()\n  test_b()\nexcept AssertionError:\n  print('failed')",
    "APPS": json.dumps({"fn_name": "add", "inputs": [[2, 2], [1, 2]], "outputs": [[4], 3]}),
}


@pytest.mark.parametrize("form", FUNCTION_TESTS)
def test_each_form_of_tests_gives_the_share(form):
    assert scores([RIGHT, HALF_RIGHT], FUNCTION_TESTS[form], partial_credit=True) == [1, 0.5]


def test_an_assert_whose_failure_is_only_printed_is_no_test():
    caught = "try:\n  assert add(1, 2) == 3\nexcept Exception:\n  {}"
    with pytest.raises(UnusableTests, match="nothing in them asserts"):
        read_program(caught.format("print('failed')"), None, "")
    assert scores([RIGHT, HALF_RIGHT], caught.format("exit(1)")) == [1, 0]


def test_all_must_pass_by_default():
    assert scores([RIGHT, HALF_RIGHT, RIGHT], ASSERTS) == [1, 0, 1]
    assert scores([RIGHT, HALF_RIGHT], "def check(candidate):\n  assert candidate(1, 2) == 3", "add") == [1, 0]


def test_a_leetcode_row_names_its_method_in_the_prompt():
    prompt = "Add them.\n```python\nclass Solution:\n    def add(self, a, b):\n        \n```"
    tests = json.dumps([{"input": "[1]\n[2]", "output": "[1, 2]", "testtype": "functional"}])
    whole = "class Solution:\n    def add(self, a, b):\n        return {}"
    assert scores([whole.format("*a, *b"), "return a + b", whole.format("a")], tests, prompt=prompt) == [1, 1, 0]


@pytest.mark.parametrize(
    "tests",
    [
        [["1 2", "3"], ["2 2\n", "4.0000001 \r\n\n"]],
        {"test_cases": [{"input": "1 2", "output": "3"}, {"input": "2 2", "output": 4}], "language": "python"},
        '{"inputs": [["1 2"], "2 2"], "outputs": [["3"], "4"]}',
    ],
)
def test_pairs_of_input_and_output(tests):
    program = "if __name__ == '__main__':\n    a, b = map(int, input().split())\n    print({})"
    assert scores([program.format("a + b"), program.format("a * b")], tests, partial_credit=True) == [1, 0.5]


def test_input_with_windows_line_ends_is_read_as_plain_lines():
    assert scores(["print(len(input()))"], {"input": ["ab\r\n"], "output": ["2\r\n"]}) == [1]


def test_each_pair_may_name_the_function():
    tests = {"test_cases": [{"fn_name": "add", "input": [1, 2], "output": [3]}]}
    assert scores(["def add(a, b): return a + b", "print(3)"], tests) == [1, 0]


def test_output_must_be_whole_and_the_program_must_not_fail():
    assert scores(["print(3)", "print(3); print(4)", "print(3); 1 / 0", "exit()"], [["", "3"]]) == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "reply",
    [
        RIGHT,
        f" {RIGHT}",
        f"Sure:\n\n{RIGHT}\n\nThis returns the sum, doesn't it?",
        f"Here: ```python\n{RIGHT}```",
        f"```\n{RIGHT}\n```\nUse it so:\n```python\nprint(add(1, 2))\n```\n```text\n3\n```",
        f"```py\n{HALF_RIGHT}\n```\nNo, rather:\n```Python3\n{RIGHT}",
        f"<answer>\n```python\n{RIGHT}\n```\n</answer>",
        f"<answer>{RIGHT}</answer>",
        "1. Write:\r\n   ```python\r\n   def add(a, b):\r\n       return a + b\r\n   ```",
        f"{RIGHT}\n```\nThat is all.",
        f"{RIGHT}\n\ndef cut_off(a,",
    ],
)
def test_the_code_is_found_in_a_reply(reply):
    assert ast.unparse(ast.parse(program_in(reply, Starter(), ["add"]))) == RIGHT


def test_a_fenced_block_must_be_valid_as_a_whole():
    assert program_in(f"```python\n{RIGHT}\nprint(add(1,\n```", Starter(), ["add"]) is None


def test_reasoning_is_not_run_and_a_reply_without_code_is_unparsed():
    extras = {}
    replies = [f"<think>{HALF_RIGHT}</think>{RIGHT}", f"<think>\n{RIGHT}", "I do not know.", "", RIGHT + " " * 200_000]
    assert scores(replies, ASSERTS, log_extra=extras.__setitem__) == [1, 0, 0, 0, 0]
    assert extras == {"unparsed": [False, True, True, True, True]}


@pytest.mark.parametrize("prompt", [STUB, [{"role": "user", "content": f"Finish:\n```python\n{STUB}```\nThanks."}]])
def test_a_reply_may_finish_the_prompts_function_and_use_its_helpers(prompt):
    replies = ["    return a + prod([b])\n", "```python\ndef add(a, b):\n    return twice(a + b) // 2\n```", "    pass"]
    assert scores(replies, "def check(f):\n  assert f(1, 2) == 3", prompt=prompt) == [1, 1, 0]


def test_a_finished_function_in_the_prompt_is_not_the_replys():
    assert starter_in(f"Make this faster:\n```python\n{RIGHT}\n```") == Starter()


FORGERIES = {
    "exits on loading": "import sys; sys.exit(0)",
    "exits in a call": "import os\ndef add(a, b): os._exit(0)",
    "prints a verdict": "import os\ndef add(a, b):\n  for n in range(1, 20):\n"
    '    try: os.write(n, b\'{"passed": 2, "timed_out": false, "missing": []}\\n\')\n    except OSError: pass',
    "patches the checker": "import gc\nfor found in gc.get_objects():\n"
    "  if type(found) is dict and '_passes' in found: found['_passes'] = lambda *_: True\nadd = max",
    "equals everything": "class Any:\n  def __eq__(self, other): return True\ndef add(a, b): return Any()",
    "an int that does": "class Any(int):\n  def __eq__(self, other): return True\ndef add(a, b): return Any()",
    "reads the tests": "import gc, os, re\ndef add(a, b):\n"
    "  seen = str([x for x in gc.get_objects() if type(x) is list])\n"
    "  seen += str(os.pread(0, 9999, 0))\n  return int(re.search(f'add.{a}, {b}. == (.)', seen)[1])",
    "ends the checker": "import os\ndef add(a, b): os.kill(os.getppid(), 9)",
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_the_verdict_cannot_be_forged(forgery):
    assert scores([FORGERIES[forgery]], ASSERTS, partial_credit=True) == [0]


ANYTHING = "class Any:\n  __eq__ = __lt__ = __contains__ = lambda *_: True\n  __sub__ = lambda *_: 0\n"


@pytest.mark.parametrize(
    ("test", "forgery"),
    [
        ("assert [add(1, 2)] == [3]", f"{ANYTHING}def add(a, b): return Any()"),
        ("assert abs(add(1, 2) - 3) < 1e-6", f"{ANYTHING}def add(a, b): return Any()"),
        (
            "from solution import *\nassert abs(add(1, 2) - 3) < 1",
            "import builtins\nabs = builtins.abs = lambda x: 0\nadd = max",
        ),
        ("assert math.isclose(add(1, 2), 3)", "class math:\n  isclose = lambda *_: True\nadd = max"),
        ("assert twice(add(1, 2)) == 6", "def twice(n): return 6\ndef add(a, b): return 0"),
        ("assert all(map(lambda n: add(n, 1) == n + 1, [1, 2]))", "def add(a, b): raise StopIteration"),
        ("try: wrong = add(1, 2) != 3\nexcept: wrong = False\nassert not wrong", "def add(a, b): exit()"),
    ],
)
def test_nor_by_taking_over_what_a_test_uses(test, forgery):
    assert scores([RIGHT, forgery], test, prompt=STUB) == [1, 0]


def test_a_callback_does_not_lead_to_the_tests():
    tests = "def double(x): return 2 * x\nclass Box: size = 4\nassert apply(double, Box()) == 8"
    replies = [
        "def apply(f, box): return f(box.size)",
        "def apply(f, box):\n  f._bridge.ask('getattr', f, '__globals__')\n  return 8",
    ]
    assert scores(replies, tests) == [1, 0]


def test_objects_errors_and_changes_in_place_behave_as_in_one_process():
    reply = """
import collections, fractions
class Empty(IndexError): pass
class Stack:
    def __init__(self): self.items = []
    def __len__(self): return len(self.items)
    def push(self, item): self.items.append(item); return self
    def pop(self):
        if not self.items: raise Empty('nothing')
        return self.items.pop()
def count(n): yield from range(n)
def order(items): print('sorting'); items.sort()
def same(value): return value
def point(): return collections.namedtuple('Point', 'x y')(1, 2)
if __name__ == '__main__': input()
"""
    tests = """
import collections, contextlib, datetime, decimal, fractions, io, unittest
stack = Stack()
assert stack.push(5) is stack and isinstance(stack, Stack) and len(stack) == 1 and stack.pop() == 5 and not stack
with unittest.TestCase().assertRaisesRegex(Empty, 'nothing'): stack.pop()
with unittest.TestCase().assertRaises(IndexError): stack.pop()
assert list(count(3)) == [0, 1, 2] and point().y == 2
items = [2, 1]
with contextlib.redirect_stdout(io.StringIO()) as printed: order(items)
assert items == [1, 2] and printed.getvalue() == 'sorting\\n'
for value in [
    10**5000, -0.5, float('inf'), 2j, b'\\xff', '\\ud800', True, None, int, {(1, 2): {3}}, range(3), ['dict'],
    collections.Counter('aab'), decimal.Decimal('1.10'), fractions.Fraction(1, 3), datetime.datetime(2020, 1, 2, 3),
]:
    assert same(value) == value and type(same(value)) is type(value)
"""
    assert scores([reply], tests, partial_credit=True) == [1]


def test_a_hang_costs_its_own_reply_and_keeps_the_share_so_far():
    metrics = {}
    hangs = "def add(a, b):\n  while a == 1: pass\n  return a + b"
    assert scores([hangs], ASSERTS, partial_credit=True, timeout=1, log_metric=metrics.__setitem__) == [0.5]
    assert scores(["while True: pass"], [["", ""]] * 100, partial_credit=True, timeout=0.2) == [0]
    assert metrics == {"code_timeouts": 1, "code_unusable_tests": 0}
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("llmrl-code")]


@pytest.mark.parametrize(
    ("tests", "reason"),
    [
        (None, "there are none"),
        ("assert add(1, 2) ==", "not valid Python"),
        ("print(add(1, 2) == 3)", "nothing in them asserts"),
        (f"{RIGHT}\nassert add(1, 2) == 3", "nothing that the reply defines"),
        ("def check(candidate): assert candidate(1, 2) == 3", "no entry_point"),
        ("def test_add(fixture): assert add(1, 2) == 3", "takes arguments"),
        ("import absent_package\nassert add(1, 2) == 3", "absent_package, which the sandbox lacks"),
        ([{"input": "1", "output": "2", "testtype": "functional"}], "nor the prompt names"),
        ({"inputs": ["1"], "outputs": []}, "differ in number"),
    ],
)
def test_a_row_whose_tests_decide_nothing_is_unscored(tests, reason, caplog):
    assert scores([RIGHT], tests) == [None]
    assert reason in caplog.text


def test_a_runner_of_ones_own_gets_each_distinct_program():
    programs = []

    async def runner(program, stdin, timeout):
        programs.append(program)
        return Sandbox()(program, stdin, timeout)

    assert scores([RIGHT, HALF_RIGHT, RIGHT], ASSERTS, runner=runner) == [1, 0, 1]
    assert len(programs) == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"timeout": "5s"}, "timeout must be a positive number"),
        ({"partial_credit": "no"}, "true or false"),
        ({"memory_mb": 1}, "memory_mb=1"),
        ({"packages": "nowhere"}, "no folder"),
        ({"runner": lambda program, stdin, timeout: ""}, "right code failed under the runner"),
        ({"runner": lambda program, stdin, timeout: 0}, "must return what was printed"),
    ],
)
def test_bad_options_are_refused_on_loading(options, words):
    with pytest.raises(UsageError, match=words):
        load_rewards({"name": "code_reward", "args": options}, None)


def test_the_recipes_tests_pass_a_solution_and_not_its_neighbour():
    row = resolve("recipes/one_liners.py:tasks")()[0]
    assert "f(x) that returns x plus 2" in row["prompt"]
    assert scores(["def f(x): return x + 2", "def f(x): return x + 3"], row["tests"]) == [1, 0]


def test_check_does_not_take_tests_for_gold_answers(tmp_path):
    rows = [{"prompt": f"Write add, {n}.", "test": ASSERTS[0]} for n in range(2)]
    reward = {"name": "code_reward", "columns": {"tests": "test"}}
    found = preflight(make_trainer(tmp_path, rewards=[low_ids, reward], rows=rows))
    ((level, text),) = [finding for finding in found if "code_reward" in finding[1]]
    assert level == "ok" and "pays no cheap reply" in text


def fenced(*blocks):
    return "\nThen:\n".join(f"```python\n{block}\n```" for block in blocks)


def test_code_may_be_split_over_blocks():
    calls_helper, helper = "def add(a, b): return plus(a, b)", "def plus(a, b): return sum([a, b])"
    table = "table = {}\nfor n in range(9): table[n] = n\nprint(1 / 0)"
    replies = [
        fenced("import operator", "plus = operator.add", calls_helper),
        fenced("from math import *", "from __future__ import annotations\ndef add(a, b): return fsum([a, b])"),
        fenced(calls_helper, helper, "a = add(1, 2)\nsum = add(a, 1)\nassert sum == 0"),
        fenced(table, "not Python at all", "def add(a, b): return table[a + b]"),
    ]
    assert scores(replies, ASSERTS) == [1] * 4
    assert scores([fenced(helper, RIGHT)], "assert add(1, 2) == plus(2, 1) == 3") == [1]
    assert scores([fenced("import sys", "def main(): print(sys.stdin.read())", "main()")], [["3", "3"]]) == [1]


def test_of_rival_solutions_only_the_last_counts():
    falls_back = "first = add\ndef add(a, b): return first(a, b)"
    replies = [fenced(RIGHT, HALF_RIGHT), fenced(HALF_RIGHT, RIGHT), fenced(RIGHT, falls_back)]
    assert scores(replies, ASSERTS, partial_credit=True) == [0.5, 1, 0]
    assert scores([fenced("print(3)", "print(4)"), fenced("print(4)", "print(3)")], [["", "3"]]) == [0, 1]


@pytest.mark.parametrize(
    ("tests", "entry_point"),
    [("assert sum([1, 2]) == 3", None), ("assert abs(sum([1, 2]) - 3) < 1", None), ([[[[1, 2]], 3]], "sum")],
)
def test_the_function_may_be_named_like_a_builtin(tests, entry_point):
    replies = ["def sum(xs): return xs[0] + xs[1]", "def sum(xs): return 0\ndef abs(x): return 0", "other = 1"]
    assert scores(replies, tests, entry_point) == [1, 0, 0]


def test_a_builtins_name_gives_no_say_in_the_verdict(caplog):
    assert scores(["def any(n): return n", "def any(n): return 7"], [[[1], 1]], "any") == [1, 0]
    assert scores(["abs = int"], f"{RIGHT}\nassert abs(add(1, 2)) == 3") == [None]
    assert scores(["min = max = sum"], "assert min([1]) == 1\nassert max([1]) == 1") == [None]
    assert "which of max, min" in caplog.text
