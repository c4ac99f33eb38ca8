"""A model's processor, which says how many tokens a picture takes and prepares its pixels."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import transformers
lazy from PIL import Image

from llmrl.errors import UsageError

_REMEMBERED_SIZES = 4096


def reads_pictures(config: Any) -> bool:
    return config.get_text_config() is not config and getattr(config, "image_token_id", None) is not None


class Processor:
    """It is opened when the first picture comes, so a run on text needs none of its libraries."""

    def __init__(
        self,
        config: Any,
        names: Sequence[str],
        hub_kwargs: Mapping[str, Any],
        given: Any = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """`names` are the folders and repositories to try. `settings` replace those of the image processor."""
        self._names, self._hub_kwargs = [name for name in names if name], hub_kwargs
        self._given, self._settings = given, dict(settings or {})
        self.model_name: str = config.name_or_path or config.model_type
        self.placeholder_id: int | None = config.image_token_id if reads_pictures(config) else None
        self._expansions: dict[tuple[int, int], tuple[str, int]] = {}

    def __deepcopy__(self, memo: Any) -> Processor:
        """Every copy of a model shares it."""
        return self

    @property
    def has_read_pictures(self) -> bool:
        return bool(self._expansions)

    def require_vision(self) -> None:
        if self.placeholder_id is None:
            raise UsageError(
                f"There is a picture, and {self.model_name} reads text alone. Use a vision-language model, or leave "
                "the pictures out."
            )

    @cached_property
    def opened(self) -> Any:
        self.require_vision()
        processor = self._open() if self._given is None else self._given
        if not (getattr(processor, "image_processor", None) and getattr(processor, "image_token", None)):
            raise UsageError(f"{self.model_name} has no processor for pictures. Pass one as processing_class.")
        if not self._settings:
            return processor
        if self._given is not None:
            raise UsageError("image_processor_kwargs has no effect on a processor that is already loaded.")
        own = processor.image_processor
        known = own.valid_kwargs.__annotations__.keys() | own.to_dict().keys()
        if unknown := self._settings.keys() - known:
            raise UsageError(
                f"image_processor_kwargs has {min(unknown)!r}, and {type(own).__name__} takes only "
                f"{', '.join(sorted(known))}."
            )
        try:
            processor.image_processor = type(own).from_dict(own.to_dict() | self._settings)
        except (TypeError, ValueError) as error:
            raise UsageError(f"Cannot use image_processor_kwargs: {error}") from error
        return processor

    def _open(self) -> Any:
        """An adapter's folder may have no more than a tokenizer."""
        cause = "it has none"
        for name in self._names:
            try:
                processor = transformers.AutoProcessor.from_pretrained(name, **self._hub_kwargs)
            except (ImportError, OSError, ValueError) as error:
                cause = " ".join(str(error).split())[:300]
            else:
                if isinstance(processor, transformers.ProcessorMixin):
                    return processor
        raise UsageError(
            f"Cannot load the processor of {self.model_name}. Install llmrl's extra `images`, or pass a processor as "
            f"processing_class. ({cause})"
        )

    @property
    def marker(self) -> str:
        """What a chat template writes for a picture."""
        return str(self.opened.image_token)

    def __call__(self, text: str, images: Sequence[Image.Image], **arguments: Any) -> Any:
        processor = self.opened
        try:
            return processor(text=[text], images=[list(images)], add_special_tokens=False, **arguments)
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            sizes = " and ".join(f"{image.width} x {image.height}" for image in images)
            raise UsageError(f"The model's processor refuses a picture of {sizes} pixels: {error}") from error

    def _expansion(self, size: tuple[int, int]) -> tuple[str, int]:
        """The text that the marker becomes, and its number of placeholders. The size decides, whatever the pixels."""
        if size not in self._expansions:
            result = self(self.marker, [Image.new("RGB", size)], return_text_replacement_offsets=True)
            if not (replaced := result.get("text_replacement_offsets", [()])[0]):
                raise UsageError(f"{type(self.opened).__name__} does not tell which tokens stand for a picture.")
            if len(self._expansions) == _REMEMBERED_SIZES:
                self._expansions.clear()
            self._expansions[size] = replaced[0]["replacement"], list(result["input_ids"][0]).count(self.placeholder_id)
        return self._expansions[size]

    def expanded(self, text: str, sizes: Sequence[tuple[int, int]]) -> str:
        """With each marker written out for a picture of that size."""
        if (count := text.count(self.marker)) != len(sizes):
            raise UsageError(f"There are {len(sizes)} pictures, and the prompt has {self.marker} {count} times.")
        remaining = iter(sizes)
        return re.sub(re.escape(self.marker), lambda _: self._expansion(next(remaining))[0], text)

    def places(self, ids: Sequence[int], sizes: Sequence[tuple[int, int]]) -> list[tuple[int, ...]]:
        """Where each picture's placeholders are, in the tokens of an expanded text."""
        found = [place for place, token in enumerate(ids) if token == self.placeholder_id]
        counts = [self._expansion(size)[1] for size in sizes]
        if len(found) != sum(counts) or not all(counts):
            raise UsageError(
                f"The prompt has {len(found)} image tokens, and its pictures take {sum(counts)}. Its text must not "
                "spell such a token, and the tokenizer must be the model's own."
            )
        if found[-1] == len(ids) - 1:
            raise UsageError("The prompt ends inside a picture. Put some text after it.")
        return [tuple(found[sum(counts[:n]) :][:count]) for n, count in enumerate(counts)]
