"""Tool calls and reasoning in `LLM.chat`, in every format."""

import contextlib
import dataclasses
import functools
import json
import random
from typing import Literal

import pytest

from specstep import LLM, GuidedDecodingParams, SamplingParams
from specstep.chat import ChatOptions
from specstep.chat.formats import Parsers
from specstep.executor.identity import identify
from support.chats import CLOCK, FAMILIES, QUESTION, TOOLS, WEATHER, chat_checkpoint, parsed
from support.checkpoints import EOS, EOS_ID

pytest.importorskip("llguidance")

OSLO = {"city": "Oslo"}
BOTH = [("weather", OSLO), ("weather_clock", {})]
STRICT = [{"type": "function", "function": WEATHER["function"] | {"strict": True}}, CLOCK]
KNOWN = [name for name in FAMILIES if name != "shipped"]
REASONING = [name for name, family in FAMILIES.items() if family.thought]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        @functools.cache
        def load(name, **options):
            path = chat_checkpoint(tmp_path_factory.mktemp(name), FAMILIES[name])
            options = {
                "draft_len": 3,
                "draft_quantization": None,
                "kv_cache_tokens": 8192,
            } | options
            return stack.enter_context(LLM(path, draft=path, **options))

        yield load


def replay(llm, said, cut=lambda: 1000, params=None, **options):
    """Returns the outputs of a job whose steps give these tokens, `cut()` at a time."""
    tokens = [*(llm.tokenizer.encode(said) if isinstance(said, str) else said), EOS_ID]
    options = ChatOptions.read(**{"tools": TOOLS} | options)
    job = llm.chat_jobs.create(QUESTION, params, options, streams=True)
    [request] = job.requests
    while not request.is_finished:
        start = request.num_output_tokens
        request.add_step(tokens[start : start + cut()], llm.max_seq_len)
        job.publish()
    return [part.outputs[0] for part in job.take_parts()]


def whole(llm, said, **options):
    [output] = replay(llm, said, **options)
    return parsed(output)


def say(llm, said, guide=None, budget=None, **options):
    """Parses what a model says that prefers these tokens wherever the grammar lets it choose."""
    asked = dataclasses.replace(ChatOptions.read(**options), reasoning_budget=budget)
    params = SamplingParams(guided_decoding=guide)
    job = llm.chat_jobs.create(QUESTION, params, asked, streams=False)
    [request] = job.requests
    for token in [*llm.tokenizer.encode(said), EOS_ID]:
        if not request.is_finished:
            allowed = request.grammar.allowed([])[0] if request.grammar else {token: True}
            request.add_step([token if allowed[token] else int(allowed.byte().argmax())], 2048)
    job.publish()
    return parsed(next(job.take_parts()).outputs[0])


def thought(name, text="Hm."):
    return FAMILIES[name].thought.replace("@", text), text if FAMILIES[name].thought else None


@pytest.mark.parametrize("name", FAMILIES)
def test_each_format_is_chosen_from_the_checkpoint_and_parsed(load, name):
    arguments = {"city": '猫 "}" \\ <think> </tool_call>;[', "more": {"arguments": [1.5, None]}}
    (opening, reasoning), lead = thought(name), "" if name == "llama3" else "Wait."
    said = opening + lead + "\n" + FAMILIES[name].spell(json.dumps(arguments), "{}") + "\n"
    calls = [("weather", arguments), ("weather_clock", {})]
    assert whole(load(name), said) == (reasoning, lead, calls, "tool_calls")
    assert whole(load(name), said, parallel_tool_calls=False)[2] == calls[:1]
    assert whole(load(name), said, tool_choice="none")[2:] == ([], "stop")


CALL = json.dumps({"name": "weather", "arguments": OSLO})
TAGS = "<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>"


