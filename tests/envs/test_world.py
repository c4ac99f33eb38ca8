"""Tools and environments as people write them, called without a model."""

import threading
from enum import Enum
from functools import partial

import gymnasium
import pytest
import torch

from llmrl import Feedback, UsageError
from llmrl.envs.world import World
from tests.chat.scripts import play, template_tokenizer


def finished(procedure):
    try:
        while True:
            next(procedure).wait()
    except StopIteration as end:
        return end.value


def world_of(tools=(), **methods):
    environment = type("Environment", (), {"reset": lambda self: None, **methods}) if methods else None
    return World(tools, environment, timeout=20, max_output=1000)


def answers(world, *calls):
    """The texts and the feedback that follow one turn, whose calls are each a name and its arguments."""
    made = [{"id": "a", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    with world.scenes(1) as (scene,):
        finished(scene.open({}, 0))
        messages, feedback = finished(scene.answer({"content": "", "tool_calls": made}))
    return [message["content"] for message in messages], feedback


class Colour(Enum):
    RED = "red"


def paint(brush: threading.Event, at: tuple[int, int], *, colour: Colour, more: list[Colour | int] | None = None):
    """Paints.

    Args:
        at: Where.
        colour: With what.
        more: Further coats.
    """
    return (at, colour, more) == ((1, 2), Colour.RED, [Colour.RED, 3])


def test_enums_and_tuples_arrive_as_hinted():
    given = {"at": [1, 2], "colour": "red", "more": ["red", 3]}
    texts, _ = answers(world_of(partial(paint, None)), ("paint", given), ("paint", given | {"colour": "pink"}))
    assert texts == ["True", "ValueError: 'pink' is not a valid Colour"]


def test_a_partial_is_described_as_its_function_without_what_it_binds():
    (schema,) = world_of(partial(paint, brush=None, colour=Colour.RED)).schemas({})
    assert (schema["function"]["name"], schema["function"]["description"]) == ("paint", "Paints.")
    assert [*schema["function"]["parameters"]["properties"]] == ["at", "more"]
    with pytest.raises(UsageError, match="it is no function"):
        world_of(type("Search", (), {"__doc__": "Searches.", "__call__": lambda self: None})())


def test_no_call_is_made_or_paid_after_the_one_that_ends_the_episode():
    world = world_of(({"name": "submit"}, lambda guess: Feedback(None, reward=guess == 3, done=True)))
    texts, feedback = answers(world, *(("submit", {"guess": guess}) for guess in range(5)))
    assert texts == [""] and [each.reward for each in feedback] == [0]


def test_a_tools_error_shows_no_key():
    def search():
        raise OSError("401 for url: http://127.0.0.1/?q=a&api_key=abc123def456")

    (text,), _ = answers(world_of(({"name": "search"}, search)), ("search", {}))
    assert text.endswith("q=a&api_key=<secret>")


@pytest.mark.parametrize("result", [("Next.", 1.0, True), {"reward": 1.0}, 1.0, Feedback(1.0, done=True)])
def test_a_reward_in_the_wrong_place_is_not_read_out_to_the_model(result):
    with pytest.raises(TypeError, match="on_reply must return text"):
        answers(world_of(on_reply=lambda self, text: result))


def test_open_episodes_cannot_share_an_environment():
    shared = type("Shared", (), {"reset": lambda self: None})()
    world = World((), lambda: shared, timeout=20, max_output=1)
    answers(world)  # Once it is closed, it may be handed out again.
    with world.scenes(2) as (first, second):
        finished(first.open({}, 0))
        with pytest.raises(UsageError, match="the same object"):
            finished(second.open({}, 0))


def test_resets_text_stays_out_of_a_prefill():
    prompt = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": "Word:"}]
    asks = type("Asks", (), {"reset": lambda self: " Say apple."})
    _, episode, _ = play(template_tokenizer("qwen2_5"), ["apple<|im_end|>"], prompt=prompt, environment=asks)
    assert [turn["content"] for turn in episode.interaction.opening.prompt] == ["Go. Say apple.", "Word:"]


def test_calls_run_on_the_ranks_gpu(monkeypatch):
    current = threading.local()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", partial(setattr, current, "index"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: getattr(current, "index", 0))

    async def awaited():
        return torch.cuda.current_device()

    torch.cuda.set_device(1)
    world = world_of([({"name": "plain"}, torch.cuda.current_device), ({"name": "awaited"}, awaited)])
    assert answers(world, ("plain", {}), ("awaited", {}))[0] == ["1", "1"]


def test_a_gymnasium_environment_is_told_what_to_do():
    with pytest.raises(UsageError, match=r"Gymnasium environment.*on_reply calls step"):
        World((), partial(gymnasium.make, "FrozenLake-v1"), timeout=20, max_output=1000)
