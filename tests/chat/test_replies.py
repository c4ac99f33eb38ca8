"""Reasoning and tool calls as models really write them: cut off, malformed, or unlike their templates."""

import subprocess
import sys

import pytest
from trl.rewards import think_format_reward as trl_think_format_reward

from llmrl import RewardModel, UsageError
from llmrl.chat import ChatFormat
from llmrl.data.tasks import TaskReader
from llmrl.envs.world import World
from llmrl.rewards import math_reward, think_format_reward
from tests.chat.scripts import AsksOnce, double, negate, play, stub_model, template_tokenizer
from tests.chat.test_templates import REASONING
from tests.tiny import make_classifier, make_tokenizer

CHANNELS = {
    "gptoss": "<|channel|>final<|message|>{}<|return|>",
    "gemma4": "{}<turn|>",
    "mistral_medium_3_5": "{}</s>",
    "muse_spark": " to=user<|message|>{}<|eot|>",
    "inkling": "<|content_text|>{}<|end_message|><|content_model_end_sampling|>",
}
QUESTION = [{"role": "user", "content": "Solve it."}]


def with_reasoning(name, thought, answer):
    marks = next(marks for family, marks in REASONING.items() if name.startswith(family))
    return marks.format(thought) + CHANNELS[name].format(answer)


def read(tokenizer, ids, prompt=QUESTION):
    chat = ChatFormat(tokenizer)
    (task,) = TaskReader("rows", chat, None, 1).read_prompts([prompt])
    stopped = ids[-1] in chat.stop_ids(stub_model(tokenizer))
    return chat.read_reply(task, ids, task.prompt_ids, stopped=stopped)


@pytest.mark.parametrize("name", CHANNELS)
def test_reasoning_is_never_the_answer_wherever_a_reply_is_cut(name):
    tokenizer = template_tokenizer(name)
    ids = tokenizer(with_reasoning(name, r"\boxed{7} </think> \boxed{7}", r"\boxed{42}"))["input_ids"]
    replies = [read(tokenizer, ids[:end]) for end in range(1, len(ids) + 1)]
    texts = [reply["content"] for reply in replies]
    assert math_reward(texts, answer=["7"] * len(texts)) == [0] * len(texts)
    assert math_reward(texts[-1:], answer=["42"]) == trl_think_format_reward([replies[-1:]]) == [1]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3", "gemma3", "mistral_nemo"])
@pytest.mark.parametrize(
    ("question", "prefill", "is_open"),
    [
        ("Solve it.", "<think>Let me see if 1 < 2.", True),
        ("Solve it.", "<think>\nEasy.\n</think>\n\nIt is", False),
        ("<think> first, then solve it.", "It is", False),
        ("<think> first, then solve it.", None, False),
    ],
)
def test_a_prefill_may_leave_the_reasoning_open(name, question, prefill, is_open):
    prompt = [{"role": "user", "content": question}, *[{"role": "assistant", "content": prefill}] * bool(prefill)]
    (task,) = TaskReader("rows", ChatFormat(template_tokenizer(name)), None, 1).read_prompts([prompt])
    assert math_reward([r"\boxed{7}"], answer=["7"], rendered_prompts=[task.rendered]) == [not is_open]
    assert think_format_reward(["Yes.</think>7"], [task.rendered]) == [is_open]


def test_a_prefill_in_a_familys_own_marks_leaves_the_reasoning_open():
    tokenizer = template_tokenizer("mistral_medium_3_5")
    prompt = [*QUESTION, {"role": "assistant", "content": "[THINK]" + "Let me see. " * 20 + "So"}]
    assert read(tokenizer, tokenizer(" 7")["input_ids"], prompt)["content"] == "<think> 7"


def test_a_control_token_that_is_spelled_out_ends_no_reasoning():
    tokenizer = template_tokenizer("gemma4")
    ids = [*tokenizer(piece)["input_ids"] for piece in ("<|channel>thought\n<chan", "nel|>7")]
    assert read(tokenizer, ids)["content"] == "<think><\u200bchannel|>7"


def test_reasoning_that_only_a_later_prompt_opens_gets_its_tag():
    replies = ["<|tool_call>call:double{n:4}<tool_call|><|tool_response>", "So 8.<channel|>8<turn|>"]
    _, episode, _ = play(template_tokenizer("gemma4_v10"), replies, tools=[double], enable_thinking=True)
    assert episode.text == "<think>So 8.</think>8"


def test_an_answer_without_reasoning_counts_after_a_first_prompt_that_opened_it():
    call = '<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>double\n```json\n{"n": 4}\n```<|tool▁call▁end|>'
    replies = [f"{text}<|end▁of▁sentence|>".replace("|", "\uff5c") for text in (f"Hm.</think>{call}", "8")]
    task, episode, _ = play(template_tokenizer("deepseekv3"), replies, tools=[double])
    assert math_reward([episode.text], answer=["8"], rendered_prompts=[task.rendered]) == [1]


@pytest.mark.parametrize(
    ("name", "reply", "results"),
    [
        ("gptoss", '<|channel|>commentary to=functions.double <|constrain|>json<|message|>{"n":4}<|call|>', 1),
        ("phi4_mini", 'functools[{"name": "double", "arguments": {"n": 4}}]<|end|>', 1),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "double", "arguments": "{\\"n\\": 4}"}]</s>', 1),
        ("mistral_nemo", '[TOOL_CALLS][{"name": 3}, 4]</s>', 0),
        ("qwen3", '<tool_call>{"name": "double", "arguments": {"n": 4}</tool_call><|im_end|>', 0),
        ("glm5", "Or <tool_call>double<arg_key>n</arg_key><arg_value>4</arg_value></tool_call></s>", 0),
        ("lfm2_2_5", "So, double(n=4) is 8.<|im_end|>", 0),
    ],
)
def test_what_counts_as_a_call(name, reply, results):
    _, episode, _ = play(template_tokenizer(name), [reply, "8</s>"], tools=[double])
    assert [turn["content"] for turn in episode.messages if turn["role"] == "tool"] == ["doubled 8"] * results


