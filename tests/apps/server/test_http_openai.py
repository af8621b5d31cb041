import json
import math

import openai
import pytest

from specstep import SamplingParams
from support.servers import CHAT, HELLO, TEXT, client_of, start_server

# The client calls `/v1/completions` deprecated, and warns as it sends a parsed message back.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated", "ignore:Pydantic serializer")

SEEDED = {"model": "tiny", "max_tokens": 24, "seed": 7}


@pytest.fixture(scope="module")
def client(server):
    with client_of(server) as client:
        yield client


def test_chat_equals_the_library_at_temperature_one(client, library):
    answer = client.chat.completions.create(messages=HELLO, n=2, **SEEDED)
    [result] = library.chat([HELLO], SamplingParams(temperature=1, n=2, max_tokens=24, seed=7))
    assert [(c.message.content, c.finish_reason) for c in answer.choices] == [
        (out.text, out.finish_reason) for out in result.outputs
    ]
    assert answer.usage.prompt_tokens == len(result.prompt_token_ids)
    assert answer.usage.completion_tokens == sum(len(out.token_ids) for out in result.outputs)
    details = answer.usage.completion_tokens_details
    assert details.accepted_prediction_tokens == details.rejected_prediction_tokens == 0
    assert 0 < answer.speculation["accepted"] <= answer.speculation["drafted"]


def test_only_a_predictions_drafts_are_prediction_tokens(pair):
    options = {"model": "tiny", "messages": HELLO, "extra_body": {"guided_choice": ["so it is"]}}
    prediction = {"type": "content", "content": "so it is"}
    with start_server(pair, "--draft", "ngram") as server:
        answer = client_of(server).chat.completions.create(**options, prediction=prediction)
    assert 0 < answer.usage.completion_tokens_details.accepted_prediction_tokens <= 8


def test_clients_harmless_defaults_are_taken(client):
    options = {"verbosity": "medium", "reasoning_effort": "none", "prompt_cache_retention": "24h"}
    stream = client.chat.completions.create(
        messages=HELLO,
        stream=True,
        stream_options={"include_obfuscation": True},
        **SEEDED,
        **options,
    )
    whole = client.chat.completions.create(messages=HELLO, **SEEDED)
    text = "".join(chunk.choices[0].delta.content for chunk in stream)
    assert text == whole.choices[0].message.content


def test_a_seed_of_minus_one_is_random(client):
    options = {"model": "tiny", "prompt": "a", "seed": -1, "temperature": 2, "max_tokens": 24}
    assert len({client.completions.create(**options).choices[0].text for _ in range(4)}) > 1


def test_a_prompt_that_fills_the_context_can_be_scored(client):
    options = {"model": "tiny", "prompt": [7] * 2048, "max_tokens": 0, "echo": True}
    scored, echoed = (
        client.completions.create(**options, logprobs=1),
        client.completions.create(**options),
    )
    assert len(scored.choices[0].logprobs.token_logprobs) == 2048
    assert echoed.choices[0].text == scored.choices[0].text == "\x07" * 2048
    assert (scored.usage.completion_tokens, scored.choices[0].finish_reason) == (0, "length")


def test_a_chat_stream_joins_to_the_whole_answer(client):
    options = {"messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2, **SEEDED}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as s:
        chunks = [event.chunk for event in s if event.type == "chunk"]
        joined = s.current_completion_snapshot
    for ours, theirs in zip(joined.choices, whole.choices, strict=True):
        assert (ours.message.role, ours.message.content) == ("assistant", theirs.message.content)
        assert ours.logprobs.content == theirs.logprobs.content
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert all(chunk.usage is None for chunk in chunks[:-1])


def test_split_characters_stream_whole_and_their_bytes_are_reported(client):
    text = "ok 猫x🙂é\u2028"
    options = {"messages": HELLO, "model": "tiny", "extra_body": {"guided_choice": [text]}}
    for draft_len in range(5):
        options["extra_body"]["draft_len"] = draft_len
        stream = client.chat.completions.create(**options, stream=True, logprobs=True)
        choices = [chunk.choices[0] for chunk in stream]
        assert "".join(choice.delta.content for choice in choices) == text
        data = [byte for c in choices[1:] for entry in c.logprobs.content for byte in entry.bytes]
        assert bytes(data) == text.encode()


def test_a_run_of_invalid_bytes_streams_as_it_comes(client):
    options = {"model": "tiny", "prompt": "x", "max_tokens": 400, "logit_bias": {"128": 100}}
    texts = [chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)]
    assert "".join(texts) == client.completions.create(**options).choices[0].text == "\ufffd" * 400
    assert len(texts[-1]) < 400


