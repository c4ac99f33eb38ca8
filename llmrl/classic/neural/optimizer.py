"""One network's gradient steps: Adam, clipping and the learning-rate schedule."""

import math

import torch
from torch import Tensor, nn

from llmrl.classic.config import NeuralConfig
from llmrl.classic.result import History
from llmrl.errors import RunError


class Optimizer:
    def __init__(self, network: nn.Module, learning_rate: float, config: NeuralConfig) -> None:
        self._learning_rate, self._config = learning_rate, config
        self._parameters = list(network.parameters())
        # The parameters become views of one vector, so that clipping and Adam are a few operations in all.
        self._vector = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(self._vector, self._parameters)
        self._adam = torch.optim.Adam([self._vector], lr=learning_rate, eps=1e-5, fused=True)

    def anneal(self, history: History) -> None:
        """Called before a batch is collected, so that the last batch still has a positive learning rate."""
        if self._config.anneal:
            remaining = 1 - history.total_steps / self._config.total_steps
            self._adam.param_groups[0]["lr"] = self._learning_rate * remaining

    def descend(self, loss: Tensor) -> None:
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, self._parameters)])
        norm = float(torch.linalg.vector_norm(gradient))
        if not math.isfinite(norm):
            raise RunError(
                "a gradient is not finite: lower the learning rate, "
                "and check that the environment's observations and rewards are finite"
            )
        if norm > self._config.max_grad_norm:
            gradient *= self._config.max_grad_norm / norm
        self._vector.grad = gradient
        self._adam.step()
