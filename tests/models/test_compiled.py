"""The functions that a GPU compiles, traced here as they would be there, and run by torch's own operators."""

from functools import partial

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from llmrl import Target
from llmrl.models.fast import compiled
from tests.engines.test_engines import ids_of
from tests.tiny import flat_gradient, make_model, make_session, relative_error


def test_they_trace_whole_give_the_same_results_and_serve_any_number_of_rows(monkeypatch):
    def step(prompts):
        episodes = [*group for group in session.sample(prompts, seed=0)]
        session.forward_backward([Target(episode, index - 1.5) for index, episode in enumerate(episodes)])
        gradient = flat_gradient(session.weights.masters.values())
        session.zero_grad()
        return ids_of(episodes), gradient

    model = make_model("qwen3", stop_ids=[])
    session = make_session(model=model, temperature=0.7, entropy_coef=0.1, max_completion_length=3)
    expected_ids, expected = step(["Say this", "or that"])
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    monkeypatch.setattr(compiled, "compiles_on", lambda device: True)
    ids, gradient = step(["Say this", "or that"])
    assert ids == expected_ids and relative_error(gradient, expected) < 1e-5
    compiles = counter.frame_count
    step(["Now a longer prompt", "and", "two more"])
    assert counter.frame_count == compiles >= 5
