"""Settings of the classic algorithms. The command line reads these for its help, so nothing heavy is imported."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, get_args, get_origin, get_type_hints

from llmrl.errors import UsageError


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) >= 1


# What a number must be, and the settings that each rule covers. Other integers must be counts.
_RULES: list[tuple[str, Callable[[Any], bool], set[str]]] = [
    (
        "between 0 and 1",
        lambda value: 0 <= value <= 1,
        {"gamma", "lam", "epsilon", "initial_epsilon", "exploration_fraction", "min_step_size"},
    ),
    ("above 0 and at most 1", lambda value: 0 < value <= 1, {"step_size"}),
    ("above 0", lambda value: value > 0, {"max_grad_norm"}),
    ("finite and above 0", lambda value: 0 < value < math.inf, {"learning_rate", "value_learning_rate", "tolerance"}),
    ("finite and at least 0", lambda value: 0 <= value < math.inf, {"entropy_coef", "learning_starts"}),
    ("a whole number of at least 2", lambda value: _is_count(value) and value >= 2, {"group_size"}),
    ("a list of layer widths, each at least 1", lambda sizes: all(map(_is_count, sizes)), {"hidden_sizes"}),
]


def _check(name: str, kind: Any, value: Any) -> None:
    if kind is bool or get_origin(kind) is Literal:
        choices = get_args(kind) or (True, False)
        demand, holds = f"one of {choices}", choices.__contains__
    elif value is None and type(None) in get_args(kind):
        return
    else:
        rules = (rule[:2] for rule in _RULES if name in rule[2])
        demand, holds = next(rules, ("a whole number of at least 1", _is_count))
    try:
        valid = holds(value)
    except TypeError:
        valid = False
    if not valid:
        raise UsageError(f"{name} must be {demand}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class Config:
    gamma: float = 0.99
    """Discount for each step."""

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(type(self)).items():
            _check(name, kind, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class PlanningConfig(Config):
    tolerance: float = 1e-10
    """Stop once a backup changes no value by more than this share of the largest value."""
    max_iterations: int = 100_000
    """Give up with an error after this many iterations."""


@dataclass(frozen=True, kw_only=True)
class PolicyIterationConfig(PlanningConfig):
    evaluation_sweeps: int | None = 50
    """Sweeps of policy evaluation between improvements. None (null) solves for each policy's exact values."""


@dataclass(frozen=True, kw_only=True)
class TabularConfig(Config):
    episodes: int = 10_000
    """Episodes to learn from."""


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig(Config):
    epsilon: float = 0.1
    """Chance of a random action, once it has fallen from initial_epsilon."""
    initial_epsilon: float = 1.0
    """Chance of a random action at the start."""
    exploration_fraction: float = 0.2
    """Share of the run over which that chance falls. 0 keeps it at epsilon throughout."""

    def epsilon_at(self, done: float) -> float:
        if done >= self.exploration_fraction:
            return self.epsilon
        return self.initial_epsilon + (self.epsilon - self.initial_epsilon) * done / self.exploration_fraction


@dataclass(frozen=True, kw_only=True)
class MonteCarloConfig(TabularConfig):
    visits: Literal["first", "every"] = "first"
    """Which of an episode's visits to a state are averaged."""
    min_step_size: float = 0.0
    """The step is 1 / visits, but at least this. Above 0, old returns are forgotten."""


@dataclass(frozen=True, kw_only=True)
class MonteCarloControlConfig(MonteCarloConfig, ExplorationConfig):
    min_step_size: float = 0.01


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(TabularConfig):
    sampling: Literal["weighted", "ordinary"] = "weighted"
    """Divide the weighted returns by the sum of the importance ratios, or by their number."""
    epsilon: float = 0.1
    """Chance that the behaviour policy acts at random instead of following the target."""


@dataclass(frozen=True, kw_only=True)
class TDConfig(TabularConfig):
    step_size: float = 0.1
    """Share of the TD error that an update removes (alpha)."""
    anneal: bool = True
    """Lower the step size linearly to 0 over the run."""

    def step_size_at(self, done: float) -> float:
        return self.step_size * (1 - done) if self.anneal else self.step_size


@dataclass(frozen=True, kw_only=True)
class NStepTDConfig(TDConfig):
    n_steps: int = 4
    """Rewards in a target before it bootstraps."""


