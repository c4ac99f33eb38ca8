"""Where the weights live under FSDP2: each rank holds a slice of the policy and of every other network."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from llmrl.distributed.ranks import Ranks
from llmrl.errors import UsageError
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Network, Networks
from llmrl.models.quantized import quantized_layers


def _empty(weight: nn.Parameter) -> None:
    weight.data = weight.data.new_empty(0)


def _replace_weights(network: Network, sources: Mapping[str, nn.Parameter]) -> None:
    """Gives `network` parameters that nothing else refers to, in fp32 where trained, from `sources` if named there.

    FSDP moves each layer's parameters to the device in place before it slices them. Any other reference would
    keep them there whole.
    """

    def private(name: str, weight: nn.Parameter) -> nn.Parameter:
        data = sources.get(name, weight).float() if weight.requires_grad else weight
        return nn.Parameter(data.detach(), weight.requires_grad)

    replacements = {id(weight): private(name, weight) for name, weight in network.named_parameters()}
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            setattr(module, name, replacements[id(weight)])


class ShardedWeights:
    """While training runs, the user's model is a shell. A rollout gathers the policy, and then lets it go."""

    def __init__(self, ranks: Ranks, model: Any, networks: Networks) -> None:
        if quantized_layers(model) or (networks.teacher and quantized_layers(networks.teacher.model)):
            raise UsageError("A quantized base or teacher cannot be sharded. Launch with recipes/accelerate/ddp.yaml.")
        self._ranks, self.version = ranks, 0
        self._mesh = init_device_mesh(ranks.device.type, (ranks.size,))
        self._own = dict(without_wrapper(model).named_parameters())
        self._networks: list[Any] = [network for network in vars(networks).values() if network is not None]
        self._dtypes = {name: weight.dtype for name, weight in networks.policy.model.named_parameters()}
        # Sharding gives the networks new parameters, so these stay behind as the engine's.
        self._engine_view = dict(networks.policy.model.named_parameters())
        for network in self._networks:
            self._shard(network, network is networks.policy)
        self._policy = dict(networks.policy.model.named_parameters())
        self.masters = {name: w for name, w in nn.ModuleDict(networks.trained).named_parameters() if w.requires_grad}
        self._model_is_whole = True
        for name, weight in self._engine_view.items():
            if weight is not self._own[name]:
                _empty(weight)

    def _shard(self, network: Network, is_policy: bool) -> None:
        own = {f"model.{name}": weight for name, weight in self._own.items()} if is_policy else {}
        # The value head and a few of the model's weights compute in fp32 whatever the network's precision.
        exact = {name for name, weight in network.named_parameters() if weight.dtype == torch.float32}
        _replace_weights(network, own)
        dtypes = {id(weight): torch.float32 for name, weight in network.named_parameters() if name in exact}
        # FSDP would move the buffers in place, and the user's model shares them.
        network.move_buffers(self._ranks.device)
        is_trained = any(weight.requires_grad for weight in network.parameters())
        precision = MixedPrecisionPolicy(
            network.dtype,
            torch.float32,
            cast_forward_inputs=False,
            param_dtype_override_fn=lambda weight: dtypes.get(id(weight)),
        )
        for module in (*reversed(network.layers), network):
            # FSDP keeps the embeddings and the head gathered for a backward pass, which a reference never has.
            eagerly = None if is_trained else True
            sharded = fully_shard(module, mesh=self._mesh, mp_policy=precision, reshard_after_forward=eagerly)
            # Each action's weight already holds the normaliser, so ranks' gradients add up.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def refresh(self) -> None:
        self.version += 1
        self._reshard()
        if self._model_is_whole:
            self._release_model()

    def _reshard(self) -> None:
        """A pass without gradients leaves the embeddings and the head gathered."""
        for network in self._networks:
            network.reshard()

    def _release_model(self) -> None:
        for weight in self._own.values():
            _empty(weight)
        self._model_is_whole = False

    def sum_gradients(self) -> None:
        """FSDP has done that during the backward pass."""

    def drop_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    @torch.no_grad()
    def restore_model(self) -> None:
        if not self._model_is_whole:
            for name, weight in self._own.items():
                weight.data = self.whole(self._policy[name]).to(weight.device, weight.dtype, copy=True)
        self._model_is_whole = True

    @contextmanager
    def in_model(self, *, changed: bool = False) -> Iterator[None]:
        was_whole = self._model_is_whole
        self.restore_model()
        yield
        if changed:
            self._reshard()
            self.version += 1
            with torch.no_grad():
                for name, shard in self._policy.items():
                    if shard.requires_grad:
                        shard.copy_(self.part(self._own[name].detach(), shard))
        if not was_whole:
            self._release_model()

    @contextmanager
    def in_engine(self) -> Iterator[None]:
        self._reshard()
        shells = {name: weight.data for name, weight in self._engine_view.items()}
        with torch.no_grad():
            for name in shells:
                self._engine_view[name].data = self.whole(self._policy[name].to(self._dtypes[name]))
        try:
            yield
        finally:
            for name, shell in shells.items():
                self._engine_view[name].data = shell

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def part(self, tensor: Tensor, master: nn.Parameter) -> Tensor:
        if not isinstance(master, DTensor):
            return tensor.to(master.device)
        return distribute_tensor(tensor.to(self._ranks.device), self._mesh, master.placements, src_data_rank=None)
