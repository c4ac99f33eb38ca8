"""Tabular and control algorithms, from Bellman's equation to GRPO.

The imports are lazy, so that the command line can read `llmrl.classic.config` without loading torch.
"""

lazy from llmrl.classic.config import (
    ActorCriticConfig,
    DQNConfig,
    GRPOConfig,
    MonteCarloConfig,
    MonteCarloControlConfig,
    NStepTDConfig,
    OffPolicyConfig,
    PlanningConfig,
    PolicyIterationConfig,
    PPOConfig,
    ReinforceConfig,
    TDConfig,
    TDControlConfig,
    TDLambdaConfig,
)
lazy from llmrl.classic.environments import make_env
lazy from llmrl.classic.evaluation import evaluate
lazy from llmrl.classic.examples import gridworld, random_walk
lazy from llmrl.classic.mdp import MDP
lazy from llmrl.classic.neural.actor_critic import actor_critic
lazy from llmrl.classic.neural.dqn import dqn
lazy from llmrl.classic.neural.grpo import grpo
lazy from llmrl.classic.neural.ppo import ppo
lazy from llmrl.classic.neural.reinforce import reinforce
lazy from llmrl.classic.plots import plot_grid, plot_learning_curve, plot_values
lazy from llmrl.classic.result import History, Result
lazy from llmrl.classic.states import state_parts
lazy from llmrl.classic.storage import load_policy, save_policy
lazy from llmrl.classic.tabular.monte_carlo import (
    discounted_returns,
    monte_carlo_control,
    monte_carlo_prediction,
    off_policy_control,
    off_policy_prediction,
)
lazy from llmrl.classic.tabular.planning import (
    action_values,
    exact_values,
    greedy_policy,
    policy_evaluation,
    policy_iteration,
    value_iteration,
)
lazy from llmrl.classic.tabular.td_control import q_learning, sarsa
lazy from llmrl.classic.tabular.td_prediction import n_step_td, td_lambda, td_zero

__all__ = [
    "MDP",
    "ActorCriticConfig",
    "DQNConfig",
    "GRPOConfig",
    "History",
    "MonteCarloConfig",
    "MonteCarloControlConfig",
    "NStepTDConfig",
    "OffPolicyConfig",
    "PPOConfig",
    "PlanningConfig",
    "PolicyIterationConfig",
    "ReinforceConfig",
    "Result",
    "TDConfig",
    "TDControlConfig",
    "TDLambdaConfig",
    "action_values",
    "actor_critic",
    "discounted_returns",
    "dqn",
    "evaluate",
    "exact_values",
    "greedy_policy",
    "gridworld",
    "grpo",
    "load_policy",
    "make_env",
    "monte_carlo_control",
    "monte_carlo_prediction",
    "n_step_td",
    "off_policy_control",
    "off_policy_prediction",
    "plot_grid",
    "plot_learning_curve",
    "plot_values",
    "policy_evaluation",
    "policy_iteration",
    "ppo",
    "q_learning",
    "random_walk",
    "reinforce",
    "sarsa",
    "save_policy",
    "state_parts",
    "td_lambda",
    "td_zero",
    "value_iteration",
]
