"""Text formats read into plain rows, with every value as written.

The CSV and JSON loaders of `datasets` infer types (`007` becomes 7) and fill in nested keys, so they are not used.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from llmrl.errors import UsageError

Row = dict[str, Any]

DECOMPRESSORS = {".gz": "gzip", ".zst": "compression.zstd", ".bz2": "bz2", ".xz": "lzma"}
_MAX_TITLE_LINES = 20


class Columns(NamedTuple):
    """What a run looks for."""

    text: str  # gets the rows that are bare text
    wanted: Collection[str]

    def match(self, name: str) -> str | None:
        """Whatever its case and spacing. A space may stand for an underscore, which a reward's argument needs."""
        if name in self.wanted:
            return name
        return next((target for target in sorted(self.wanted) if _spellings(target) & _spellings(name)), None)


def _spellings(name: str) -> set[str]:
    words = name.casefold().split()
    return {"".join(words), "_".join(words)}


def _lines(path: Path) -> Iterator[str]:
    # Decoding works in blocks, so a strict decoder could not say which line holds a bad byte.
    opener = import_module(DECOMPRESSORS.get(path.suffix.lower(), "io")).open
    with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, 1):  # noqa: B007
                line.encode()
                yield line
        except UnicodeEncodeError:
            raise UsageError(f"{path}, line {number}: not UTF-8 text. Save the file as UTF-8.") from None
        except Exception as error:  # Each decompressor has errors of its own.
            raise UsageError(f"{path} is damaged or cut short: {error}") from None


def _first_line(path: Path) -> str:
    return next((line for line in _lines(path) if line.strip()), "")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def _read_text(path: Path, columns: Columns) -> Iterator[Row]:
    return ({columns.text: line.removesuffix("\n")} for line in _lines(path) if line.strip())


def _json_object(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise ValueError(f"the key {_repeated(key for key, _ in pairs)!r} appears twice in one object")
    return row


_decode_json = json.JSONDecoder(object_pairs_hook=_json_object).decode


def _json_row(value: Any, text_column: str) -> Row:
    if isinstance(value, dict) and value:
        return value
    if isinstance(value, str):
        return {text_column: value}
    raise ValueError(f'expected an object such as {{"{text_column}": "..."}}, found {json.dumps(value)[:40]}')


def _read_json_lines(path: Path, columns: Columns) -> Iterator[Row]:
    for number, line in enumerate(_lines(path), 1):
        if line.isspace():
            continue
        try:
            yield _json_row(_decode_json(line), columns.text)
        except json.JSONDecodeError as error:
            raise UsageError(
                f"{path}, line {number}: invalid JSON ({error.msg}: character {error.pos + 1}). "
                "Write one whole object on each line, or one list of objects in a .json file."
            ) from None
        except ValueError as error:
            raise UsageError(f"{path}, line {number}: {error}.") from None


def _read_json(path: Path, columns: Columns) -> Iterator[Row]:
    if not _first_line(path).lstrip().startswith("["):  # `Dataset.to_json` writes JSON Lines under this suffix.
        yield from _read_json_lines(path, columns)
        return
    text = "".join(_lines(path))
    try:
        values = _decode_json(text)
    except ValueError as error:
        raise UsageError(f"{path}: invalid JSON ({error}).") from None
    for number, value in enumerate(values, 1):
        try:
            yield _json_row(value, columns.text)
        except ValueError as error:
            raise UsageError(f"{path}, row {number}: {error}.") from None


def _records(path: Path, delimiter: str, padded: bool, skipped: int) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record that is not blank, with the line on which it starts."""
    csv.field_size_limit(2**31 - 1)  # The default is shorter than a long prompt.
    reader = csv.reader(islice(_lines(path), skipped, None), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f'{path}, line {line}: unbalanced quotes ({error}). Quote the whole cell and write each " in it as "".'
        ) from None


def _find_header(path: Path, columns: Columns) -> tuple[int, str]:
    """How many lines lie above it, and the header. It is the first line that names a column that the run looks for.

    Where no line does, or one above it has as many cells, nothing is taken for a title.
    """
    above: list[int] = []
    for place, line in enumerate(islice(_lines(path), _MAX_TITLE_LINES)):
        cells = [name for cell in re.split(r"[\t,;]", line) if (name := cell.strip().strip('"').strip())]
        if any(map(columns.match, cells)):
            if (
                all(count < len(cells) or count == 1 for count in above)
                or sum(map(bool, map(columns.match, cells))) > 1
            ):
                return place, line
            break
        above.append(len([cell for cell in re.split(r"[\t,;]", re.sub(r'"[^"]*"', "x", line)) if cell.strip()]))
    return 0, _first_line(path)


def _read_table(path: Path, columns: Columns, *, usual: str) -> Iterator[Row]:
    skipped, first_line = _find_header(path, columns)
    unquoted_header = "".join(first_line.split('"')[::2])
    used = [delimiter for delimiter in "\t,;" if delimiter in unquoted_header] or [usual]
    if len(used) > 1 and not used[0] == usual == "\t":  # A TSV file has no need to quote commas.
        raise UsageError(
            f"{path}: the header is separated by both {used[0]!r} and {used[1]!r}. Quote the names that hold one."
        )
    delimiter = used[0]
    padded = 0 < unquoted_header.count(f"{delimiter} ") == unquoted_header.count(delimiter)  # Typed as "a, b, c".
    records = _records(path, delimiter, padded, skipped)
    header_line, header = next(records, (1, []))
    names = [name.strip() for name in header]
    if repeated := _repeated(filter(None, names)):
        raise UsageError(f"{path}, line {header_line}: the column {repeated!r} appears twice.")
    for line, cells in records:
        if len(cells) != len(names):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells, but the header on line {header_line} has {len(names)}. "
                f"The header must come first, and a cell that holds {delimiter!r} must be quoted."
            )
        if cells == header:
            raise UsageError(f"{path}, line {line}: the header appears again. Remove this line.")
        row = dict(zip(names, cells))
        if "" in row:  # Spreadsheets save empty columns, and pandas saves its index first, without a name.
            del row[""]
            if stray := next((cell for name, cell in zip(names[1:], cells[1:]) if not name and cell.strip()), None):
                raise UsageError(
                    f"{path}, line {line}: {stray[:40]!r} is in a column that the header does not name. "
                    f"Line {header_line} was read as the header."
                )
        yield row


TEXT_READERS: dict[str, Callable[[Path, Columns], Iterator[Row]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json,
    ".csv": partial(_read_table, usual=","),
    ".tsv": partial(_read_table, usual="\t"),
    ".txt": _read_text,
}
