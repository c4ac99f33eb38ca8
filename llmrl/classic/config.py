"""Settings of the classic algorithms. The command line reads these for its help, so nothing heavy is imported."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from llmrl.config.options import Checked, option
from llmrl.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Config(metaclass=Checked):
    advice: ClassVar[Mapping[str, str]] = {}
    command: ClassVar[str] = "llmrl classic ALGORITHM"


@dataclass(frozen=True, kw_only=True)
class TableConfig(Config):
    gamma: float | None = option(
        None,
        "Discount for each step. By default 1 on gridworld, on Blackjack and to predict on random-walk, else 0.99.",
        at_least=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class PlanningConfig(TableConfig):
    tolerance: float = option(
        1e-10, "Stop once a backup changes no value by more than this share of the largest value.", above=0
    )
    max_iterations: int = option(100_000, "Give up with an error after this many iterations.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class PolicyIterationConfig(PlanningConfig):
    evaluation_sweeps: int | None = option(
        50,
        "Sweeps of policy evaluation between improvements. None (null) solves for each policy's exact values.",
        at_least=1,
    )


@dataclass(frozen=True, kw_only=True)
class TabularConfig(TableConfig):
    episodes: int = option(10_000, "Episodes to learn from.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class ExplorationConfig(Config):
    epsilon: float = option(
        0.1, "Chance of a random action, once it has fallen from initial_epsilon.", at_least=0, at_most=1
    )
    initial_epsilon: float = option(1.0, "Chance of a random action at the start.", at_least=0, at_most=1)
    exploration_fraction: float = option(
        0.2, "Share of the run over which that chance falls. 0 keeps it at epsilon throughout.", at_least=0, at_most=1
    )

    def epsilon_at(self, done: float) -> float:
        if done >= self.exploration_fraction:
            return self.epsilon
        return self.initial_epsilon + (self.epsilon - self.initial_epsilon) * done / self.exploration_fraction


@dataclass(frozen=True, kw_only=True)
class MonteCarloConfig(TabularConfig):
    visits: Literal["first", "every"] = option("first", "Which of an episode's visits to a state are averaged.")
    min_step_size: float = option(
        0.0, "The step is 1 / visits, but at least this. Above 0, old returns are forgotten.", at_least=0, at_most=1
    )


@dataclass(frozen=True, kw_only=True)
class MonteCarloControlConfig(MonteCarloConfig, ExplorationConfig):
    min_step_size: float = 0.01


@dataclass(frozen=True, kw_only=True)
class OffPolicyConfig(TabularConfig):
    sampling: Literal["weighted", "ordinary"] = option(
        "weighted", "Divide the weighted returns by the sum of the importance ratios, or by their number."
    )
    epsilon: float = option(
        0.1, "Chance that the behaviour policy acts at random instead of following the target.", at_least=0, at_most=1
    )


@dataclass(frozen=True, kw_only=True)
class TDConfig(TabularConfig):
    step_size: float = option(0.1, "Share of the TD error that an update removes (alpha).", above=0, at_most=1)
    anneal: bool = option(True, "Lower the step size linearly to 0 over the run.")

    def step_size_at(self, done: float) -> float:
        return self.step_size * (1 - done) if self.anneal else self.step_size


@dataclass(frozen=True, kw_only=True)
class NStepTDConfig(TDConfig):
    n_steps: int = option(4, "Rewards in a target before it bootstraps.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class TDLambdaConfig(TDConfig):
    lam: float = option(
        0.8, "Decay of the eligibility traces: 0 is TD(0), 1 is close to Monte Carlo.", at_least=0, at_most=1
    )


@dataclass(frozen=True, kw_only=True)
class TDControlConfig(TDConfig, ExplorationConfig):
    step_size: float = 0.2


@dataclass(frozen=True, kw_only=True)
class NeuralConfig(Config):
    gamma: float = option(0.99, "Discount for each step.", at_least=0, at_most=1)
    total_steps: int = option(
        200_000,
        "Environment steps to learn from. The last batch is finished, so a run may take a few more.",
        at_least=1,
    )
    hidden_sizes: tuple[int, ...] = option((64, 64), "Widths of each network's hidden layers.", at_least=1)
    learning_rate: float = option(1e-3, "Adam's learning rate for the policy or Q network.", above=0)
    anneal: bool = option(True, "Lower the learning rates linearly to 0 over the run.")
    max_grad_norm: float = option(
        0.5, "Each network's gradient is scaled down to this norm.", above=0, at_most=math.inf
    )
    normalize_observations: bool = option(
        True, "Standardise continuous observations by their running mean and variance."
    )


@dataclass(frozen=True, kw_only=True)
class DQNConfig(NeuralConfig, ExplorationConfig):
    gamma: float = 0.995
    total_steps: int = 60_000
    hidden_sizes: tuple[int, ...] = (128, 128)
    max_grad_norm: float = 10.0
    normalize_observations: bool = False
    epsilon: float = 0.04
    double: bool = option(
        False, "Double DQN: the online network picks the next action and the target network values it."
    )
    n_steps: int = option(
        10,
        "Rewards in a target before it bootstraps. The original's 1 is less stable, but unbiased by exploration.",
        at_least=1,
    )
    buffer_size: int = option(100_000, "Transitions that the replay buffer keeps.", at_least=1)
    batch_size: int = option(64, "Transitions in each gradient step.", at_least=1)
    learning_starts: int = option(1000, "Environment steps before the first gradient step.", at_least=0)
    rollout_steps: int = option(256, "Environment steps between rounds of learning.", at_least=1)
    gradient_steps: int = option(128, "Gradient steps in each round.", at_least=1)
    target_update_interval: int = option(128, "Gradient steps between copies to the target network.", at_least=1)

    def __post_init__(self) -> None:
        if self.learning_starts > self.total_steps:
            raise UsageError(
                f"learning_starts ({self.learning_starts}) is above total_steps ({self.total_steps}), "
                "so nothing would be learned"
            )


@dataclass(frozen=True, kw_only=True)
class PolicyGradientConfig(NeuralConfig):
    entropy_coef: float = option(0.0, "Weight of the bonus for the policy's entropy.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class CriticConfig(PolicyGradientConfig):
    value_learning_rate: float = option(
        5e-3, "Adam's learning rate for the value network, which has to keep up with the policy.", above=0
    )


@dataclass(frozen=True, kw_only=True)
class ReinforceConfig(CriticConfig):
    total_steps: int = 1_000_000
    learning_rate: float = 5e-4
    value_learning_rate: float = 1e-2
    baseline: bool = option(False, "Subtract a learned state value from each return.")
    discount_gradient: bool = option(
        False, "Weight step t by gamma^t, as the policy gradient theorem does. Most implementations leave it out."
    )
    episodes_per_update: int = option(16, "Whole episodes in each gradient step.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class RolloutConfig(CriticConfig):
    num_envs: int = option(8, "Copies of the environment that run side by side.", at_least=1)
    rollout_steps: int = option(32, "Steps of each copy between updates.", at_least=1)
    lam: float = option(
        0.95,
        "GAE's lambda: 0 trusts the critic after one step, 1 only at the end of the rollout.",
        at_least=0,
        at_most=1,
    )


@dataclass(frozen=True, kw_only=True)
class ActorCriticConfig(RolloutConfig):
    total_steps: int = 300_000
    advantage: Literal["one_step", "n_step", "gae"] = option(
        "gae", "How advantages, and with them the critic's targets, are estimated."
    )
    n_steps: int = option(5, "Rewards in an n_step target before it bootstraps.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class SurrogateConfig(PolicyGradientConfig):
    trust_region: Literal["clip", "none"] = option(
        "clip", "PPO's clipped objective, or the plain importance-sampled surrogate."
    )
    epsilon: float = option(
        0.2, "How far the probability ratio may move from 1 before it is clipped.", at_least=0, at_most=1
    )
    epochs: int = option(10, "Passes over each batch.", at_least=1)
    num_minibatches: int = option(8, "Gradient steps in each pass.", at_least=1)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(RolloutConfig, SurrogateConfig):
    gamma: float = 0.97
    rollout_steps: int = 256


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(SurrogateConfig):
    gamma: float = 1.0
    epochs: int = 4
    num_minibatches: int = 4
    groups_per_update: int = option(2, "Starts in each batch.", at_least=1)
    group_size: int = option(8, "Episodes from each start.", at_least=2)
