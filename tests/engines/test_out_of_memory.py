from dataclasses import replace
from itertools import count

import pytest
import torch

from llmrl.engines import drawing as sampling
from llmrl.engines.builtin.graphs import Graphs
from llmrl.engines.builtin.pool import Pool
from llmrl.engines.builtin.portable import PortableLayout
from tests.engines.test_engines import FEW_STOPS, converse, generator_for, ids_of, sample, sampler_error
from tests.engines.test_replayed_decoding import no_attention, replaying  # noqa: F401
from tests.tiny import make_model, relative_error


def run_out(monkeypatch, owner, name, when):
    """Makes the calls fail for whose number and arguments `when` is true. Returns a list of those numbers."""
    original, calls, failures = getattr(owner, name), count(), []

    def failing(*arguments, **options):
        if when(number := next(calls), *arguments):
            failures.append(number)
            raise torch.OutOfMemoryError("out of memory")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, failing)
    return failures


@pytest.mark.parametrize(
    ("family", "owner", "name", "calls"),
    [
        ("gemma2", PortableLayout, "attend", {1, 21}),  # between layers, in the prefill and then in a decode step
        ("gemma2", Pool, "reserve", {0}),
        ("gemma2", sampling, "draw", {5, 9}),  # after the random numbers were drawn
        ("lfm2", sampling, "draw", {5, 9}),
        ("bloom", sampling, "draw", {5, 9}),
    ],
)
def test_samples_do_not_change(monkeypatch, family, owner, name, calls):
    model = make_model(family, stop_ids=FEW_STOPS)
    expected = sample(generator_for(model))
    failures = run_out(monkeypatch, owner, name, lambda number, *_: number in calls)
    episodes = sample(generator_for(model))
    assert set(failures) == calls
    assert ids_of(episodes) == ids_of(expected)
    assert sampler_error(model, episodes) < 1e-4


@pytest.mark.parametrize("with_graphs", [False, True])
def test_episodes_that_wait_for_tools_are_evicted_and_go_on(monkeypatch, request, with_graphs):
    generator, failing = generator_for(make_model("gemma2")), (sampling, "draw")
    if with_graphs:
        request.getfixturevalue("no_attention")
        generator, failing = replaying(monkeypatch, make_model(), lambda step: step, sizes=(16,)), (Graphs, "launch")
    engine = generator.sampler.engine
    expected_texts, expected = converse(engine)
    failures = run_out(monkeypatch, *failing, lambda number, *_: number in (12, 15))
    texts, logprobs = converse(engine)
    assert len(failures) == 2
    assert texts == expected_texts
    assert relative_error(logprobs, expected) < 1e-5


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_the_budget_shrinks_until_it_fits_and_is_remembered(monkeypatch, family):
    generator = generator_for(make_model(family))
    failures = run_out(monkeypatch, sampling, "draw", lambda _, logits, uniforms, *others: len(uniforms) > 3)
    first = sample(generator, ["x"], num_generations=12)
    assert len(failures) == 2
    assert ids_of(sample(generator, ["x"], num_generations=12)) == ids_of(first)
    assert len(failures) == 2


def test_a_failed_prefill_shortens_prefills_and_nothing_else(monkeypatch):
    generator = generator_for(make_model())
    before = replace(budget := generator.sampler.engine._budget)
    run_out(monkeypatch, PortableLayout, "attend", lambda number, *_: number == 0)
    sample(generator)
    assert budget == replace(before, pass_tokens=before.pass_tokens // 2)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_one_episode_that_does_not_fit_is_an_error(monkeypatch, family):
    generator = generator_for(make_model(family))
    run_out(monkeypatch, sampling, "draw", lambda *_: True)
    with pytest.raises(torch.OutOfMemoryError):
        sample(generator)
