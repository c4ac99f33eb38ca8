"""Finds the option that a reply to a multiple-choice question commits to."""

import re
from itertools import pairwise

from llmrl.rewards import commitment
from llmrl.rewards.commitment import Mention, after, between
from llmrl.rewards.replies import ANSWER_PHRASE, boxes, last_tagged

_DECORATION = re.compile(r"\\(?:text|math)[a-z]*+|\\boxed|[*$(){}\[\]\\\"'`]")
_MARK = re.compile(
    r"(?i:(?!(?:(?<=other )|(?<=incorrect )|(?<=wrong ))answers))"  # These head the options that were not picked.
    rf"(?:故选|答案选|{ANSWER_PHRASE})|(?im:^#*+ ?answer *+$)|(?i:\b(?:answer to (?:the|this|your) question is\b"
    r"|(?:correct|right|best|my|final|most (?:appropriate|accurate|likely)) (?:option|choice|one)(?: is\b:?| ?:)"
    r"|I(?:'ll| will| would)? (?:choose|pick|select|go with)\b))"
)
_MARK_AFTER = re.compile(r"\)? is (?:correct|right|the (?:correct |right |best |final )?(?:answer|option|choice))\b")
_OPENING = re.compile(r"(?i:[\s:#>\-✅✔✓👉\ufe0f]|option|choice|letter|\w+ly\b,?|therefore,?|thus,?)*+")
# "A dog" and "I think" start with words, not options.
_AFTER_AN_OPTION = "or|and|is|because|since|as|but|seems|which|with|for|in|here|based|due"
_NOT_A_WORD = rf"(?![AI] (?!(?:{_AFTER_AN_OPTION})\b)[a-z]|I['\u2019])"
_EXPLANATION = re.compile(r"(?im)^[# ]*+(?:explanation|here.s why)\b")
_LABEL = re.compile(r"[).:\]]")
_COMMENT = re.compile(r"\S? (?:is|are|was|and|would|does|has)\b|[^\n]*?\b(?:wrong|incorrect|not|false)\b")


def lone_option(text: str, letters: str) -> str | None:
    """The option, if the text is nothing but its letter, in either case: `b`, `(B)`, `B.`"""
    bare = _DECORATION.sub("", text).strip().rstrip(".:").casefold()
    return next((letter for letter in letters if letter.casefold() == bare), None)


def option_with_text(text: str, letters: str, prompt: str) -> str | None:
    """The letter of the prompt's last option that has exactly this text."""
    label = rf"(?<!\w)([{re.escape(letters)}])[.):\]]"
    ending = rf"\.? *+(?:$|<|\[/|[,;]? *+\(?{label})"  # `<` and `[/` open a chat template's closing token.
    found = re.findall(rf"(?m){label} ++(?i:{re.escape(text.removesuffix('.'))})(?={ending})", prompt.replace("**", ""))
    return found[-1][0] if found and text else None


def without_initials(text: str, prompt: str) -> str:
    """Where the prompt has the option `C. E. coli`, the `E.` of `E. coli` is dropped, since it picks nothing."""
    for label, initial, name in re.findall(r"(?m)^[ (]*+([A-Z])[.):] ++([A-Z])\. (\w\w++)", prompt):
        if initial != label:
            text = text.replace(f"{initial}. {name}", name)
    return text


def picked_options(reply: str, letters: str, prompt: str = "", *, cut: bool = False) -> list[str]:
    """The option that a reply commits to; several if it lists them, none if it names none."""
    if (tagged := last_tagged(reply)) is not None:
        return [option for text in tagged for option in picked_options(text, letters)]
    # A limit of a token or two is a usual way to ask for just the letter.
    if cut and (option := lone_option(reply, letters)):
        return [option]
    text = reply.replace("**", "")
    if (marked := marked_options(text, letters, cut=cut)) is not None:
        return marked
    return [] if cut else _unmarked_options(text, letters, prompt)


def marked_options(text: str, letters: str, *, cut: bool = False) -> list[str] | None:
    """The options in the last box or after the last phrase such as `the answer is`. None if there is neither."""
    boxed = commitment.last_list(text, [box for box in boxes(text, cut=cut) if _opening_options(box.value, letters)])
    prose = commitment.finished_sentences(text) if cut else text
    if stated := _stated_options(prose, letters, start=boxed[-1].end if boxed else 0):
        return stated
    return _boxed_options(text, boxed, letters) if boxed else None


def _boxed_options(text: str, boxed: list[Mention], letters: str) -> list[str]:
    last = boxed[-1]
    later = [mention for mention in _mentions(text, letters) if mention.start >= last.end]
    is_hedged = commitment.offers_alternative(text, last) or any(
        commitment.are_alternatives(text, last, mention) for mention in later[:1]
    )
    if is_hedged or not commitment.is_asserted(text, last):
        return []
    return [option for box in boxed for option in _opening_options(box.value, letters)]


