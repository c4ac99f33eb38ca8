"""The neural policies and value function. Each has its own small network and its own observation statistics."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Normal

from llmrl.classic.config import NeuralConfig
from llmrl.classic.neural.perceptron import Activation, Perceptron
from llmrl.classic.spaces import Spaces

ValueFunction = Callable[[Any], float]


class Normalizer(nn.Module):
    """Standardises by the statistics of all that `observe` has been shown. Nothing else changes them."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def observe(self, observations: Tensor) -> None:
        self.count += len(observations)
        share = len(observations) / self.count
        shift = observations.mean(0) - self.mean
        self.variance = self.variance.lerp(observations.var(0, correction=0), share) + share * (1 - share) * shift**2
        self.mean = self.mean + share * shift

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-10, 10)


class Network(nn.Module):
    """A perceptron from [batch, observation_size] to [batch, outputs], its weights zero until `initial` or a load."""

    activation: Activation = "tanh"
    output_gain = 1.0

    def __init__(self, spaces: Spaces, hidden_sizes: Sequence[int], normalize: bool) -> None:
        super().__init__()
        self.spaces, self.hidden_sizes = spaces, list(hidden_sizes)
        # Standardising a one-hot vector would only blow up the rare states.
        wanted = normalize and not spaces.discrete_observations
        self.normalizer = Normalizer(spaces.observation_size) if wanted else None
        self.perceptron = Perceptron([spaces.observation_size, *hidden_sizes, self.output_size()], self.activation)
        self.weights = nn.Parameter(torch.zeros(self.perceptron.num_weights))

    @classmethod
    def initial(cls, spaces: Spaces, config: NeuralConfig, rng: np.random.Generator) -> Self:
        """Orthogonal weights, drawn without touching torch's global generator."""
        network = cls(spaces, config.hidden_sizes, config.normalize_observations)
        generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
        gains = [math.sqrt(2)] * len(config.hidden_sizes) + [cls.output_gain]
        for (matrix, _), gain in zip(network.perceptron.layers(network.weights.detach().numpy()), gains):
            nn.init.orthogonal_(torch.from_numpy(matrix), gain, generator)
        return network

    def output_size(self) -> int:
        return self.spaces.action_size

    def forward(self, observations: Tensor) -> Tensor:
        return self.perceptron(self.weights, observations if self.normalizer is None else self.normalizer(observations))

    def observe(self, observations: Tensor) -> None:
        """Called after an update, never before: a batch is scored with the statistics that sampled it."""
        if self.normalizer is not None:
            self.normalizer.observe(observations)

    def predict(self, features: np.ndarray) -> np.ndarray:
        """The outputs for acting, which needs no gradient."""
        if self.normalizer is not None:
            features = self.normalizer(torch.from_numpy(features)).numpy()
        return self.perceptron.forward(self.perceptron.layers(self.weights.detach().numpy()), features)[-1]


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

    activation = "relu"

    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self.predict(features).argmax(-1)

    def value(self, observation: Any) -> float:
        return float(self.predict(self.spaces.features(observation)).max())


class StochasticPolicy(NeuralPolicy):
    output_gain = 0.01  # every action starts about equally likely

    def score(self, observations: Tensor, actions: Tensor, with_entropy: bool = True) -> tuple[Tensor, Tensor | float]:
        """Each action's log-probability and the entropy of its distribution (or 0, without), both [batch]."""
        raise NotImplementedError


class CategoricalPolicy(StochasticPolicy):
    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        logits = self.predict(features)
        # The largest logit after adding Gumbel noise is a sample from the softmax.
        return (logits if rng is None else logits + rng.gumbel(size=logits.shape)).argmax(-1)

    def score(self, observations: Tensor, actions: Tensor, with_entropy: bool = True) -> tuple[Tensor, Tensor | float]:
        logprobs = self(observations).log_softmax(-1)
        chosen = logprobs.gather(-1, actions[:, None]).squeeze(-1)
        return chosen, -(logprobs.exp() * logprobs).sum(-1) if with_entropy else 0.0


class GaussianPolicy(StochasticPolicy):
    """Independent normal components, whose learned deviations are the same in every state."""

    def __init__(self, spaces: Spaces, hidden_sizes: Sequence[int], normalize: bool) -> None:
        super().__init__(spaces, hidden_sizes, normalize)
        self.log_std = nn.Parameter(torch.zeros(spaces.action_size))

    def choose(self, features: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        means = self.predict(features)
        if rng is None:
            return means
        return means + np.exp(self.log_std.detach().numpy()) * rng.standard_normal(means.shape, dtype=np.float32)

    def score(self, observations: Tensor, actions: Tensor, with_entropy: bool = True) -> tuple[Tensor, Tensor | float]:
        normal = Normal(self(observations), self.log_std.exp(), validate_args=False)
        return normal.log_prob(actions).sum(-1), normal.entropy().sum(-1) if with_entropy else 0.0


def initial_policy(spaces: Spaces, config: NeuralConfig, rng: np.random.Generator) -> StochasticPolicy:
    return (CategoricalPolicy if spaces.discrete_actions else GaussianPolicy).initial(spaces, config, rng)
