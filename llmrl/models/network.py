"""A private, runnable copy of a model: the policy, the reference, a critic or the sampler's view.

Copies share every frozen weight, and the user's own model object is never rewired.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from llmrl.errors import UsageError
from llmrl.models.attention.choice import LayoutClass, choose_layout
from llmrl.models.attention.tree import TreeLayout
from llmrl.models.fast.lora import drop_idle_loras, use_lean_loras
from llmrl.models.fast.mlp import use_lean_mlps
from llmrl.models.fast.norms import use_lean_norms
from llmrl.models.hardware import upload
from llmrl.models.heads import ValueHead, logit_blocks, token_logprobs
from llmrl.models.hub_kernels import choose_hub_kernels
from llmrl.models.internals import layer_class_names
from llmrl.models.precision import fp32_names
from llmrl.models.probe import Traits, adopt
from llmrl.models.quantized import compute_in, is_quantized, quantized_layers
from llmrl.models.recurrent.segments import CALL_TOKENS, Recurrence, segments_of
from llmrl.models.trunk import hidden_states, output_head
from llmrl.models.vision.overlay import Overlay, Stretch
from llmrl.models.vision.sight import NOT_FOR_CRITIC_MODEL, Sight, plain_path_refusal
from llmrl.pictures import Seen, Shown
from llmrl.types import Batch, Tree

logger = logging.getLogger("llmrl")


class Outputs(NamedTuple):
    """[actions] each, from the heads that the network has."""

    logprobs: Tensor | None = None
    entropies: Tensor | None = None
    values: Tensor | None = None


def rebuild(model: Any, weight_for: Callable[[str, nn.Parameter], nn.Parameter]) -> Any:
    """New modules around the chosen weights and the same buffers and quantization scales, with dropout off."""
    memo: dict[int, Any] = {id(buffer): buffer for buffer in model.buffers()}
    memo.update({id(layer.quant_state): layer.quant_state for layer in quantized_layers(model)})
    memo.update({id(weight): weight_for(name, weight) for name, weight in model.named_parameters()})
    return copy.deepcopy(model, memo).eval()


def _distinct_actions(batch: Batch) -> tuple[Tensor, Tensor]:
    """One of each set of actions that are the same token after the same text, and each action's place among those."""
    _, distinct, places = np.unique(batch.source.numpy() << 32 | batch.actions.numpy(), True, True)
    return torch.from_numpy(distinct), torch.from_numpy(places)


