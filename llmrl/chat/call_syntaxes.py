"""Ways to write a tool call, each as the `tool_calls` field of one of transformers' response templates."""

from typing import Any

lazy from trl import chat_template_utils as trl_templates

type Syntax = dict[str, Any]

_NAMED = {"repeats": True, "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}
_JSON = {"repeats": True, "content": "json"}

# The model names the tool after the channel, and its template before. trl reads only the template's order.
HARMONY: Syntax = _NAMED | {
    "open_pattern": r"(?:<\|channel\|>\w+ )?to=functions\.(?P<name>[^\s<]+).{0,60}?<\|message\|>",
    "close": "<|call|>",
    "content": "json",
}
_MISTRAL: Syntax = _NAMED | {
    "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])",
    "content": "json",
}
_MISTRAL_LIST: Syntax = _JSON | {"open": "[TOOL_CALLS]"}
_DEEPSEEK_V4: Syntax = _NAMED | {
    "open_pattern": r'(?:<.DSML. ?\w*calls>\s*)?<.DSML. ?invoke name="(?P<name>[^"]+)">',
    "close_pattern": r"</.DSML. ?invoke>\s*(?:</.DSML. ?\w*calls>)?",
    "content": "xml-inline",
    "content_args": {
        "tag_pattern": r'<.DSML. ?parameter name="(?P<key>[^"]+)" string="(?P<string>\w+)">(?P<value>.*?)</.DSML.',
        "value_parser": {"name": "json"},
        "value_parser_by": {"group": "string", "parsers": {"true": {"name": "text", "args": {"strip": False}}}},
    },
}
_MUSE: Syntax = _NAMED | {
    "open_pattern": r'(?:<atem:function_calls>\s*)?<atem:invoke name="(?P<name>[^"]+)">',
    "close_pattern": r"</atem:invoke>\s*(?:</atem:function_calls>)?",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r'<atem:parameter name="(?P<key>[^"]+)">(?P<value>.*?)</atem:parameter>'},
}
_INKLING: Syntax = _JSON | {
    "open_pattern": r"(?<![\w.-])[\w.-]*+<\|content_invoke_tool_json\|>",
    "close": "<|end_message|>",
}
_TAGGED_JSON: Syntax = _JSON | {"open": "<tool_call>", "close": "</tool_call>"}
_PHI: Syntax = _JSON | {"open_pattern": r"<\|tool_call\|>|functools(?=\[)", "close": "<|/tool_call|>"}
_PYTHON_LIST: Syntax = {
    "open": "<|tool_call_start|>",
    "close": "<|tool_call_end|>",
    "repeats": True,
    "content": "python-call-list",
}


def _from_trl(family: str) -> Syntax:
    return getattr(trl_templates, f"{family}_template")["fields"]["tool_calls"]


def inline_syntax(template: str) -> Syntax | None:
    """For a template that leaves a call in the message's text. Its other tokens tell what the model writes."""
    signs = {
        "<tool_call>": _TAGGED_JSON,  # SmolLM3
        "<|/tool|>": _PHI,
        "<|tool_list_start|>": _PYTHON_LIST,  # LFM2
        "tool\u2581calls\u2581begin": _from_trl("deepseekv3"),
    }
    return next((syntax for sign, syntax in signs.items() if sign in template), None)


def known_syntaxes() -> list[Syntax]:
    """To try on a template that trl does not recognise, such as an edited copy of one that it does."""
    families = ("qwen3_5", "qwen3", "gemma4", "glm4moe", "llama3", "deepseekv3", "deepseekv3_v5", "lfm2_2_5_v3")
    return [_MISTRAL, _MISTRAL_LIST, _DEEPSEEK_V4, _MUSE, _INKLING, *map(_from_trl, families)]
