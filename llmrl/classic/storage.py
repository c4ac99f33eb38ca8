"""Policies on disk: arrays in safetensors and a description in JSON, so that loading one runs no code."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from llmrl.classic.evaluation import Policy
from llmrl.classic.neural.networks import CategoricalPolicy, GaussianPolicy, NeuralPolicy, QNetwork
from llmrl.classic.spaces import Spaces
from llmrl.classic.tabular.policy import TabularPolicy, policy_table
from llmrl.errors import UsageError

_DESCRIPTION, _ARRAYS = "policy.json", "policy.safetensors"
_FORMAT = 2  # a description that names no format is of format 1
_NETWORKS = {kind.__name__: kind for kind in (CategoricalPolicy, GaussianPolicy, QNetwork)}


def save_policy(policy: Policy, folder: str | Path, *, overwrite: bool = False) -> None:
    """A network's observation statistics are saved with its weights."""
    folder = Path(folder)
    if not overwrite and any((folder / name).exists() for name in (_DESCRIPTION, _ARRAYS)):
        raise UsageError(f"{folder} already holds a policy; choose another folder or pass overwrite=True")
    description: dict[str, Any] = {"format": _FORMAT, "kind": type(policy).__name__, "spaces": asdict(policy.spaces)}
    if isinstance(policy, TabularPolicy):
        arrays = {"probabilities": torch.from_numpy(policy.probabilities).contiguous()}
    else:
        description |= {"hidden_sizes": policy.hidden_sizes, "normalize": policy.normalizer is not None}
        arrays = policy.state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    # `save_file` ignores the umask. An old file is not written over, since a loaded policy may have it mapped.
    content = save(arrays)
    (folder / _ARRAYS).unlink(missing_ok=True)
    (folder / _ARRAYS).write_bytes(content)
    (folder / _DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n")


def load_policy(folder: str | Path) -> Policy:
    """Opens what `save_policy` or a run wrote."""
    folder = Path(folder)
    try:
        description, arrays = json.loads((folder / _DESCRIPTION).read_text()), load_file(folder / _ARRAYS)
        if (version := description.get("format", 1)) not in (1, _FORMAT):
            raise ValueError(f"it has format {version}, which needs a newer llmrl")
        spaces = Spaces(**description["spaces"])
        if description["kind"] == TabularPolicy.__name__:
            table = policy_table(arrays["probabilities"].numpy(), spaces.observation_size, spaces.action_size)
            return TabularPolicy(table, spaces)
        policy = _NETWORKS[description["kind"]](spaces, description["hidden_sizes"], description["normalize"])
        policy.load_state_dict(_from_format_1(arrays, policy) if version == 1 else arrays)
        return policy
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"cannot load a policy from {folder}: {type(error).__name__}: {error}") from error


def _from_format_1(arrays: dict[str, Tensor], policy: NeuralPolicy) -> dict[str, Tensor]:
    """Format 1 has one vector, `weights`: for each layer its [inputs, outputs] matrix and then its bias."""
    state = dict(arrays)
    layers = {name: layer for name, layer in policy.named_modules() if isinstance(layer, nn.Linear)}
    blocks = state.pop("weights").split([(layer.in_features + 1) * layer.out_features for layer in layers.values()])
    for (name, layer), block in zip(layers.items(), blocks):
        rows = block.view(-1, layer.out_features)
        state[f"{name}.weight"], state[f"{name}.bias"] = rows[:-1].T, rows[-1]
    if isinstance(policy, GaussianPolicy):  # its outputs were the actions themselves
        state |= {"centre": torch.zeros_like(policy.centre), "scale": torch.ones_like(policy.scale)}
    return state
