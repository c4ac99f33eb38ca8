"""What a model's folder holds beside the weights that transformers loads, so that a saved copy can hold it too."""

import json
import logging
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import cached_file

from llmrl.models.internals import dequantized_fp8, skeleton, unread_names
from llmrl.models.names import plain_name
from llmrl.models.quantized import unknown_quantization

logger = logging.getLogger("llmrl")

# Files are taken by name, since a model's folder may also hold keys, logs and older weights.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_LOGIN_KEYS = ("token", "use_auth_token")
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.(?:(\w+)\s+import|\s+import\s+(\w+))", re.MULTILINE)
# Masks and position tables, which old checkpoints store and every reader computes for itself.
_COMPUTED = re.compile(r"\.((attn|attention)\.(masked_)?bias|inv_freq|position_ids)$")
_SCALES = ("weight_scale_inv", "scale")


class Place(NamedTuple):
    """A folder or a hub name, and the arguments that the hub needs."""

    name: str
    hub_kwargs: Mapping[str, Any]

    def find(self, filename: str, *, download: bool = False) -> Path | None:
        arguments = {**self.hub_kwargs, **({} if download else {"local_files_only": True})}
        try:
            found = cached_file(self.name, filename, **arguments) if self.name else None
        except OSError, ValueError:
            return None
        return Path(found) if found else None


class _Stored(NamedTuple):
    file: Path
    is_codes: bool


