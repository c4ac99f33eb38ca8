"""Agents on OpenAI's own client, against llmrl's server on loopback."""

import asyncio
import gc
import json
import re
import sys
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import httpx2
import mcp
import openai
import pytest
import torch

from llmrl import RunError, UsageError
from llmrl.cli import main
from llmrl.envs.agents.server import Mailbox, Server
from llmrl.envs.agents.wire import Refusal, read_ask
from llmrl.trainers.check import preflight
from tests.engines.test_engines import counting
from tests.envs.test_episodes import explore, scripted
from tests.tiny import (
    Spy,
    flat_gradient,
    flat_weights,
    make_model,
    make_trainer,
    own_logprobs,
    read_log,
    relative_error,
    save,
    spied_run,
)

CLIENT = openai.AsyncOpenAI(api_key="none", max_retries=0, http_client=httpx2.AsyncClient(trust_env=False))
ROOMY = {"max_completion_length": 120, "rewards": None}


def user(text):
    return {"role": "user", "content": text}


async def ask(base_url, api_key, messages, **options):
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    reply = await client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 4} | options)
    return reply.choices[0]


def varied(*choices):
    return sum(ord(char) for choice in choices for char in choice.message.content) % 7 / 7


async def rewrites(prompt, base_url, api_key):
    """Two turns, a fresh start with a summary, and back to the first conversation."""
    first = await ask(base_url, api_key, prompt)
    talk = [*prompt, first.message, user("More.")]
    second = await ask(base_url, api_key, talk)
    aside = await ask(base_url, api_key, [user(f"Sum up {len(second.message.content)} letters.")])
    last = await ask(base_url, api_key, [*talk, second.message, user("End.")])
    return varied(first, second, aside, last)


def episodes_of(trainer):
    return [episode for group in explore(trainer).groups for episode in group.episodes]


def test_the_gradient_is_that_of_each_call_alone_and_branches_share_the_reward(tmp_path):
    _, spy = spied_run(tmp_path, agent=rewrites, max_grad_norm=0, **ROOMY)
    model, loss, count = make_model(), 0, 0
    for target in spy.targets[0]:
        aside, talk = target.episode.branches
        assert [len(each.messages) for each in (aside, talk)] == [1, 5]
        assert target.episode.interaction.opening.prompt_ids == talk.prompt_ids
        assert target.episode.text == talk.text and len(target.advantages.unique()) == 1
        for branch in (aside, talk):
            logprobs = own_logprobs(model, branch)
            assert relative_error(branch.logprobs, logprobs) < 1e-4
            loss, count = loss - target.advantages[0] * logprobs.sum(), count + branch.num_actions
    (loss / count).backward()
    assert relative_error(spy.gradients[0], flat_gradient(model.parameters())) < 1e-4
    assert read_log(tmp_path)[0]["episodes/mean_turns"] == 4 and "tools/failure_frequency" not in read_log(tmp_path)[0]
    assert not [thread for thread in threading.enumerate() if thread.name == "llmrl-server"]


@pytest.mark.parametrize(
    "options",
    [{"kind": "ppo", "critic": "separate", "beta": 0.1}, {"max_staleness": 1, "beta": 0.1, "num_iterations": 2}],
    ids=["ppo", "ahead"],
)
def test_branches_train_with_a_critic_a_reference_and_sampling_ahead(tmp_path, options):
    trainer = make_trainer(tmp_path, agent=rewrites, max_steps=2, eval_size=2, **ROOMY, **options)
    before = flat_weights(trainer).clone()
    trainer.train()
    assert not torch.equal(before, flat_weights(trainer))
    assert read_log(tmp_path)[0]["sampling/sampling_logp_difference/mean"] < 1e-4


def test_a_continued_conversation_keeps_its_pages(tmp_path):
    async def talks(prompt, base_url, api_key):
        first = await ask(base_url, api_key, prompt)
        await ask(base_url, api_key, [*prompt, first.message, user("More.")])

    trainer = make_trainer(tmp_path, "ppo", agent=talks, prompts_per_step=1, num_generations=1, **ROOMY)
    generator, counts = counting(make_model())
    trainer.session.sampler.engine = generator.sampler.engine
    (episode,) = episodes_of(trainer)
    assert not episode.branches and sum(counts) == len(episode.prompt_ids + episode.completion_ids) - 1


