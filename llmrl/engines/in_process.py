"""What the engines that read the policy's weights in this process have in common."""

import torch

from llmrl.models.fast.linear import merge_linears
from llmrl.models.network import Network


class InProcessEngine:
    is_local = reports_tempered = True

    def __init__(self, view: Network, device: torch.device) -> None:
        self._products = merge_linears(view.model, device)

    def load_weights(self) -> None:
        self.free_memory()

    def free_memory(self) -> None:
        for product in self._products:
            product.forget()

    def prepare_weights(self) -> None:
        """Brings the engine's copies up to date. A recorded graph would not."""
        for product in self._products:
            product.prepare()
