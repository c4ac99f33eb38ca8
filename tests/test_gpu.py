"""The CUDA path on a real device: `pytest -m gpu`. A fallback to the portable path fails these tests."""

import pytest
import torch

from llmrl import RolloutGenerator
from llmrl.engines.builtin import checks
from llmrl.models.attention import choice
from llmrl.models.attention.fused import FusedTreeLayout
from llmrl.models.attention.interface import Scoring
from llmrl.models.network import Network, Networks
from llmrl.models.probe import AttentionKind, CacheShape
from tests.engines.test_engines import FEW_STOPS, ROOTED_PROMPTS, converse, generator_for, ids_of, sample, sampler_error
from tests.models.test_network import errors
from tests.tiny import make_model, make_tokenizer, read_log, relative_error, save, spied_run

pytestmark = pytest.mark.gpu


def wide_model(family="llama", **overrides):
    return make_model(family, hidden_size=64, head_dim=16, initializer_range=0.15, **overrides)


@pytest.fixture
def no_fallback(caplog):
    yield
    assert not [message for record in caplog.get_records("call") if "portable" in (message := record.getMessage())]


@pytest.mark.parametrize("shape", [(2, 128, 128), (4, 192, 128), (1, 512, 512)], ids=str)
def test_kernels_match_the_portable_path_in_bf16(shape):
    kind = AttentionKind(CacheShape(*shape), 6, Scoring(shape[1] ** -0.5, 40, 5.0), has_sinks=shape[0] == 2)
    for module in (choice, checks):
        assert module.kernel_agrees(kind, torch.bfloat16, torch.device("cuda"))


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_training_attention_matches_own_forward_pass(family, no_fallback):
    model = wide_model(family).cuda()
    network = Network.of(model, torch.float32)
    Networks(network, None, None).prepare(model.device)
    assert network.layout_class is FusedTreeLayout
    for temperature in (0.7, 1.0, 1.3):
        assert max(errors(model, network, temperature)) < 1e-3


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
def test_samples_match_own_forward_pass(family, no_fallback):
    model = wide_model(family, stop_ids=FEW_STOPS[:2])
    generator = generator_for(model)
    for temperature in (1.0, 0.7):
        episodes = sample(generator, ROOTED_PROMPTS, max_completion_length=200, temperature=temperature)
        assert sampler_error(model, episodes, temperature) < 1e-4
    assert model.device.type == "cuda"
    assert ids_of(sample(generator, top_k=1)) == ids_of(sample(generator, temperature=0))


def test_a_mixture_of_experts_is_recorded(no_fallback):
    model = wide_model("qwen3_moe").bfloat16()
    assert sampler_error(model, sample(RolloutGenerator(model, make_tokenizer()))) < 0.03


@pytest.mark.parametrize("budget", [None, 130])
def test_graphs_with_rows_that_wait_and_join(monkeypatch, budget, no_fallback):
    texts, logprobs = converse(generator_for(wide_model(), max_cache_tokens=budget).sampler.engine)
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    expected_texts, expected = converse(generator_for(wide_model()).sampler.engine)
    assert texts == expected_texts
    assert relative_error(logprobs, expected) < 1e-4


def test_a_model_that_waits_for_the_device_falls_back_and_samples(caplog):
    model = wide_model(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0})
    assert sampler_error(model, sample(generator_for(model))) < 1e-4
    assert "Not using CUDA graphs" in caplog.text


@pytest.mark.parametrize(
    ("kind", "options"),
    [("grpo", {"gradient_checkpointing": True}), ("ppo", {"critic": "separate", "use_peft": True, "beta": 0.1})],
)
def test_a_step_equals_the_cpus(monkeypatch, tmp_path, kind, options, no_fallback):
    trainer, gpu = spied_run(tmp_path / "gpu", kind, model=wide_model(), **options)
    assert trainer.session.ranks.device.type == "cuda"
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    _, cpu = spied_run(tmp_path / "cpu", kind, model=wide_model(), **options)
    assert gpu.completions == cpu.completions
    assert relative_error(gpu.gradients[0], cpu.gradients[0]) < 1e-3


@pytest.mark.parametrize("quantized", [False, True])
def test_sampler_and_trainer_agree_in_bf16(tmp_path, quantized, no_fallback):
    # At this rate, a sampler that kept old weights would be far off.
    options = {"precision": "bf16", "max_steps": 3, "learning_rate": 1e-2}
    if quantized:
        pytest.importorskip("bitsandbytes")
        options |= {"use_peft": True, "model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}
    spied_run(tmp_path / "run", model=save(wide_model("qwen3"), tmp_path / "model"), **options)
    for step in read_log(tmp_path / "run"):
        assert step["updates"] == 1
        assert step["sampling/sampling_logp_difference/mean"] < 0.05


def test_a_rollout_that_really_runs_out_of_memory_gives_the_same_samples(caplog):
    generator = generator_for(wide_model(), max_cache_tokens=10**7)
    # The pages for these rows take 0.8 GB.
    options = {"prompts": ["x", "y", "z"], "num_generations": 1024, "max_completion_length": 500}
    expected = sample(generator, **options)
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 5e8
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        episodes = sample(generator, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text
    # Another number of rows rounds differently, which moves a few draws in 100,000 across a boundary.
    assert sum(a != b for a, b in zip(ids_of(episodes), ids_of(expected), strict=True)) < 10
