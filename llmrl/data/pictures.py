"""Finds the pictures of a row, and checks that each can be read."""

import base64
import hashlib
import os
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
lazy from PIL import Image

from llmrl.data.layouts import is_null, is_picture_part, parsed_cell, picture_columns
from llmrl.errors import UsageError
from llmrl.pictures import FORMATS, Picture, Source, in_rgb, opened
from llmrl.types import Message

PICTURE_COLUMNS = ("image", "images")
FOLDER_COLUMN = "llmrl:folder"  # which of its dataset's folders a row's file is in, where there are several
MAX_PIXELS = 2**26  # 8,192 x 8,192, which takes 200 MB when decoded
_ADDRESS = re.compile(r"(?i)[a-z][a-z0-9+.-]+://")
_DATA_URI = re.compile(r"(?i)data:[^,]*;base64,")


def listed(cell: Any) -> list[Any]:
    """The pictures in a cell of `image` or `images`."""
    cell = parsed_cell(cell)
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if not is_null(item) and not (isinstance(item, str) and not item.strip())]


def _content_of(part: Mapping[str, Any]) -> Any:
    """None for a part that only marks a place. Arrow gives each part the keys of all, with nulls."""
    value = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    return value.get("url", value) if isinstance(value, Mapping) else value


def _split_at_tags(turn: Message) -> Message:
    if turn["role"] != "user" or not isinstance(text := turn.get("content"), str) or "<image>" not in text:
        return turn
    pieces = filter(None, re.split("(<image>)", text))
    return {**turn, "content": [{"type": "image"} if p == "<image>" else {"type": "text", "text": p} for p in pieces]}


def placed(prompt: list[Message], given: Sequence[Any]) -> tuple[list[Message], list[Any]]:
    """The messages with a bare part for each picture, and the pictures in that order.

    Those of a column fill the parts that hold none. Without such parts, they replace each `<image>` in the user's
    text, as in LLaVA's and verl's datasets, or else open the first user message, as in TRL.
    """
    parts = [*turn["content"] for turn in prompt if isinstance(turn.get("content"), list)]
    contents = [_content_of(part) for part in parts if is_picture_part(part)]
    empty = sum(content is None for content in contents)
    if given and not empty:
        if (split := [*map(_split_at_tags, prompt)]) != prompt:
            return placed(split, given)
        first = next((n for n, turn in enumerate(prompt) if turn["role"] == "user"), None)
        if first is None:
            raise UsageError("There is a picture, and no user message to show it in.")
        content = prompt[first].get("content") or ""
        rest = [{"type": "text", "text": content}] if isinstance(content, str) else content
        opening = {**prompt[first], "content": [*({"type": "image"} for _ in given), *rest]}
        return placed([*prompt[:first], opening, *prompt[first + 1 :]], given)
    if empty != len(given):
        raise UsageError(f"The prompt has places for {empty} pictures, and `image` or `images` holds {len(given)}.")

    def bare(turn: Message) -> Message:
        if not isinstance(turn.get("content"), list):
            return turn
        return {**turn, "content": [{"type": "image"} if is_picture_part(part) else part for part in turn["content"]]}

    remaining = iter(given)
    return [*map(bare, prompt)], [next(remaining) if content is None else content for content in contents]


def may_hold_pictures(row: Any) -> bool:
    """From a glance at a row as the dataset gives it."""
    if not isinstance(row, Mapping):
        return False
    turns = [*cell for cell in row.values() if isinstance(cell, list)]
    contents = (turn.get("content") for turn in turns if isinstance(turn, Mapping))
    return bool(picture_columns(row)) or any(any(map(is_picture_part, c)) for c in contents if isinstance(c, list))


def find_file(name: str | os.PathLike, folders: Sequence[Path]) -> Path | None:
    """A relative path is looked for beside the data, and then in the working directory.

    The data may come from Windows, which writes backslashes, or from macOS, which writes accents apart.
    """
    path = os.path.expanduser(name.strip() if isinstance(name, str) else os.fsdecode(name))
    spellings = (path, *(unicodedata.normalize(form, path.replace("\\", "/")) for form in ("NFC", "NFD")))
    places = (folder / spelling for spelling in spellings for folder in (*folders, Path.cwd()))
    return next(filter(os.path.isfile, places), None)


