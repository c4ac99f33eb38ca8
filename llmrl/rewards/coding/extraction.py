"""Finds the Python in a reply, and the unfinished function in a prompt. Nothing here runs it."""

import ast
import re
import textwrap
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llmrl.rewards.coding.names import missing_code

MAX_CHARACTERS = 200_000

_OPENING_FENCE = re.compile(r"(?P<indent> *+)[^`]*+(?P<ticks>`{3,}+) *+(?P<language>[\w+#-]*+)[^`\"']*+")
_PYTHON = re.compile(r"(?i)py(?:thon)?3?")
_ANSWER_TAG = re.compile(r"(?m)^\s?</?(?:answer|code)>|</(?:answer|code)>$")
_CODE_START = re.compile(r"(?m)^(?:(?:async )?def \w++\(|class \w++[(:]|import \w|from [\w.]++ import |@\w|\w++ = )")
_UNINDENTED_LINE = re.compile(r"(?m)^(?=\S)")
# It reads or prints, or is only the call of a `main` that does.
_DOES_IO = re.compile(r"\b(?:input|stdin|print|stdout)\b|\A\s*+(?:if __name__ == .__main__.:\s++)?\w++\(\)\s*+\Z")
_MAX_CUTS = 3
_DEFINITIONS = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.ClassDef, ast.Assign, ast.AnnAssign)


@dataclass(frozen=True)
class Starter:
    """Code in a prompt that ends with a function to write."""

    source: str = ""
    function: str | None = None
    helpers: str = ""  # the rest of it, which the tests may use too


def parsed(source: str) -> ast.Module:
    """Raises SyntaxError whatever is wrong, and prints no warning."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (ValueError, RecursionError, MemoryError) as error:
        raise SyntaxError(str(error)) from None


def _python_blocks(text: str) -> list[str] | None:
    """The fenced blocks that may be Python, those marked so coming last. None if there is no fence."""
    blocks: list[tuple[str, list[str]]] = []
    fence = None
    for line in text.split("\n"):
        if fence is None:
            if fence := _OPENING_FENCE.fullmatch(line):
                blocks.append((fence["language"], []))
            continue
        code = line.removeprefix(fence["indent"])
        if code.rstrip().endswith(fence["ticks"]):
            code, fence = code.rstrip().rstrip("`"), None
        blocks[-1][1].append(code)
    if not blocks:
        return None
    kept = [(bool(language), "\n".join(lines)) for language, lines in blocks if _PYTHON.fullmatch(language or "py")]
    return [code for _, code in sorted(kept, key=lambda block: block[0]) if code.strip()]


def _if_valid(source: str) -> str | None:
    with suppress(SyntaxError):
        return source if parsed(source).body else None
    return None


def _without_ending(source: str) -> str | None:
    """Without any prose or half-written statement after the code."""
    for _ in range(_MAX_CUTS):
        try:
            return source if parsed(source).body else None
        except SyntaxError as error:
            before = "\n".join(source.split("\n")[: error.lineno or 0])
            source = source[: max((line.start() for line in _UNINDENTED_LINE.finditer(before)), default=0)]
    return None


def _from_first_statement(text: str) -> str:
    return text[start.start() :] if (start := _CODE_START.search(text)) else ""


def _defines(code: str, names: Collection[str]) -> bool:
    defined = re.findall(r"(?m)^ *+(?:async )?(?:def|class) (\w++)|^(\w++) = lambda", code)
    return any(name in names for pair in defined for name in pair)


def program_in(reply: str, starter: Starter, names: Collection[str]) -> str | None:
    """`names` are what the tests need from it. Without any, it is a program that reads and prints."""
    if len(reply) > MAX_CHARACTERS:
        return None
    reply = _ANSWER_TAG.sub("", reply.replace("\r\n", "\n"))
    if blocks := _python_blocks(reply):
        # An example of its use often follows the solution.
        likely = [n for n, block in enumerate(blocks) if (_defines(block, names) if names else _DOES_IO.search(block))]
        place = max(likely, default=len(blocks) - 1)
        if program := _joined(starter, blocks[place], _if_valid):
            return _completed(program, names, blocks[:place], blocks[place + 1 :])
    # In a continuation, the first fence closes the one that the prompt opened.
    bare = reply if blocks is None else reply.partition("```")[0]
    bare = bare.strip().strip("`") if bare.lstrip().startswith("`") else bare
    return _joined(starter, bare, _without_ending) or _joined(starter, _from_first_statement(bare), _without_ending)


def _completed(program: str, names: Collection[str], earlier: list[str], later: list[str]) -> str:
    """With the imports and helpers that it needs from the reply's other blocks."""
    before, after = (
        [parsed(code) for code in map(textwrap.dedent, blocks) if _if_valid(code)] for blocks in (earlier, later)
    )
    if before or after:
        with suppress(SyntaxError, RecursionError, ValueError):
            # Tests prefer a class `Solution` to the function, and one in another block is a rival.
            return _preceded(program, missing_code(program, set(names) - {"Solution"}, before, after))
    return program


def _preceded(code: str, helpers: str) -> str:
    if not helpers:
        return code
    futures = "".join(re.findall(r"(?m)^from __future__ import .*\n", code))
    return f"{futures}{helpers}\n{code.replace(futures, '', 1)}"


def _joined(starter: Starter, code: str, valid_part: Callable[[str], str | None]) -> str | None:
    if not code.strip():
        return None
    if starter.function and not _defines(code, [starter.function]):
        indent = re.findall(r"(?m)^([ \t]*+)def ", starter.source)[-1] + "    "
        body = code if code.lstrip("\n")[0] in " \t" else textwrap.indent(code, indent)
        whole = valid_part(f"{starter.source}\n{body}")
        return whole if whole and len(whole.rstrip()) > len(starter.source) else None
    # Many tokenizers start a continuation with a space.
    own = valid_part(textwrap.dedent(code)) or valid_part(code.lstrip())
    return own and _preceded(own, starter.helpers)


def _is_placeholder(statement: ast.stmt) -> bool:
    is_constant = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_constant or isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)


def _starter(source: str) -> Starter | None:
    source = source.rstrip()
    if (code := _without_ending(source + " ..." * source.endswith(":"))) is None:
        return None
    *others, last = parsed(code).body
    function = last.body[-1] if isinstance(last, ast.ClassDef) else last
    if not isinstance(function, ast.FunctionDef) or not all(map(_is_placeholder, function.body)):
        return None
    helpers = "\n".join(ast.unparse(statement) for statement in others if isinstance(statement, _DEFINITIONS))
    return Starter(source[: len(code)].rstrip(), function.name, helpers)


def starter_in(prompt: Any) -> Starter:
    """`prompt` is text or a chat."""
    if isinstance(prompt, list):
        prompt = next((turn["content"] for turn in reversed(prompt) if turn["role"] == "user"), None)
    if not isinstance(prompt, str) or "def " not in prompt or len(prompt) > MAX_CHARACTERS:
        return Starter()
    prompt = prompt.replace("\r\n", "\n")
    sources = [*reversed(_python_blocks(prompt) or []), _from_first_statement(prompt)]
    return next(filter(None, map(_starter, sources)), Starter())
