"""Deferred weights over a group of one rank. test_ranks.py has them on two."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from llmrl import UsageError
from llmrl.distributed.sharded import make_mesh
from llmrl.distributed.sliced_loading import loading_in_slices
from llmrl.distributed.slices import Slices, cut, slices_of
from llmrl.models.deferred import Deferred, readable, whole
from tests.families import make_family
from tests.tiny import make_session, save

NUMBERS = torch.tensor([[1.001, 2.0], [3.0, 4.0]])


@pytest.fixture
def weight(one_sharded_rank):
    return nn.Parameter(Deferred.of(Slices(cut(NUMBERS, make_mesh(one_sharded_rank)["shard"], torch.float32))))


@torch.no_grad()
def test_casts_aliases_and_copies_behave_as_a_tensors_do(weight):
    with readable():
        assert isinstance(weight.bfloat16().clone(), Deferred)
        assert torch.equal(whole(weight.bfloat16().float()), NUMBERS.bfloat16().float())
        twice = weight.clone().mul_(2)
        weight.data.add_(1)
        assert torch.equal(whole(twice), 2 * NUMBERS) and torch.equal(copy.deepcopy(weight), NUMBERS + 1)
        weight.data = torch.ones(3, 2, dtype=torch.bfloat16)
        assert isinstance(weight, nn.Parameter) and weight.requires_grad and weight.dtype == torch.bfloat16
        assert slices_of(weight).shape == weight.shape and weight.sum() == 6
    with pytest.raises(UsageError, match="whole_model"):
        weight.sum()


def test_a_module_that_runs_has_real_weights(weight):
    layer, kinds = nn.Linear(2, 2), []
    layer.weight, layer.forward = weight, lambda: kinds.append(type(layer.weight))
    with readable():
        layer()
    assert kinds == [nn.Parameter] and layer.weight is weight


@pytest.mark.parametrize("family", ["gpt2", "gpt_oss", "deepseek_v3", "qwen3_5_moe", "gemma3"])
def test_loading_in_slices_gives_the_same_weights_and_buffers(tmp_path, one_sharded_rank, family):
    """It guards the private method of transformers that `checkpoints_opened_by` wraps."""
    model = make_family(family)
    load = lambda: type(model).from_pretrained(save(model, tmp_path), dtype=torch.bfloat16)  # noqa: E731
    with loading_in_slices(one_sharded_rank, make_mesh(one_sharded_rank)["shard"]):
        sliced = load()
        assert all(slices_of(weight) is not None for weight in sliced.parameters())
        actual = {name: whole(weight) for name, weight in sliced.named_parameters()} | dict(sliced.named_buffers())
    plain = load()
    torch.testing.assert_close(actual, dict([*plain.named_parameters(), *plain.named_buffers()]), rtol=0, atol=0)


def test_a_quantized_base_is_refused_before_it_loads(tmp_path, one_sharded_rank, monkeypatch):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr(Slices, "__init__", None)
    options = {"use_peft": True, "model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}
    with pytest.raises(UsageError, match="cannot be sharded"):
        make_session(model=save(make_family("llama"), tmp_path), **options)


def test_frozen_weights_are_sliced_once_and_saved_unrounded(tmp_path, one_sharded_rank):
    model = make_family("llama")
    start = model.model.embed_tokens.weight.requires_grad_(False).clone()
    session = make_session("ppo", model=model, precision="bf16", critic="separate", beta=0.1)
    networks = session.networks.policy, session.networks.reference, session.networks.critic
    assert len({each.model.get_input_embeddings().weight.to_local().data_ptr() for each in networks}) == 1
    session.weights.refresh()
    session.save_model(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path).model.embed_tokens.weight, start)
