"""Folders that appear whole or not at all, with a manifest of the files that llmrl wrote there."""

import filecmp
import hashlib
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError, safe_open

from llmrl.errors import RunError, UsageError

MANIFEST, CARD = "llmrl_manifest.json", "README.md"
_MODEL_FILES = (
    "config.json",
    "adapter_config.json",
    "model*.safetensors*",
    "pytorch_model*.bin*",
    "critic*.safetensors",
)
_FORMAT_1_FILES = re.compile(
    r"(model(-\d+-of-\d+)?|adapter_model|critic|optimizer)\.safetensors(\.index\.json)?|llmrl_\w+\.json"
    r"|(\w+_)?config\.json|tokenizer\.\w+|vocab\.\w+|merges\.txt|\w+\.model|(special_tokens_map|added_tokens)\.json"
    r"|chat_template\.jinja|additional_chat_templates/.*"
)
# `partial` holds nothing of value, `old` is being replaced, and `deleted` may still hold files of the user's.
_HIDDEN = re.compile(r"\.(?P<name>.+?)(\.[0-9a-f]{8})?\.(?P<stage>partial|old|deleted)")


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _write_manifest(folder: Path, step: int | None, known: Mapping[str, str]) -> None:
    names = _files(folder)
    if missing := known.keys() - names:
        raise RunError(
            f"{min(missing)}, which another rank wrote, is not in {folder}. All ranks must share that folder."
        )
    checksums = {name: known.get(name) or checksum(folder / name) for name in names}
    (folder / MANIFEST).write_text(json.dumps({"step": step, "files": checksums}, indent=1))


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None for a folder of format 1, for one that llmrl did not write, and where it is damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        # The names decide what is deleted, and the folder may have come from elsewhere.
        listed = {name: digest for name, digest in dict(manifest["files"]).items() if _is_inside(folder, name)}
        return {"step": manifest["step"], "files": listed}
    return None


def _is_inside(folder: Path, name: str) -> bool:
    return (folder / name).parent.resolve().is_relative_to(folder.resolve())


def find_damage(folder: Path) -> str | None:
    """What is wrong with its files. Users may edit settings such as a chat template, or delete the witness."""
    listed = (read_manifest(folder) or {"files": dict.fromkeys(filter(_is_of_format_1, _files(folder)))})["files"]
    for name, digest in listed.items():
        file, is_ours_alone = folder / name, name.endswith(".safetensors") or name.startswith("llmrl_")
        try:
            if digest and is_ours_alone:
                if checksum(file) != digest:
                    return f"{name} is not as it was written"
            elif name.endswith(".safetensors"):
                safe_open(file, "numpy")
            elif name.endswith(".json") and (digest is None or checksum(file) != digest):
                json.loads(file.read_bytes())
        except FileNotFoundError:
            if name.endswith((".safetensors", "config.json")) and name != "generation_config.json":
                return f"{name} is missing"
        except (OSError, ValueError, SafetensorError) as error:
            return f"{name} cannot be read: {error}"
    return None


def _is_of_format_1(name: str) -> bool:
    """That format kept no list of its files."""
    return _FORMAT_1_FILES.fullmatch(name) is not None


def holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in (MANIFEST, "config.json", "adapter_config.json"))


def _own_files(folder: Path, manifest: dict[str, Any] | None) -> set[str]:
    """Those that llmrl may replace. A model card that has been edited is the user's."""
    listed = manifest["files"] if manifest else {}
    is_edited = CARD in listed and (folder / CARD).is_file() and checksum(folder / CARD) != listed[CARD]
    return {MANIFEST, *listed} - ({CARD} if is_edited else set())


def _hidden(path: Path, stage: str) -> Path:
    """Never the same name twice. On NFS an earlier folder may linger, or other machines may still have it cached."""
    return path.with_name(f".{path.name}.{secrets.token_hex(4)}.{stage}")


def _leftovers(folder: Path) -> list[tuple[Path, Path, str]]:
    """Each hidden folder, with the path that it stands for and its stage."""
    matches = filter(None, (_HIDDEN.fullmatch(path.name) for path in sorted(folder.glob(".*"))))
    return [(folder / match[0], folder / match["name"], match["stage"]) for match in matches]


