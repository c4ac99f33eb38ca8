"""Soft adaptive policy optimisation (Gao et al. 2025, arXiv:2511.20347), as a loss_func.

A smooth gate takes the place of PPO's clip. Its slope is 1 at a ratio of 1, and fades as the policy moves away:
sooner for tokens with a negative advantage.
"""

import torch


def sapo(logprobs, old_logprobs, advantages, tau_positive=1.0, tau_negative=1.05):
    ratio = (logprobs - old_logprobs).exp()
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    gate = 4 / tau * torch.sigmoid(tau * (ratio - 1))
    return -gate * advantages
