"""Every chat template that trl ships, against its own rendering."""

import json
import re

import pytest

from llmrl import UsageError
from llmrl.chat import ChatFormat
from llmrl.data.tasks import TaskReader
from llmrl.rewards import exact_match_reward, think_format_reward
from tests.chat.scripts import TEMPLATES, AsksOnce, by_family, double, negate, play, stub_model, template_tokenizer

NAMES = sorted(file.stem for file in TEMPLATES.glob("*.jinja"))
TOOLS = [double, negate]
THOUGHT = r"Maybe \boxed{7}?"
WITHOUT_TOOLS = re.compile(
    r"(cohere2?|gemma3?|idefics.|lfm2_v3|llama3|llama3_1_v2|llava_next|mistral(_v.)?|olmo3_think.*|phi3.*|phi4"
    r"|qwen2|qwen2_base|qwen2_5_vl|smollm2|smolvlm.*|tinyllama)(_training)?"
)
ONE_CALL_A_TURN = ("gptoss", "llama3")
# As the models write them. Not all of these templates can show reasoning or calls.
REASONING = {
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    "gemma4": "<|channel>thought\n{}<channel|>",
    "diffusion_gemma": "<|channel>thought\n{}<channel|>",
    "mistral_large": "[THINK]{}[/THINK]",
    "mistral_medium": "[THINK]{}[/THINK]",
    "muse": " to=self<|message|>{}<|eom|><|start|>assistant",
    "inkling": "<|content_thinking|>{}<|end_message|><|message_model|>",
}
DEEPSEEK_CALL = "<|tool call begin|>function<|tool sep|>{name}\n```json\n{arguments}\n```<|tool call end|>"
INLINE_CALLS = {
    "deepseek": lambda calls: re.sub(
        r"<\|(.*?)\|>",
        lambda token: "<\uff5c" + token[1].replace(" ", "▁") + "\uff5c>",
        "<|tool calls begin|>" + "\n".join(DEEPSEEK_CALL.format(**call) for call in calls) + "<|tool calls end|>",
    ),
    "smollm3": lambda calls: "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls),
    "phi4_mini": lambda calls: f"<|tool_call|>{json.dumps(calls)}<|/tool_call|>",
    "lfm2": lambda calls: "<|tool_call_start|>[{}]<|tool_call_end|>".format(
        ", ".join("{name}(n={arguments[n]}, note='{arguments[note]}')".format(**call) for call in calls)
    ),
}


class Conversation:
    """Builds the model's lines, and what should follow each, from the template alone."""

    def __init__(self, name, tools):
        self.name, self.tools, self.tokenizer = name, tools, template_tokenizer(name)
        self.stops = ["<|user|>", "<|observation|>"] if name.startswith("glm") else []
        self.messages = [{"role": "user", "content": "Solve it."}]
        self.replies, self.sequels = [], []
        self.anchor = "Solve it."

    def render(self, messages, prompt=False):
        if re.match("idefics|llava|smolvlm", self.name):
            messages = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self.tokenizer.apply_chat_template(
            messages, tools=self.tools or None, tokenize=False, add_generation_prompt=prompt
        )

    def say(self, message, last_words, answers):
        prompt = self.render(self.messages, prompt=True).rpartition(self.anchor)[2]
        whole = self.render([*self.messages, message]).rpartition(self.anchor)[2]
        opened = prompt.rstrip().endswith("<think>")
        prompt, whole = (
            re.sub(r"\s*(</?think>\s*)+|<\|channel>thought\n(<channel\|>)?", "", t) for t in (prompt, whole)
        )
        shared = next((n for n, (one, other) in enumerate(zip(prompt, whole)) if one != other), len(prompt))
        body = whole[shared:]
        if self.name.startswith("diffusion_gemma"):  # After a result, its prompt lacks what its history has.
            body = body.removeprefix("<|turn>model\n")
        body += self.stops["tool_calls" in message] if self.stops else ""
        stop_ids = ChatFormat(self.tokenizer).stop_ids(stub_model(self.tokenizer, self.stops))
        ids = self.tokenizer(body)["input_ids"]
        body = self.tokenizer.decode(ids[: 1 + next(n for n, token in enumerate(ids) if token in stop_ids)])
        reasoning = by_family(REASONING, self.name, "{}</think>" if opened else "<think>{}</think>")
        self.replies.append(reasoning.format(THOUGHT) + body)
        self.messages += [message, *answers]
        if answers:
            self.sequels.append((last_words, self.render(self.messages, prompt=True).rpartition(last_words)[2]))
            self.anchor = answers[-1]["content"]

    def call(self, *tools):
        made, results = [], []
        for tool in tools:
            key, arguments = f"call{TOOLS.index(tool) + 1:05}", {"n": 4, "note": f"to {tool.__name__} it"}
            given = json.dumps(arguments) if re.match("deepseek(v3|_r1)", self.name) else arguments
            made.append({"type": "function", "id": key, "function": {"name": tool.__name__, "arguments": given}})
            results.append({"role": "tool", "name": tool.__name__, "tool_call_id": key, "content": tool(4)})
        message = {"role": "assistant", "content": "", "tool_calls": made}
        if arguments["note"] not in self.render([*self.messages, message]):
            inline = by_family(INLINE_CALLS, self.name)([call["function"] for call in made])
            message = {"role": "assistant", "content": inline}
        self.say(message, arguments["note"], results)