@pytest.mark.parametrize("name", ["smollm3", "phi4_mini"])
def test_the_prompt_lists_the_tools(name):
    task, _, _ = play(template_tokenizer(name), ["8</s>"], tools=[double, negate])
    assert "Doubles." in task.rendered and "Negates." in task.rendered


def test_a_template_that_lists_no_tools_is_named(caplog):
    ChatFormat(template_tokenizer("deepseekv3")).require_tools()
    assert "Describe them in the system prompt" in caplog.text


def test_an_edited_template_keeps_its_parser():
    tokenizer = template_tokenizer("qwen2_5", lambda template: template.replace("You are Qwen", "You are mine"))
    call = '<tool_call>{"name": "double", "arguments": {"n": 4}}</tool_call><|im_end|>'
    assert play(tokenizer, [call, "8</s>"], tools=[double])[1].messages[1]["content"] == "doubled 8"


def test_a_system_message_applies_to_every_turn():
    tokenizer, prompt = template_tokenizer("smollm3"), [{"role": "system", "content": "/no_think"}, *QUESTION]
    _, episode, _ = play(tokenizer, ["1<|im_end|>", "2<|im_end|>"], prompt=prompt, environment=AsksOnce)
    assert tokenizer.decode(episode.completion_ids).endswith("<think>\n\n</think>\n2<|im_end|>")


def test_a_users_response_template_gives_calls_and_reasoning():
    tokenizer = template_tokenizer("smollm2")
    calls = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}
    fields = {"reasoning_content": {"open": "<plan>", "close": "</plan>"}, "tool_calls": calls}
    tokenizer.response_template = {"start_anchor": "<|im_start|>assistant\n", "fields": fields}
    replies = ['<plan>Hm.</plan><call>{"name": "double", "arguments": {"n": 4}}</call><|im_end|>', "8<|im_end|>"]
    messages = play(tokenizer, replies, tools=[double])[1].messages
    assert [turn["content"] for turn in messages] == ["<think>Hm.</think>", "doubled 8", "8"]
    calls["content"] = "jsn"
    with pytest.raises(UsageError, match=r"response_template cannot be used.*jsn"):
        ChatFormat(tokenizer).require_tools()


@pytest.mark.parametrize("name", CHANNELS)
def test_a_given_reply_gets_the_templates_own_marks(name):
    tokenizer = template_tokenizer(name)
    chat = ChatFormat(tokenizer)
    (task,) = TaskReader("rows", chat, None, 1).read_prompts([QUESTION])
    ids = chat.encode_reply(task, "<think>Hm.</think>42", chat.stop_ids(stub_model(tokenizer)))
    assert tokenizer.decode(ids) == with_reasoning(name, "Hm.", "42")


def test_a_reward_model_reads_reasoning_in_its_own_templates_form():
    tokenizer = template_tokenizer("mistral_medium_3_5")
    reward = RewardModel(make_classifier(vocab_size=len(tokenizer)), tokenizer, precision="fp32", append_eos=False)
    prompt = [{"role": "system", "content": "Judge."}, *QUESTION]
    own_text = tokenizer.apply_chat_template(prompt, tokenize=False) + "[THINK]Hm.[/THINK]42</s>"
    score = reward([prompt], [[{"role": "assistant", "content": "Hm.</think>42"}]], ["assistant<think>"])
    assert score == reward([own_text], [""])


def test_a_token_that_opens_the_users_turn_is_kept():
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}{# <|user|> #}"
    tokenizer = template_tokenizer("smollm2", lambda _: template + "{{ '>' if add_generation_prompt else eos_token }}")
    _, episode, _ = play(tokenizer, ["1</s>", "2</s>"], environment=AsksOnce)
    assert tokenizer.decode(episode.completion_ids) == "1</s><|user|>Are you sure?>2</s>"


@pytest.mark.long
def test_a_plain_chat_model_is_never_parsed_and_imports_no_trl(monkeypatch):
    monkeypatch.setattr("llmrl.chat.reasoning.Marks.passages", None)
    assert play(make_tokenizer(), ["1<|end|>", "2<|end|>"], environment=AsksOnce)[1].text == "2"
    code = "import sys; from llmrl.chat import ChatFormat; print('trl' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "False\n"


def test_a_call_that_is_cut_off_is_not_made_without_its_last_arguments():
    chat = ChatFormat(tokenizer := template_tokenizer("glm4moe"))
    schemas = World([double], None, timeout=1, max_output=1).schemas
    (task,) = TaskReader("rows", chat, None, 10_000, tools_for=schemas).read_prompts([QUESTION])
    call = "<tool_call>double\n<arg_key>n</arg_key>\n<arg_value>2</arg_value>\n<arg_key>note</arg_key>\n<arg_value>dry"
    cut, whole = (
        chat.read_reply(task, tokenizer(text)["input_ids"], task.prompt_ids, stopped=False)
        for text in (call, f"{call}</arg_value>\n</tool_call>")
    )
    assert cut == {"role": "assistant", "content": call}
    assert whole["tool_calls"][0]["function"]["arguments"] == {"n": 2, "note": "dry"}
