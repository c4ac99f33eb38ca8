"""A run's config.yaml, which repeats the run. It holds no secret, and no consent to delete anything."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from llmrl.redaction import redacted

# The second name is for a folder in which the user has a config.yaml of their own.
NAMES = ("config.yaml", "llmrl_config.yaml")
_HEADER = "# Written by llmrl, checksum "
_PATHS = "# Relative paths start from "


class Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number and refuses a repeated key, as YAML 1.2 does."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, first = super().compose_mapping_node(anchor), dict[str, yaml.Node]()
        for key, _ in node.value:
            if key.id == "scalar" and key.value != "<<" and first.setdefault(key.value, key) is not key:
                lines = f"{first[key.value].start_mark.line + 1} and {key.start_mark.line + 1}"
                raise yaml.YAMLError(f"{key.value} is set twice, on lines {lines}. Keep one.")
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes text that `Loader` would take for one."""


for _kind in (Loader, _Dumper):
    _kind.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), None)


def _header(body: str) -> str:
    return f"{_HEADER}{hashlib.blake2b(body.encode(), digest_size=4).hexdigest()}"


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As plain values."""
    plain = json.loads(json.dumps(settings, default=lambda value: str(value).removeprefix("torch.")))
    # The hub's client finds a token by itself, so a repeat needs nothing in its place.
    plain["model_init_kwargs"] = redacted(plain.get("model_init_kwargs"), drop=True)
    return redacted(plain | {"overwrite_output_dir": False})


def is_resolved(settings: Any) -> bool:
    """Whether a run wrote these settings. Nobody types them all."""
    return isinstance(settings, dict) and {"tools", "eval_top_p", "vllm_weights_dir", "dataset_config"} <= {*settings}


def _read(file: Path) -> str:
    return file.read_text(encoding="utf-8", errors="replace") if file.is_file() else ""


def find(folder: Path) -> Path | None:
    return next((folder / name for name in reversed(NAMES) if (folder / name).is_file()), None)


def working_directory(file: Path) -> Path | None:
    """Where the run was started."""
    found = re.search(rf'(?m)^{_PATHS}(".*")$', _read(file))
    return Path(json.loads(found[1])) if found else None


def describes_a_run(folder: Path) -> bool:
    with suppress(yaml.YAMLError):
        return any(is_resolved(yaml.safe_load(_read(folder / name))) for name in reversed(NAMES))
    return False


def own_files(folder: Path) -> list[Path]:
    """Those that a run wrote, and nobody has edited."""

    def is_own(file: Path) -> bool:
        first, _, body = (text := _read(file)).partition("\n")
        if first.startswith(_HEADER):
            return first == _header(body)
        # Format 1 had no header.
        with suppress(yaml.YAMLError):
            settings = yaml.safe_load(text)
            return is_resolved(settings) and (folder / "metrics.jsonl").exists() and text == _dumped(settings)
        return False

    return [folder / name for name in NAMES if (folder / name).exists() and (name != NAMES[0] or is_own(folder / name))]


def _dumped(settings: Mapping[str, Any]) -> str:
    return yaml.dump(dict(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def write(folder: Path, settings: Mapping[str, Any]) -> None:
    first, second = (folder / name for name in NAMES)
    file = first if not first.exists() or first in own_files(folder) else second
    body, partial = f"{_PATHS}{json.dumps(str(Path.cwd()))}\n{_dumped(settings)}", folder / ".config.partial"
    partial.write_text(f"{_header(body)}\n{body}", encoding="utf-8")
    partial.replace(file)
    if file == first:
        second.unlink(missing_ok=True)
