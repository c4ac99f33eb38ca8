"""Tells from the log-probabilities of a few fixed texts whether a server runs the trainer's weights.

In bf16, two correct implementations differ by more than a small update moves either, so no tolerance on the gap can
see one missed update. But a server's rounding repeats: the same weights give the same bits, and any real update
changes some. So the gap finds another model, and a server's unchanged bits find stale weights.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from llmrl.engines.vllm.server import Settings
from llmrl.errors import RunError

# Mean gaps, in nats a token, that rounding stays well below.
_FP32_GAP, _HALF_GAP, _QUANTIZED_GAP = 0.01, 0.15, 1.0
# Rounding grows with the logits, so the gap may grow as training makes the texts less likely than this.
_USUAL_LOGPROB = -4.0
# A mean change in the trainer's scores that cannot vanish in a server's rounding.
_VISIBLE_CHANGE = 1e-3


def tolerance(server: Settings, trainer_dtype: torch.dtype, trainer_quantized: bool) -> float:
    if server.quantized or trainer_quantized:
        return _QUANTIZED_GAP
    return _FP32_GAP if server.dtype == "float32" and trainer_dtype == torch.float32 else _HALF_GAP


class Agreement:
    """All scores are [texts, tokens]."""

    def __init__(self, tolerances: Mapping[str, float]) -> None:
        self._tolerances = tolerances
        # By address: a server's scores and the trainer's, from the last sync that changed the server's.
        self._before: dict[str, tuple[Tensor, Tensor]] = {}

    def check(self, served: Mapping[str, Tensor], score_on_trainer: Callable[[], Tensor]) -> None:
        own = score_on_trainer()
        if not own.isfinite().all():
            raise RunError("The model's logits are not finite. If training diverged, lower learning_rate.")
        for url, scores in served.items():
            if url not in self._before or not scores.equal(self._before[url][0]):
                self._before[url] = scores, own
            change = (own - self._before[url][1]).abs().mean(-1).min()
            # Kernels that do not repeat exactly move the trainer's scores without any update.
            if change > _VISIBLE_CHANGE and own.equal(score_on_trainer()):
                raise RunError(
                    f"The vLLM server at {url} has stale weights: training moved the log-probabilities by "
                    f"{change:.2g}, and the server's have not changed at all. See its log, and restart it."
                )
            allowed = self._tolerances[url] * max(1.0, float(own.mean()) / _USUAL_LOGPROB)
            if not (gap := (scores - own).abs().mean()) <= allowed:
                raise RunError(
                    f"The vLLM server at {url} does not run the trainer's model: their log-probabilities differ by "
                    f"{gap:.2g} a token, and rounding explains {allowed:.2g} at most. Restart it on the "
                    "model that is being trained."
                )
