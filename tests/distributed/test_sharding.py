import sys
import weakref

import pytest
import torch
import torch.distributed as dist

from llmrl import Target
from llmrl.distributed import sharded as sharding
from llmrl.distributed.ranks import Ranks
from tests.families import make_family
from tests.tiny import make_model, make_session, make_trainer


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


@pytest.mark.parametrize("use_peft", [False, True])
def test_routers_and_the_value_head_compute_in_fp32(monkeypatch, use_peft):
    """Real FSDP2, over a group of one."""
    monkeypatch.setattr(Ranks, "join", lambda: Ranks(0, 1, torch.device("cpu"), shards=True))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        session = make_session("ppo", model=make_family("glm4_moe"), precision="bf16", use_peft=use_peft)
        policy, seen = session.networks.policy, {}
        layer = policy.model.model.layers[1]
        for name, module in {
            "router": layer.mlp.gate,
            "value": policy.value_head,
            "other": layer.self_attn.o_proj,
        }.items():
            module.register_forward_pre_hook(lambda module, _, name=name: seen.update({name: module.weight.dtype}))
        episode = session.episode("Say yes:", " yes")
        session.forward_backward([Target(episode, 1.0, returns=torch.ones(episode.num_actions))])
        assert session.optim_step()["updates"] == 1
    finally:
        dist.destroy_process_group()
    assert seen == {"router": torch.float32, "value": torch.float32, "other": torch.bfloat16}
