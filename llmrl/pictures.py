"""A picture as it travels with a prompt, and how it tells apart prompts whose tokens are the same."""

import base64
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
lazy from PIL import Image, ImageOps

type Source = Path | bytes | Image.Image

# Pillow reads more than these, some of them by starting other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
FIRST_KEY = 2**32  # above every vocabulary
_THUMBNAIL_SIZE = (192, 192)


def opened(source: Path | bytes) -> Image.Image:
    """Only the header has been read."""
    return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=FORMATS)


def in_rgb(image: Image.Image) -> Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # A plain conversion would turn all but the darkest shades white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


@dataclass(frozen=True)
class Features:
    """All that a language model needs of one picture, on the CPU."""

    tower: str  # names what made them
    embeddings: Tensor  # [depths, placeholders, width]: the input, then what DeepStack adds after each first layer
    # Rotary position minus index, as [axes, tokens from the first placeholder to the last]. None where that is 0.
    offsets: np.ndarray | None
    shift: int  # the same for all later tokens
    two_way_layers: frozenset[int] = frozenset()  # in which neighbouring placeholders all attend to each other


type Seen = Sequence[tuple[tuple[int, ...], Features]]  # for each picture of a prompt, its places and its features


class Picture:
    """It is decoded whenever its pixels are needed, so that tasks stay small. The sampler leaves its features here."""

    def __init__(self, source: Source, size: tuple[int, int], digest: str) -> None:
        self.source, self.size, self.digest = source, size, digest
        self.features: Features | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Picture) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"<picture {self.digest}, {self.size[0]} x {self.size[1]}>"

    def __deepcopy__(self, memo: Any) -> Picture:
        return self

    def image(self) -> Image.Image:
        if not isinstance(self.source, Path | bytes):
            return in_rgb(self.source)
        with opened(self.source) as image:
            return in_rgb(image)

    def thumbnail(self) -> str:
        """A JPEG in base64, or nothing if its file has gone."""
        try:
            image, file = self.image(), io.BytesIO()
        except OSError:
            return ""
        image.thumbnail(_THUMBNAIL_SIZE)
        image.save(file, "JPEG")
        return base64.b64encode(file.getvalue()).decode()


class Shown(NamedTuple):
    """A picture in a prompt."""

    picture: Picture
    places: tuple[int, ...]  # of the placeholder tokens that stand for it


def keyed(ids: tuple[int, ...], pictures: Sequence[Shown]) -> tuple[int, ...]:
    """With a number made from each picture in place of its placeholders, so that equal starts mean equal inputs."""
    if not pictures:
        return ids
    keys = list(ids)
    for picture, places in pictures:
        key = FIRST_KEY + int(picture.digest[:15], 16)
        for place in places:
            keys[place] = key
    return tuple(keys)


def past_picture(keys: Sequence[int], end: int) -> int:
    """The first place from `end` on that does not cut a picture, whose tokens may attend to each other."""
    while end < len(keys) and keys[end] >= FIRST_KEY and keys[end] == keys[end - 1]:
        end += 1
    return end


def forget_features(pictures: Iterable[Shown]) -> None:
    for picture, _ in pictures:
        picture.features = None
