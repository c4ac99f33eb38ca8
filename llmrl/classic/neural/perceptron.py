"""A multilayer perceptron as one autograd operation on one vector of weights.

At these sizes torch spends longer on dispatch and graph nodes than on arithmetic, so both passes are written in
numpy. Losses on the outputs are ordinary torch.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Activation = Literal["tanh", "relu"]


@dataclass(frozen=True)
class Perceptron:
    sizes: list[int]  # inputs, hidden layers, outputs
    activation: Activation

    @property
    def num_weights(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.sizes))

    def layers(self, weights: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Views of each layer's [inputs, outputs] matrix and [outputs] bias."""
        layers, start = [], 0
        for inputs, outputs in pairwise(self.sizes):
            block = weights[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
            layers.append((block[:-1], block[-1]))
            start += (inputs + 1) * outputs
        return layers

    def forward(self, weights: np.ndarray, inputs: np.ndarray) -> list[np.ndarray]:
        """What goes into each layer, and last what comes out."""
        *hidden, (last_matrix, last_bias) = self.layers(weights)
        signals = [inputs]
        for matrix, bias in hidden:
            total = signals[-1] @ matrix
            total += bias
            signals.append(np.tanh(total, out=total) if self.activation == "tanh" else np.maximum(total, 0, out=total))
        return [*signals, signals[-1] @ last_matrix + last_bias]

    def backward(self, weights: np.ndarray, signals: list[np.ndarray], gradient: np.ndarray) -> np.ndarray:
        """The weights' gradient, given that of the [batch, outputs] outputs."""
        result, ones = np.empty_like(weights), np.ones(len(gradient), dtype=weights.dtype)
        layers = list(zip(signals, self.layers(weights), self.layers(result)))
        while layers:
            signal, (matrix, _), (matrix_gradient, bias_gradient) = layers.pop()
            np.matmul(signal.T, gradient, out=matrix_gradient)
            np.matmul(ones, gradient, out=bias_gradient)
            if layers:
                gradient = np.dot(gradient, matrix.T)
                gradient *= 1 - signal * signal if self.activation == "tanh" else signal > 0
        return result

    def __call__(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """Differentiable in `weights` only."""
        return _Apply.apply(self, weights, inputs.numpy())


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, perceptron: Perceptron, weights: Tensor, inputs: np.ndarray) -> Tensor:
        ctx.perceptron, ctx.weights = perceptron, weights.numpy()
        *ctx.signals, outputs = perceptron.forward(ctx.weights, inputs)
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, torch.from_numpy(ctx.perceptron.backward(ctx.weights, ctx.signals, gradient.numpy())), None
