"""A multilayer perceptron as one autograd operation on one vector of weights.

At these sizes torch spends longer on dispatch and graph nodes than on arithmetic, so both passes are written in
numpy. Losses on the outputs are ordinary torch.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

Activation = Literal["tanh", "relu"]
Layers = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Perceptron:
    sizes: list[int]  # inputs, hidden layers, outputs
    activation: Activation

    @cached_property
    def num_weights(self) -> int:
        return sum((inputs + 1) * outputs for inputs, outputs in pairwise(self.sizes))

    def layers(self, weights: np.ndarray) -> Layers:
        """Views of each layer's [inputs, outputs] matrix and [outputs] bias."""
        layers, start = [], 0
        for inputs, outputs in pairwise(self.sizes):
            block = weights[start : start + (inputs + 1) * outputs].reshape(inputs + 1, outputs)
            layers.append((block[:-1], block[-1]))
            start += (inputs + 1) * outputs
        return layers

    def forward(self, layers: Layers, inputs: np.ndarray) -> list[np.ndarray]:
        """What goes into each layer, and last what comes out."""
        *hidden, (last_matrix, last_bias) = layers
        signals = [inputs]
        for matrix, bias in hidden:
            total = signals[-1] @ matrix
            total += bias
            signals.append(np.tanh(total, out=total) if self.activation == "tanh" else np.maximum(total, 0, out=total))
        return [*signals, signals[-1] @ last_matrix + last_bias]

    def backward(self, layers: Layers, signals: list[np.ndarray], gradient: np.ndarray) -> np.ndarray:
        """The weights' gradient, given that of the [batch, outputs] outputs."""
        result, ones = np.empty(self.num_weights, gradient.dtype), np.ones(len(gradient), gradient.dtype)
        remaining = list(zip(signals, layers, self.layers(result)))
        while remaining:
            signal, (matrix, _), (matrix_gradient, bias_gradient) = remaining.pop()
            np.matmul(signal.T, gradient, out=matrix_gradient)
            np.matmul(ones, gradient, out=bias_gradient)
            if remaining:
                gradient = np.dot(gradient, matrix.T)
                gradient *= 1 - signal * signal if self.activation == "tanh" else signal > 0
        return result

    def __call__(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """Differentiable in `weights` only."""
        return _Apply.apply(self, weights, inputs.numpy())


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, perceptron: Perceptron, weights: Tensor, inputs: np.ndarray) -> Tensor:
        ctx.perceptron, ctx.layers = perceptron, perceptron.layers(weights.numpy())
        *ctx.signals, outputs = perceptron.forward(ctx.layers, inputs)
        return torch.from_numpy(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, torch.from_numpy(ctx.perceptron.backward(ctx.layers, ctx.signals, gradient.numpy())), None
