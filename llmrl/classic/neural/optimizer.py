"""One network's gradient steps: clipping, Adam and the learning-rate schedule."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from llmrl.classic.config import NeuralConfig
from llmrl.classic.result import History
from llmrl.errors import RunError

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-5


class Optimizer:
    """Equal to `clip_grad_norm_` and `torch.optim.Adam`, whose bookkeeping costs more than a small network's step."""

    def __init__(self, network: nn.Module, learning_rate: float, config: NeuralConfig) -> None:
        self._learning_rate, self._config = learning_rate, config
        self._parameters = list(network.parameters())
        self._arrays = [parameter.detach().numpy() for parameter in self._parameters]
        self._moments = [(np.zeros_like(array), np.zeros_like(array)) for array in self._arrays]
        self._updates, self._remaining = 0, 1.0

    def anneal(self, history: History) -> None:
        """Called before a batch is collected, so that the last batch still has a positive learning rate."""
        if self._config.anneal:
            self._remaining = 1 - history.total_steps / self._config.total_steps

    def descend(self, loss: Tensor) -> None:
        gradients = [gradient.numpy() for gradient in torch.autograd.grad(loss, self._parameters)]
        norm = math.sqrt(sum(np.vdot(gradient, gradient) for gradient in gradients))
        if not math.isfinite(norm):
            raise RunError(
                "a gradient is not finite: lower the learning rate, "
                "and check that the environment's observations and rewards are finite"
            )
        if norm > self._config.max_grad_norm:
            gradients = [gradient * (self._config.max_grad_norm / norm) for gradient in gradients]
        self._adam(gradients)

    def _adam(self, gradients: list[np.ndarray]) -> None:
        self._updates += 1
        step = self._learning_rate * self._remaining / (1 - _BETA1**self._updates)
        for array, gradient, (mean, mean_square) in zip(self._arrays, gradients, self._moments):
            mean += (1 - _BETA1) * (gradient - mean)
            mean_square += (1 - _BETA2) * (gradient * gradient - mean_square)
            array -= step * mean / (np.sqrt(mean_square / (1 - _BETA2**self._updates)) + _EPSILON)