def _discard(folder: Path, path: Path) -> None:
    """Deletes what llmrl wrote in `folder`, which was at `path`. Whatever the user has added there is kept."""
    if folder.is_symlink():
        return folder.unlink()
    names, manifest = _files(folder), read_manifest(folder)
    ours = _own_files(folder, manifest) if manifest else {MANIFEST, *filter(_is_of_format_1, names)}
    if manifest is None and "adapter_config.json" in ours:
        ours.add(CARD)  # peft's
    # Under a checkpoint's name, the user's files could be taken for one.
    heir = path.with_name(f"{path.name}-kept") if path.name.startswith("checkpoint-") else path
    for name in {*names} - ours:
        (heir / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(heir / (f"{name}.kept" if (heir / name).exists() else name))
    # NFS keeps a deleted file, and so its folder, for as long as any program has it open.
    shutil.rmtree(folder.rename(_hidden(path, "partial")), ignore_errors=True)


def remove(path: Path) -> None:
    """Renames a folder first, so that a half-deleted one is never taken for a whole one."""
    if path.is_dir():
        _discard(path.rename(_hidden(path, "deleted")), path)
    else:
        path.unlink(missing_ok=True)


def clear_leftovers(folder: Path, names: re.Pattern[str]) -> None:
    """Finishes what a killed process was doing to the folders of these names."""
    for leftover, path, stage in _leftovers(folder):
        if not names.fullmatch(path.name):
            continue
        if stage == "partial":
            shutil.rmtree(leftover, ignore_errors=True)
        elif stage == "old" and not path.name.startswith("checkpoint-") and not path.exists():
            leftover.rename(path)
        else:
            _discard(leftover, path)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(f"Cannot write {path}: {error}") from error


@contextmanager
def _staged(namesake: Path, path: Path) -> Iterator[Path]:
    """An empty hidden folder beside `namesake`, for the files of `path`."""
    staging = _hidden(namesake, "partial")
    try:
        with writing(path):
            for leftover, own, stage in _leftovers(namesake.parent):
                if (own, stage) == (namesake, "partial"):
                    shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _seal(staging: Path, step: int | None, checksums: Mapping[str, str] | None) -> None:
    _write_manifest(staging, step, checksums or {})
    # safetensors makes files that only their owner can read, whatever the umask.
    for file in staging.rglob("*.safetensors"):
        with suppress(OSError):  # Some mounts, such as those of object stores, have no modes to set.
            shutil.copymode(staging / MANIFEST, file)
    for written in [*staging.rglob("*"), staging]:
        flush_to_disk(written)


@contextmanager
def whole_or_nothing(path: Path, step: int | None, checksums: Mapping[str, str] | None = None) -> Iterator[Path]:
    """A folder to write into, which takes the place of `path` only once it is complete and on disk.

    Files that are in `checksums` by the end of the block are not read again.
    """
    with _staged(path, path) as staging:
        yield staging
        _seal(staging, step, checksums)
        replaced = path.rename(_hidden(path, "old")) if path.exists() else None
        staging.rename(path)
        flush_to_disk(path.parent)
        if replaced:
            _discard(replaced, path)


@contextmanager
def among_others(path: Path, step: int | None, checksums: Mapping[str, str] | None = None) -> Iterator[Path]:
    """A folder to write into, whose files then join those in `path`. They replace only what llmrl wrote there."""
    ours = _own_files(path, read_manifest(path))

    def refuse(names: list[str]) -> None:
        if names:
            raise UsageError(f"{path} already holds a {names[0]} that llmrl did not write. Choose another folder.")

    refuse([file.name for pattern in _MODEL_FILES for file in path.glob(pattern) if file.name not in ours])
    with _staged(path / "llmrl", path) as staging:
        yield staging
        taken = [name for name in _files(staging) if name not in ours and (path / name).exists()]
        refuse([name for name in taken if name != CARD and not filecmp.cmp(staging / name, path / name, False)])
        for name in taken:
            (staging / name).unlink()
        _seal(staging, step, checksums)
        written = _files(staging)
        for name in ours - {*written}:
            (path / name).unlink(missing_ok=True)
        # With the manifest first, whatever a kill leaves here is known to be ours, and found to be damaged.
        for name in sorted(written, key=MANIFEST.__ne__):
            (path / name).parent.mkdir(exist_ok=True, parents=True)
            (staging / name).replace(path / name)
