"""When attention scores need fp32, and products that give it.

bf16 rounds a score of 240 by up to a half, which changes its probability by 65%. Keys that share an offset, as
Qwen2's key bias gives them, have such scores. On a GPU, scores are always fp32. On a CPU that product is four times
as slow, so it is made only where the bf16 one turns out to be large.
"""

import torch
from torch import Tensor

_MAX_ROUNDED_SCORE = 20.0


def starts_in_fp32(query: Tensor) -> bool:
    """Only a CPU can look at the scores without waiting for its device."""
    return query.dtype != torch.float32 and not query.is_cpu


def are_too_coarse(scores: Tensor) -> bool:
    """Of masked scores. Only those near the top of their row have any probability."""
    if scores.dtype == torch.float32:
        return False
    if scores.max().item() > _MAX_ROUNDED_SCORE:
        return True
    # A row's top is at least its first score, which spares most calls the slower search of each row.
    return scores[..., 0].min().item() < -_MAX_ROUNDED_SCORE and scores.amax(-1).min().item() < -_MAX_ROUNDED_SCORE


def product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Batched, of two bf16 tensors."""
    return torch.bmm(left, right, out_dtype=torch.float32) if left.is_cuda else torch.bmm(left.float(), right.float())
