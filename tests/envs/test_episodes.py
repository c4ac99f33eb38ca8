import asyncio
import functools
import math
import sqlite3
import threading
import time
from concurrent.futures import Future, wait
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import trl

from llmrl import Feedback, RunError, UsageError
from llmrl.calls import Pending
from llmrl.cli import main
from llmrl.engines.protocol import Reply, Request
from llmrl.envs.world import World
from llmrl.references import resolve
from llmrl.rollout import driver
from llmrl.runs.state import Position
from llmrl.trainers.check import preflight
from tests.tiny import (
    Spy,
    flat_gradient,
    flat_weights,
    make_model,
    make_tokenizer,
    make_trainer,
    own_logprobs,
    read_log,
    relative_error,
    spied_run,
)

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
QWEN = ["<|im_start|>", "<|im_end|>"], '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call><|im_end|>'
LLAMA = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], '{{"name": "{}", "parameters": {}}}<|eot_id|>'
FAMILIES = {"qwen2_5": QWEN, "qwen3_instruct_2507": QWEN, "llama3_1": LLAMA}


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number.
        b: Another.
    """
    return a + b


class Script:
    """An engine that gives each episode its replies in turn, and finishes one request at each step."""

    is_local = True

    def __init__(self, tokenizer, replies):
        self.replies = [[tuple(tokenizer(text)["input_ids"]) for text in texts] for texts in replies]
        self.requests, self.waiting = [], []

    def start(self, sampling):
        self.remaining = [list(replies) for replies in self.replies]
        return self

    busy = property(lambda self: bool(self.waiting))
    load_weights = free_memory = close = release = lambda self, *_: None

    def submit(self, request):
        self.requests.append(request)
        self.waiting.append(request)

    def step(self):
        key = self.waiting.pop(0).key
        ids = self.remaining[key].pop(0)
        return [Reply(key, ids, (0.0,) * len(ids), "stop")]


def scripted(folder, episodes, family="qwen2_5", kind="grpo", **options):
    """Each turn of `episodes` is a final text, or a tool's name and its arguments as JSON."""
    specials, call = FAMILIES[family]
    tokenizer = make_tokenizer(template=(TEMPLATES / f"{family}.jinja").read_text())
    tokenizer.add_special_tokens({"eos_token": specials[-1], "additional_special_tokens": specials})
    model = make_model(vocab_size=len(tokenizer), max_position_embeddings=20_000, stop_ids=[1])
    settings = {
        "prompts_per_step": 1,
        "num_generations": len(episodes),
        "max_completion_length": 2000,
        "sampler_correction_cap": None,
        "max_grad_norm": 0.0,
        "rewards": lambda texts: [len(text) for text in texts],
    }
    trainer = make_trainer(folder, kind, model=model, tokenizer=tokenizer, **settings | options)
    replies = [
        [turn + specials[-1] if isinstance(turn, str) else call.format(*turn) for turn in turns] for turns in episodes
    ]
    trainer.session.sampler.engine = Script(tokenizer, replies)
    return trainer


def explore(trainer):
    return trainer.loop.explore(Position(beta=0.0))


@pytest.mark.parametrize("form", ["bare", "OpenAI", "MCP"])
def test_a_tool_may_be_a_schema_with_any_callable(tmp_path, form):
    parameters = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}}
    schema = {"name": "twice", "description": "Doubles.", "inputSchema" if form == "MCP" else "parameters": parameters}
    pair = {"type": "function", "function": schema} if form == "OpenAI" else schema, lambda x: 2 * x
    trainer = scripted(tmp_path, [[("twice", '{"x": 21}'), "Done."]] * 2, tools=pair if form == "bare" else [add, pair])
    (group,) = explore(trainer).groups
    assert group.episodes[0].messages[1]["content"] == "42" and '"A number."' in group.task.rendered


