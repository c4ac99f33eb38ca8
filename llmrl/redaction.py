"""Keeps keys and passwords out of whatever a run writes or prints.

A secret is known by its name, by its look, or by its place in a URL.
"""

import re
from collections.abc import Mapping
from typing import Any

HIDDEN = "<secret>"

_SURE_NAME = (
    r"(?:[\w-]*?(?:api|access|private|secret|subscription)[_-]?key|[\w-]*?(?:secret|password|passwd|credentials?)"
    r"|(?:[\w-]*?(?:hf|hub|auth|access|api|bearer|refresh|session|security)[_-]?)?token|authorization|auth|cookie)"
)
# `eos_token` and `answer_key` are no secrets, so under other such names the value decides.
_LIKELY_NAME = re.compile(r"(?i)(?:.*[_-])?(?:key|token)")
_KEY_LIKE = re.compile(r"(?=.*\d)[\w.+/=-]{8,}|[\w.+/=-]{24,}")
_IN_TEXT = re.compile(
    r"(?<=://)[^/\s@]{1,512}(?:@[^/\s@]{0,512})*(?=@)"
    r"|(?<![\w-])(?:hf_|sk-|ghp_|github_pat_|xox[bp]-|AKIA|AIza)[\w-]{16,}"
    r"|(?<=Bearer )[\w.+/=-]{8,}"
    rf"|(?P<query>[?&](?i:{_SURE_NAME}|key|[\w-]*sig(?:nature)?)=)[^&\s'\"]+"
    rf"|(?P<quoted>(?<![\w-])(?i:{_SURE_NAME})['\"]? ?[:=] ?['\"])[^'\"\n]+"
    rf"|(?P<line>(?m:^) *(?i:{_SURE_NAME}): )\S+"
)
_MIN_REMEMBERED = 6
_seen: set[str] = set()  # so that they can be found in any message, such as a server's


def scrubbed(text: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return _IN_TEXT.sub(lambda found: (found["query"] or found["quoted"] or found["line"] or "") + HIDDEN, text)


def is_secret(name: Any, value: Any) -> bool:
    if not isinstance(name, str) or value is None or isinstance(value, bool):
        return False
    if isinstance(value, str) and value.startswith("<") and value != HIDDEN:
        return False  # a special token
    is_likely = _LIKELY_NAME.fullmatch(name) and isinstance(value, str) and _KEY_LIKE.fullmatch(value)
    return bool(is_likely or re.fullmatch(_SURE_NAME, name, re.IGNORECASE))


def redacted(value: Any, *, drop: bool = False) -> Any:
    """Nested settings with each secret hidden or, with `drop`, as if it had not been given."""
    if isinstance(value, list | tuple):
        return [redacted(item, drop=drop) for item in value]
    if not isinstance(value, Mapping):
        return scrubbed(value) if isinstance(value, str) else value
    secrets = {name: item for name, item in value.items() if is_secret(name, item)}
    _seen.update(item for item in secrets.values() if isinstance(item, str) and len(item) >= _MIN_REMEMBERED)
    kept = {
        name: HIDDEN if name in secrets else redacted(item, drop=drop)
        for name, item in value.items()
        if not (drop and name in secrets)
    }
    return None if drop and not kept else kept
