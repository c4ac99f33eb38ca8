"""The token budget, against peaks that torch's profiler reads from the CPU's allocator."""

import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.profiler import profile

from llmrl import Target
from llmrl.learner import budget, footprint
from llmrl.learner.peak import peak_bytes
from llmrl.models import hardware, heads, probe
from llmrl.models.attention.interface import UnsupportedAttention
from llmrl.packing import Packer
from tests.families import make_family
from tests.tiny import VOCABULARY, flat_gradient, make_episode, make_model, make_session


def random_targets(lengths, critic=False, temperature=1.0):
    """Each episode feeds the model that many tokens."""
    draw = random.Random(0).choices
    episodes = [make_episode(draw(range(VOCABULARY), k=1), draw(range(VOCABULARY), k=length)) for length in lengths]
    return [
        Target(replace(episode, temperature=temperature), 1.0, returns=torch.ones(length) if critic else None)
        for episode, length in zip(episodes, lengths)
    ]


def allocator_peak(work):
    with profile(profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def tokens_for(session, targets):
    return session._passes._budget.tokens([target.episode for target in targets])


@pytest.fixture
def memory(monkeypatch):
    """Sets the device's memory, all of which may be used."""
    monkeypatch.setattr(budget, "_HOST_SHARE", 1)
    return lambda size: monkeypatch.setattr(budget, "available_memory", lambda _: size)


@pytest.fixture
def trials(monkeypatch):
    """The number of tokens in each trial pass."""
    sizes, trial = [], footprint._trial_pass
    monkeypatch.setattr(
        footprint, "_trial_pass", lambda network, batch: (sizes.append(batch.input_ids.numel()), trial(network, batch))
    )
    return sizes


@pytest.fixture
def unpacked(monkeypatch):
    """Puts every model on the plain path."""

    def refuse(*_):
        raise UnsupportedAttention("it is tested so")

    monkeypatch.setattr(probe, "_try_packing", refuse)


CHECKPOINTED = {"gradient_checkpointing": True}
# In a narrower model, one tile of attention scores outweighs all that a trial pass keeps.
WIDE = {"hidden_size": 128, "intermediate_size": 384}
PASSES = {
    "llama": ("llama", WIDE, {}, [250] * 8),
    "llama-checkpointed": ("llama", WIDE, CHECKPOINTED, [250] * 8),
    "llama-lora-bf16": ("llama", WIDE, {"use_peft": True, "precision": "bf16"}, [250] * 4),
    "llama-critic": ("llama", WIDE, {"kind": "ppo", "critic": "separate"}, [250] * 4),
    "mostly-weights": ("llama", {"hidden_size": 256, "intermediate_size": 1024}, {}, [80] * 8),
    "mostly-logits": ("gemma2", {"vocab_size": 8000}, {"entropy_coef": 0.1}, [150] * 4),
    "qwen3.5": ("qwen3_5_text", {}, {}, [130] * 8),
    "qwen3.5-checkpointed": ("qwen3_5_text", {}, CHECKPOINTED, [100] * 8),
    "gpt-oss": ("gpt_oss", {}, {}, [300] * 4),
    "granite4": ("granitemoehybrid", {}, {}, [150] * 8),
}


@pytest.mark.parametrize(("family", "shape", "options", "lengths"), PASSES.values(), ids=PASSES)
def test_the_prediction_is_above_a_real_peak_and_near_it(memory, monkeypatch, family, shape, options, lengths):
    """The peak is that of a first pass over all the episodes, with its gradients and Adam's moments."""
    monkeypatch.setattr(heads, "_CHUNK_LOGITS", 256 * shape.get("vocab_size", VOCABULARY))
    monkeypatch.setattr(budget, "_CPU_TOKENS", 10**4)
    session = make_session(model=make_family(family, **shape), **options)
    targets = random_targets(lengths, critic="critic" in options)
    assert tokens_for(session, targets) >= sum(lengths)
    peak = allocator_peak(lambda: session.forward_backward(targets))
    memory(peak)
    assert tokens_for(session, targets) < sum(lengths)
    memory(1.8 * peak)
    assert tokens_for(session, targets) >= sum(lengths)


@pytest.mark.parametrize(
    ("family", "shape", "lengths", "size"),
    [
        ("gpt_oss", {}, [300] * 4 + [20] * 4, 34e6),
        ("granitemoehybrid", {"mamba_chunk_size": 64}, [64] + [5] * 23, 14e6),
    ],
    ids=["long rows cost most", "short rows cost most"],
)
def test_rows_of_mixed_widths_fit_the_memory(memory, unpacked, family, shape, lengths, size):
    session, targets = make_session(model=make_family(family, **shape)), random_targets(lengths)
    memory(size)
    tokens_for(session, targets)
    assert size / 2 < allocator_peak(lambda: session.forward_backward(targets)) <= size


def test_many_short_branches_of_a_hybrid_model_fit_the_memory(memory):
    """Each has a state of its own, which outweighs its tokens."""
    model = make_family("qwen3_5_text", linear_key_head_dim=64, linear_value_head_dim=64)
    session, targets = make_session(model=model), random_targets([3] * 150)
    memory(30e6)
    tokens_for(session, targets)
    assert allocator_peak(lambda: session.forward_backward(targets)) <= 30e6


@pytest.mark.parametrize("family", ["llama", "granitemoehybrid", "bloom"])
def test_measuring_changes_no_gradient_or_random_state(trials, family):
    session, targets = make_session(model=make_family(family), precision="bf16"), random_targets([100] * 6)
    session.forward_backward(targets[:1])
    weights = [*session.weights.masters.values(), *session.networks.policy.parameters()]
    gradient, state = flat_gradient(weights), torch.get_rng_state()
    assert not trials
    with torch.inference_mode():
        session.logprobs([target.episode for target in targets])
    assert len(trials) == 1
    assert torch.equal(flat_gradient(weights), gradient) and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("options", "expected"), [({}, [96]), ({"max_tokens_per_batch": 300}, [])])
