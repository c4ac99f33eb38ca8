"""Tabular and control algorithms, from Bellman's equation to GRPO.

Names are imported on first use, so that the command line can read `llmrl.classic.config` without loading torch.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "config": [
        "ActorCriticConfig",
        "DQNConfig",
        "GRPOConfig",
        "MonteCarloConfig",
        "MonteCarloControlConfig",
        "NStepTDConfig",
        "OffPolicyConfig",
        "PPOConfig",
        "PlanningConfig",
        "PolicyIterationConfig",
        "ReinforceConfig",
        "TDConfig",
        "TDControlConfig",
        "TDLambdaConfig",
    ],
    "mdp": ["MDP"],
    "examples": ["gridworld", "random_walk"],
    "environments": ["make_env"],
    "tabular.planning": [
        "action_values",
        "exact_values",
        "greedy_policy",
        "policy_evaluation",
        "policy_iteration",
        "value_iteration",
    ],
    "tabular.monte_carlo": [
        "discounted_returns",
        "monte_carlo_control",
        "monte_carlo_prediction",
        "off_policy_control",
        "off_policy_prediction",
    ],
    "tabular.td_prediction": ["n_step_td", "td_lambda", "td_zero"],
    "tabular.td_control": ["q_learning", "sarsa"],
    "neural.dqn": ["dqn"],
    "neural.reinforce": ["reinforce"],
    "neural.actor_critic": ["actor_critic"],
    "neural.ppo": ["ppo"],
    "neural.grpo": ["grpo"],
    "result": ["History", "Result"],
    "evaluation": ["evaluate"],
    "storage": ["load_policy", "save_policy"],
    "plots": ["plot_grid", "plot_learning_curve"],
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
