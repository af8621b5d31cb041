"""Real clients finish a two-turn tool loop on SmolLM2.

The 135M is told which function to call. To let a larger model choose, name it in
`SPECSTEP_AGENT_MODEL`.
"""

import json
import os
from typing import Literal

import openai
import pydantic
import pytest

from specstep import LLM
from support.servers import KEY, anthropic_client_of, client_of, serve_here

pytestmark = [pytest.mark.real_model, pytest.mark.filterwarnings("ignore:Pydantic serializer")]

LARGER = os.environ.get("SPECSTEP_AGENT_MODEL")
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]
RESULT = "12 degrees and rain"
CALL_TOKENS, ANSWER_TOKENS = 40, 40 if LARGER else 4
ASK = {"model": "tiny", "temperature": 0}


class Weather(pydantic.BaseModel):
    """Reports the weather in a city."""

    city: Literal["Oslo", "Lima"]


@pytest.fixture(scope="module")
def server():
    options = {"draft": "ngram", "quantization": "int8", "kv_cache_tokens": 4096}
    with LLM(LARGER or SMALL, **options) as llm, serve_here(llm) as server:
        yield server


def choices(named, none="none", auto="auto"):
    """Each turn's `tool_choice`."""
    return (auto, auto) if LARGER else (named, none)


def check(arguments, text):
    assert Weather(**arguments).city == "Oslo" and text
    assert not LARGER or ("12" in text and "<" not in text)


def test_openais_chat_stream(server):
    create = client_of(server).chat.completions.stream
    first, second = choices({"type": "function", "function": {"name": "Weather"}})
    options = {"tools": [openai.pydantic_function_tool(Weather)], "max_tokens": CALL_TOKENS, **ASK}
    with create(messages=QUESTION, tool_choice=first, **options) as stream:
        [done] = [e for e in stream if e.type == "tool_calls.function.arguments.done"]
        [choice] = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": RESULT}
    messages = [*QUESTION, choice.message, result]
    # Beside strict tools, the helper raises for an answer that `max_tokens` has cut.
    stop = None if LARGER else " "
    with create(messages=messages, tool_choice=second, stop=stop, **options) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    check(done.parsed_arguments.model_dump(), text)


def test_openais_responses_stream(server):
    create = client_of(server).responses.stream
    options = {"tools": [openai.pydantic_function_tool(Weather)], **ASK}
    first, second = choices({"type": "function", "name": "Weather"})
    with create(input=QUESTION, tool_choice=first, max_output_tokens=CALL_TOKENS, **options) as s:
        [call] = s.get_final_response().output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    items = [*QUESTION, call, result]
    with create(input=items, tool_choice=second, max_output_tokens=ANSWER_TOKENS, **options) as s:
        text = "".join(event.delta for event in s if event.type == "response.output_text.delta")
    check(json.loads(call.arguments), text)


def test_anthropic(server):
    messages = anthropic_client_of(server).messages
    tool = {"name": "Weather", "description": Weather.__doc__}
    tools = [tool | {"input_schema": Weather.model_json_schema() | {"additionalProperties": False}}]
    options = {"model": "tiny", "tools": tools, "extra_body": {"temperature": 0}}
    required = {"type": "any", "disable_parallel_tool_use": True}
    first, second = choices(required, {"type": "none"}, {"type": "auto"})
    with messages.stream(
        messages=QUESTION, tool_choice=first, max_tokens=CALL_TOKENS, **options
    ) as s:
        answer = s.get_final_message()
    [call] = answer.content
    assert answer.stop_reason == "tool_use"
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    turns = [
        *QUESTION,
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    answer = messages.create(
        messages=turns, tool_choice=second, max_tokens=ANSWER_TOKENS, **options
    )
    check(call.input, answer.content[0].text)


def test_langchain(server, monkeypatch):
    for prefix in ("LANGSMITH", "LANGCHAIN"):
        monkeypatch.setenv(f"{prefix}_TRACING", "false")
        monkeypatch.setenv(f"{prefix}_TRACING_V2", "false")
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    url, direct = str(client_of(server).base_url), openai.DefaultHttpxClient(trust_env=False)
    model = ChatOpenAI(base_url=url, api_key=KEY, http_client=direct, max_retries=0, **ASK)
    first, second = choices("Weather")
    caller = model.bind_tools([Weather], tool_choice=first, strict=True)
    answer = caller.invoke(QUESTION, max_tokens=CALL_TOKENS)
    [call] = answer.tool_calls
    messages = [*QUESTION, answer, ToolMessage(RESULT, tool_call_id=call["id"])]
    chunks = model.bind_tools([Weather], tool_choice=second).stream(
        messages, max_tokens=ANSWER_TOKENS
    )
    check(call["args"], "".join(chunk.content for chunk in chunks))
