"""Attention for prefill, which fills the cache with prefixes."""

import numpy as np
import torch
from torch import Tensor

from llmrl.engines.builtin.cache import Bank
from llmrl.models.attention.interface import Scoring
from llmrl.models.attention.tree import TreeLayout
from llmrl.types import Tree


class PrefillLayout(TreeLayout):
    """A tree that follows the first `known` tokens of `root`. Each of its paths is stored in `bank` under its name."""

    def __init__(
        self, tree: Tree, paths: dict[int, np.ndarray], bank: Bank, root: Bank, known: int, device: torch.device
    ) -> None:
        positions = torch.cat([torch.arange(known), tree.positions + known])
        ends = torch.cat([torch.full((known,), len(positions)), tree.ends + known])
        super().__init__(Tree(positions, ends), device, known)
        lengths = [len(path) for path in paths.values()]
        entries = torch.tensor([bank.entries[name] for name in paths]).repeat_interleave(torch.tensor(lengths))
        self._bank, self._root = bank, root
        self._places = entries.to(device), torch.cat([torch.arange(length) for length in lengths]).to(device)
        self._tokens = torch.from_numpy(np.concatenate(list(paths.values()))).to(device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self._bank.write(layer, self._places, key.index_select(1, self._tokens), value.index_select(1, self._tokens))
        if self._known:
            pairs = zip(self._root.layers[layer], (key, value))
            key, value = (torch.cat([store[:, 0, : self._known], states], 1) for store, states in pairs)
        return super().attend(layer, query, key, value, scoring)
