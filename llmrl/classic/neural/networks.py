"""The neural policies and value function. Each has its own small network and its own observation statistics."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from llmrl.classic.config import NeuralConfig
from llmrl.classic.neural.normalizer import Normalizer
from llmrl.classic.spaces import Spaces

type ValueFunction = Callable[[Any], float]


class Network(nn.Module):
    """A multilayer perceptron from [batch, observation_size] to [batch, outputs]."""

    activation: type[nn.Module] = nn.Tanh
    output_gain = 1.0

    def __init__(self, spaces: Spaces, hidden_sizes: Sequence[int], normalize: bool, seed: int = 0) -> None:
        super().__init__()
        self.spaces, self.hidden_sizes = spaces, list(hidden_sizes)
        # Standardising a one-hot vector would only blow up the rare states.
        wanted = normalize and not spaces.discrete_observations
        self.normalizer = Normalizer(spaces.observation_size) if wanted else None

        sizes, generator = [spaces.observation_size, *hidden_sizes], torch.Generator().manual_seed(seed)
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(sizes):
            self.layers.extend([_linear(inputs, outputs, math.sqrt(2), generator), self.activation()])
        self.layers.append(_linear(sizes[-1], self.output_size(), self.output_gain, generator))

    @classmethod
    def initial(cls, spaces: Spaces, config: NeuralConfig, rng: np.random.Generator) -> Self:
        return cls(spaces, config.hidden_sizes, config.normalize_observations, seed=int(rng.integers(2**63)))

    def output_size(self) -> int:
        return self.spaces.action_size

    def forward(self, observations: Tensor) -> Tensor:
        return self.layers(observations if self.normalizer is None else self.normalizer(observations))

    def observe(self, observations: Tensor) -> None:
        """Called after an update, never before: a batch is scored with the statistics that sampled it."""
        if self.normalizer is not None:
            self.normalizer.observe(observations)

    @torch.no_grad()
    def predict(self, features: np.ndarray) -> np.ndarray:
        """`forward` for acting, which needs no gradient."""
        return self(torch.from_numpy(features)).numpy()


def _linear(inputs: int, outputs: int, gain: float, generator: torch.Generator) -> nn.Linear:
    """Orthogonal weights and no bias to start with. Torch's global generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain, generator)
    nn.init.zeros_(layer.bias)
    return layer


class Critic(Network):
    def output_size(self) -> int:
        return 1

    def forward(self, observations: Tensor) -> Tensor:
        """[batch]"""
        return super().forward(observations).squeeze(-1)

    def value(self, observation: Any) -> float:
        return self.predict(self.spaces.features(observation)).item()


class NeuralPolicy(Network):
    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        """An action for each row: sampled, or without `rng` the most likely."""
        raise NotImplementedError

    def act(self, observation: Any, rng: np.random.Generator | None = None) -> Any:
        """The action to give the environment for one of its observations."""
        return self.spaces.env_action(self.choose(self.spaces.features(observation)[None], rng)[0])


class QNetwork(NeuralPolicy):
    """Outputs a value for each action, and takes the best."""

    activation = nn.ReLU

    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self.predict(features).argmax(-1)

    def value(self, observation: Any) -> float:
        return float(self.predict(self.spaces.features(observation)).max())


class StochasticPolicy(NeuralPolicy):
    output_gain = 0.01  # every action starts about equally likely

    def distribution(self, observations: Tensor) -> Distribution:
        """What `choose` samples from. Its `log_prob(actions)` and `entropy()` are [batch]."""
        raise NotImplementedError


class CategoricalPolicy(StochasticPolicy):
    """Outputs a logit for each action."""

    def distribution(self, observations: Tensor) -> Distribution:
        return Categorical(logits=self(observations), validate_args=False)

    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        logits = self.predict(features)
        # The largest logit after adding Gumbel noise is a sample from the softmax.
        return (logits if rng is None else logits + rng.gumbel(size=logits.shape)).argmax(-1)


class GaussianPolicy(StochasticPolicy):
    """Outputs the means of independent normal components, whose learned deviations are the same in every state.

    For Box(100, 200) it starts with mean 150 and deviation 25, which covers the box and is seldom clipped. The layers
    work in those units, so the size and place of the box make no difference to learning.
    """

    def __init__(self, spaces: Spaces, hidden_sizes: Sequence[int], normalize: bool, seed: int = 0) -> None:
        super().__init__(spaces, hidden_sizes, normalize, seed)
        self.log_std = nn.Parameter(torch.zeros(spaces.action_size))
        low, high = torch.tensor(spaces.action_bounds, dtype=torch.float64).view(2, -1)
        # Some environments write "no bound" as the largest float. Without two bounds, start as near 0 as allowed.
        bounded = (low < high) & (high - low < 1e30)
        self.centre: Tensor = nn.Buffer(torch.where(bounded, (low + high) / 2, torch.zeros_like(low).clamp(low, high)))
        self.scale: Tensor = nn.Buffer(torch.where(bounded, (high - low) / 4, 1.0))

    def forward(self, observations: Tensor) -> Tensor:
        return self.centre + self.scale * super().forward(observations)

    def std(self) -> Tensor:
        return self.scale * self.log_std.exp()

    def distribution(self, observations: Tensor) -> Distribution:
        return Independent(Normal(self(observations), self.std(), validate_args=False), 1)

    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        means = self.predict(features)
        if rng is None:
            return means
        return means + self.std().detach().numpy() * rng.standard_normal(means.shape, dtype=np.float32)


def initial_policy(spaces: Spaces, config: NeuralConfig, rng: np.random.Generator) -> StochasticPolicy:
    return (CategoricalPolicy if spaces.discrete_actions else GaussianPolicy).initial(spaces, config, rng)
