"""Two ways to get a sequence classifier's own logits, [sequences, labels], for many sequences at once."""

from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from llmrl.models.attention.choice import choose_layout
from llmrl.models.network import Network
from llmrl.models.probe import agree, probe_tokens, rope_switch
from llmrl.packing import build_tree
from llmrl.types import Batch, Tokens


def is_decoder(model: Any) -> bool:
    causal = any(getattr(module, "is_causal", False) for module in model.modules())
    return causal and not model.config.is_encoder_decoder


class PaddedClassifier:
    def __init__(self, model: Any) -> None:
        self._model = model
        # Under longrope, a long row changes how the others' positions are encoded.
        self.shape: Literal["rows", "single"] = "single" if rope_switch(model.config.get_text_config()) else "rows"
        self._arguments = {"use_cache": False} if is_decoder(model) else {}

    @torch.no_grad()
    def logits(self, sequences: list[Tokens]) -> Tensor:
        config, device = self._model.config.get_text_config(), self._model.device
        own_pad = config.pad_token_id
        # A decoder reads its score at the last token that is not padding. Without a pad id that is the last token.
        last_tokens = {ids[-1] for ids in sequences}
        pad = own_pad if own_pad is not None else min(set(range(len(sequences) + 1)) - last_tokens)
        width = max(map(len, sequences))
        ids = torch.tensor([ids + (pad,) * (width - len(ids)) for ids in sequences], device=device)
        mask = torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in sequences], device=device)
        config.pad_token_id = pad
        try:
            return self._model(input_ids=ids, attention_mask=mask, **self._arguments).logits
        finally:
            config.pad_token_id = own_pad


class PackedClassifier:
    """A decoder on a prefix tree, so that a prompt is read once for all its replies."""

    shape: ClassVar[Literal["tree"]] = "tree"

    def __init__(self, model: Any, trunk: Network) -> None:
        self._model, self._trunk = model, trunk
        trunk.layout_class = choose_layout(set(trunk.traits.attention.values()), trunk.dtype, trunk.device)

    @torch.no_grad()
    def logits(self, sequences: list[Tokens]) -> Tensor:
        pad = self._model.config.get_text_config().pad_token_id
        ids, tree, paths = build_tree(sequences)
        lasts = (next((n for n in reversed(range(len(each))) if each[n] != pad), 0) for each in sequences)
        source = torch.tensor([path[last] for path, last in zip(paths, lasts)])
        return self._model.score(self._trunk.hidden(Batch(ids[None], tree, source, ids[source])))


def fastest_classifier(model: Any) -> PaddedClassifier | PackedClassifier:
    """Packed where a probe shows that the model scores as transformers' decoders do."""
    padded = PaddedClassifier(model)
    if not is_decoder(model) or not hasattr(model, "score") or hasattr(model, "get_base_model"):
        return padded
    trunk = Network.of(model.base_model, model.dtype)
    if trunk.batch_shape != "tree":
        return padded
    packed, tokens = PackedClassifier(model, trunk), tuple(probe_tokens(model, 10).tolist())
    probe = [tokens[:length] for length in range(2, 11)]
    return packed if agree(packed.logits(probe), padded.logits(probe), model.dtype) else padded