@pytest.mark.parametrize("name", NAMES)
def test_an_episode_has_the_templates_own_tokens_and_only_its_answer_is_graded(name):
    tools = [] if WITHOUT_TOOLS.fullmatch(name) else TOOLS
    talk = Conversation(name, tools)
    if not tools:
        with pytest.raises(UsageError, match=r"tools?\b.*on_reply|Tool calls.*on_reply"):
            ChatFormat(talk.tokenizer).require_tools()
    for turn in ([[double], [negate]] if name.startswith(ONE_CALL_A_TURN) else [tools]) if tools else ():
        talk.call(*turn)
    talk.say({"role": "assistant", "content": "It is 41"}, "It is 41", [{"role": "user", "content": "Are you sure?"}])
    talk.say({"role": "assistant", "content": "42"}, "42", [])

    task, episode, environment = play(talk.tokenizer, talk.replies, tools=tools, environment=AsksOnce, stops=talk.stops)
    assert "Solve it." in task.rendered
    expected = ""
    for reply, (last_words, sequel) in zip(talk.replies, talk.sequels):
        # These end the last turn with one token, and earlier ones with another.
        for last, earlier in [("<|return|>", "<|end|>"), ("</s>", "<|im_end|>")]:
            sequel = sequel.replace(earlier, last, 1) if reply.endswith(last) else sequel
        expected += reply.rpartition(last_words)[0] + last_words + sequel
    assert talk.tokenizer.decode(episode.completion_ids) == expected + talk.replies[-1]

    assert [turn["content"] for turn in episode.messages if turn["role"] == "tool"] == [tool(4) for tool in tools]
    said = [turn["content"] for turn in episode.messages if turn["role"] == "assistant"]
    thought = ("" if task.rendered.rstrip().endswith("<think>") else "<think>") + THOUGHT + "</think>"
    assert [text.removeprefix(thought).strip() for text in said] == [""] * (len(said) - 2) + ["It is 41", "42"]
    assert environment.heard == said[-2:]
    graded = {"texts": [episode.text], "rendered_prompts": [task.rendered]}
    assert exact_match_reward(**graded, answer=["42"]) == think_format_reward(**graded) == [1]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe", "deepseekv3"])
def test_a_prompt_may_hold_calls_as_openai_logs_them(name):
    def rendered(content, arguments):
        call = {"id": "call00000", "type": "function", "function": {"name": "double", "arguments": arguments}}
        prompt = [
            {"role": "user", "content": "Double 2."},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "call00000", "content": "4"},
        ]
        return TaskReader("rows", ChatFormat(template_tokenizer(name)), None, 1).read_prompts([prompt])[0].rendered

    assert rendered(None, '{"n": 2}') == rendered("", {"n": 2})
