"""Tensors in several safetensors files, which the ranks write side by side.

Each file holds whole tensors. So transformers opens them as they are, and any number of ranks reads its slices.
torch.distributed.checkpoint writes slices instead, which one rank would have to join for transformers.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from llmrl.distributed.ranks import Ranks
from llmrl.models.cpu import return_freed_memory
from llmrl.models.internals import with_original_names
from llmrl.models.origin import origin_of
from llmrl.runs.files import checksum, flush_to_disk, writing
lazy from llmrl.distributed.slices import on_host_of

_MAX_BYTES = 2 * 10**9

type Tensors = Mapping[str, Tensor]


def _layer(name: str) -> str:
    """Whatever lies outside the numbered layers counts as one more."""
    return match[0] if (match := re.match(r".*?\.\d+\.", name)) else ""


def _tensor_or_value_head(name: str) -> str:
    """A value head is too small to be worth several files."""
    return "" if ".value_head." in name else name


def _split(tensors: Tensors, writers: int, unit_of: Callable[[str], str]) -> list[list[str]]:
    """The names in each file. A writer holds one file at a time, of half its share unless one unit is larger."""
    units: dict[str, list[str]] = {}
    for name in tensors:
        units.setdefault(unit_of(name), []).append(name)
    limit = min(sum(tensor.nbytes for tensor in tensors.values()) / (2 * writers), _MAX_BYTES)
    files: list[list[str]] = []
    size = 0
    for names in units.values():
        added = sum(tensors[name].nbytes for name in names)
        if not files or size + added > limit:
            files.append([])
            size = 0
        files[-1] += names
        size += added
    return files


@dataclass
class Parts:
    """Every rank must make the same calls."""

    ranks: Ranks
    folder: Path
    checksums: dict[str, str]  # by file; each writer works out its own

    def write(self, stem: str, tensors: Tensors) -> None:
        """What fits one file, and all that a single process writes, goes in `stem.safetensors`."""
        if tensors:
            self._write(stem, tensors, _tensor_or_value_head, dict)

    def write_model(self, model: Any, *, original_names: bool) -> None:
        """The weights and their index, as `save_pretrained` would."""
        state, tied = model.state_dict(keep_vars=True), model.all_tied_weights_keys
        own = {name: tensor for name, tensor in state.items() if tensor is not state.get(tied.get(name))}
        # transformers may join several of a layer's weights to get back a stored one.
        way = (_layer, partial(with_original_names, model)) if original_names else (str, dict)
        sizes, places = self._write("model", own, *way)

        def finish() -> None:
            with writing(self.folder):
                if unread := origin_of(model).unread_tensors():
                    _, written = self._write_file("model-unread.safetensors", unread)
                    sizes.update(written)
                    places.update(dict.fromkeys(written, "model-unread.safetensors"))
                index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": places}
                (self.folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2, sort_keys=True))

        self.ranks.on_main(finish)

    def _write(
        self, stem: str, tensors: Tensors, unit_of: Callable[[str], str], convert: Callable[[Any], Tensors]
    ) -> tuple[dict[str, int], dict[str, str]]:
        """Each stored tensor's bytes, and its file."""
        # On a machine that does not share the folder, a file would be lost.
        writers = [rank for rank, sees in enumerate(self.ranks.gather(self.folder.is_dir)) if sees]
        split = _split(tensors, len(writers), unit_of) if self.ranks.size > 1 else [[*tensors]]
        files = {f"{stem}-{n:05}-of-{len(split):05}.safetensors": names for n, names in enumerate(split, 1)}
        # transformers would pass over the index, and any further file that it lists.
        if len(split) == 1 and stem != "model":
            files = {f"{stem}.safetensors": split[0]}
        sizes: dict[str, int] = {}
        places: dict[str, str] = {}
        for turn in batched(files.items(), len(writers)):
            for (file, _), (digest, written) in zip(turn, self._take_turn(tensors, turn, writers, convert)):
                self.checksums[file] = digest
                sizes |= written
                places |= dict.fromkeys(written, file)
        return sizes, places

    def _take_turn(
        self,
        tensors: Tensors,
        turn: Sequence[tuple[str, list[str]]],
        writers: Sequence[int],
        convert: Callable[[Any], Tensors],
    ) -> list[tuple[str, dict[str, int]]]:
        """First each writer gathers one file's tensors, and then all write at once."""
        own_file, own = None, {}
        if self.ranks.shards:
            return_freed_memory()
        for writer, (file, names) in zip(writers, turn):
            gathered = {name: on_host_of(writer, tensors[name], self.ranks.rank) for name in names}
            if writer == self.ranks.rank:
                own_file, own = file, gathered
        results = self.ranks.gather(lambda: self._write_file(own_file, convert(own)) if own_file else None)
        return [result for result in results if result is not None]

    def _write_file(self, name: str, tensors: Tensors) -> tuple[str, dict[str, int]]:
        file, storages, separate = self.folder / name, set(), {}
        for key, tensor in tensors.items():
            # safetensors refuses tensors that share memory.
            is_shared = (address := tensor.untyped_storage().data_ptr()) in storages
            separate[key] = (tensor.clone() if is_shared else tensor).contiguous()
            storages.add(address)
        with writing(self.folder):
            save_file(separate, file, {"format": "pt"})
            flush_to_disk(file)
            return checksum(file), {key: tensor.nbytes for key, tensor in tensors.items()}


def read_parts(folder: Path, stem: str) -> Iterator[tuple[str, Tensor]]:
    """From one file or several. Each tensor is mapped alone, so that only the rows in use take memory."""
    for file in sorted(folder.glob(f"{stem}*.safetensors")):
        with safe_open(file, "pt") as opened:
            names = opened.keys()
        for name in names:
            with safe_open(file, "pt") as opened:
                yield name, opened.get_tensor(name)