@pytest.mark.parametrize(
    ("name", "said", "text"),
    [
        ("llama3", f"<|python_tag|>{CALL}", ""),
        ("llama3", json.dumps({"type": "function", "name": "weather", "parameters": OSLO}), ""),
        ("mistral", f'[TOOL_CALLS] [{CALL[:-1]}, "id": "a1b2c3d4e"}}]', ""),
        ("mistral-named", '[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{"city": "Oslo"}', ""),
        (
            "qwen3",
            f"<tool_call>{json.dumps({'arguments': json.dumps(OSLO), 'name': 'weather'})}",
            "",
        ),
        ("qwen3", f"<tool_call>\n{TAGS}\n</tool_call>", ""),
        ("qwen3", f"A <tool_call>{CALL}</tool_call>B", "A B"),
        ("qwen3", f"<tool_call>{{</tool_call><tool_call>{CALL}", "<tool_call>{</tool_call>"),
        ("smollm2", f"<tool_call>[\n{CALL},\n]\n</tool_call>", ""),
    ],
)
def test_other_spellings_of_a_call_are_read(load, name, said, text):
    assert whole(load(name), said) == (None, text, BOTH[:1], "tool_calls")


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, " 1", " 1"),
        ({"type": "string"}, "None", "None"),
        ({"type": "integer"}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"oneOf": [{"const": "true"}]}, "true", "true"),
        ({"$ref": "#/$defs/version"}, "3.10", "3.10"),
        ({"$ref": "#/properties/a"}, "[1]", [1]),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "string", "nullable": True}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
    ],
)
def test_tagged_parameters_get_their_schemas_types(load, schema, written, value):
    parameters = {"properties": {"a": schema}, "$defs": {"version": {"type": "string"}}}
    said = f"<tool_call><function=f><parameter=a>\n{written}\n</parameter></function></tool_call>"
    calls = whole(load("qwen3"), said, tools=[{"name": "f", "parameters": parameters}])[2]
    assert calls == [("f", {"a": value})]


def test_a_parameter_that_is_left_open_does_not_swallow_the_next(load):
    said = "<tool_call>" + TAGS.replace("Oslo", "Oslo\n<parameter=days>\n1")
    assert whole(load("qwen3"), said) == (None, said, [], "stop")


@pytest.mark.parametrize("nothing", ["null", '""'])
def test_empty_arguments_are_an_empty_object(load, nothing):
    assert whole(load("qwen3"), FAMILIES["qwen3"].spell(json.dumps(OSLO), nothing))[2] == BOTH


def test_tags_that_a_template_only_mentions_are_not_its_format():
    template = "{{ tools }} Use <tool_call> tags: <tool_calls>[{{ call }}]</tool_calls>"
    assert Parsers().call_format(template, ()) is None


@pytest.mark.parametrize("name", ["qwen3", "hermes-text", "llama3", "smollm2", "shipped"])
@pytest.mark.parametrize(
    "broken",
    ["{city}", '{"a": NaN}', "[1]", '{"a": "\\ud800"}', '{"a": ' + "[" * 150 + "]" * 150 + "}"],
)
def test_a_call_that_does_not_parse_is_text(load, name, broken):
    said = FAMILIES[name].spell(broken, broken)
    assert whole(load(name), said) == (None, said, [], "stop")


@pytest.mark.parametrize("name", ["qwen3", "llama3", "smollm2", "shipped"])
def test_so_is_one_that_is_cut_short_or_names_no_tool(load, name):
    llm, said = load(name), FAMILIES[name].spell(json.dumps(OSLO), "{}")
    assert whole(llm, said, tools=[{"name": "other"}]) == (None, said, [], "stop")
    start = said[: said.index("slo")]
    params = SamplingParams(max_tokens=len(llm.tokenizer.encode(start)))
    assert whole(llm, said, params=params) == (None, start, [], "length")


@pytest.mark.parametrize("name", ["qwen3", "mistral"])
def test_a_marker_that_is_only_spelt_makes_no_call(load, name):
    said = thought(name)[0] + FAMILIES[name].spell("{}", "{}")
    assert whole(load(name), list(said.encode())) == (None, said, [], "stop")


