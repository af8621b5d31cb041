"""Tiny models that chat as each family does, and say what a test has scripted.

The templates are our own. They keep what matters of the real ones: the markers, which of these are
tokens, and what they refuse.
"""

import json
from dataclasses import dataclass

from support.checkpoints import CHAT_TEMPLATE, EOS, EOS_ID, START, tiny_checkpoint, write_tokenizer

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Reports the weather.",
        "parameters": {
            "type": "object",
            "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
            "properties": {"city": {"$ref": "#/$defs/city"}, "days": {"enum": [1, 2]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "weather_clock"}}
TOOLS = [WEATHER, CLOCK]
QUESTION = [{"role": "user", "content": "Rain?"}]


def _template(call, prompt="", check=""):
    return (
        "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
        "{% for m in messages %}" + check + "<|start|>{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}" + call + "{% endfor %}<|end|>"
        "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n" + prompt + "{% endif %}"
    )


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_HERMES = f"<tool_call>\n{_JSON}\n</tool_call>"
_SWITCH = "{% if enable_thinking is false %}<think></think>{% endif %}"
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('a bad id') }}{% endif %}"
_ONE = "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call, ipython') }}{% endif %}"
_TAGS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
RESPONSE_TEMPLATE = {
    "start_anchor": "<|start|>assistant\n",
    "fields": {
        "thinking": {"open": "<ponder>", "close": "</ponder>"},
        "tool_calls": {
            "open_pattern": r"<call>(?P<name>\w+)",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<|end|>"},
    },
}


@dataclass(frozen=True)
class Family:
    """`calls` is `first` and `second` of one answer, with `@1` and `@2` for their arguments."""

    template: str
    calls: str
    added: tuple = ()
    special: tuple = ()
    thought: str = ""
    response_template: dict | None = None

    def spell(self, first, second):
        return self.calls.replace("@1", first).replace("@2", second)


_ONE_JSON = '{"name": "weather", "arguments": @1}'
_TWO_JSON = '{"name": "weather_clock", "arguments": @2}'
_TWO_TAGGED = f"<tool_call>\n{_ONE_JSON}\n</tool_call>\n<tool_call>\n{_TWO_JSON}\n</tool_call>"
_THOUGHT = "<think>\n@\n</think>\n\n"
FAMILIES = {
    "qwen3": Family(_template(_HERMES, _SWITCH), _TWO_TAGGED, added=_TAGS, thought=_THOUGHT),
    "hermes-text": Family(_template(_HERMES, _SWITCH), _TWO_TAGGED, thought=_THOUGHT),
    "opened": Family(
        _template(_HERMES, "<think>\n"), _TWO_TAGGED, special=_TAGS, thought="@\n</think>\n\n"
    ),
    "llama3": Family(
        _template(_JSON.replace('"arguments"', '"parameters"'), check=_ONE),
        f"{_ONE_JSON}; {_TWO_JSON}".replace("arguments", "parameters"),
        special=("<|python_tag|>",),
    ),
    "mistral": Family(
        _template(f"{_NINE}[TOOL_CALLS][{_JSON}]"),
        f"[TOOL_CALLS][{_ONE_JSON}, {_TWO_JSON}]",
        special=("[TOOL_CALLS]",),
    ),
    "mistral-named": Family(
        _template("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "{# [THINK] #}"),
        "[TOOL_CALLS]weather[ARGS]@1[TOOL_CALLS]weather_clock[ARGS]@2",
        special=("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
        thought="[THINK]@[/THINK]",
    ),
    "smollm2": Family(
        "{# SmolLM #}" + CHAT_TEMPLATE, f"<tool_call>[{_ONE_JSON}, {_TWO_JSON}]</tool_call>"
    ),
    "shipped": Family(
        _template("<call>{{ f.name }}{{ f.arguments | tojson }}</call>"),
        "<call>weather@1</call><call>weather_clock@2</call>",
        special=("<call>", "</call>", "<ponder>", "</ponder>"),
        thought="<ponder>@</ponder>",
        response_template=RESPONSE_TEMPLATE,
    ),
}


def chat_checkpoint(path, family):
    """Writes a random model with a family's template and tokens; returns its folder."""
    tokens = [*(bytes([byte]) for byte in range(256)), EOS, START, *family.special, *family.added]
    tiny_checkpoint(path, vocab_size=len(tokens))
    write_tokenizer(path, tokens, special=(EOS, START, *family.special), eos_token=EOS)
    file = path / "tokenizer_config.json"
    settings = json.loads(file.read_text()) | {"chat_template": family.template}
    if family.response_template:
        settings["response_template"] = family.response_template
    file.write_text(json.dumps(settings))
    return path


def script(token_ids):
    """A processor under which one sample says these tokens where it may, and then EOS."""
    tokens = iter(token_ids)

    def processor(_, logits):
        logits[next(tokens, EOS_ID)] += 1000

    return processor


def parsed(output):
    """All that an output's parsing gives."""
    calls = [
        (call.function.name, json.loads(call.function.arguments)) for call in output.tool_calls
    ]
    return output.reasoning_content, output.text, calls, output.finish_reason