@pytest.mark.parametrize("place", range(1, 7))
def test_no_part_of_a_stop_string_is_streamed(client, place):
    text = "abcdefghij"
    stream = client.completions.create(
        prompt="x", stream=True, stop=text[place:][:2], extra_body={"guided_regex": text}, **SEEDED
    )
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == text[:place]
    assert [c.finish_reason for c in choices] == [None] * (len(choices) - 1) + ["stop"]


def test_prompts_come_as_text_or_ids_and_alone_or_in_a_list(client):
    def texts(prompt):
        answer = client.completions.create(prompt=prompt, n=2, **SEEDED)
        assert [choice.index for choice in answer.choices] == list(range(len(answer.choices)))
        return [choice.text for choice in answer.choices]

    both = texts("one") + texts(list(b"two"))
    assert texts(["one", "two"]) == texts([list(b"one"), list(b"two")]) == both
    usage = client.completions.create(model="tiny", prompt="x", extra_body={"ignore_eos": True})
    assert usage.usage.completion_tokens == 16


def test_echo_scores_the_prompt(client, library):
    prompt = "aé<|end|>b"
    options = {"model": "tiny", "prompt": prompt, "echo": True, "logprobs": 1}
    answer = client.completions.create(**options, max_tokens=0)
    [choice] = answer.choices
    [result] = library.generate([prompt], SamplingParams(max_tokens=1, prompt_logprobs=0))
    pairs = zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
    assert choice.logprobs.token_logprobs == [at and at[token].logprob for token, at in pairs]
    assert choice.logprobs.tokens == ["a", r"bytes:\xc3", r"bytes:\xa9", "<|end|>", "b"]
    assert choice.logprobs.text_offset == [0, 1, 1, 2, 9]
    assert (choice.text, answer.usage.completion_tokens) == (prompt, 0)

    stream = client.completions.create(**options, stream=True, extra_body={"guided_regex": "xyz"})
    choices = [chunk.choices[0] for chunk in stream]
    assert "".join(choice.text for choice in choices) == prompt + "xyz"
    assert [at for c in choices for at in c.logprobs.text_offset] == [0, 1, 1, 2, 9, 10, 11, 12]


def test_impossible_tokens_have_finite_logprobs(server):
    body = {"messages": HELLO, "max_tokens": 2, "top_k": 1, "logprobs_mode": "processed"}
    _, answer = server.call(CHAT, body | {"logprobs": True, "top_logprobs": 3})
    for entry in answer["choices"][0]["logprobs"]["content"]:
        assert entry["logprob"] == 0
        assert all(math.isfinite(top["logprob"]) for top in entry["top_logprobs"])


def test_content_parts_and_a_prediction_change_nothing(client):
    plain = client.chat.completions.create(messages=HELLO, **SEEDED).choices[0].message.content
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    prediction = {"type": "content", "content": plain}
    answer = client.chat.completions.create(messages=parts, prediction=prediction, **SEEDED)
    assert answer.choices[0].message.content == plain


def test_response_format_gives_json_that_fits(client):
    import pydantic

    class Verdict(pydantic.BaseModel):
        is_fine: bool

    answer = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict)
    assert isinstance(answer.choices[0].message.parsed, Verdict)
    again = [*HELLO, answer.choices[0].message, *HELLO]
    assert client.chat.completions.create(messages=again, **SEEDED).choices


