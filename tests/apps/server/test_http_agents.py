"""The three protocols for agents, against their clients' own types, on a model with a script."""

import dataclasses
import json
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from specstep import LLM, SamplingParams
from specstep.apps.bench.engines.process import HOST
from specstep.apps.bench.engines.server import events
from support.chats import FAMILIES, QUESTION, TOOLS, chat_checkpoint
from support.checkpoints import EOS_ID
from support.manual import run_examples
from support.servers import (
    CHAT,
    KEY,
    MESSAGES,
    RESPONSES,
    anthropic_client_of,
    client_of,
    serve_here,
)

pytestmark = pytest.mark.filterwarnings("ignore:Pydantic serializer")

CITY = '{"city": "Oslo"}'
SAID = "<think>\nHm.\n</think>\n\nWait.\n" + FAMILIES["qwen3"].spell(CITY, "{}")
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
SCHEMA = TOOLS[0]["function"]["parameters"]
CUSTOM = [
    {"name": "weather", "description": "Reports the weather.", "input_schema": SCHEMA},
    {"name": "weather_clock", "input_schema": {"type": "object", "properties": {}}},
]
DEFAULTS = {"do_sample": True, "temperature": 0.5, "top_k": 3, "max_new_tokens": 300}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    path = chat_checkpoint(tmp_path_factory.mktemp("qwen3"), FAMILIES["qwen3"])
    (path / "generation_config.json").write_text(json.dumps(DEFAULTS))
    with LLM(path, draft=path, draft_len=7, draft_quantization=None, kv_cache_tokens=8192) as llm:
        yield llm


@pytest.fixture(scope="module")
def here(llm):
    with serve_here(llm) as server, httpx.Client(trust_env=False) as client:
        client.base_url, client.headers["x-api-key"] = f"http://{HOST}:{server.port}", KEY

        def call(path, body):
            response = client.post(path, json=body)
            lines = response.content.splitlines()
            return list(events(lines)) if body.get("stream") else response.json()

        clients = {"openai": client_of(server), "anthropic": anthropic_client_of(server)}
        yield SimpleNamespace(port=server.port, call=call, get=client.get, **clients)


@pytest.fixture
def model(llm, monkeypatch):
    """Makes the model say `model.says`, and records its prompts and options."""
    model, create = SimpleNamespace(says=SAID, prompts=[], params=[]), llm.engine.jobs.create

    def scripted(prompt, params, **others):
        tokens = [*llm.tokenizer.encode(model.says), *[EOS_ID] * 9]
        model.prompts.append(llm.tokenizer.decode(prompt))
        model.params.append(params)

        def prefer(so_far, logits):
            logits[tokens[min(len(so_far) - len(prompt), len(tokens) - 1)]] += 1000

        prefer.stateless = True
        return create(prompt, dataclasses.replace(params, logits_processor=prefer), **others)

    monkeypatch.setattr(llm.engine.jobs, "create", scripted)
    return model


@pytest.fixture(scope="module")
def second_prompt(llm):
    """What every protocol must make of the answer to `QUESTION` and its results."""
    pairs = (("weather", json.loads(CITY)), ("weather_clock", {}))
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in pairs]
    answer = {"role": "assistant", "content": "Wait.", "tool_calls": calls}
    messages = [*QUESTION, answer, *[{"role": "tool", "content": "wet"}] * 2]
    return llm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def test_a_chat_has_reasoning_text_and_calls_whole_or_streamed(here, model, second_prompt):
    body = {"model": "tiny", "messages": QUESTION, "tools": TOOLS}
    answer = ChatCompletion.model_validate(here.call(CHAT, body))
    [choice], usage = answer.choices, answer.usage
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "Wait.")
    assert [call.function.arguments for call in message.tool_calls] == [CITY, "{}"]
    assert (choice.finish_reason, usage.completion_tokens_details.reasoning_tokens) == (
        "tool_calls",
        7,
    )

    state = ChatCompletionStreamState()
    for chunk in here.call(
        CHAT, body | {"stream": True, "stream_options": {"include_usage": True}}
    ):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    streamed = state.get_final_completion()
    again = streamed.choices[0].message
    assert (again.reasoning_content, again.content) == ("Hm.", "Wait.")
    assert [(c.id, c.function.name, c.function.arguments) for c in again.tool_calls] == [
        (c.id, c.function.name, c.function.arguments) for c in message.tool_calls
    ]
    assert 0 < streamed.usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens

    results = [{"role": "tool", "tool_call_id": c.id, "content": "wet"} for c in again.tool_calls]
    here.openai.chat.completions.create(
        model="tiny", messages=[*QUESTION, again, *results], max_tokens=1
    )
    assert model.prompts[-1] == second_prompt