def test_streams_stop_strings_and_overridden_settings(tmp_path, caplog):
    heard = []

    def blocking(prompt, base_url, api_key, model, how):
        with openai.OpenAI(base_url=base_url, api_key=api_key, http_client=httpx2.Client(trust_env=False)) as client:
            assert [each.id for each in client.models.list()] == [model]
            chunks = client.chat.completions.create(model=model, messages=prompt, max_tokens=30, stream=True, **how)
            choices = [chunk.choices[0] for chunk in chunks]
            heard.append(("".join(choice.delta.content or "" for choice in choices), choices[-1].finish_reason))

    def sample(**how):
        rows = [{"prompt": "Go.", "how": how}]
        options = {"rows": rows, "prompts_per_step": 1, "num_generations": 1}
        options |= {"model": make_model(stop_ids=[1])}
        return episodes_of(make_trainer(tmp_path, "ppo", agent=blocking, **options, **ROOMY))[0]

    whole = sample()
    assert heard[0] == (whole.text, "length") and "gradient" not in caplog.text
    stop = next(char for char in whole.text[2:] if char.isascii() and char not in whole.text[:2])
    cut = sample(stop=stop, temperature=0, top_p=0.1)
    assert heard[1] == (cut.text, "stop") and cut.text == whole.text.partition(stop)[0]
    assert whole.completion_ids[: cut.num_actions] == cut.completion_ids != whole.completion_ids
    assert caplog.text.count("The agent sets top_p, temperature") == 1


def test_bad_requests_are_refused_and_the_episode_goes_on(tmp_path):
    statuses, keys = [], []

    async def clumsy(prompt, base_url, api_key):
        keys.append(api_key)
        picture = [{"type": "image_url", "image_url": {"url": "data:,"}}]
        for key, messages, options in [
            ("guess", prompt, {}),
            (api_key, prompt, {"n": 2}),
            (api_key, [user(picture)], {}),
            (api_key, [{"content": "no role"}], {}),
            (api_key, [], {}),
        ]:
            with pytest.raises(openai.APIStatusError) as raised:
                await ask(base_url, key, messages, **options)
            statuses.append(raised.value.status_code)
        async with httpx2.AsyncClient(trust_env=False) as bare:
            statuses.append((await bare.post(f"{base_url}/chat/completions", json={"messages": prompt})).status_code)
        return varied(await ask(base_url, api_key, prompt))

    episodes = episodes_of(make_trainer(tmp_path, agent=clumsy, prompts_per_step=1, num_generations=2, **ROOMY))
    assert [episode.error for episode in episodes] == [None, None] and len(set(keys)) == 2
    assert sorted(statuses) == [400] * 8 + [401] * 4


def calling(function):
    return {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user([{"text": "Hi"}]), 'messages[1].content[0] has no "type".'),
        (user([{"type": "text", "text": 7}]), 'The "text" of messages[1].content[0] must be a string, not 7.'),
        (user(7), "messages[1].content must be a string"),
        ("Hi", "messages[1] must be an object"),
        ({"role": "tool", "content": "5"}, 'messages[1] has no "tool_call_id".'),
        (calling({}), 'messages[1].tool_calls[0].function has no "name".'),
        (calling({"name": "add", "arguments": "{"}), "arguments of messages[1].tool_calls[0] are not JSON"),
    ],
)
def test_a_refusal_names_the_message_and_its_fault(message, words):
    with pytest.raises(Refusal, match=re.escape(words)):
        read_ask({"messages": [user("Go."), message]})


def test_the_older_form_of_tools_is_refused():
    with pytest.raises(Refusal, match="tools in place of functions"):
        read_ask({"messages": [user("Go.")], "functions": [{"name": "now"}]})


def test_an_agents_error_is_quoted_with_one_full_stop(tmp_path):
    async def broken(base_url, api_key):
        raise ValueError("It broke.")

    with pytest.raises(RunError, match=r"It broke\.$"):
        make_trainer(tmp_path, agent=broken).train()


def test_check_and_eval_show_what_is_known_of_an_agent(tmp_path, model_folder):
    options = {"agent": "tests/envs/test_agents.py:rewrites", "prompts_per_step": 1, "num_generations": 2}
    assert any("0.0 tool calls. " in each.text for each in preflight(make_trainer(tmp_path, **options, **ROOMY)))
    (tmp_path / "rows.txt").write_text("Go.")
    flags = ["--model", model_folder, "--agent", options["agent"], "--eval_dataset", str(tmp_path / "rows.txt")]
    assert not main(["eval", *flags, "--max_completion_length", "120", "--output", str(tmp_path / "eval.json")])
    results = json.loads((tmp_path / "eval.json").read_text())
    (aside,) = results["prompts"][0]["completions"][0]["earlier_branches"]
    assert "Sum up" in aside["prompt"] and "eval_tools/failure_frequency" not in results


