"""Episodes with trl's chat templates, in which the model says given lines."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from llmrl.chat import ChatFormat
from llmrl.data.tasks import TaskReader
from llmrl.envs.world import World
from llmrl.rollout.sampler import RolloutSettings, Sampler
from tests.envs.test_episodes import Script

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_CONTROL = re.compile(
    r"<\|[\w/\"]+\|?>|<\w+\|>|<\uff5c[\w▁]+\uff5c>|\[/?(?:INST|THINK|ARGS|TOOL_[A-Z]+)\]|<\w+_of_\w+>|</assistant>"
)
# Tokens that a model has, and that its template does not spell out.
_UNLISTED = {
    "gptoss": ["<|constrain|>"],
    "llama3": ["<|eot_id|>"],
    "phi4_mini": ["<|tool_call|>", "<|/tool_call|>"],
    "lfm2": ["<|tool_call_start|>", "<|tool_call_end|>"],
}


def by_family(table, name, default=None):
    return next((value for family, value in table.items() if name.startswith(family)), default)


def template_tokenizer(name, edit=lambda template: template):
    """A token for each byte, and for each of the template's control tokens."""
    template = edit((TEMPLATES / f"{name}.jinja").read_text())
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: index for index, char in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(sorted({"<s>", "</s>", *_CONTROL.findall(template), *by_family(_UNLISTED, name, [])}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def stub_model(tokenizer, stops=()):
    config = SimpleNamespace(eos_token_id=tokenizer.convert_tokens_to_ids(list(stops)))
    return SimpleNamespace(config=SimpleNamespace(get_text_config=lambda: config))


def double(n: int, note: str = "") -> str:
    """Doubles.

    Args:
        n: A number.
        note: Anything.
    """
    return f"doubled {2 * n}"


def negate(n: int, note: str = "") -> str:
    """Negates.

    Args:
        n: A number.
        note: Anything.
    """
    return f"negated {-n}"


class AsksOnce:
    def reset(self):
        self.heard = []

    def on_reply(self, text):
        self.heard.append(text)
        return "Are you sure?" if len(self.heard) == 1 else None


def play(tokenizer, replies, *, prompt="Solve it.", tools=(), environment=None, stops=(), **template_kwargs):
    """The task, its episode, and the environment."""
    chat, world = ChatFormat(tokenizer, template_kwargs), World(tools, environment, timeout=20, max_output=1000)
    reader = TaskReader("rows", chat, None, 10_000, as_chat=True, tools_for=world.schemas)
    (task,) = reader.read_prompts([prompt])
    sampler = Sampler(Script(tokenizer, [replies]), chat, stub_model(tokenizer, stops), None)
    settings = RolloutSettings(1, 10_000, 1.0, max_turns=9)
    with world.scenes(1) as scenes:
        ((episode,),) = sampler.sample([task], [0], settings, scenes)
    assert episode.error is None
    return task, episode, scenes[0].environment