def joined(outputs):
    return (
        "".join(output.reasoning_content or "" for output in outputs),
        "".join(output.text for output in outputs),
        [call for output in outputs for call in output.tool_calls],
        sum(output.num_reasoning_tokens for output in outputs),
        [output.finish_reason for output in outputs if output.finish_reason],
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_stream_parses_as_the_whole_answer_wherever_its_steps_end(load, name):
    llm, family, draw, num_calls = load(name), FAMILIES[name], random.Random(name), 0
    calls = family.spell('{"city": "猫🙂 \\"}"}', "{}")
    scraps = [calls, *family.special, *family.added, "<think>", "</think>", "<tool_call>", "<to"]
    scraps += [*'{}[]",; \n', "é", "<|start|>", "<function=weather>", "</function>"]
    for _ in range(20):
        pieces = [thought(name)[0], *draw.choices(scraps, k=draw.randrange(3)), calls]
        tokens = llm.tokenizer.encode("".join(pieces + draw.choices(scraps, k=draw.randrange(4))))
        for _ in range(draw.randrange(3)):
            place = draw.randrange(len(tokens))
            tokens[place : place + draw.randrange(2)] = [draw.choice([0x80, 0xE7, 32, 34, 125])]
        params = SamplingParams(
            stop=draw.choice([None, ["}x", "\n\nx", "]x"], "clock", "</tool_call>"]),
            max_tokens=draw.choice([None, None, draw.randint(1, len(tokens))]),
            skip_special_tokens=draw.random() < 0.7,
        )
        expected = joined(replay(llm, tokens, params=params))
        cut = functools.partial(draw.randint, 1, draw.choice([1, 3, 9]))
        assert joined(replay(llm, tokens, cut, params)) == expected
        "".join(expected[:2]).encode()  # No sign of a marker is left in it.
        num_calls += len(expected[2])
    assert num_calls > 5


def test_text_and_each_call_are_streamed_as_soon_as_they_are_settled(load):
    said = "ab " + FAMILIES["qwen3"].spell("{}", "{}")
    outputs = replay(load("qwen3"), said, lambda: 1)
    assert [output.text for output in outputs[:3]] == ["a", "b", ""]
    ends = [output.token_ids for output in outputs if output.tool_calls]
    assert ends == [[ord("}")]] * 2


@pytest.mark.parametrize("name", FAMILIES)
def test_a_required_call_fits_its_schema_with_speculation_on(load, name):
    llm, family = load(name), FAMILIES[name]
    ends = llm.tokenizer.convert_tokens_to_ids([*family.special, *family.added])
    bias = dict.fromkeys([*ends, EOS_ID, *b"]"], 20) | dict.fromkeys(b" \t\r\n", -20)
    bias[ord("h")] = -20  # It would never spell the end of its reasoning.
    is_named = len(name) % 2
    choice = {"type": "function", "function": {"name": "weather"}} if is_named else "required"
    options = {"temperature": 1, "seed": 1, "logit_bias": bias, "max_tokens": 100}
    both = [SamplingParams(**options, draft_len=length) for length in (3, 0)]
    fast, plain = llm.chat([QUESTION] * 2, both, tools=TOOLS, tool_choice=choice)
    assert fast.speculation.accepted > fast.speculation.steps
    assert fast.outputs[0].tool_calls == plain.outputs[0].tool_calls
    _, text, calls, reason = parsed(fast.outputs[0])
    assert calls and (reason == "length" or (text, reason) == ("", "tool_calls"))
    assert not is_named or [function for function, _ in calls] == ["weather"]
    for function, arguments in calls:
        assert arguments["city"] in ("Oslo", "Lima") if function == "weather" else not arguments


def _optional(a: Literal["x"] | None, b: str | None, c: int | list[int] | None):
    """Takes nothing much.

    Args:
        a: One.
        b: Two.
        c: Three.
    """


_IDLE = {
    "a": {"type": "string", "format": "path"},
    "b": {"type": "object", "propertyNames": {"type": "string"}},
}


@pytest.mark.parametrize(
    ("tool", "name", "arguments"),
    [
        (_optional, "_optional", dict.fromkeys("abc")),
        ({"name": "f", "parameters": {"properties": _IDLE}}, "f", {"a": "/", "b": {"c": 1}}),
    ],
)
def test_a_held_call_may_be_all_that_generated_schemas_mean(load, tool, name, arguments):
    said = f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"
    assert say(load("qwen3"), said, tools=[tool], tool_choice="required")[2] == [(name, arguments)]


@pytest.mark.parametrize("name", KNOWN)
def test_a_strict_tool_leaves_text_free_and_holds_its_calls(load, name):
    llm, family, (opening, reasoning) = load(name), FAMILIES[name], thought(name)
    assert say(llm, opening + "No {need}.\n", tools=STRICT) == (
        reasoning,
        "No {need}.\n",
        [],
        "stop",
    )
    lead = "" if name == "llama3" else "So"
    said = opening + lead + family.spell(json.dumps(OSLO), '{"any": 1}')
    calls = [BOTH[0], ("weather_clock", {"any": 1})]
    assert say(llm, said, tools=STRICT) == (reasoning, lead, calls, "tool_calls")
    one = say(llm, said.replace("Oslo", "Oops"), tools=STRICT, parallel_tool_calls=False)
    assert one[2:] == (BOTH[:1], "tool_calls")


@pytest.mark.parametrize("name", KNOWN)
def test_beside_tools_a_form_holds_the_text(load, name):
    llm, (opening, reasoning) = load(name), thought(name)
    guide = GuidedDecodingParams(json={"type": "object", "required": ["nation"]})
    text = '{"nation": 1}'
    assert say(llm, opening + text, guide, tools=TOOLS) == (reasoning, text, [], "stop")
    said = opening + FAMILIES[name].spell(json.dumps(OSLO), "{}")
    assert say(llm, said, guide, tools=TOOLS) == (reasoning, "", BOTH, "tool_calls")


@pytest.mark.parametrize("name", REASONING)
def test_a_form_starts_after_the_reasoning_in_any_slot_of_a_step(load, name):
    for length in range(1, 5) if name == "qwen3" else [2]:
        check_form_after_reasoning(load, name, length)


def check_form_after_reasoning(load, name, length):
    llm, (opening, reasoning) = load(name), thought(name, "x" * length)
    tokens, start = llm.tokenizer.encode(opening), len(llm.encode_chat(QUESTION))

    def prefer(so_far, logits):
        logits[[*tokens, *b"a" * 20][len(so_far) - start]] += 1000

    prefer.stateless = True
    params = SamplingParams(
        logits_processor=prefer, guided_decoding=GuidedDecodingParams(regex="(ab){3}")
    )
    [result] = llm.chat(QUESTION, params)
    assert parsed(result.outputs[0]) == (reasoning, "ababab", [], "stop")
    assert result.outputs[0].num_reasoning_tokens >= length and result.speculation.accepted


@pytest.mark.parametrize("name", ["qwen3", "opened", "mistral-named", "shipped"])
def test_a_budget_ends_the_reasoning_and_leaves_the_rest_as_it_was(load, name):
    llm, calls = load(name), FAMILIES[name].spell(json.dumps(OSLO), "{}")
    opening, closing = FAMILIES[name].thought.replace("\n", "").split("@")
    choices = ("auto",) if name == "shipped" else ("auto", "required")
    for choice in choices:
        ask = functools.partial(say, llm, tools=TOOLS, tool_choice=choice)
        assert ask(f"{opening}abcd{calls}", budget=3) == ("abc", "", BOTH, "tool_calls")
        assert ask(f"{opening}a{closing}{calls}", budget=3) == ("a", "", BOTH, "tool_calls")
        assert ask(f"{opening}a{calls}", budget=0) == (None, "", BOTH, "tool_calls")
        assert not opening or ask(calls, budget=3) == (None, "", BOTH, "tool_calls")
        assert ask(f"{opening}a{EOS}{closing}{calls}", budget=3)[2] == BOTH


def test_a_budget_is_refused_where_the_markers_are_not_tokens(load):
    with pytest.raises(ValueError, match="budget for reasoning cannot be enforced"):
        say(load("hermes-text"), "", budget=3)


def test_the_templates_switch_and_the_flag_turn_reasoning_off(load):
    said, guide = "<think>a</think>b", GuidedDecodingParams(regex="b")
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert say(load("qwen3"), said, **off) == (None, said, [], "stop")
    assert say(load("qwen3"), said, guide, **off) == (None, "b", [], "stop")
    assert say(load("qwen3", reasoning_parser="none"), said) == (None, said, [], "stop")
    assert say(load("qwen3"), "<think>a") == ("a", "", [], "stop")


def test_the_flag_overrides_the_checkpoints_format(load):
    said = FAMILIES["mistral"].spell(json.dumps(OSLO), "{}")
    assert whole(load("shipped", tool_call_parser="mistral"), said)[2] == BOTH
    with pytest.raises(ValueError, match="tool_call_parser"):
        load("shipped").chat(QUESTION, tools=STRICT)
    with pytest.raises(ValueError, match="tool_call_parser must be one of"):
        LLM("unread", tool_call_parser="other")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_next_turn_shows_calls_and_results_as_text(load, name):
    llm = load(name)
    [output] = replay(
        llm, thought(name)[0] + FAMILIES[name].spell(json.dumps({"city": "Os"}), "{}")
    )
    first, second = output.tool_calls
    results = [
        {"role": "tool", "tool_call_id": first.id, "content": "wet"},
        {"role": "tool", "tool_call_id": second.id, "content": "noon"},
    ]

    def encode(extra, order=1):
        tools = [WEATHER, {"name": "weather_clock", "description": extra}]
        answer = {"role": "assistant", "content": None, "tool_calls": output.tool_calls}
        last = results[1] | {"content": "noon" + extra}
        return llm.encode_chat([*QUESTION, answer, *[results[0], last][::order]], tools=tools)

    text = llm.tokenizer.decode(encode(""))
    assert first.id != second.id and "Reports the weather." in text
    assert (
        text.index("Rain?") < text.index('{"city": "Os"}') < text.index("wet") < text.index("noon")
    )
    assert name != "smollm2" or "weather_clock returned:\nnoon" in text
    assert encode(EOS).count(EOS_ID) == encode("").count(EOS_ID)
    assert encode("", order=-1) == encode("")


def test_a_template_without_a_system_role_is_shown_the_tools_too(load, monkeypatch):
    tokenizer = load("smollm2").tokenizer
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    monkeypatch.setattr(tokenizer, "chat_template", refusal + tokenizer.chat_template)
    text = tokenizer.decode(load("smollm2").encode_chat(QUESTION, tools=TOOLS))
    assert text.startswith("<|start|>user") and text.index("weather_clock") < text.index("Rain?")


@pytest.mark.parametrize("late", ["", "{{ raise_exception('no') }}"])
def test_a_late_system_message_is_shown_where_a_template_drops_or_refuses_it(
    load, monkeypatch, late
):
    roles = ("system", "system", "user", "system", "assistant", "system", "user")
    messages = [{"role": role, "content": str(place)} for place, role in enumerate(roles)]
    llm = load("qwen3")
    assert llm.tokenizer.decode(llm.encode_chat(messages)).count("system") == 4
    template = "{% for m in messages %}{% if m.role == 'system' and not loop.first %}" + late
    template += "{% else %}{{ m.role }}:{{ m.content }};{% endif %}{% endfor %}"
    monkeypatch.setattr(llm.tokenizer, "chat_template", template)
    text = llm.tokenizer.decode(llm.encode_chat(messages))
    assert text == "system:0\n\n1;user:2\n\n3;assistant:4;user:5\n\n6;"


def test_a_last_message_is_continued(load):
    llm, begun = load("qwen3"), [*QUESTION, {"role": "assistant", "content": "It is "}]
    [result] = llm.chat(begun, SamplingParams(max_tokens=1), continue_final_message=True)
    assert llm.tokenizer.decode(result.prompt_token_ids).endswith("assistant\nIt is ")


def test_ranks_that_ask_for_different_calls_differ(load):
    chat = load("qwen3").chat_jobs
    choices = ("required", {"type": "function", "function": {"name": "weather"}}, "required")
    jobs = [chat.create(QUESTION, None, ChatOptions.read(TOOLS, c), streams=False) for c in choices]
    first, other, again = identify(job.submission for job in jobs)
    assert first == again != other


def _bad_schema(schema):
    return {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": WEATHER}, "tools must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be a function"),
        ({"tools": [{"name": 'a"b'}]}, r"the name of tools\[0\]"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "no field 'input_schema'"),
        ({"tools": [CLOCK, CLOCK]}, "two functions"),
        ({"tools": [lambda x: x]}, "type hints"),
        ({"tools": [{"name": "f", "description": "x" * 10**5}]}, "context limit"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "f"}}}, "'f'"),
        (_bad_schema({"type": "array"}), "schema of an object"),
        (_bad_schema({"properties": {"a": {"type": "array", "uniqueItems": True}}}), "uniqueItems"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "may not set 'chat_template'"),
        ({"chat_template_kwargs": {"messages": []}}, "may not set 'messages'"),
    ],
)
def test_bad_options_are_refused_by_name(load, options, cause):
    with pytest.raises(ValueError, match=cause):
        load("qwen3").chat(QUESTION, **options)
