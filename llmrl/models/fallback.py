"""A faster path for some devices or models is used once it has matched the portable one there."""

import logging
from collections.abc import Callable

logger = logging.getLogger("llmrl")


def passes_check(name: str, agrees: Callable[[], bool]) -> bool:
    """Whether `agrees` returns true. If it does not, or raises, the log says why `name` is not used."""
    try:
        if agrees():
            return True
        reason = "its results differ from the portable path's"
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        reason = f"{type(error).__name__}: {first_line}"
    logger.warning("Not using %s, so the slower, portable path takes over (%s).", name, reason)
    return False
