"""Rewrites the many ways to type one piece of mathematics into one dialect of LaTeX."""

import re
import unicodedata
from collections.abc import Callable

CURRENCY = r"(?:\\?\$|[€£¥₹])"
TEXT_COMMAND = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|operatorname)"

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "百": 2, "千": 3, "万": 4, "亿": 8}
_SCALES |= {"lakh": 5, "crore": 7, "mil": 6, "bn": 9}
_SCALES |= {"tenth": -1, "hundredth": -2, "thousandth": -3, "millionth": -6}
# 千米 and 千克 are kilometres and kilograms.
SCALE_WORD = rf"(?i:{'|'.join(sorted(_SCALES, key=len, reverse=True))})(?=s?(?![A-Za-z米克瓦]))"

_GREEK = "alpha beta gamma delta epsilon zeta eta theta kappa mu nu pi rho sigma tau phi chi psi omega"
_COMMANDS = {
    "\N{INFINITY}": "infty",
    "\N{LESS-THAN OR EQUAL TO}": "le",
    "\N{GREATER-THAN OR EQUAL TO}": "ge",
    "\N{NOT EQUAL TO}": "ne",
    "\N{ALMOST EQUAL TO}": "approx",
    "\N{PLUS-MINUS SIGN}": "pm",
    "\N{UNION}": "cup",
    "\N{INTERSECTION}": "cap",
    "\N{ELEMENT OF}": "in",
    "\N{EMPTY SET}": "emptyset",
    "\N{SQUARE ROOT}": "sqrt",
    "\N{GREEK CAPITAL LETTER OMEGA}": "Omega",
    "\N{GREEK CAPITAL LETTER DELTA}": "Delta",
    "\N{GREEK SMALL LETTER LAMDA}": "lambda",
} | {unicodedata.lookup(f"GREEK SMALL LETTER {name}"): name for name in _GREEK.split()}
_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{HYPHEN}": "-",
        "\N{MULTIPLICATION SIGN}": "*",
        "\N{MIDDLE DOT}": "*",
        "\N{DOT OPERATOR}": "*",
        "\N{DIVISION SIGN}": "/",
        "\N{FRACTION SLASH}": "/",
        "\N{DEGREE SIGN}": r"^{\circ}",
    }
)

type _Rewrite = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]


def _ascii(match: re.Match[str]) -> str:
    return unicodedata.normalize("NFKC", match[0])


def _command(match: re.Match[str]) -> str:
    return "\\" + _COMMANDS[match[1]] + (match[2] and " " + match[2])


def _scaled(match: re.Match[str]) -> str:
    opening = r"\text{" if match["text"] and not match["closed"] else ""
    return f"e{_SCALES[match['scale'].lower()]}{match['delimiter']}{opening}"


# Unicode's own normal form would turn 2³ into 23, and 1½ into 11/2.
_SMALL_DIGITS: list[_Rewrite] = [
    (re.compile("[⁺⁻]?[⁰¹²³⁴-⁹]++"), lambda match: f"^{{{_ascii(match)}}}"),
    (re.compile("[₀-₉]++"), lambda match: f"_{{{_ascii(match)}}}"),
    (re.compile("[¼-¾⅐-⅞]"), lambda match: r"\frac{{{}}}{{{}}}".format(*_ascii(match).split("\N{FRACTION SLASH}"))),
]
_REWRITES: list[_Rewrite] = [
    (re.compile(f"([{''.join(_COMMANDS)}])([A-Za-z]?)"), _command),
    (re.compile(r"<<[^<>\n]*+>>"), ""),  # GSM8K's calculator notes
    (re.compile(r"(?<=[\d)])\*\*(?=-?[\d(])|(?<=\b[a-z])\*\*(?=\d)"), "^"),
    (re.compile(r"\*\*"), ""),
    (re.compile(r"(?<=[a-z])\.\.\.(?=\d)"), " "),
    (re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\,|\\ )(?=\d{3}(?!\d))"), ","),
    (re.compile(r"(\\\\)|\\[,;: ]|~"), lambda match: match[1] or " "),
    (re.compile(r"\\!|\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![A-Za-z])\.?"), ""),
    (re.compile(r"\\(?:boldsymbol|bm) ?\{((?:[^{}]|\{[^{}]*+\})*+)\}"), r" \1"),
    (re.compile(r"[ \t]{2,}+"), " "),
    (re.compile(r"\{([^{}\\]*+)\\over ([^{}]*+)\}"), r"{\\frac{\1}{\2}}"),
    (re.compile(r"\\[dtc](frac|binom)"), r"\\\1"),
    (re.compile(r"\\frac ?(\d|\{[^{}]*+\}) ?(\d|\{)"), lambda m: rf"\frac{{{m[1].strip('{}')}}}" + _argument(m[2])),
    (re.compile(r"\\sqrt ?(\d++(?:\.\d++)?)"), r"\\sqrt{\1}"),
    (re.compile(r"\^ ?\\circ|\\degree|\^\{o\}"), r"^{\\circ}"),
    (re.compile(r"(?<!\d)!=|\\not ?=|\\neq(?![A-Za-z])"), r"\\ne "),
    (re.compile(r"([<>])="), lambda match: r"\le " if match[1] == "<" else r"\ge "),
    (re.compile(r"\\([lg]e)q(?:slant)?"), r"\\\1"),
    (re.compile(r"\b(?:[Nn]egative|(?<![\d$] )[Mm]inus) (\$?|\\\( ?)(?=[\d\\])"), r"\1-"),
    (re.compile(r"(?<=[\d}]) ?(?:per ?cent\b|\\text\{ ?(?:per ?cent|\\?%) ?\})"), r"\\%"),
    (
        re.compile(
            rf"(?<=\d)(?P<delimiter>\$| ?\\\)|)[ -]?(?P<text>{TEXT_COMMAND} ?\{{ ?)?"
            rf"(?P<scale>{SCALE_WORD})s?(?(text)(?P<closed> ?\}})?)"
        ),
        _scaled,
    ),
]


