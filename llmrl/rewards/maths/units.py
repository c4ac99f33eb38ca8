"""Separates a value from its unit. A unit may be left out, but one that is given must not be another unit."""

import re
from collections import Counter

from llmrl.rewards.maths.notation import SCALE_WORD, TEXT_COMMAND
from llmrl.rewards.maths.numbers import read_number

_PREFIXES = {"": "", "pico": "p", "nano": "n", "micro": "u", "milli": "m", "centi": "c", "deci": "d", "kilo": "k"}
_PREFIXES |= {"mega": "M", "giga": "G"}
_METRIC = {
    "m": "meter metre",
    "g": "gram",
    "s": "second sec",
    "L": "liter litre",
    "N": "newton",
    "J": "joule",
    "W": "watt",
    "V": "volt",
    "A": "ampere amp",
    "Pa": "pascal",
    "Hz": "hertz",
    "K": "kelvin",
    "C": "coulomb celsius",
    "F": "farad fahrenheit",
    "T": "tesla",
    "eV": "electronvolt",
    "mol": "mole",
    "cal": "calorie",
    "ohm": "ohm",
    "Wh": "",
    "Sv": "sievert",
    "Bq": "becquerel",
}
_OTHER = {
    "min": "minute min",
    "h": "hour hr",
    "day": "day",
    "week": "week",
    "month": "month",
    "yr": "year",
    "inch": "inche",
    "ft": "foot feet",
    "yd": "yard",
    "mi": "mile",
    "lb": "pound lb",
    "oz": "ounce",
    "rad": "radian",
    "atm": "atmosphere",
    "mL": "ml",
    "PW": "petawatt",  # Not every unit gets this prefix, since `PA` and `PV` are algebra.
    "PJ": "petajoule",
    "am": "",
    "pm": "",
}
_SYMBOLS = {short + symbol for short in _PREFIXES.values() for symbol in _METRIC} | set(_OTHER)
_NAMES = {name: symbol for symbol, names in _OTHER.items() for name in names.split()} | {
    prefix + name: short + symbol
    for prefix, short in _PREFIXES.items()
    for symbol, names in _METRIC.items()
    for name in names.split()
}
_SHORT_WORDS = {"sq", "mph", "rpm", "in", "st", "nd", "rd", "th"}
_POWERS = {"square": 2, "sq": 2, "cubic": 3}

_EXPONENT = r"\^ ?(?:\{ ?-?\d ?\}|-?\d)"
_PART = re.compile(rf"(?P<word>[^\W\d_]++)\.?(?: ?(?P<exponent>{_EXPONENT}))?|(?P<per>/)|[ *\-()]++|(?P<other>.)")
_UNIT_START = re.compile(rf"{TEXT_COMMAND}|\^\{{\\circ\}}|\\(?:mu|Omega|AA)\b|(?<=[\d}} ])[^\W\d_]")
# These change or withdraw the value, so they are no unit.
_NOT_A_UNIT = re.compile(
    r"(?i:\b(?:or|not|is|isn|maybe|perhaps|wrong|least|most|plus|minus|factorial|half|halves|thirds|pi|sqrt)\b"
    rf"|^(?:squared|cubed|[ei]$)|times \w)|{SCALE_WORD}|[或不半]"
)


def split_unit(latex: str, *, letters_are_units: bool = False) -> tuple[str, str]:
    """The value and its unit, if it has one. `5m` and `2 m g` are algebra unless `letters_are_units`."""
    if based := re.fullmatch(r"(-?\d[\dA-F.]*+)_\{?\(?(\d++)\)?\}?", latex):
        return based[1], f"base {based[2]}"
    for start in list(_UNIT_START.finditer(latex))[:8]:
        value, written = latex[: start.start()].strip(), latex[start.start() :]
        unit = _plain_unit(written)
        parts = list(_PART.finditer(unit))
        is_value = value and value[-1] not in "=+-*/^_" and value.count("{") == value.count("}")
        if not is_value or any(part["other"] for part in parts) or _NOT_A_UNIT.search(unit):
            continue
        if written.startswith(("\\", "^")) and not written.startswith((r"\mu", r"\Omega")):
            if all(map(_is_word_or_unit, re.findall(r"[A-Za-z]++", _plain_unit(_outside_text(written))))):
                return value, unit
        elif read_number(value) and all(_is_word_or_unit(part["word"]) for part in parts if part["word"]):
            touches = latex[start.start() - 1] != " " and re.match(r"[A-Za-z]\b", unit)
            if letters_are_units or not (touches or re.fullmatch(r"[A-Za-z](?: [A-Za-z])++", unit)):
                return value, unit
    return latex, ""


def leading_unit(text: str) -> str:
    """The known unit with which some prose starts: `km per hour` in ` km per hour, so`."""
    text = _plain_unit(text[:60])
    end = 0
    for part in _PART.finditer(text):
        word = part["word"]
        if word and _symbol(word):
            end = part.end()
            if part[0].endswith("."):
                break
        elif part["other"] or (word and word not in {"per", "degrees", *_POWERS}) or "(" in part[0]:
            break
    return text[:end].rstrip(".")


def units_conflict(first: str, second: str) -> bool:
    """Only known units can conflict: `m/s` and `km per hour` do, and `m/s` and `mph` do not."""
    powers = _powers(first), _powers(second)
    return all(powers) and powers[0] != powers[1]


def _outside_text(latex: str) -> str:
    return re.sub(rf"{TEXT_COMMAND} ?\{{(?:[^{{}}]|\{{[^{{}}]*+\}})*+\}}", " ", latex)


def _plain_unit(latex: str) -> str:
    text = re.sub(r"\^\{\\circ\}", " degrees ", latex).replace(r"\Omega", "ohm").replace(r"\AA", "angstrom")
    text = re.sub(rf"({_EXPONENT})|{TEXT_COMMAND}|[{{}}]|\\cdot", lambda match: match[1] or " ", text)
    text = re.sub(r"(?i)\b([ap])\.? ?m\b\.?", lambda match: match[1].lower() + "m", re.sub(r"\\mu *+", "u", text))
    return re.sub(r"\b([kmM]) ohm", r"\1ohm", " ".join(text.split()))


def _symbol(word: str) -> str | None:
    return word if word in _SYMBOLS else _NAMES.get(word.lower().removesuffix("s"))


def _is_word_or_unit(word: str) -> bool:
    """Short runs of letters, such as `xy` and `mgh`, are algebra."""
    is_word = len(word) > 2 and re.search("[aeiou]", word) is not None
    return is_word or not word.isascii() or word in _SHORT_WORDS or _symbol(word) is not None


def _powers(unit: str) -> dict[str, int]:
    """`m/s^2` as `{m: 1, s: -2}`. Empty if any part is unknown."""
    if unit.startswith("base "):
        return {unit: 1}
    powers: Counter[str] = Counter()
    sign, power = 1, 1
    for part in _PART.finditer(unit):
        word = part["word"]
        if part["per"] or word == "per":
            sign = -1
        elif word in _POWERS:
            power = _POWERS[word]
        elif word and not word.startswith("degree"):
            if (symbol := _symbol(word)) is None:
                return {}
            powers[symbol] += sign * power * int(re.sub(r"[^-\d]", "", part["exponent"] or "1"))
            power = 1
    return dict(powers)