@dataclass(frozen=True, kw_only=True)
class TDLambdaConfig(TDConfig):
    lam: float = 0.8
    """Decay of the eligibility traces: 0 is TD(0), 1 is close to Monte Carlo."""


@dataclass(frozen=True, kw_only=True)
class TDControlConfig(TDConfig, ExplorationConfig):
    step_size: float = 0.2


@dataclass(frozen=True, kw_only=True)
class NeuralConfig(Config):
    total_steps: int = 200_000
    """Environment steps to learn from. The last batch is finished, so a run may take a few more."""
    hidden_sizes: tuple[int, ...] = (64, 64)
    """Widths of each network's hidden layers."""
    learning_rate: float = 1e-3
    """Adam's learning rate for the policy or Q network."""
    anneal: bool = True
    """Lower the learning rates linearly to 0 over the run."""
    max_grad_norm: float = 0.5
    """Each network's gradient is scaled down to this norm."""
    normalize_observations: bool = True
    """Standardise continuous observations by their running mean and variance."""


@dataclass(frozen=True, kw_only=True)
class DQNConfig(NeuralConfig, ExplorationConfig):
    gamma: float = 0.995
    total_steps: int = 60_000
    hidden_sizes: tuple[int, ...] = (128, 128)
    max_grad_norm: float = 10.0
    normalize_observations: bool = False
    epsilon: float = 0.04
    double: bool = False
    """Double DQN: the online network picks the next action and the target network values it."""
    n_steps: int = 10
    """Rewards in a target before it bootstraps. The original's 1 is less stable, but unbiased by exploration."""
    buffer_size: int = 100_000
    """Transitions that the replay buffer keeps."""
    batch_size: int = 64
    """Transitions in each gradient step."""
    learning_starts: int = 1000
    """Environment steps before the first gradient step."""
    rollout_steps: int = 256
    """Environment steps between rounds of learning."""
    gradient_steps: int = 128
    """Gradient steps in each round."""
    target_update_interval: int = 128
    """Gradient steps between copies to the target network."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.learning_starts > self.total_steps:
            raise UsageError(
                f"learning_starts ({self.learning_starts}) is above total_steps ({self.total_steps}), "
                "so nothing would be learned"
            )


@dataclass(frozen=True, kw_only=True)
class PolicyGradientConfig(NeuralConfig):
    entropy_coef: float = 0.0
    """Weight of the bonus for the policy's entropy."""


@dataclass(frozen=True, kw_only=True)
class CriticConfig(PolicyGradientConfig):
    value_learning_rate: float = 5e-3
    """Adam's learning rate for the value network, which has to keep up with the policy."""


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(CriticConfig):
    total_steps: int = 1_000_000
    learning_rate: float = 5e-4
    value_learning_rate: float = 1e-2
    baseline: bool = False
    """Subtract a learned state value from each return."""
    discount_gradient: bool = False
    """Weight step t by gamma^t, as the policy gradient theorem does. Most implementations leave it out."""
    episodes_per_update: int = 16
    """Whole episodes in each gradient step."""


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(CriticConfig):
    num_envs: int = 8
    """Copies of the environment that run side by side."""
    rollout_steps: int = 32
    """Steps of each copy between updates."""
    lam: float = 0.95
    """GAE's lambda: 0 trusts the critic after one step, 1 only at the end of the rollout."""


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(RolloutConfig):
    total_steps: int = 300_000
    advantage: Literal["one_step", "n_step", "gae"] = "gae"
    """How advantages, and with them the critic's targets, are estimated."""
    n_steps: int = 5
    """Rewards in an n_step target before it bootstraps."""


@dataclass(frozen=True, kw_only=True)
class SurrogateConfig(PolicyGradientConfig):
    trust_region: Literal["clip", "none"] = "clip"
    """PPO's clipped objective, or the plain importance-sampled surrogate."""
    epsilon: float = 0.2
    """How far the probability ratio may move from 1 before it is clipped."""
    epochs: int = 10
    """Passes over each batch."""
    num_minibatches: int = 8
    """Gradient steps in each pass."""


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RolloutConfig, SurrogateConfig):
    gamma: float = 0.97
    rollout_steps: int = 256


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(SurrogateConfig):
    gamma: float = 1.0
    epochs: int = 4
    num_minibatches: int = 4
    groups_per_update: int = 2
    """Starts in each batch."""
    group_size: int = 8
    """Episodes from each start."""
