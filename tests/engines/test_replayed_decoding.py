"""Decoding with static shapes, replayed from a tape of operators as a GPU would from a graph."""

import random
from contextlib import closing

import pytest
import torch

from llmrl.engines.builtin import engine as builtin
from llmrl.engines.drawing import draw
from llmrl.engines.protocol import Request, Sampling
from tests.engines.test_engines import FEW_STOPS, ROOTED_PROMPTS, generator_for, sample, sampler_error
from tests.recording import TapeRecorder
from tests.tiny import PACKED, make_model, relative_error


def replaying(monkeypatch, model, record, **options):
    """A generator that has made its start-up check."""
    with monkeypatch.context() as patch:
        patch.setattr(builtin, "recorder_for", lambda device: record)
        generator = generator_for(model, **options)
        sample(generator, ["x"], max_completion_length=1)
    return generator


@pytest.mark.parametrize("family", [family for family in PACKED if "moe" not in family])
def test_replay_gives_the_portable_samples(monkeypatch, family):
    model, record = make_model(family, stop_ids=FEW_STOPS, pad_token_id=None), TapeRecorder()
    generator = replaying(monkeypatch, model, record)
    record.recordings = record.replays = 0
    episodes = sample(generator)
    assert ids_of(episodes) == ids_of(sample(generator_for(model)))
    assert sampler_error(model, episodes) < 1e-4
    # A row that finishes takes no new recording. Growing past 32 tokens does, and so does losing the longest prompt.
    lengths = {episode.num_actions for episode in episodes}
    assert record.recordings <= 3 < len(lengths)
    assert record.replays == max(lengths)


def test_replay_reads_a_shared_root(monkeypatch):
    model, record = make_model("gemma2", stop_ids=FEW_STOPS), TapeRecorder()
    generator = replaying(monkeypatch, model, record)
    record.replays = 0
    assert sampler_error(model, sample(generator, ROOTED_PROMPTS)) < 1e-4
    assert record.replays > 10


@pytest.mark.parametrize("budget", [None, 250])
def test_rows_wait_for_tools_and_join(monkeypatch, budget):
    model, record = make_model("gemma2"), TapeRecorder()
    texts, logprobs = converse(replaying(monkeypatch, model, record, max_cache_tokens=budget).sampler.engine)
    expected_texts, expected = converse(generator_for(model).sampler.engine)
    assert texts == expected_texts
    assert relative_error(logprobs, expected) < 1e-5
    assert record.replays > 5 * record.recordings


def test_idle_rows_stay_inside_a_table_of_positions(monkeypatch):
    model = make_model("gpt2", max_position_embeddings=16, pad_token_id=None)
    record = TapeRecorder()
    episodes = sample(replaying(monkeypatch, model, record), ["x", "yz"], max_completion_length=14)
    assert record.replays > 14
    assert sampler_error(model, episodes) < 1e-4


def stale(step):
    output = step()
    return lambda: output


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@pytest.mark.parametrize(
    ("family", "settings", "record", "reason"),
    [
        ("llama", {}, stale, "differ"),
        ("qwen3_moe", {}, TapeRecorder(), "experts"),
        ("gpt2", {}, TapeRecorder(), "copied from the host"),  # it looks for padding among the ids
        ("llama", DYNAMIC_ROPE, TapeRecorder(), "wait for the device"),
    ],
)
def test_the_portable_path_takes_over(monkeypatch, caplog, family, settings, record, reason):
    model = make_model(family, **settings)
    assert sample(replaying(monkeypatch, model, record)) == sample(generator_for(model))
    assert caplog.text.count("Not using CUDA graphs") == 1
    assert reason in caplog.text


def test_rounding_in_a_parallel_sum_draws_no_token_that_was_ruled_out(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "cumsum", lambda self, dim: torch.cumsum(self + 1e-6, dim))
    tokens, _ = draw(torch.tensor([[2.0, 1, 0, 0]]), torch.zeros(1), Sampling(1.0, 2, 1.0, frozenset(), (), str))
    assert tokens.tolist() == [0]