def test_a_response_has_them_as_items(here, model, second_prompt):
    body = {"model": "tiny", "input": "Rain?", "tools": FUNCTIONS}
    answer = Response.model_validate(here.call(RESPONSES, body))
    kinds = [item.type for item in answer.output]
    assert kinds == ["reasoning", "message", "function_call", "function_call"]
    assert (answer.output[0].content[0].text, answer.output_text) == ("Hm.", "Wait.")
    assert (answer.status, answer.output[2].arguments) == ("completed", CITY)

    stream = here.call(RESPONSES, body | {"stream": True})
    stream = TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    assert "".join(getattr(event, "delta", "") for event in stream) == "Hm.Wait." + CITY + "{}"
    done = [event.item for event in stream if event.type == "response.output_item.done"]
    assert done == stream[-1].response.output
    assert [item.model_dump(exclude={"id"}) for item in done] == [
        item.model_dump(exclude={"id"}) for item in answer.output
    ]

    ids = [item.call_id for item in done[2:]]
    results = [{"type": "function_call_output", "call_id": i, "output": "wet"} for i in ids]
    items = [*QUESTION, *done, *results]
    cut = here.openai.responses.create(model="tiny", input=items, max_output_tokens=3)
    assert model.prompts[-1] == second_prompt
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_a_message_has_them_as_blocks(here, model, second_prompt):
    body = {"model": "tiny", "messages": QUESTION, "max_tokens": 300}
    answer = anthropic.types.Message.model_validate(here.call(MESSAGES, body | {"tools": CUSTOM}))
    thinking, text, first, second = answer.content
    assert (thinking.thinking, text.text, answer.stop_reason) == ("Hm.", "Wait.", "tool_use")
    assert (first.name, first.input, second.input) == ("weather", json.loads(CITY), {})

    check = TypeAdapter(anthropic.types.RawMessageStreamEvent).validate_python
    with here.anthropic.messages.stream(**body, tools=CUSTOM) as stream:
        checked = [check(e.to_dict()) for e in stream if e.type.startswith(("message", "content"))]
        streamed = stream.get_final_message()
    assert [event.type for event in checked].count("content_block_stop") == 4
    assert [b.to_dict(exclude_none=True) for b in streamed.content] == [
        b.to_dict() for b in answer.content
    ]
    count = here.anthropic.messages.count_tokens(model="tiny", messages=QUESTION, tools=CUSTOM)
    cached = streamed.usage.cache_read_input_tokens
    assert 0 < cached == count.input_tokens - streamed.usage.input_tokens

    results = [
        {"type": "tool_result", "tool_use_id": b.id, "content": "wet"} for b in (first, second)
    ]
    turns = [
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    cut = here.anthropic.messages.create(**body | {"messages": QUESTION + turns, "max_tokens": 1})
    assert (model.prompts[-1], cut.stop_reason) == (second_prompt, "max_tokens")


def test_anthropics_prefill_stops_and_switch_for_thinking(here, model):
    model.says, body = "wet. Yes", {"model": "tiny", "max_tokens": 20, "stop_sequences": [". "]}
    begun = [*QUESTION, {"role": "assistant", "content": "It is "}]
    answer = here.anthropic.messages.create(**body, system="Be brief.", messages=begun)
    assert (answer.content[0].text, answer.stop_reason) == ("wet", "stop_sequence")
    assert model.prompts[0].startswith("<|start|>system\nBe") and model.prompts[0].endswith("is ")
    here.anthropic.messages.create(**body, messages=QUESTION, thinking={"type": "disabled"})
    here.call(RESPONSES, {"input": "Rain?", "reasoning": {"effort": "none"}})
    here.call(CHAT, {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": False}})
    assert len(set(model.prompts[1:])) == 1 and model.prompts[1].endswith("<think></think>")


def test_claude_codes_bodies_are_served_and_share_their_prefix(here, model):
    def ask(label, **others):
        system = [f"x-anthropic-billing-header: cc_version=2; cch={label};", "Be brief. " * 9]
        body = {
            "system": [{"type": "text", "text": text, "cache_control": {}} for text in system],
            "messages": [*QUESTION, {"role": "system", "content": "Mind the date."}],
            "max_tokens": 32000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "medium"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": "u"},
            "cache_salt": "mine",
        }
        return here.call(f"{MESSAGES}?beta=true", body | others)["usage"]["cache_read_input_tokens"]

    model.says = "a"
    assert ask(1) == 0 < ask(2) and ask(3, cache_salt="other") == 0
    assert len(set(model.prompts)) == 1 and model.prompts[0].startswith("<|start|>system\nBe")
    ask(4, thinking={"type": "enabled", "budget_tokens": 31999})
    assert model.params[-1].guided_decoding is None


def test_codexs_body_is_served(here, model):
    model.says, text = "a", [{"type": "input_text", "text": "Rain?"}]
    body = {
        "instructions": "Be brief.",
        "input": [{"type": "message", "role": r, "content": text} for r in ("developer", "user")],
        "tools": [FUNCTIONS[0] | {"strict": False}],
        "reasoning": None,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"x-codex-installation-id": "1"},
    }
    assert Response.model_validate(here.call(RESPONSES, body)).output_text == "a"


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_built_in_tool_is_refused_by_its_type(here, path):
    body = {"input": "a"} if path == RESPONSES else {"messages": QUESTION, "max_tokens": 1}
    refusal = here.call(path, body | {"tools": [{"max_uses": 1, "type": "web_search"}]})
    assert "tools of type 'web_search'" in refusal["error"]["message"]


def test_a_budget_limits_the_thinking(here, model):
    model.says, thinking = "<think>abcde", {"type": "enabled", "budget_tokens": 3}
    first, second = here.anthropic.messages.create(
        model="tiny", messages=QUESTION, max_tokens=20, thinking=thinking
    ).content
    assert (first.thinking, second.text) == ("abc", "e")


def test_thinking_that_is_omitted_comes_back_in_its_signature(here, model, llm, monkeypatch):
    model.says, thinking = "<think>Hm.</think>a", {"type": "adaptive", "display": "omitted"}
    body = {"model": "tiny", "messages": QUESTION, "max_tokens": 20, "thinking": thinking}
    with here.anthropic.messages.stream(**body) as stream:
        streamed = stream.get_final_message().content
    block = here.anthropic.messages.create(**body).content[0]
    assert block.thinking == "" and block.to_dict() == streamed[0].to_dict(exclude_none=True)
    template = "{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    monkeypatch.setattr(llm.tokenizer, "chat_template", template)
    # A model that does not reason meets any effort under "adaptive".
    body |= {"messages": [*QUESTION, {"role": "assistant", "content": streamed}, *QUESTION]}
    here.anthropic.messages.create(**body, output_config={"effort": "low"})
    here.call(CHAT, {"messages": [*QUESTION, {"role": "assistant", "reasoning": "Hm."}]})
    assert model.prompts[-2:] == ["Rain?Hm.aRain?", "Rain?Hm."]
    refusal = here.call(CHAT, {"messages": QUESTION, "thinking_token_budget": 3})
    assert refusal["error"]["param"] == "thinking_token_budget"


def test_a_form_holds_the_text_after_the_reasoning_in_each_protocol(here, model):
    model.says = '<think>Hm.</think>{"city": "Oops"}'
    form = {"type": "json_schema", "schema": SCHEMA}
    response = here.openai.responses.create(model="tiny", input="a", text={"format": form})
    message = here.anthropic.messages.create(
        model="tiny", messages=QUESTION, max_tokens=99, output_config={"format": form}
    )
    assert response.output[0].content[0].text == message.content[0].thinking == "Hm."
    assert response.output_text == message.content[1].text == CITY


def test_errors_come_in_each_protocols_form(here):
    body = {"model": "tiny", "messages": QUESTION, "max_tokens": 9}
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        anthropic_client_of(here, "wrong").messages.create(**body)
    bodies = [
        refusal.value.body,
        *(here.call(MESSAGES, body | f) for f in ({"model": "a"}, {"a": 1})),
    ]
    assert [anthropic.types.ErrorResponse.model_validate(b).error.type for b in bodies] == [
        "authentication_error",
        "not_found_error",
        "invalid_request_error",
    ]
    stuck = {"guided_decoding": {"regex": "ab"}, "allowed_token_ids": [ord("a")]}
    with pytest.raises(anthropic.APIStatusError, match="no token"):
        list(here.anthropic.messages.create(**body, stream=True, extra_body=stuck))
    with pytest.raises(openai.APIError, match="no token"):
        list(here.openai.responses.create(model="tiny", input="a", stream=True, extra_body=stuck))
    stream = here.call(RESPONSES, {"input": "a", "stream": True} | stuck)
    assert TypeAdapter(list[ResponseStreamEvent]).validate_python(stream)[-1].response.error


def test_the_tokenizers_routes(here, llm):
    text = "é<|end|>" * 1000
    answer = here.call("/tokenize", {"prompt": text, "return_token_strs": True})
    assert answer["tokens"] == llm.tokenizer.encode(text) and answer["token_strs"][2] == "<|end|>"
    assert (answer["count"], answer["max_model_len"]) == (3000, 2048)
    assert here.call("/detokenize", {"tokens": answer["tokens"]}) == {"prompt": text}
    chat = here.call("/tokenize", {"messages": QUESTION, "tools": TOOLS})
    assert chat["tokens"] == llm.encode_chat(QUESTION, tools=TOOLS)
    info = here.get("/tokenizer_info")
    expected = {"eos_token": "<|end|>", "tool_call_parser": "hermes", "reasoning_parser": "think"}
    assert expected.items() < info.json().items() and llm.tokenizer.name_or_path not in info.text


def test_the_models_generation_config_gives_the_defaults(here, llm, model):
    model.says = "a"
    here.call(CHAT, {"messages": QUESTION})
    here.call(RESPONSES, {"input": "a", "temperature": 1, "top_k": -1, "max_output_tokens": 500})
    with serve_here(llm, "openai") as other:
        client_of(other).chat.completions.create(model="tiny", messages=QUESTION)
    assert [dataclasses.replace(params, stop=None) for params in model.params] == [
        SamplingParams(temperature=0.5, top_k=3, max_tokens=300),
        SamplingParams(temperature=1, top_k=-1, max_tokens=500),
        SamplingParams(temperature=1),
    ]


def test_no_page_may_call_it_by_default(here):
    answer = here.get("/v1/models", headers={"origin": "http://localhost:3000"})
    assert answer.status_code == 403 and "access-control-allow-origin" not in answer.headers


def test_the_manuals_examples_run(here, model, pair, monkeypatch):
    monkeypatch.setenv("no_proxy", HOST)
    model.says = f'<tool_call>\n{{"name": "weather", "arguments": {CITY}}}\n</tool_call>'
    changes = [(":8000", f":{here.port}"), ("unused", KEY), ('"smol"', '"tiny"')]
    names = run_examples("docs/agents.md", pair.target, pair.draft, changes=changes)
    names["client"].close()
    assert names["answer"].token_ids and "tool\n12 degrees and rain in Oslo" in model.prompts[-1]


def test_a_long_chat_is_truncated_on_request(here):
    messages = [{"role": "user", "content": "x" * 300_000}]
    answer = here.call(CHAT, {"messages": messages, "max_tokens": 1, "truncate_prompt_tokens": 50})
    assert answer["usage"]["prompt_tokens"] == 50
