"""One network's gradient steps: Adam, with gradient clipping and a learning rate that falls to 0."""

from torch import Tensor, nn, optim

from llmrl.classic.config import NeuralConfig
from llmrl.classic.result import History
from llmrl.errors import RunError


class Optimizer:
    def __init__(self, network: nn.Module, learning_rate: float, config: NeuralConfig) -> None:
        self._learning_rate, self._config = learning_rate, config
        self._parameters = list(network.parameters())
        self._adam = optim.Adam(self._parameters, learning_rate, eps=1e-5, fused=True)

    def anneal(self, history: History) -> None:
        """Called before a batch is collected, so that the last batch still has a positive learning rate."""
        if self._config.anneal:
            remaining = 1 - history.total_steps / self._config.total_steps
            self._adam.param_groups[0]["lr"] = self._learning_rate * remaining

    def descend(self, loss: Tensor) -> None:
        self._adam.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(self._parameters, self._config.max_grad_norm)
        if not norm.isfinite():
            raise RunError("a gradient is not finite: lower the learning rate, or scale the environment's rewards down")
        self._adam.step()
