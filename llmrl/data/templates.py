"""`prompt_template`, whose fields are filled from a row's columns."""

import re
from collections.abc import Mapping
from typing import Any

from llmrl.data.layouts import is_chat, is_null, parsed_cell
from llmrl.errors import UsageError

_NAME = r"[^\W\d]\w*(?:[ -]\w+)*"
_STEP = r"""\[(?P<index>-?\d+)\]|\[['"]?(?P<key>[^\]'"{}]+)['"]?\]|\.(?P<attribute>\w+)"""
# Those of Python's format specs that plain text is unlikely to resemble, as `{a:b}` does.
_FORM = r"(?:[^{}][<>^](?=\d))?[-+<>^,_.\d]*\d[-+<>^,_.\dA-Za-z%]*|(?:\+?[,_]|\+)[df]?|%(?:[A-Za-z][^{}]*)?"
_NOT_FOR_NUMBERS = re.compile(r"(?:.?[<>^])?(?:[1-9]\d*)?(?:\.\d+)?s?|%[A-Za-z].*")
# JSON examples, sets and the arguments of LaTeX commands, as in \boxed{answer}, are no fields and need no escaping.
_PART = re.compile(
    rf"\{{\{{\{{(?P<braced>{_NAME})\}}\}}\}}|(?P<latex>\\(?!n[A-Z])[A-Za-z]{{2,}}(?:\{{[^{{}}]*\}})+)"
    rf"|\{{\{{(?P<escaped>[^{{}}]*)\}}\}}"
    rf"|\{{(?P<field>(?P<column>{_NAME})(?P<path>(?:{_STEP})*)(?::(?P<form>{_FORM}))?)\}}"
    r"|\{(?P<other>[^{}\n]+)\}"
)


def template_fields(template: str) -> list[str]:
    """The columns that it may read."""
    return [
        name
        for part in _PART.finditer(template)
        if (name := part["braced"] or part["column"] or (part["other"] or "").strip())
    ]


def filled(template: str, row: Mapping[str, Any]) -> str:
    def fill(part: re.Match[str]) -> str:
        if part["braced"]:
            return f"{{{filled(f'{{{part["braced"]}}}', row)}}}"
        if part["escaped"] is not None:
            return f"{{{part['escaped']}}}"
        # A column's own name may hold anything, as "Price (USD)" does.
        if (whole := part["field"] or (part["other"] or "").strip()) and whole in row:
            return _text(row[whole], whole)
        if part["field"] is None and not _is_near_miss(whole, row):
            return part[0]
        if part["column"] not in row:
            raise UsageError(
                f"There is no column {part['column'] or whole!r}, only {', '.join(map(repr, row))}. "
                f"For plain braces in prompt_template, write {{{part[0]}}}."
            )
        value = row[part["column"]]
        try:
            for step in re.finditer(_STEP, part["path"]):
                value = parsed_cell(value)
                if isinstance(value, str):
                    raise TypeError(f"{value!r:.40} is plain text")
                value = value[int(step["index"]) if step["index"] else step["key"] or step["attribute"]]
            return _text(value, whole, part["form"] or "")
        except UsageError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise UsageError(f"Cannot fill {part[0]} in prompt_template: {type(error).__name__}: {error}.") from None

    return _PART.sub(fill, template)


def _is_near_miss(text: str, row: Mapping[str, Any]) -> bool:
    """As in {question!r}, or a misspelt {Price (USD)}."""
    formatted = re.fullmatch(rf"({_NAME})[!:]\w", text)
    return bool(formatted and formatted[1] in row) or re.fullmatch(rf"{_NAME} \(\w+\)", text) is not None


def _text(value: Any, field: str, form: str = "") -> str:
    if isinstance(value, str) and not _NOT_FOR_NUMBERS.fullmatch(form):  # A CSV file's numbers are text.
        value = int(value) if re.fullmatch(r"\s*[-+]?\d+\s*", value) else float(value)
    if is_null(value):
        raise UsageError(f"{field!r}, which prompt_template uses, has no value.")
    if is_chat(value):
        raise UsageError(
            f"{field!r} holds a chat, which prompt_template cannot show. Name it in prompt_column instead."
        )
    return format(value, form)
