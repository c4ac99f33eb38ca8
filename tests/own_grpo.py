"""GRPO and GSPO as a user would write them, with no code of llmrl's."""

import torch


def standardised(rewards):
    return (rewards - rewards.mean()) / (rewards.std() + 1e-4)


def _clipped(ratio, advantages):
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)


def clipped(logprobs, old_logprobs, advantages):
    return _clipped((logprobs - old_logprobs).exp(), advantages)


def clipped_by_sequence(logprobs, old_logprobs, advantages, sequences):
    """Wrong unless each call holds whole episodes."""
    lengths = sequences.bincount()
    means = torch.zeros(len(lengths)).index_add(0, sequences, logprobs - old_logprobs) / lengths
    return _clipped(means.exp()[sequences], advantages)


HOOKS = {"advantage_func": standardised, "loss_func": clipped}
