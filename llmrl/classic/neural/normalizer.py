"""Running statistics that bring observations to a scale on which a network learns well."""

import torch
from torch import Tensor, nn


class Normalizer(nn.Module):
    """Standardises by the statistics of all that `observe` has been shown. Nothing else changes them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count: Tensor = nn.Buffer(torch.tensor(0))
        self.mean: Tensor = nn.Buffer(torch.zeros(size))
        self.variance: Tensor = nn.Buffer(torch.ones(size))

    def observe(self, observations: Tensor) -> None:
        """Merges a batch's mean and variance into the running ones."""
        self.count += len(observations)
        share = len(observations) / self.count
        shift = observations.mean(0) - self.mean
        self.variance = self.variance.lerp(observations.var(0, correction=0), share) + share * (1 - share) * shift**2
        self.mean = self.mean + share * shift

    def forward(self, observations: Tensor) -> Tensor:
        return ((observations - self.mean) * (self.variance + 1e-8).rsqrt()).clamp(-10, 10)