class Network(nn.Module):
    def __init__(self, model: Any, traits: Traits, sight: Sight | None = None) -> None:
        super().__init__()
        self.model = model
        self.traits = traits
        self.sight = sight
        self.predicts_tokens = output_head(model) is not None
        self.value_head: ValueHead | None = None
        self.layout_class: LayoutClass = TreeLayout
        self.device: torch.device = model.device
        self.dtype = traits.dtype
        self.config = model.config.get_text_config()

    @classmethod
    def of(cls, model: Any, dtype: torch.dtype, max_length: int | None = None) -> Network:
        """Computes in `dtype`. Weights that already have it are the model's own."""
        kept = frozenset() if dtype == torch.float32 else fp32_names(model)

        def cast(name: str, weight: nn.Parameter) -> nn.Parameter:
            is_numbers = weight.is_floating_point() and not is_quantized(weight)
            if weight.dtype == dtype or not is_numbers or (name in kept and weight.dtype == torch.float32):
                return weight
            return nn.Parameter(weight.detach().to(dtype), weight.requires_grad)

        private, is_policy = rebuild(model, cast), any(weight.requires_grad for weight in model.parameters())
        choose_hub_kernels(private, for_training=is_policy)
        compute_in(private, dtype)
        use_lean_loras(private)
        traits = adopt(private, dtype, max_length)
        if traits.plain_reason:
            logger.warning("%s takes the slower, plain path: %s.", type(model).__name__, traits.plain_reason)
        else:
            use_lean_norms(private)
            use_lean_mlps(private)
        if (processor := getattr(model, "llmrl_processor", None)) is None:
            return cls(private, traits)
        if traits.plain_reason and processor.has_read_pictures:
            raise plain_path_refusal(traits)
        return cls(private, traits, Sight(processor, is_policy=is_policy))

    def fork(self, role: Literal["reference", "critic"]) -> Network:
        """Today's trainable weights in a network of their own: frozen, or as a trunk that goes on learning."""

        def duplicate(name: str, weight: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(weight.detach().clone(), role == "critic") if weight.requires_grad else weight

        model = rebuild(self.model.base_model if role == "critic" else self.model, duplicate)
        if role == "reference":
            drop_idle_loras(model)
        network = Network(model, self.traits, self.sight)
        # For some families, such as Llama 4, the `base_model` still has its head.
        network.predicts_tokens &= role == "reference"
        return network

    @cached_property
    def fp32_names(self) -> frozenset[str]:
        """The weights of `model` that are never rounded to a lower precision."""
        return fp32_names(self.model)

    @property
    def layers(self) -> list[nn.Module]:
        names = layer_class_names(self.model)
        return [
            module
            for module in self.model.modules()
            if isinstance(module, GradientCheckpointingLayer) or type(module).__name__ in names
        ]

    @property
    def batch_shape(self) -> Literal["tree", "rows", "single"]:
        if self.traits.plain_reason is None:
            return "tree"
        return "single" if self.traits.position_switch else "rows"

    @property
    def branch_tokens(self) -> int:
        """What a branch of a tree costs beside its tokens. In a recurrent layer, each has a state of its own."""
        return CALL_TOKENS if self.traits.states else 0

    @property
    def _is_sharded(self) -> bool:
        return hasattr(self, "reshard")  # as FSDP2 leaves it

    def add_value_head(self, start: Tensor | None = None) -> None:
        """At first it gives `hidden @ start`, or 0."""
        if start is None:
            tree = Tree(torch.tensor([0]), torch.tensor([1])) if self.batch_shape == "tree" else None
            first = torch.tensor([0])
            # The width is not always the config's hidden size.
            with torch.no_grad():
                start = torch.zeros_like(self.hidden(Batch(first[None], tree, first, first))[0])
        self.value_head = ValueHead(start)

    def checkpoint_layers(self) -> None:
        """transformers' own switch works only in training mode, which would bring dropout back."""
        for layer in self.layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def move_buffers(self, device: torch.device) -> None:
        """For a network whose weights someone else puts on `device`."""
        self.device = device
        for module in self.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(device))

    def logits(self, hidden: Tensor) -> Tensor:
        return self.traits.finish_logits(output_head(self.model)(hidden))

    def _logit_blocks(self, hidden: Tensor) -> list[Tensor]:
        return [self.traits.finish_logits(block) for block in logit_blocks(output_head(self.model), hidden)]

    def features(self, pictures: Sequence[Shown]) -> Seen:
        if (sight := self.sight) is None:
            raise UsageError(NOT_FOR_CRITIC_MODEL)
        if self._is_sharded:
            return [(shown.places, sight.sampled_features(shown)) for shown in pictures]
        return [(shown.places, sight.features(self.model, self.traits, shown)) for shown in pictures]

    def hidden(self, batch: Batch) -> Tensor:
        """[actions, width]"""
        layout_class, trunk = self.layout_class, hidden_states
        if batch.pictures:
            stretches = (Stretch(self.features(pictures), 0, tokens) for pictures, tokens in batch.pictures)
            overlay = Overlay(stretches, batch.input_ids.numel())
            trunk = overlay.hidden_states
            if overlay.two_way_layers:  # The fused kernels are causal.
                layout_class = partial(TreeLayout, two_way=overlay.two_way)
        layout = layout_class(batch.tree, self.device) if batch.tree else None
        states = self.traits.states
        recurrence = Recurrence(segments_of(batch.tree), states, self.device) if batch.tree and states else None
        ids = upload(batch.input_ids, self.device)
        hidden = trunk(self.model, ids, layout, recurrence)
        if switch := self.traits.position_switch:
            # Tokens that were drawn before the text passed the switch had the encoding of a short one.
            crosses = int(batch.source.min()) < switch < ids.shape[1]
            if crosses or self._is_sharded:  # Sharded ranks must all run as many passes.
                early = trunk(self.model, ids[:, : switch if crosses else 1])
                hidden = torch.cat([early, hidden[len(early) :]])
        return hidden.index_select(0, upload(batch.source, self.device))

    def forward(
        self, batch: Batch, *, temperature: float = 1.0, with_entropy: bool = False, value_head_only: bool = False
    ) -> Outputs:
        """With `value_head_only`, there are no log-probabilities and no gradient reaches the trunk."""
        if torch.is_autocast_enabled(kind := self.device.type) and torch.get_autocast_dtype(kind) != self.dtype:
            raise UsageError(
                "torch.autocast is set to another precision than the run's, and can hide updates behind its cached "
                "casts. Call llmrl outside it, and set precision."
            )
        with torch.set_grad_enabled(torch.is_grad_enabled() and not value_head_only):
            hidden = self.hidden(batch)
            logprobs = entropies = None
            if self.predicts_tokens and not value_head_only:
                distinct, places = (upload(each, self.device) for each in _distinct_actions(batch))
                scores = token_logprobs(
                    self._logit_blocks,
                    hidden.index_select(0, distinct),
                    upload(batch.actions, self.device)[distinct],
                    vocabulary=self.config.vocab_size,
                    temperature=temperature,
                    with_entropy=with_entropy,
                    copies=self.traits.logit_copies,
                )
                logprobs, entropies = (each.index_select(0, places) for each in scores)
        return Outputs(logprobs, entropies, self.value_head(hidden) if self.value_head else None)


@dataclass(frozen=True)
class Networks:
    policy: Network
    reference: Network | None
    critic: Network | None  # one with a trunk of its own
    teacher: Network | None = None

    @property
    def trained(self) -> dict[str, Network]:
        return {"policy": self.policy, **({"critic": self.critic} if self.critic else {})}

    def trained_in_bf16(self) -> frozenset[str]:
        weights = nn.ModuleDict(self.trained).named_parameters()
        return frozenset(name for name, weight in weights if weight.requires_grad and weight.dtype == torch.bfloat16)

    @property
    def valued(self) -> Network | None:
        """The one with the value head."""
        return next((network for network in self.trained.values() if network.value_head is not None), None)

    def prepare(self, device: torch.device, *, checkpointing: bool = False) -> None:
        """Gives every network the fastest attention that is right on `device`, where they will run."""
        if checkpointing or any(getattr(layer, "gradient_checkpointing", False) for layer in self.policy.layers):
            for network in self.trained.values():
                network.checkpoint_layers()
        networks = [network for network in (self.policy, self.reference, self.critic, self.teacher) if network]
        kinds = {kind for network in networks for kind in network.traits.attention.values()}
        layout_class = choose_layout(kinds, self.policy.dtype, device)
        for network in networks:
            network.layout_class = layout_class