def _stated_options(text: str, letters: str, start: int) -> list[str]:
    """The options after the last phrase such as `the answer is`."""
    mentions = _mentions(text, letters)
    places = {mention.start: place for place, mention in enumerate(mentions)}
    for mark in reversed(list(_MARK.finditer(text, start))):
        place = places.get(_opening_end(text, mark.end()))
        if place is not None and commitment.is_asserted(text, mentions[place]):
            earlier = commitment.last_list(text, mentions[: place + 1])[:-1]
            return [mention.value for mention in earlier] + _listed_options(text, mentions[place:], letters)
    return []


def _unmarked_options(text: str, letters: str, prompt: str) -> list[str]:
    """The options that are called correct, else the one that opens the reply, else all that are not denied."""
    mentions = _mentions(text, letters)
    undenied: list[Mention] = []
    is_denied = False
    for place, mention in enumerate(mentions):
        # The denial in `not A or B` covers both.
        continues = is_denied and commitment.are_alternatives(text, mentions[place - 1], mention)
        is_denied = continues or commitment.is_denied(text, mention)
        if not is_denied:
            undenied.append(mention)
    asserted = [mention for mention in undenied if commitment.is_asserted(text, mention)]
    if named := [mention for mention in asserted if _MARK_AFTER.match(after(text, mention))]:
        listed = commitment.last_list(text, undenied[: undenied.index(named[-1]) + 1])
        return [mention.value for mention in named + listed]
    # A reply that goes through the options line by line has not picked the first, unless it does so to explain it.
    head, *explanations = _EXPLANATION.split(text)
    lines = (head if len(explanations) == 1 else text).splitlines()
    opening_lines = sum(bool(_opening_options(line, letters)) for line in lines)
    if opening_lines == 1 and (options := _opening_options(text, letters)):
        return options
    # A small letter anywhere else is too often a word or a variable.
    asserted = [mention for mention in asserted if text[mention.start] == mention.value]
    if not asserted or commitment.is_echo(text, asserted[-1], prompt) or _is_left_open(text, asserted[-1]):
        return []
    return [mention.value for mention in undenied if text[mention.start] == mention.value]


def _mentions(text: str, letters: str) -> list[Mention]:
    """Each option's letter. In the other case it needs a label's punctuation or the end of a line: `c) Paris`."""
    options = {letter.swapcase(): letter for letter in letters} | {letter: letter for letter in letters}
    exact = rf"{_NOT_A_WORD}[{re.escape(letters)}](?![A-Za-z\d]|\.\d)"
    swapped = rf"[{re.escape(letters.swapcase())}](?=[)}}\]$]|[.:,](?!\S)| or \w\b| *+(?:\n|\Z))"
    matches = re.finditer(rf"(?<![A-Za-z\d°\\])(?<![\w][.'])(?:{exact}|{swapped})", text)
    return [Mention(options[match[0]], *match.span()) for match in matches]


def _opening_end(text: str, start: int) -> int:
    """Where an option would stand, after decoration and words such as `option`."""
    while (match := _DECORATION.match(text, start) or _OPENING.match(text, start)) and match.end() > start:
        start = match.end()
    return start


def _opening_options(text: str, letters: str) -> list[str]:
    mentions = _mentions(text, letters)
    if mentions and mentions[0].start == _opening_end(text, 0) and commitment.is_asserted(text, mentions[0]):
        return _listed_options(text, mentions, letters)
    return []


def _listed_options(text: str, mentions: list[Mention], letters: str) -> list[str]:
    """The first of `mentions` and those listed with it. Nothing if it is left open, as in `B or another`."""
    listed = mentions[:1]
    for first, second in pairwise(mentions):
        if not _are_listed(text, first, second, letters):
            break
        listed.append(second)
    return [] if _is_left_open(text, listed[-1]) else [mention.value for mention in listed]


def _is_left_open(text: str, mention: Mention) -> bool:
    return re.match(r"\)? or\b", after(text, mention)) is not None


def _are_listed(text: str, first: Mention, second: Mention, letters: str) -> bool:
    gap = between(text, first, second)
    if gap is None or commitment.is_denied(text, second):
        return False
    if commitment.are_alternatives(text, first, second):
        return True
    label, ending = _LABEL.match(gap), after(text, second)
    if label and not re.match(r"\S ?(?:[,;/&]|and\b)", gap):
        # The second letter may belong to the option's own text: `(C) I and III only`, `C. E. coli`.
        if not ending.startswith(label[0]) or (gap == ". " and re.match(r"\. [a-z]{3}", ending)):
            return "\n" in gap and not ending and commitment.are_listed(text, first, second)
        # `A) Rome B) Paris` goes through the options.
        is_next = letters.find(second.value) == letters.find(first.value) + 1
        if is_next and "\n\n" not in gap and ending[1:].strip() and not _COMMENT.match(ending):
            return True
    inner = Mention(first.value, first.start, first.end + gap.startswith(")"))
    outer = Mention(second.value, second.start - gap.endswith("("), second.end)
    starts_clause = re.match(r"\)? (?!or\b|and\b)[a-z]", ending) and not re.fullmatch(r"\)? and \(?", gap)
    if starts_clause or ("\n" in gap and re.match(r"[).:] \w", ending)):  # Comments on the other options follow.
        return False
    return commitment.are_listed(text, first, second) or commitment.are_listed(text, inner, outer)