def test_harmless_defaults_are_accepted(server):
    defaults = {"tools": [], "tool_choice": "none", "user": "u", "store": False, "stop": ""}
    body = {"messages": HELLO, "max_completion_tokens": 1, "top_p": None, "audio": None}
    status, answer = server.call(CHAT, b"\xef\xbb\xbf" + json.dumps(body | defaults).encode())
    assert (status, answer["usage"]["completion_tokens"]) == (200, 1)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"tools": [{"type": "function"}]}, "tools"),
        (CHAT, {"tool_choice": "required"}, "no tools"),
        (CHAT, {"messages": [{"role": "tool", "content": "x"}]}, "tool_call_id"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": [{"role": "user", "content": [{"image_url": {}}]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user", "content": 1}]}, "messages[0].content:"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (CHAT, {"response_format": {"type": "json_object", "json_schema": {}}}, "json_schema"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"prompt": [999]}, "999"),
        (TEXT, {"prompt": []}, "prompts"),
        (TEXT, {"logit_bias": {"a": 1}}, "logit_bias"),
        (TEXT, {"logit_bias": {"1": "x"}}, "logit_bias"),
        (TEXT, {"guided_regex": "("}, "regex"),
        (TEXT, {"guided_regex": "a", "allowed_token_ids": [1]}, "no token"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(server, path, fields, named):
    body = {"messages": HELLO} if path == CHAT else {"prompt": "x"}
    status, answer = server.call(path, body | fields)
    assert (status, answer["error"]["type"]) == (400, "invalid_request_error")
    assert named in answer["error"]["message"]


def test_an_error_in_mid_stream_reaches_the_client(client):
    options = {"guided_regex": "ab", "allowed_token_ids": [ord("a")]}
    with pytest.raises(openai.APIError, match="no token"):
        list(client.completions.create(prompt="x", stream=True, extra_body=options, **SEEDED))


def test_models_and_wrong_routes(server, client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    with pytest.raises(openai.NotFoundError, match="does not exist"):
        client.completions.create(model="other", prompt="x")
    for path, expected in (("/v1/%1b%5b2J%0aforged", 404), (CHAT, 405)):
        status, answer = server.call(path)
        assert (status, answer["error"]["type"]) == (expected, "invalid_request_error")
    assert "forged" in server.log
    assert "\x1b" not in server.log and "\nforged" not in server.log


def test_metrics_count_what_was_served(server):
    assert server.becomes_idle()
    before = server.metrics()
    _, answer = server.call(TEXT, {"prompt": "count", "n": 2, "ignore_eos": True})
    gained = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    drafted, accepted = answer["speculation"]["drafted"], answer["speculation"]["accepted"]
    expected = {
        "prompt_tokens_total": 5,
        "generation_tokens_total": 32,
        "request_success_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 30,
        "spec_decode_num_draft_tokens_total": drafted,
        "spec_decode_num_accepted_tokens_per_pos_total": accepted,
        "spec_decode_num_draft_tokens_per_source_total": drafted,
        "spec_decode_num_accepted_tokens_per_source_total": accepted,
        "request_queue_time_seconds_count": 2,
        "prefix_cache_queries_total": 10,
        "rank_mismatches_total": 0,
    }
    assert {name: gained[name] for name in expected} == expected
    assert gained["draft_seconds_total"] > 0 and gained["target_seconds_total"] > 0
    assert 0 < gained["request_queue_time_seconds_sum"] < gained["time_to_first_token_seconds_sum"]


def test_a_salt_splits_the_prefix_cache(server):
    def steps(salt):
        before = server.metrics()["engine_steps_total"]
        server.call(TEXT, {"prompt": "salt " * 120, "max_tokens": 1, "cache_salt": salt})
        return server.metrics()["engine_steps_total"] - before

    assert [steps("a"), steps("a"), steps("b")] == [2, 1, 2]
