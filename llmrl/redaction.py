"""Keeps keys and passwords out of whatever a run writes or prints.

A secret is known by its name, by its look, or by its place in a URL.
"""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<secret>"

_SURE_NAME = (
    r"(?:[\w-]*?(?:(?:api|access|private|secret|subscription)[_-]?key|secret|password|passwd|credential)s?"
    r"|[\w-]*?(?:hf|hub|auth|access|api|bearer|refresh|session|security)[_-]?token|authorization|cookie)(?:[_-]?\d+)?"
)
_SHORT_NAME = r"(?:token|auth)"  # a secret as a setting, but a common word in text
# `eos_token` and `answer_key` are no secrets, so under such names the value decides: `solution_v2` is only words.
_LIKELY_NAME = re.compile(r"(?i)(?:.*[_-])?(?:key|token)s?(?:[_-]?\d+)?")
_KEY_LIKE = (
    r"(?![a-z]{1,15}\d{0,2}(?:[_.][a-z]{0,15}\d{0,2})*+(?![\w+/=-]))(?:(?=[\w.+/=-]*\d)[\w.+/=-]{8,}|[\w.+/=-]{24,})"
)
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s@]{1,512}(?:@[^/\s@]{0,512})*(?=@)"
    r"|(?<![\w-])(?:hf_|sk-|ghp_|github_pat_|xox[bp]-|AKIA|AIza)[\w-]{16,}"
    r"|(?<=Bearer )[\w.+/=-]{8,}"
    rf"|([?&](?i:{_SURE_NAME}|{_SHORT_NAME}|key|[\w-]*sig(?:nature)?)=)[^&\s'\"]+"
    rf"|((?<![\w-])(?i:{_SURE_NAME})['\"]? ?[:=] ?['\"])[^'\"\n]+"
    rf"|((?<![\w-])(?i:{_SURE_NAME})=)[^\s;&'\"]+"
    rf"|((?:(?m:^) *|['\"])(?i:{_SURE_NAME}): )[^'\"\n]+"
    rf"|((?<![\w-])(?i:{_SHORT_NAME})['\"]? ?[:=] ?['\"]?){_KEY_LIKE}"
)
# The model reads these, and every logged prompt shows them.
PROMPT_TEXT = ("system_prompt", "prompt_template", "stop_strings")
_MIN_REMEMBERED = 6
_seen: set[str] = set()  # so that they can be found in any message, such as a server's


def scrubbed(text: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _IN_TEXT.sub(lambda found: "".join(filter(None, found.groups())) + HIDDEN, text)


def is_secret(name: Any, value: Any) -> bool:
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str) and value.startswith("<") and value != HIDDEN:
        return False  # a special token
    if re.fullmatch(f"{_SURE_NAME}|{_SHORT_NAME}", name, re.IGNORECASE):
        return True
    return bool(_LIKELY_NAME.fullmatch(name)) and any(re.fullmatch(_KEY_LIKE, text) for text in _texts(value))


def _texts(value: Any) -> list[str]:
    return [text for text in (value if isinstance(value, list | tuple) else [value]) if isinstance(text, str)]


def redacted(value: Any, *, drop: bool = False) -> Any:
    """Nested settings with each secret hidden or, with `drop`, as if it had not been given."""
    if isinstance(value, list | tuple):
        return [redacted(item, drop=drop) for item in value]
    if not isinstance(value, Mapping):
        return scrubbed(value) if isinstance(value, str) else value
    secrets = {name: item for name, item in value.items() if is_secret(name, item)}
    _seen.update(text for item in secrets.values() for text in _texts(item) if len(text) >= _MIN_REMEMBERED)
    kept = {
        name: HIDDEN if name in secrets else item if name in PROMPT_TEXT else redacted(item, drop=drop)
        for name, item in value.items()
        if not (drop and name in secrets)
    }
    return None if drop and not kept else kept