@dataclass(frozen=True)
class Origin:
    files: dict[str, bytes] = field(default_factory=dict)  # the processor's settings, and remote code
    unread: dict[str, _Stored] = field(default_factory=dict)  # such as a multi-token prediction head's tensors
    vocabulary: int | None = None
    revision: str | None = None  # on the hub, if one was asked for

    def write_files(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def unread_tensors(self) -> dict[str, Tensor]:
        """Dequantized, as the model was. Failing to get them must not cost the trained weights."""
        tensors: dict[str, Tensor] = {}
        try:
            for file in {stored.file for stored in self.unread.values()}:
                with safe_open(file, "pt") as opened:
                    tensors |= {name: opened.get_tensor(name).clone() for name in self.unread.keys() & opened.keys()}
            if tensors.keys() != self.unread.keys():
                raise ValueError("its files have changed")
            for name in [name for name, stored in self.unread.items() if stored.is_codes and name.endswith(".weight")]:
                scales = [f"{name.removesuffix('weight')}{leaf}" for leaf in _SCALES]
                if not (present := [scale for scale in scales if scale in tensors]):
                    raise ValueError(f"{name} cannot be dequantized")
                tensors[name] = dequantized_fp8(tensors[name], tensors.pop(present[0]))
        except (OSError, ValueError, SafetensorError) as error:
            logger.warning("Saving without the starting model's %s and the like (%s).", min(self.unread), error)
            return {}
        return tensors


def origin_of(model: Any) -> Origin:
    return getattr(model, "llmrl_origin", Origin())


def record_origin(model: Any, place: Place, processor_files: Mapping[str, bytes]) -> None:
    """Notes on the model what its folder holds. The small files are read now, while they are sure to be there."""
    before = origin_of(model)
    if hasattr(model, "llmrl_origin") or (config_file := place.find("config.json")) is None:
        model.llmrl_origin = replace(before, files=before.files | dict(processor_files))
        return
    config = json.loads(config_file.read_bytes())
    is_multimodal = any(name.endswith("_config") and name != "quantization_config" for name in config)
    files = read_processor_files(place, download=is_multimodal or "auto_map" in config)
    files |= _remote_code(place, [config, *map(json.loads, files.values())])

    text, own = config.get("text_config") or config, model.config.get_text_config()
    # The layers that someone has cut off a model are no part of it any more.
    depth = text.get(own.attribute_map.get("num_hidden_layers", "num_hidden_layers"))
    is_whole = depth in (None, getattr(own, "num_hidden_layers", None))
    is_quantized = any(part.get("quantization_config") for part in (config, text))
    unread = _unread(model, config_file.parent, is_quantized=is_quantized) if is_whole else {}
    # A nested config may leave out what is at its default.
    vocabulary = text.get("vocab_size", None if text is config else getattr(type(own), "vocab_size", None))
    model.llmrl_origin = Origin(files | dict(processor_files), unread, vocabulary, place.hub_kwargs.get("revision"))


def read_processor_files(place: Place, *, download: bool = False) -> dict[str, bytes]:
    found = {name: place.find(name, download=download) for name in _PROCESSOR_FILES}
    return {name: _without_login(file.read_bytes()) for name, file in found.items() if file}


def files_of_processor(processor: Any) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        processor.save_pretrained(folder)
        return read_processor_files(Place(folder, {}))


def _without_login(content: bytes) -> bytes:
    """A processor can save the arguments that it was loaded with."""
    settings = json.loads(content)
    logins: list[str] = []

    def clean(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        logins.extend(part.keys() & _LOGIN_KEYS)
        return {name: clean(value) for name, value in part.items() if name not in _LOGIN_KEYS}

    cleaned = clean(settings)
    return json.dumps(cleaned, indent=2).encode() if logins else content


def _mapped_modules(settings: Any) -> Iterator[str]:
    """The modules that any `auto_map` names in its own repository. Those in others have a "--"."""
    if isinstance(settings, dict):
        yield from re.findall(r'"(\w+)\.\w+"', json.dumps(settings.get("auto_map")))
        for part in settings.values():
            yield from _mapped_modules(part)


def _remote_code(place: Place, configs: list[Any]) -> dict[str, bytes]:
    """transformers saves only the classes that it has loaded. Nothing here is imported."""
    wanted = [module for config in configs for module in _mapped_modules(config)]
    files: dict[str, bytes] = {}
    while wanted:
        name = f"{wanted.pop()}.py"
        if name not in files and (file := place.find(name, download=True)):
            files[name] = file.read_bytes()
            wanted += [(first or second).decode() for first, second in _RELATIVE_IMPORT.findall(files[name])]
    return files


def stored_tensor(place: Place, names: list[str]) -> Tensor | None:
    """The first of these that the checkpoint at `place` holds as numbers."""
    config_file = place.find("config.json")
    stored = _stored_tensors(config_file.parent) if config_file else {}
    for name in names:
        if name in stored and not stored[name].is_codes:
            with safe_open(stored[name].file, "pt") as opened:
                return opened.get_tensor(name)
    return None


def _stored_tensors(folder: Path) -> dict[str, _Stored]:
    """From the headers of the files that transformers reads."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    names = [single.name]
    if not single.exists() and index.exists():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    stored = {}
    for file in filter(Path.exists, (folder.absolute() / name for name in names)):
        with safe_open(file, "pt") as opened:
            for name in opened.keys():  # noqa: SIM118 - it is not iterable
                stored[name] = _Stored(file, opened.get_slice(name).get_dtype().startswith(("F8", "F4", "I8", "U8")))
    return stored


def _unread(model: Any, folder: Path, *, is_quantized: bool) -> dict[str, _Stored]:
    stored = _stored_tensors(folder)
    # Not the state dict, for which bitsandbytes would repack its weights.
    own = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    unread = unread_names(model, [plain_name(name) for name, _ in own], stored)
    if unread:
        # A layer that the user has replaced or removed was read all the same, and its stored weights are stale.
        unread = unread_names(model, skeleton(type(model), model.config).state_dict(), unread)
    read = stored.keys() - unread
    if is_quantized:
        # The scales of the model's own layers were spent on loading.
        layers = {name.rpartition(".")[0] for name in read}
        unread = {name for name in unread if layers.isdisjoint((name.rpartition(".")[0], name.partition(".weight")[0]))}
    elif any(stored[name].is_codes for name in read) and any("scale" in name for name in unread):
        raise unknown_quantization(model.config.name_or_path, "a method that its config.json does not declare")
    # With nothing in common, these are not the files that the model came from.
    return {name: stored[name] for name in unread if not _COMPUTED.search(name)} if read else {}
