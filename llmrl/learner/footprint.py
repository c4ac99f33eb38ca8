"""What a training pass needs in memory: activations, which are measured, and the rest, which follows from shapes."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from llmrl.distributed.ranks import Ranks
from llmrl.learner.peak import peak_bytes
from llmrl.models.heads import logits_at_once
from llmrl.models.network import Network, Networks
from llmrl.models.probe import probe_tokens
from llmrl.models.trunk import language_model
from llmrl.types import Batch, Tree

# For what a trial pass lacks: the loss's terms, the masks of a branching tree, uneven loads on experts.
_MARGIN = 1.15
_FP32 = torch.float32.itemsize


@torch.inference_mode(False)
@torch.enable_grad()
def activation_bytes(networks: Networks, ranks: Ranks, rows: int, width: int) -> int:
    """For each row of a pass of this shape. Trained networks take turns, so the largest counts."""
    batch = _trial_batch(networks.policy, rows, width)
    peaks = []
    for network in networks.trained.values():
        trial = partial(_trial_pass, network, batch)
        if ranks.device.type == "cuda" or ranks.shards:
            # A first pass also compiles and tunes kernels, and makes workspaces and FSDP's buffers.
            trial()
        peaks.append(peak_bytes(trial, ranks.device))
    return int(_MARGIN * max(peaks) / rows)


def _trial_batch(network: Network, rows: int, width: int) -> Batch:
    """It has one action, since logits do not grow with a pass beyond one chunk."""
    ids = probe_tokens(network.model, rows * width).cpu().view(rows, width)
    tree = None
    if network.batch_shape == "tree":
        ends = torch.arange(1, rows + 1).repeat_interleave(width) * width
        ids, tree = ids.view(1, -1), Tree(torch.arange(width).repeat(rows), ends)
    return Batch(ids, tree, torch.tensor([width - 1]), ids[0, :1])


def _trial_pass(network: Network, batch: Batch) -> None:
    """The backward pass goes to the embeddings' output and not to any weight, so every gradient stays as it is."""
    embedded: list[Tensor] = []

    def start_graph(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        # Some models scale their embeddings in place, which a leaf does not allow.
        return embedded[-1].clone()

    embeddings = language_model(network.model).get_input_embeddings()
    with embeddings.register_forward_hook(start_graph):
        outputs = network(batch)
        heads = [head for head in (outputs.logprobs, outputs.values) if head is not None]
        torch.autograd.grad(torch.cat(heads).sum(), embedded, allow_unused=True)


def state_bytes(masters: Iterable[nn.Parameter], ranks: Ranks) -> int:
    """What the masters' gradients and Adam's two moments have yet to take out of `available_memory`."""
    if ranks.device.type == "cuda":
        # The optimizer makes its moments before the first backward pass, so free memory is already without them.
        count = sum(master.numel() for master in masters if master.grad is None)
    else:
        count = 3 * sum(master.numel() for master in masters)
    return _FP32 * count // ranks.slices


def transient_bytes(networks: Networks, ranks: Ranks, actions: int) -> int:
    """What a pass of at most `actions` holds however few its tokens: a chunk of logits, and gradients on their way."""
    working = max(_working_gradient_bytes(network, ranks.shards) for network in networks.trained.values())
    return _logit_bytes(networks.policy, actions) + working


def _logit_bytes(policy: Network, actions: int) -> int:
    held, in_softmax = logits_at_once(actions, policy.config.vocab_size, policy.device, policy.traits.logit_copies)
    # With a temperature and an entropy term, the softmax's backward pass holds up to five fp32 tensors at once.
    return held * policy.dtype.itemsize + in_softmax * 5 * _FP32


def _working_gradient_bytes(network: Network, is_sharded: bool) -> int:
    """Each goes to its master once it is whole. A tied weight's has two terms and their sum."""
    size = network.dtype.itemsize
    total = 3 * size * max((weight.numel() for weight in network.parameters() if weight.requires_grad), default=0)
    if is_sharded:
        # FSDP holds those of the embeddings, the head and a layer unsharded, and copies them to fp32 to reduce them.
        layers = [_trained_count(layer) for layer in network.layers]
        total += (size + _FP32) * (_trained_count(network) - sum(layers) + max(layers, default=0))
    return total


def _trained_count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad)
