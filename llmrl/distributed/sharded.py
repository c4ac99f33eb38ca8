"""Where the weights live under FSDP2: each rank holds a slice of the policy and of every other network."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llmrl.distributed.ranks import Ranks
from llmrl.distributed.slices import Slices, cut, own_rows, slices_of
from llmrl.distributed.weights import Backward
from llmrl.errors import UsageError
from llmrl.models.deferred import Deferred, is_deferred, replace_weights
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Network, Networks
from llmrl.models.quantized import stays_quantized
from llmrl.models.rounding import Move, Slice


def make_mesh(ranks: Ranks) -> DeviceMesh:
    """Neighbouring ranks share a copy of the model, so that a copy can stay within a node."""
    shape = ranks.replicas, ranks.slices
    return init_device_mesh(ranks.device.type, shape, mesh_dim_names=("replicate", "shard"))


def refuse_quantized(model: Any) -> None:
    if stays_quantized(model):
        raise UsageError("A quantized base or teacher cannot be sharded. Launch with recipes/accelerate/ddp.yaml.")


def engine_weights(policy: Network) -> dict[str, nn.Parameter]:
    """Shapes to build an engine around. `in_engine` fills them."""
    return {
        name: nn.Parameter(torch.empty((), dtype=weight.dtype).expand(weight.shape), weight.requires_grad)
        for name, weight in policy.model.named_parameters()
    }


def _empty(weight: nn.Parameter) -> None:
    weight.data = weight.data.new_empty(0)


class ShardedWeights:
    """The user's model refers to the policy's slices. One that came loaded is whole until the first step.

    A rollout in this process gathers the policy, and then lets it go.
    """

    def __init__(
        self, ranks: Ranks, mesh: DeviceMesh, model: Any, networks: Networks, engine_view: dict[str, nn.Parameter]
    ) -> None:
        self._ranks, self.version, self._mesh, self._engine_view = ranks, 0, mesh["shard"], engine_view
        self._other_copies = mesh.get_group("replicate")
        self._model, self.rounded = without_wrapper(model), networks.trained_in_bf16()
        self._came_whole = self._model_is_whole = not is_deferred(model)
        self._networks: list[Any] = [network for network in vars(networks).values() if network is not None]
        own = dict(self._model.named_parameters())
        # The model's weights are exact where the policy's are rounded. Frozen ones have one slice for all networks.
        slices = {id(w): self._slice(own[name]) for name, w in networks.policy.model.named_parameters()}
        weights = [weight for network in self._networks for weight in network.parameters()]
        slices |= {id(weight): self._slice(weight) for weight in weights if id(weight) not in slices}
        for network in self._networks:
            refuse_quantized(network.model)
            self._shard(network, slices)
        self._policy: dict[str, Any] = dict(networks.policy.model.named_parameters())
        self.masters = {name: w for name, w in nn.ModuleDict(networks.trained).named_parameters() if w.requires_grad}
        self._deferred = {
            name: nn.Parameter(Deferred.of(Slices(self._policy[name]), w.dtype, w.device), w.requires_grad)
            for name, w in own.items()
        }
        self._whole = own
        if not self._came_whole:
            self._whole = {name: nn.Parameter(torch.empty(0), w.requires_grad) for name, w in own.items()}
            self._release_model()
        for weight in engine_view.values():
            _empty(weight)

    @torch.no_grad()
    def _slice(self, weight: nn.Parameter) -> Tensor:
        """In fp32 where trained."""
        dtype = torch.float32 if weight.requires_grad else weight.dtype
        if (sliced := slices_of(weight)) is None:
            return cut(weight, self._mesh, dtype)
        return sliced.to(weight.dtype, copy=isinstance(weight, Deferred) and weight.contents.is_copy).to(dtype)

    def _shard(self, network: Network, slices: dict[int, Tensor]) -> None:
        """FSDP gets weights on the meta device, and then the slices."""
        own = {id(weight): nn.Parameter(slices[id(weight)], weight.requires_grad) for weight in network.parameters()}
        state = {name: own[id(weight)] for name, weight in network.named_parameters(remove_duplicate=False)}
        # The value head and a few of the model's weights compute in fp32 whatever the network's precision.
        exact = {name for name, weight in network.named_parameters() if weight.dtype == torch.float32}

        def on_meta(name: str, weight: nn.Parameter) -> nn.Parameter:
            return nn.Parameter(torch.empty(weight.shape, dtype=state[name].dtype, device="meta"), weight.requires_grad)

        replace_weights(network, on_meta)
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
        network.load_state_dict(state, strict=False, assign=True)

    def move_masters(self, names: Iterable[str], move: Move) -> None:
        rows = partial(own_rows, mesh=self._mesh)
        for name in names:
            master: Any = self.masters[name]
            move(name, master.to_local(), Slice(master.shape, rows))

    def refresh(self) -> None:
        self.version += 1
        self._reshard()
        if self._model_is_whole:
            self._release_model()

    @torch.no_grad()
    def adopt(self) -> None:
        self.version += 1
        self._reshard()
        for name, shard in self._policy.items():
            if self._model_is_whole and shard.requires_grad:
                Slices(shard).holding(self._whole[name], in_place=True)

    def _reshard(self) -> None:
        """A pass without gradients leaves the embeddings and the head gathered."""
        for network in self._networks:
            network.reshard()

    def _release_model(self) -> None:
        replace_weights(self._model, lambda name, _: self._deferred[name])
        for weight in self._whole.values():
            _empty(weight)
        self._model_is_whole = False

    def _gather_model(self) -> None:
        self._ranks.gather(lambda: None)  # The groups of hybrid sharding would not wait long for a busy rank.
        for name, weight in self._deferred.items():
            self._whole[name].data = weight.contents.source.read(weight.dtype).to(weight.device)  # type: ignore[attr-defined]
        replace_weights(self._model, lambda name, _: self._whole[name])
        self._model_is_whole = True

    def backward_passes(self, passes: Backward) -> None:
        """FSDP sums within a copy of the model, in every pass."""
        passes(lambda: None)

    def sum_gradients(self) -> None:
        """The copies of hybrid sharding meet only here, once for each update. FSDP's own would in every pass."""
        if self._ranks.replicas > 1:
            gradients: list[Any] = [master.grad for master in self.masters.values() if master.grad is not None]
            for work in [dist.all_reduce(g.to_local(), group=self._other_copies, async_op=True) for g in gradients]:
                work.wait()

    def drop_gradients(self) -> None:
        for master in self.masters.values():
            master.grad = None

    def restore_model(self) -> None:
        if self._came_whole and not self._model_is_whole:
            self._gather_model()

    @contextmanager
    def in_model(self) -> Iterator[None]:
        was_whole = self._model_is_whole
        if not was_whole:
            self._gather_model()
        yield
        if not was_whole:
            self._release_model()

    @contextmanager
    def in_engine(self) -> Iterator[None]:
        self._reshard()
        try:
            with torch.no_grad():
                for name, weight in self._engine_view.items():
                    weight.data = self.whole(self._policy[name].to(weight.dtype))
            yield
        finally:
            for weight in self._engine_view.values():
                _empty(weight)

    def whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def part(self, tensor: Tensor, master: nn.Parameter) -> Tensor:
        return cut(tensor, self._mesh, tensor.dtype) if isinstance(master, DTensor) else tensor.to(master.device)
