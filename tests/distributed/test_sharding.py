import weakref

import pytest
import torch

from llmrl.distributed import sharded as sharding
from llmrl.distributed.ranks import Ranks
from tests.tiny import make_model, make_trainer


class Unsharded:
    set_gradient_divide_factor = set_force_sum_reduction_for_comms = lambda *_: None


@pytest.mark.parametrize("use_peft", [False, True])
def test_nothing_keeps_a_layer_whole_once_fsdp_has_sliced_it(tmp_path, monkeypatch, use_peft):
    """FSDP moves the parameters that it is given to the GPU in place, and then swaps in new ones."""
    survivors = []

    def fully_shard(module, **_):
        given = [weakref.ref(weight) for weight in module.parameters()]
        for owner in module.modules():
            for name in dict(owner.named_parameters(recurse=False)):
                setattr(owner, name, torch.nn.Parameter(getattr(owner, name).data, getattr(owner, name).requires_grad))
        survivors.append(sum(weight() is not None for weight in given))
        return Unsharded()

    monkeypatch.setattr(Ranks, "join", lambda: Ranks(0, 1, torch.device("cpu"), shards=True))
    monkeypatch.setattr(sharding, "init_device_mesh", lambda *_: None)
    monkeypatch.setattr(sharding, "fully_shard", fully_shard)
    make_trainer(tmp_path, "ppo", model=make_model(), critic="separate", beta=0.1, use_peft=use_peft)
    assert survivors == [0] * 9
