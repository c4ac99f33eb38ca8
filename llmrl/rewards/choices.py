"""Finds the option that a reply to a multiple-choice question picks."""

import re

from llmrl.rewards.replies import ANSWER_PHRASE, Mention, last_boxed, last_tagged, leading_list

_DECORATION = re.compile(r"\\(?:text|math)[a-z]*+|[*$(){}\[\]\\\"'`]")
# "A dog" and "I think" start with words, not options.
_NOT_A_WORD = r"(?![AI] (?!(?:or|and|is|because|since)\b)[a-z]|I['\u2019])"


def lone_option(text: str, letters: str) -> str | None:
    """The option, if the text is nothing but its letter, in either case: `b`, `(B)`, `B.`"""
    bare = _DECORATION.sub("", text).strip().rstrip(".:").casefold()
    return next((letter for letter in letters if letter.casefold() == bare), None)


def picked_options(reply: str, letters: str) -> list[str]:
    """The option that a reply settles on; several if it lists them, none if it names none."""
    if marked := last_tagged(reply) or last_boxed(reply):
        return [option for text in marked for option in picked_options(text, letters)]
    reply = reply.replace("**", "")
    for stated in reversed(re.split(ANSWER_PHRASE, reply)[1:]):
        if options := _opening_options(stated, letters):
            return options
    # A reply that goes through the options line by line has not picked the first.
    opening_lines = sum(bool(_opening_options(line, letters)) for line in reply.splitlines())
    if opening_lines == 1 and (options := _opening_options(reply, letters)):
        return options
    return [mention.value for mention in _mentions(reply, letters)]


def _mentions(text: str, letters: str) -> list[Mention]:
    pattern = rf"\(?(?<![A-Za-z\d]){_NOT_A_WORD}([{re.escape(letters)}])(?![A-Za-z\d])\)?"
    return [Mention(match[1], *match.span()) for match in re.finditer(pattern, text)]


def _opening_options(text: str, letters: str) -> list[str]:
    text = text.strip()
    mentions = _mentions(text, letters)
    if mentions and _DECORATION.sub("", text[: mentions[0].start]).strip().lower() in ("", "option", "choice"):
        return leading_list(text, mentions)
    option = lone_option(text.partition("\n")[0], letters)
    return [option] if option else []
