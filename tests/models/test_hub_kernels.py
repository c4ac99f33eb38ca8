"""transformers gives a model that it loads onto a GPU the hub's kernels for inference. Here the CPU has some."""

from dataclasses import dataclass

import pytest
import torch
import transformers
from kernels import Mode, get_kernelized_layers, use_kernel_mapping
from torch import nn

from llmrl.models.loading import ModelSource
from llmrl.models.network import Network
from tests.tiny import make_model, own_logprobs, relative_error, save, spied_run


class ForInference(nn.Module):
    has_backward = False

    def forward(self, input):
        return nn.functional.silu(input.detach())


class ForTraining(nn.Module):
    def forward(self, input):
        return nn.functional.silu(input)


@dataclass(frozen=True)
class Repository:
    layer: type

    def load(self):
        return self.layer


@pytest.fixture
def hub():
    modes = {Mode.INFERENCE: Repository(ForInference), Mode.TRAINING: Repository(ForTraining)}
    with use_kernel_mapping({"SiLU": {"cpu": modes}}):
        yield


def kernels_of(model):
    return {each.repo.layer for each in get_kernelized_layers(model).layers.values()}


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_training_does_not_differentiate_kernels_for_inference(tmp_path, hub, family):
    model = transformers.AutoModelForCausalLM.from_pretrained(save(make_model(family), tmp_path / "base"))
    trainer, actual = spied_run(tmp_path / "with", model=model, beta=0.1)
    _, expected = spied_run(tmp_path / "without", model=make_model(family), beta=0.1)
    assert relative_error(actual.gradients[0], expected.gradients[0]) < 1e-3
    assert kernels_of(model) == {ForInference}
    assert kernels_of(trainer.session.networks.reference) == {ForTraining}
    episode = actual.groups[0][0].episodes[0]
    assert relative_error(episode.logprobs, own_logprobs(make_model(family), episode)) < 1e-3


def test_an_adapters_copies_keep_their_kernels_for_training(model_folder, tmp_path, hub):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    trainer, actual = spied_run(tmp_path / "with", "ppo", model=model, use_peft=True, critic="separate", max_steps=2)
    _, expected = spied_run(tmp_path / "without", "ppo", use_peft=True, critic="separate", max_steps=2)
    assert max(map(relative_error, actual.gradients, expected.gradients)) < 1e-3
    assert all(kernels_of(network) == {ForTraining} for network in trainer.session.networks.trained.values())


def test_kernels_stay_behind_when_a_model_leaves_their_device(model_folder, hub):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    assert kernels_of(model)
    assert not kernels_of(ModelSource(model).load(torch.float32, torch.device("meta")))


def test_a_norm_that_takes_only_its_own_devices_tensors_is_kept():
    model = make_model()

    class LigerRMSNorm(type(model.model.norm)):
        def forward(self, hidden_states):
            if self.weight is not weight:
                raise ValueError("Pointer argument (at 0) cannot be accessed from Triton (cpu tensor?)")
            return super().forward(hidden_states)

    model.model.norm.__class__, weight = LigerRMSNorm, model.model.norm.weight
    assert isinstance(Network.of(model, torch.float32).model.model.norm, LigerRMSNorm)