def test_a_run_measures_once_unless_its_budget_is_set(trials, options, expected):
    session = make_session(**options)
    budgets = [tokens_for(session, random_targets([length] * 6)) for length in (100, 200)]
    assert budgets == [options.get("max_tokens_per_batch", 1280)] * 2
    assert trials == expected


def test_a_trial_stays_within_a_short_context(trials):
    tokens_for(make_session(model=make_model("gpt2", max_position_embeddings=40)), random_targets([30] * 20))
    assert trials == [40]


def test_a_cpus_budget_does_not_depend_on_earlier_steps(memory, unpacked):
    """Or a resumed run would round differently from an unbroken one."""
    memory(15e6)
    fresh, used = (make_session(model=make_family("gpt_oss")) for _ in range(2))
    used.forward_backward(random_targets([150, 150, 20]))
    targets = random_targets([60] * 20)
    assert 60 < tokens_for(fresh, targets) == tokens_for(used, targets) < 1200


def test_adams_moments_exist_when_a_backward_pass_is_budgeted(monkeypatch):
    """On CUDA, that is what leaves room for them."""
    session, made = make_session(), []
    monkeypatch.setattr(budget.Budget, "tokens", lambda *_: made.append(len(session.optimizer.adamw.state)) or 100)
    session.forward_backward(random_targets([10]))
    assert made == [len(session.weights.masters)]


def test_a_trial_that_runs_out_of_memory_gives_way_to_a_shorter_one(monkeypatch):
    trial = footprint._trial_pass

    def limited(network, batch):
        if batch.input_ids.numel() > 40:
            raise torch.OutOfMemoryError
        trial(network, batch)

    monkeypatch.setattr(footprint, "_trial_pass", limited)
    targets = random_targets([100] * 6 + [10] * 6)
    assert tokens_for(make_session(), targets) == 1280
    # A row that does not fit beside any other gets a pass to itself.
    assert tokens_for(make_session(model=make_model("bloom")), targets) == 100


@pytest.mark.parametrize("family", ["llama", "lfm2", "bloom"])
def test_a_trial_of_several_rows_gives_the_cost_of_one(family):
    """As on CUDA, where one short row would be outweighed by a pass's fixed costs."""
    session = make_session(model=make_model(family, **WIDE))
    one, of_four = (footprint.activation_bytes(session.networks, session.ranks, rows, 96) for rows in (1, 4))
    assert 0.7 * one < of_four < 1.1 * one


def test_measuring_on_cuda_keeps_the_peak_that_a_run_reports(monkeypatch):
    device, allocator = torch.device("cuda", 0), {"peak": 900}
    monkeypatch.setattr(hardware, "_earlier_peaks", {})
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 100)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: allocator["peak"])
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: allocator.update(peak=100))
    assert peak_bytes(lambda: allocator.update(peak=max(allocator["peak"], 350)), device) == 250
    assert hardware.peak_memory(device) == 900


@pytest.mark.parametrize(("start", "passes"), [(0, 2), (1000, 1)])
def test_a_cpus_pass_grows_only_to_keep_a_long_prompt_from_repeating(start, passes):
    """Two groups of 1,800 tokens, whose prompts may begin alike."""
    prompts = [[9] * start + [own] * (1400 - start) for own in (10, 11)]
    episodes = [make_episode(prompt, [reply] * 101) for prompt in prompts for reply in range(20, 24)]
    tokens = tokens_for(make_session(), [Target(episode, 1.0) for episode in episodes])
    assert len(Packer("tree", tokens).split(episodes)) == passes