def _argument(start: str) -> str:
    return start if start == "{" else f"{{{start}}}"


def tidy(text: str) -> str:
    """Prose or LaTeX, with Unicode symbols, spacing commands and words such as `negative` and `million` rewritten."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _rewritten(text, _SMALL_DIGITS)).translate(_SYMBOLS)
    return _rewritten(text, _REWRITES)


def _rewritten(text: str, rewrites: list[_Rewrite]) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text


def unwrap(latex: str) -> str:
    """A formula without its delimiters, currency signs and closing full stop."""
    latex = re.sub(rf"{CURRENCY}|(?<!\\)\\[()\[\]]|`|\\q?quad", " ", latex)
    if steps := re.fullmatch(r"\\begin\{align\w*+\*?\}(.*)\\end\{align\w*+\*?\}\s*+", latex.lstrip(), re.DOTALL):
        latex = re.sub(r"\\\\\s*+(?=&?=)|&", " ", steps[1]).replace("\\\\", ",")
    latex = " ".join(latex.split()).rstrip(".,; ")
    latex = re.sub(rf"{TEXT_COMMAND} ?\{{ ?(-?\d[\d.,]*+)([^{{}}]*+)\}}", _number_out_of_text, latex)
    return re.sub(r"(?<![\d/.^_])(\d++) (\d++)/(\d++)", r"\1\\frac{\2}{\3}", latex)


def _number_out_of_text(match: re.Match[str]) -> str:
    rest = match[2].strip()
    return match[1] + (rf"\text{{ {rest}}}" if rest[:1].isalpha() else match[2])


def spelling(latex: str) -> str:
    """What two formulas or phrases share when they differ only in fonts, case, spacing and needless braces."""
    text = re.sub(rf"{TEXT_COMMAND} ?\{{([^{{}}]*+)\}}", r"\1", unwrap(latex))
    text = text if _has_both_cases(text) else text.casefold()
    text = re.sub(r"(?<!\d) | (?!\d)|\\(?=%)|\"", "", text).rstrip(".")
    return re.sub(r"\{(\w)\}|^\(([A-Za-z])\)$", r"\1\2", text)


def _has_both_cases(latex: str) -> bool:
    """As `R - r` has, which is not `r - R`."""
    symbols = set(re.findall(r"\\[A-Za-z]++|[A-Za-z]", latex))
    return len({symbol.lower() for symbol in symbols}) < len(symbols) and not has_words(latex)


def has_words(latex: str) -> bool:
    """Whether there is prose outside commands and their arguments."""
    outside = re.sub(r"\\[A-Za-z]++|\{[^{}]*+\}|\b(?:sqrt|sin|cos|tan|log|exp|and)\b", "", latex)
    return re.search(r"[A-Za-z]{3}|\b(?:is|no)\b|[^\W\dA-Za-z_]", outside, re.IGNORECASE) is not None


def split_outside_brackets(latex: str, separator: str) -> list[str]:
    parts, start, depth = [], 0, 0
    pattern = rf"(?P<separator>{separator})|(?P<open>[(\[{{]|\\langle|\\begin)|[)\]}}]|\\rangle|\\end"
    for match in re.finditer(pattern, latex):
        if not match["separator"]:
            depth += 1 if match["open"] else -1
        elif depth <= 0:
            parts.append(latex[start : match.start()])
            start = match.end()
    return [part.strip() for part in [*parts, latex[start:]] if part.strip()]


def items(latex: str) -> list[str]:
    """The values in `1, 2`, `1 \\text{ or } 2` and `\\pm 1`."""
    # The comma in `1,000` is a thousands separator, but not in `(1,000)` or `1,2,100`.
    latex = re.sub(
        r"(?<![\d.(\[])(?<![\d{],)(?<!\\\{)[1-9]\d{0,2}(?:,\d{3})++(?!,?\d|[)\]])",
        lambda match: match[0].replace(",", ""),
        latex,
    )
    found = split_outside_brackets(latex, r"[,;]|\b(?:and|or)\b|\\text ?\{[ ,]*+(?:and|or|,) ?\}")
    signed = ([item.replace(r"\pm", sign) for sign in "+-"] if item.count(r"\pm") == 1 else [item] for item in found)
    return [value for values in signed for value in values]