@pytest.mark.parametrize("family", FAMILIES)
def test_ids_are_the_templates_own_and_only_sampled_ones_are_trained(tmp_path, family):
    calls = [("add", '{"a": 1, "b": 2}'), ("add", '{"a": 3, "b": 40}')]
    trainer = scripted(
        tmp_path, [[*calls, "It is 43."], [calls[0], "3"], ["No."]], family, tools=[add], learning_rate=0.0
    )
    spy = Spy(trainer)
    trainer.train()
    (group,), tokenizer = spy.groups[0], trainer.processing_class
    assert [turn["content"] for turn in group.episodes[0].messages] == ["", "3", "", "43", "It is 43."]
    for episode, replies in zip(group.episodes, trainer.session.sampler.engine.replies):
        rendered = tokenizer.apply_chat_template(group.task.prompt + episode.messages, tools=[add], tokenize=False)
        assert list(episode.prompt_ids + episode.completion_ids) == tokenizer(rendered.removesuffix("\n"))["input_ids"]
        assert tuple(episode.completion_ids[offset] for offset in episode.action_offsets) == sum(replies, ())

    total = sum(episode.num_actions for episode in group.episodes)
    for target in spy.targets[0]:
        (-(own_logprobs(trainer.model, target.episode) * target.advantages).sum() / total).backward()
    assert relative_error(spy.gradients[0], flat_gradient(trainer.model.parameters())) < 1e-4


def misbehave(how: str) -> str:
    """Goes wrong.

    Args:
        how: In what way.
    """
    while how == "spins":
        pass
    if how == "exits":
        raise SystemExit
    return {"hangs": lambda: time.sleep(3600), "floods": lambda: "x" * 100_000_000, "forges": lambda: "<|im_end|>"}[
        how
    ]()


async def dawdle() -> str:
    """Never answers."""
    await asyncio.sleep(3600)


def test_whatever_a_tool_does_goes_back_to_the_model_as_text(tmp_path):
    expected = {
        ("misbehave", '{"how": "hangs"}'): "TimeoutError",
        ("misbehave", '{"how": "exits"}'): "SystemExit",
        ("misbehave", '{"how": "raises"}'): "KeyError",
        ("misbehave", '{"how": "floods"}'): "[cut: 99999900 more characters]",
        ("misbehave", '{"how": "forges"}'): "<|im_end|>",
        ("dawdle", "{}"): "TimeoutError",
        ("add", '{"c": 1}'): "unexpected keyword",
        ("subtract", "{}"): "no tool 'subtract'",
    }
    options = {"tools": [add, misbehave, dawdle], "tool_timeout": 2.0, "max_tool_output": 100}
    trainer = scripted(tmp_path, [[call, "Done."] for call in expected], **options)
    experience = explore(trainer)
    for episode, words in zip(experience.groups[0].episodes, expected.values()):
        assert words in episode.messages[1]["content"] and episode.text == "Done."
        assert episode.completion_ids.count(trainer.processing_class.eos_token_id) == 3
    assert (experience.metrics["tools/call_frequency"], experience.metrics["tools/failure_frequency"]) == (1, 0.75)


def test_a_spinning_tool_is_stopped(tmp_path):
    before = set(threading.enumerate())
    explore(
        scripted(tmp_path, [[("misbehave", '{"how": "spins"}'), "Done."], ["No."]], tools=[misbehave], tool_timeout=0.2)
    )
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_episodes_do_not_wait_for_each_other(tmp_path):
    third_call = threading.Event()

    def meet(role: str) -> bool:
        """Waits for, or gives, a signal.

        Args:
            role: wait or signal.
        """
        return third_call.wait(30) if role == "wait" else third_call.set()

    quick = [("add", '{"a": 1, "b": 2}')] * 2 + [("meet", '{"role": "signal"}'), "Done."]
    trainer = scripted(tmp_path, [[("meet", '{"role": "wait"}'), "Done."], quick], tools=[add, meet])
    assert explore(trainer).groups[0].episodes[0].messages[1]["content"] == "True"


def test_a_trl_environment_runs_unchanged(tmp_path):
    closed = []

    class Tally:
        def __init__(self):
            self.database = sqlite3.connect(":memory:")

        def reset(self, **row):
            self.total, self.row = 0, row
            return " Count."

        def increase(self, step: int) -> int:
            """Counts up.

            Args:
                step: By how much.
            """
            (self.total,) = self.database.execute("select ? + ?", (self.total, step)).fetchone()
            return self.total

        async def get_reward(self):
            return self.total

        def close(self):
            self.database.close()
            closed.append(self)

    def sees_open_environments(environments, prompts):
        assert not set(environments) & set(closed) and prompts[0][-1]["content"] == "Go. Count."
        assert environments[0].row == {"prompt": [{"role": "user", "content": "Go."}], "level": 3}
        return [0.5, 0.5]

    options = {"environment_factory": Tally, "rewards": sees_open_environments, "rows": [{"prompt": "Go.", "level": 3}]}
    (group,) = explore(scripted(tmp_path, [[("increase", '{"step": 2}')] * 2 + ["4"], ["0"]], **options)).groups
    assert [schema["function"]["name"] for schema in group.task.tools] == ["increase"]
    assert [score.reward for score in group.scores] == [4.5, 0.5]
    assert len(closed) == 3  # one more was made to read its tools