def local_source(value: Any, folders: Sequence[Path]) -> Source:
    """Every picture passes through here, so that none is fetched."""
    if isinstance(value, Mapping) and {"bytes", "path"} & value.keys():
        value = value.get("bytes") or value.get("path")
    if isinstance(value, Image.Image):
        # Decoding it would leave its pixels in the user's list for good.
        is_unread = getattr(value, "tile", None) and not value.tell() and value.format in FORMATS
        return (find_file(getattr(value, "filename", ""), ()) if is_unread else None) or value
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"A picture must be a PIL image, a path or a file's bytes, not {value!r:.60}.")
    if start := _DATA_URI.match(str(value)):
        return base64.b64decode(str(value)[start.end() :])
    if str(value).startswith("file:///"):
        value = Path.from_uri(str(value))
    if _ADDRESS.match(str(value).strip()):
        raise UsageError(f"llmrl fetches no picture from a URL ({value!s:.80}). Download it, and give its path.")
    if (file := find_file(value, folders)) is None:
        places = " or ".join(dict.fromkeys(map(str, (*folders, Path.cwd()))))
        raise UsageError(f"There is no picture {str(value)!r:.200}{'' if os.path.isabs(value) else f' in {places}'}.")
    return file


def _check_range(image: Image.Image, name: str) -> None:
    """Pillow reads 32-bit pixels as 0 to 255, and so would make any other scale all white or all black."""
    if image.mode in ("I", "F"):
        low, high = np.nanmin(values := np.asarray(image)), np.nanmax(values)
        if low < 0 or high > 255 or (image.mode == "F" and 0 < high <= 1):
            raise UsageError(
                f"{name} has 32-bit pixels from {low:g} to {high:g}, and no stated white. Save it with 8 or 16 bits."
            )


def read_picture(value: Any, folders: Sequence[Path]) -> Picture:
    """It is decoded in full, since a file that was cut short shows only then."""
    name = "A picture"
    try:
        source = local_source(value, folders)
        name = f"The picture {source}" if isinstance(source, Path) else name
        with opened(source) if isinstance(source, Path | bytes) else nullcontext(source) as image:
            if not 0 < image.width * image.height <= MAX_PIXELS:
                raise UsageError(
                    f"{name} has {image.width:,} x {image.height:,} pixels. It must have from 1 to {MAX_PIXELS:,}."
                )
            _check_range(image, name)
            pixels = in_rgb(image)
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise UsageError(f"{name} has more than the {MAX_PIXELS:,} pixels that are allowed.") from error
    except Image.UnidentifiedImageError as error:
        raise UsageError(f"{name} is damaged, or is none of {', '.join(FORMATS)}.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UsageError(f"{name} cannot be read: {error}.") from error
    digest = hashlib.sha256(repr(pixels.size).encode())
    digest.update(pixels.tobytes())
    return Picture(source, pixels.size, digest.hexdigest()[:32])


class _InColumn:
    """Users' code gets copies of a task's columns, and a copy of this is a PIL image."""

    def __init__(self, picture: Picture) -> None:
        self._picture = picture

    def __repr__(self) -> str:
        return repr(self._picture)

    def __deepcopy__(self, memo: Any) -> Image.Image:
        source = self._picture.source
        image = opened(source) if isinstance(source, bytes) else None
        # From bytes it is decoded only if someone looks, unless it has to be turned upright.
        return image if image is not None and "exif" not in image.info else self._picture.image()


def as_column(cell: Any, pictures: Mapping[int, Picture]) -> Any:
    """A cell as rewards should get it: paths as they are, and the rest as PIL images. `pictures` go by `id`."""
    if isinstance(cell, list | tuple):
        return [as_column(item, pictures) for item in cell]
    is_kept = isinstance(cell, str | os.PathLike) or id(cell) not in pictures
    return cell if is_kept else _InColumn(pictures[id(cell)])
