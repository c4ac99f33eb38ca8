import pytest
import torch

from llmrl import Target
from llmrl.distributed import sharded
from tests.families import make_family
from tests.tiny import make_session


@pytest.mark.parametrize("use_peft", [False, True])
def test_fsdp_gets_no_whole_weight(one_sharded_rank, monkeypatch, use_peft):
    """It would move each to the GPU in place, where any other reference would keep it."""
    fully_shard, on_meta = sharded.fully_shard, []

    def watched(module, **options):
        on_meta.append(all(weight.is_meta for weight in module.parameters()))
        return fully_shard(module, **options)

    monkeypatch.setattr(sharded, "fully_shard", watched)
    make_session("ppo", critic="separate", beta=0.1, use_peft=use_peft)
    assert on_meta == [True] * 9


@pytest.mark.parametrize("use_peft", [False, True])
def test_routers_and_the_value_head_compute_in_fp32(one_sharded_rank, use_peft):
    session = make_session("ppo", model=make_family("glm4_moe"), precision="bf16", use_peft=use_peft)
    policy, seen = session.networks.policy, {}
    layer = policy.model.model.layers[1]
    for name, module in {"router": layer.mlp.gate, "value": policy.value_head, "other": layer.self_attn.o_proj}.items():
        module.register_forward_pre_hook(lambda module, _, name=name: seen.update({name: module.weight.dtype}))
    episode = session.episode("Say yes:", " yes")
    session.forward_backward([Target(episode, 1.0, returns=torch.ones(episode.num_actions))])
    assert session.optim_step()["updates"] == 1
    assert seen == {"router": torch.float32, "value": torch.float32, "other": torch.bfloat16}