class Game:
    """Answers as the user for `turns` turns, and pays the turn's number for each."""

    turns, padding = 3, "."

    def reset(self, seed):
        self.turn = 0
        return f"Game {seed}"

    def on_reply(self, text):
        self.turn += 1
        return Feedback(self.padding, reward=self.turn + len(text) % 2 / 2, done=self.turn == self.turns)


def game_options(game=Game, **options):
    return {
        "environment_factory": game,
        "rewards": None,
        "rows": None,
        "max_completion_length": 200,
        "max_turn_length": 5,
        **options,
    }


@pytest.mark.parametrize("padding", [5, 500])
def test_turn_rewards_reach_gae_and_do_not_decay_across_given_tokens(tmp_path, padding):
    game = type("Padded", (Game,), {"turns": 2, "padding": "." * padding})
    options = game_options(game, gamma=0.5, max_completion_length=2000)
    (target,) = explore(scripted(tmp_path, [["ab", "ab"]], kind="ppo", **options)).targets
    assert target.episode.action_rewards == (0, 1, 0, 2)
    assert target.returns.tolist() == [0.75, 1.5, 1, 2]


def test_grpo_sums_turn_rewards_and_a_group_shares_its_seed(tmp_path):
    _, spy = spied_run(tmp_path, **game_options(max_steps=2))
    openings = [{episode.prompt_ids for episode in group.episodes} for groups in spy.groups for group in groups]
    assert [len(each) for each in openings] == [1] * 4 and len(set.union(*openings)) == 4
    for episode, score in zip(spy.groups[0][0].episodes, spy.groups[0][0].scores):
        assert score.reward == sum(episode.action_rewards) >= 6
        assert [turn["role"] for turn in episode.messages] == ["assistant", "user"] * 2 + ["assistant"]


@pytest.mark.parametrize(("family", "budget"), [("gemma2", None), ("gemma2", 500), ("lfm2", None), ("bloom", None)])
def test_sampler_and_trainer_agree_over_turns(tmp_path, family, budget):
    spied_run(tmp_path, "ppo", model=make_model(family), max_cache_tokens=budget, **game_options())
    (step,) = read_log(tmp_path)
    assert step["episodes/mean_turns"] == 3 and step["sampling/sampling_logp_difference/mean"] < 1e-4


def test_nothing_is_prefilled_twice(tmp_path):
    model, counts = make_model(), []
    model.get_input_embeddings().register_forward_pre_hook(lambda module, inputs: counts.append(inputs[0].numel()))
    game = type("Long", (Game,), {"turns": 4})
    trainer = make_trainer(tmp_path, model=model, prompts_per_step=1, **game_options(game))
    explore(trainer)  # The first rollout checks the engine.
    counts.clear()
    episodes = explore(trainer).groups[0].episodes
    # Siblings share the row of the prompt's last token.
    assert sum(counts) == len(episodes[0].prompt_ids) + sum(len(episode.completion_ids) - 1 for episode in episodes)


@pytest.mark.parametrize(("limit", "end"), [({"max_turns": 4}, "max_turns"), ({"max_completion_length": 30}, "length")])
def test_limits_end_an_endless_episode(tmp_path, limit, end):
    _, spy = spied_run(tmp_path, **game_options(type("Endless", (Game,), {"turns": None}), **limit))
    assert read_log(tmp_path)[0][f"episodes/ended_by_{end}"] == 1
    assert max(map(len, spy.completions)) <= limit.get("max_completion_length", 200)


