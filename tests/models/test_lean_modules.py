"""The modules that replace transformers' and peft's in a private copy."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

from llmrl.models.fast.lora import LeanLora
from llmrl.models.fast.mlp import LeanMLP
from llmrl.models.loading import without_wrapper
from llmrl.models.network import Network
from llmrl.packing import Packer
from tests.models.test_network import episodes, errors
from tests.tiny import make_model, relative_error


def adapted(family="llama", **options):
    return get_peft_model(make_model(family), LoraConfig(target_modules="all-linear", lora_alpha=3, **options)).eval()


def count(network, kind):
    return sum(isinstance(module, kind) for module in network.modules())


@pytest.mark.parametrize("family", ["qwen2", "gpt2", "lfm2"])
@pytest.mark.parametrize("options", [{}, {"use_rslora": True, "rank_pattern": {"v_proj": 2}}, {"use_dora": True}])
def test_adapters_match_pefts(family, options):
    model = adapted(family, init_lora_weights=False, **options)
    network = Network.of(without_wrapper(model), torch.float32)
    assert bool(count(network, LeanLora)) == ("use_dora" not in options)
    assert max(errors(model, network)) < 1e-4


@pytest.mark.parametrize("is_new", [True, False])
def test_the_reference_skips_only_adapters_that_add_nothing(is_new):
    policy = Network.of(without_wrapper(adapted(init_lora_weights=is_new)), torch.float32)
    reference, batch = policy.fork("reference"), Packer("tree", 10_000).pack(episodes())
    assert count(reference, LeanLora) == (0 if is_new else count(policy, LeanLora))
    assert relative_error(reference(batch).logprobs, policy(batch).logprobs) == 0


def test_the_mlp_keeps_less_and_repeats_no_matrix_product():
    own = make_model().model.layers[0].mlp

    def kept_and_flops(mlp):
        kept, inputs = [], torch.randn(1000, 32, requires_grad=True)
        watch = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t)
        with FlopCounterMode(display=False) as counter:
            with watch:
                outputs = mlp(inputs)
            outputs.sum().backward()
        return sum(kept), counter.get_total_flops()

    (lean_kept, lean_flops), (own_kept, own_flops) = kept_and_flops(LeanMLP(own)), kept_and_flops(own)
    assert lean_kept < 0.7 * own_kept and lean_flops == own_flops


def test_hooks_on_replaced_modules_still_run():
    model = make_model()
    for module in (model.model.layers[0].mlp, model.model.layers[1].post_attention_layernorm):
        module.register_forward_hook(lambda module, inputs, output: output * 1.01)
    assert max(errors(model, Network.of(model, torch.float32))) < 1e-4