def test_an_agent_that_hangs_or_raises_costs_only_its_episode(tmp_path):
    async def unreliable(prompt, base_url, api_key, fault):
        choice = await ask(base_url, api_key, prompt)
        if fault == "hang":
            await asyncio.Event().wait()
        while fault == "retry":
            with suppress(openai.BadRequestError):
                await ask(base_url, api_key, prompt)
        if fault == "group":
            raise ExceptionGroup("a task group", [KeyError("the cause")])
        return sys.exit() if fault == "exit" else "yes" if fault == "text" else varied(choice)

    rows = [{"prompt": "Go.", "fault": fault} for fault in ("hang", "retry", "group", "exit", "text", None)]
    options = {"rows": rows, "prompts_per_step": 6, "shuffle_dataset": False, "tool_timeout": 3, "max_turns": 2}
    _, spy = spied_run(tmp_path, agent=unreliable, **options, **ROOMY)
    errors = [(group.episodes[0].error or "").partition(":")[0] for group in spy.groups[0]]
    assert errors == ["TimeoutError", "RuntimeError", "KeyError", "Exited", "TypeError", ""]
    assert len(spy.targets[0]) == 4 and spy.gradients[0].any()


@pytest.mark.parametrize(("limit", "finish"), [({"max_turns": 2}, "max_turns"), ({"max_turns": 99}, "length")])
def test_at_a_limit_an_agent_gets_empty_replies_and_its_reward_counts(tmp_path, limit, finish):
    async def endless(prompt, base_url, api_key):
        while (choice := await ask(base_url, api_key, prompt)).message.content or choice.finish_reason == "stop":
            prompt += [choice.message, user("On.")]
        with pytest.raises(openai.BadRequestError, match="has reached"):
            for _ in range(9):
                prompt += [choice.message, user("On.")]
                await ask(base_url, api_key, prompt)
        return 0.5

    episodes = episodes_of(make_trainer(tmp_path, agent=endless, prompts_per_step=1, **ROOMY, **limit))
    assert {(episode.finish, episode.interaction.reward) for episode in episodes} == {(finish, 0.5)}


@pytest.mark.long
def test_it_trains_through_an_mcp_server(tmp_path):
    server = mcp.StdioServerParameters(command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))])

    async def with_mcp(prompt, base_url, api_key):
        async with mcp.Client(server) as tools:
            listed = [
                {"type": "function", "function": {"name": each.name, "parameters": each.input_schema}}
                for each in (await tools.list_tools()).tools
            ]
            while (reply := (await ask(base_url, api_key, prompt, tools=listed, max_tokens=99)).message).tool_calls:
                (call,) = reply.tool_calls
                result = await tools.call_tool(call.function.name, json.loads(call.function.arguments))
                prompt += [reply, {"role": "tool", "tool_call_id": call.id, "content": result.content[0].text}]
                prompt.append(user("Now answer."))
        return float("is 5" in prompt[-2]["content"])

    turns = [[("add", '{"a": 2, "b": 3}'), "Five."], [("add", '{"a": 2, "b": 4}'), "Six."]]
    trainer = scripted(tmp_path, turns, agent=with_mcp, rewards=None)
    spy = Spy(trainer)
    trainer.train()
    (group,) = spy.groups[0]
    assert [score.reward for score in group.scores] == [1, 0] and spy.gradients[0].any()
    assert not group.episodes[0].branches
    assert "<tool_response>\nThe sum is 5." in trainer.processing_class.decode(group.episodes[0].completion_ids)


def test_what_cannot_work_is_named(tmp_path):
    async def silent(base_url, api_key):
        return 1

    with pytest.raises(UsageError, match="base_url and api_key"):
        make_trainer(tmp_path, agent=lambda prompt: None)
    with pytest.raises(UsageError, match="no column 'question'"):
        make_trainer(tmp_path, agent=lambda question, base_url, api_key: None)
    with pytest.raises(UsageError, match="own loop"):
        make_trainer(tmp_path, agent=silent, environment_factory=dict)
    with pytest.raises(RunError, match="without a reply"):
        make_trainer(tmp_path, agent=silent, rows=[{"question": "No prompt is needed."}]).train()


def test_the_recipe_runs_from_the_command_line(tmp_path):
    model, run = save(make_model(), tmp_path / "model"), str(tmp_path / "run")
    small = ["--max_steps", "1", "--eval_size", "2", "--prompts_per_step", "1", "--max_completion_length", "120"]
    assert not main(
        ["grpo", "--config", "recipes/doors_agent_grpo.yaml", "--model", model, "--output_dir", run, *small]
    )
    assert read_log(run)[0]["episodes/mean_turns"] == 2
    assert not main(["eval", run])


def test_a_server_that_has_answered_is_freed_once_it_closes():
    server, mailbox = Server(), Mailbox()
    server.mailboxes[mailbox.key] = mailbox
    key = {"Authorization": f"Bearer {mailbox.key}"}
    assert httpx2.get(f"{server.base_url}/models", headers=key, trust_env=False).status_code == 200
    server.close()
    server = weakref.ref(server)
    gc.collect()
    assert server() is None