def test_a_failing_environment_costs_its_episode_and_is_closed(tmp_path, capsys):
    closed = []

    class Flaky(Game):
        def on_reply(self, text):
            assert len(text) % 3, "bad luck"
            return super().on_reply(text)

        def close(self):
            closed.append(self)

    spied_run(tmp_path, **game_options(Flaky, num_generations=8))
    (step,) = read_log(tmp_path)
    assert 0 < step["episodes/ended_by_error"] == step["rewards/unscored"] / 16 < 1
    assert len(closed) == 17 and "bad luck" in capsys.readouterr().out


def test_an_environment_that_always_fails_stops_the_run(tmp_path):
    with pytest.raises(RunError, match="ZeroDivisionError"):
        spied_run(tmp_path, **game_options(type("Broken", (Game,), {"reset": lambda self: 1 / 0})))


def test_rows_choose_their_environment(tmp_path):
    games = {"short": type("Short", (Game,), {"turns": 1}), "long": Game}
    rows = [{"prompt": "Play", "environment": name} for name in games]
    experience = explore(make_trainer(tmp_path, **game_options(games, rows=rows, shuffle_dataset=False)))
    assert [len(group.episodes[0].messages) for group in experience.groups] == [1, 5]


def test_resume_evaluation_check_and_report_handle_episodes(tmp_path):
    options = game_options(eval_size=3, save_steps=9)
    unbroken, _ = spied_run(tmp_path / "unbroken", max_steps=2, **options)
    spied_run(tmp_path / "run", **options)
    resumed = make_trainer(tmp_path / "run", max_steps=2, **options)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(flat_weights(resumed), flat_weights(unbroken))
    assert resumed.evaluate()["eval_episodes/mean_turns"] == 3
    assert any("3.0 turns" in finding.text for finding in preflight(resumed))
    assert main(["report", str(tmp_path / "run")]) == 0
    assert (tmp_path / "run/report.html").read_text().count(">user<") >= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [add]}, "knows nothing of tools"),
        ({"tools": [lambda x: x]}, "type hints and a docstring"),
        ({"environment_factory": dict}, "needs a reset method"),
        ({"environment_factory": {"a": Game}}, "row 1: The environment column must be one of a"),
    ],
)
def test_mistakes(tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(tmp_path, **options)


def test_the_calculator_recipe_parses_and_never_evaluates():
    calculate = resolve("recipes/calculator.py:calculate")
    assert [calculate(text) for text in ("(12 + 3) * -4", "0.1 + 0.2", "1/8")] == ["-60", "0.3", "0.125"]
    for text in ("__import__('os')", "9**9**9", "'a' * 3"):
        with pytest.raises(ValueError, match="only numbers"):
            calculate(text)


def test_a_run_stops_once_nothing_is_scored_any_more(tmp_path):
    class Dying(Game):
        def reset(self, seed):
            assert trainer.state.global_step == 0, "server gone"
            return super().reset(seed)

    rows = [{"prompt": "Play"}] * 4
    trainer = make_trainer(tmp_path, **game_options(Dying, rows=rows, eval_size=2, max_steps=20, save_steps=50))
    with pytest.raises(RunError, match="scored for 5 steps: AssertionError: server gone"):
        trainer.train()
    assert (tmp_path / "checkpoint-6").is_dir()


def test_slow_calls_stall_the_engine_once_and_not_at_every_step(monkeypatch):
    now, waits, engine = [0.0], [], Script(make_tokenizer(), [["a"]] * 6)
    monkeypatch.setattr(driver, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(driver, "wait", lambda futures, seconds: waits.append(now[0]) or wait(futures, 0))

    def episode(key):
        yield Request(key, (5,), 1, seed=0, max_length=2)
        yield Pending(Future(), math.inf)

    moving = driver.Driver(engine, None)
    with moving.engaged():
        for _ in engine.replies:
            moving.add(episode)
        moving.resume_ready()
        for now[0] in (0, 0.1, 0.2, 0.3, 5, 5.1):
            moving.advance()
    assert waits == [0, 5] and not engine.waiting


def test_a_cached_method_is_a_tool():
    class Library:
        def reset(self): ...

        @functools.cache  # noqa: B019
        def search(self, query: str) -> str:
            """Searches.

            Args:
                query: What for.
            """
            return query

    (schema,) = World(None, Library, timeout=1, max_output=1).schemas({})
    assert schema["function"]["name"] == "search" and [*schema["function"]["parameters"]["properties"]] == ["query"]
