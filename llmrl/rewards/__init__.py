"""The built-in rewards. Each follows the same contract as a user's own, and can be called directly."""

from llmrl.rewards.formats import json_reward, length_reward, regex_reward, think_format_reward
from llmrl.rewards.verifiers import exact_match_reward, math_reward, multiple_choice_reward
lazy from llmrl.rewards.coding.reward import code_reward
lazy from llmrl.rewards.judging.judge import Judge

__all__ = [
    "Judge",
    "code_reward",
    "exact_match_reward",
    "json_reward",
    "length_reward",
    "math_reward",
    "multiple_choice_reward",
    "regex_reward",
    "think_format_reward",
]
