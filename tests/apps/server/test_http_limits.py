import contextlib
import json
import re
import socket
import time
from collections import Counter

import hypothesis
import psutil
import pytest
import schemathesis

from specstep.apps.bench.engines.base import Work
from specstep.apps.bench.engines.process import HOST
from specstep.apps.bench.engines.server import events
from specstep.apps.bench.suites.server_load import run_load
from support.servers import CHAT, ENDLESS, HELLO, KEY, MESSAGES, RESPONSES, TEXT, wait_for

MIB = 2**20
LONG = "x" * (2**18 + 1)
VALID = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "x"},
    RESPONSES: {"input": "x"},
    MESSAGES: {"messages": HELLO, "max_tokens": 2},
    f"{MESSAGES}/count_tokens": {"messages": HELLO},
    "/tokenize": {"messages": HELLO},
    "/detokenize": {"tokens": [1]},
}
LIMIT_FIELDS = dict.fromkeys((CHAT, TEXT, MESSAGES), "max_tokens") | {
    RESPONSES: "max_output_tokens"
}


@contextlib.contextmanager
def capped(server):
    """Lets the server grow by 512 MiB and compute for 5 seconds."""
    process = server.process
    old = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + 512 * MIB, old[1]))
    start = sum(process.cpu_times()[:2])
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, old)
    assert sum(process.cpu_times()[:2]) - start < 5


def deep_schema(depth):
    return {"items": deep_schema(depth - 1)} if depth else {"type": "null"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (lambda: b"[" * MIB, "nested more than 128"),
        (lambda: {"metadata": deep_schema(130)}, "nested more than 128"),
        (lambda: {"guided_json": deep_schema(101)}, "nested more than 100"),
        (lambda: b'{"prompt": "\\ud800"}', "not valid JSON"),
        (lambda: b'{"prompt": "x", "temperature": NaN}', "not valid JSON"),
        (lambda: b'{"seed": ' + b"9" * MIB + b"}", "not valid JSON"),
        (lambda: {"prompt": "x" * 7 * MIB}, "context limit"),
        (lambda: {"prompt": "x" * 2048}, "context limit"),
        (lambda: {"prompt": [1] * MIB}, "context limit"),
        (lambda: {"prompt": [None] * MIB}, "prompt[0]"),
        (lambda: {"prompt": ["x"] * MIB}, "from 1 to 256"),
        (lambda: {"prompt": ["x"] * 2, "n": 128}, "at most 208"),
        (lambda: {"n": 10**9}, "n: "),
        (lambda: {"stop": ["x"] * 65}, "at most 64"),
        (lambda: {"stop": "x" * 1025}, "at most 1024"),
        (lambda: {"bad_words": ["x"] * 257}, "at most 256"),
        (lambda: {"bad_words": ["x" * 1024] * 256, "n": 128}, "at most 65536"),
        (lambda: {"frequency_penalty": -2e38}, "frequency_penalty: "),
        (lambda: {"logit_bias": {"120": 2e38}, "repetition_penalty": 0.1}, "logit_bias"),
        (lambda: {"logprobs": 21}, "logprobs: "),
        (lambda: {"n": 128, "logprobs": 20, "max_tokens": 2000}, "could hold"),
    ],
)
def test_a_request_past_a_limit_is_refused_cheaply(server, fields, cause):
    body = fields()
    with capped(server):
        status, answer = server.call(TEXT, {"prompt": "x"} | body if type(body) is dict else body)
    assert status == 400 and cause in answer["error"]["message"]
    assert len(answer["error"]["message"]) < 500


@pytest.mark.parametrize(
    ("param", "value"),
    [
        ("prompt", [[1], [999]]),
        ("allowed_token_ids", [999]),
        ("logit_bias", {"a": 1}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"a": LONG}}}),
        ("structured_outputs", {"choice": [LONG]}),
        ("guided_regex", LONG),
    ],
    ids=range(7),
)
def test_an_early_refusal_names_its_field_even_for_a_stream(server, param, value):
    status, answer = server.call(TEXT, {"prompt": "x", "stream": True, param: value})
    assert (status, answer["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, lambda: {"tools": [{}] * 513}, "at most 512 tools"),
        (CHAT, lambda: {"chat_template_kwargs": {"a": [0] * MIB}}, "context limit"),
        (RESPONSES, lambda: {"input": [{}] * 9000}, "at most 8192 items"),
        (RESPONSES, lambda: {"input": [{"type": LONG}]}, "input[0]"),
        (RESPONSES, lambda: {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, lambda: {"store": True}, "store"),
        (MESSAGES, lambda: {"system": "x" * MIB}, "context limit"),
        (MESSAGES, lambda: {"tools": [{"name": "f", "input_schema": {"a": LONG}}]}, "context"),
        (
            MESSAGES,
            lambda: {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "image",
        ),
        ("/tokenize", lambda: {"messages": None, "prompt": LONG}, "the limit is 262144"),
        ("/tokenize", lambda: {"messages": [{"role": "user", "content": LONG}]}, "262144"),
        ("/detokenize", lambda: {"tokens": [1] * len(LONG)}, "the limit is 262144"),
        ("/detokenize", lambda: {"tokens": [10**30]}, "out of range"),
    ],
)
def test_so_is_one_on_the_other_routes(server, path, fields, cause):
    body = VALID[path] | fields()
    with capped(server):
        status, answer = server.call(path, body)
    assert status == 400 and cause in answer["error"]["message"]
    assert len(answer["error"]["message"]) < 500


def test_requests_at_the_limits_are_served(server):
    body = {"prompt": "x" * 2047, "max_tokens": 10**9, "stop": ["y" * 1024] * 64}
    status, answer = server.call(TEXT, body | {"ignore_eos": True})
    assert (status, answer["choices"][0]["finish_reason"]) == (200, "length")
    assert len(server.call(TEXT, {"prompt": "x", "n": 128, "max_tokens": 1})[1]["choices"]) == 128


def test_repeated_token_ids_do_not_hold_up_the_engine(server):
    with capped(server):
        body = {"prompt": "x", "n": 128, "max_tokens": 1, "allowed_token_ids": [97] * MIB}
        assert {choice["text"] for choice in server.call(TEXT, body)[1]["choices"]} == {"a"}


def test_the_most_extreme_options_together_overflow_nothing(server):
    body = {"prompt": "x", "logit_bias": {"120": 10**6}, "frequency_penalty": -2, "logprobs": 1}
    status, answer = server.call(TEXT, body | {"repetition_penalty": 1e-300, "temperature": 1e-300})
    assert (status, answer["choices"][0]["text"]) == (200, "x" * 16)


def test_a_large_body_is_refused_with_or_without_its_length(server):
    with capped(server):
        for body in (b" " * 9 * MIB, (b" " * MIB for _ in range(9))):
            assert server.call(TEXT, body)[0] == 413


def raw_request(server, body, length=None):
    """Returns a connection with a small window that has sent a request and reads nothing."""
    connection = socket.socket()
    connection.settimeout(30)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect((HOST, server.port))
    head = f"POST {TEXT} HTTP/1.1\r\nHost: {HOST}\r\nAuthorization: Bearer {KEY}\r\n"
    connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
    return connection


def test_slow_clients_stall_nobody_and_are_dropped(server):
    large = {"prompt": "x" * 1000, "prompt_logprobs": 20, "n": 6, "max_tokens": 1, "stream": True}
    before = server.metrics()["http_requests_total"]
    with raw_request(server, json.dumps(large).encode()), raw_request(server, b"{", 9) as sender:
        assert server.call(TEXT, {"prompt": "x"})[0] == 200
        assert sender.recv(12) == b"HTTP/1.1 408"
        wait_for(lambda: server.metrics()["http_requests_total"] == before + 3)
        assert server.becomes_idle()


def test_a_client_that_falls_silent_loses_its_connection(server):
    large = {"prompt": "x" * 1000, "prompt_logprobs": 20, "n": 6, "max_tokens": 1}
    with (
        raw_request(server, json.dumps(large).encode()) as reader,
        socket.create_connection((HOST, server.port)) as mute,
        server.send("/health") as returning,
    ):
        returning.getresponse().read()
        returning.sock.sendall(b"GET /hea")
        addresses = {client.getsockname() for client in (reader, mute, returning.sock)}
        wait_for(lambda: not addresses & {c.raddr for c in server.process.net_connections()})
    assert server.becomes_idle()


def test_a_full_queue_answers_429_and_empties_when_its_clients_leave(server):
    with server.send(TEXT, ENDLESS | {"n": 128}), server.send(TEXT, ENDLESS | {"n": 80}):
        wait_for(lambda: server.metrics()["num_requests_waiting"] >= 200)
        with server.send(TEXT, {"prompt": "x"}) as connection:
            response = connection.getresponse()
            assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert {server.call(path, body)[0] for path, body in VALID.items()} == {429}
        assert server.call("/health")[0] == 200
    assert server.becomes_idle()
    assert server.call(TEXT, {"prompt": "x"})[0] == 200


@pytest.mark.parametrize("streams", [False, True])
def test_a_client_may_leave_at_any_moment(server, streams):
    before = server.metrics().get("generation_tokens_total", 0)
    for turn in range(25):
        body = ENDLESS | {"prompt": f"{turn} " * 300, "stream": streams}
        with server.send(TEXT, body) as connection:
            if streams and turn % 2:
                with connection.getresponse() as response:
                    next(events(response))
            time.sleep(turn / 1000)
    assert server.becomes_idle()
    assert server.metrics()["generation_tokens_total"] - before < 25 * 500


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@pytest.mark.parametrize("streams", [False, True])
def test_so_may_one_of_another_protocol(server, path, streams):
    before = server.metrics().get("generation_tokens_total", 0)
    endless = {LIMIT_FIELDS[path]: 2000, "ignore_eos": True, "stream": streams}
    with server.send(path, VALID[path] | endless):
        wait_for(lambda: server.metrics()["num_requests_running"])
    assert server.becomes_idle()
    assert server.metrics()["generation_tokens_total"] - before < 2000


def test_mixed_load_leaves_nothing_behind(server):
    result = run_load(server, 120, 16)
    assert result["outcomes"] == {"200": 108, "dropped": 12}
    assert result["pages_back"] and result["seeded"] > 10 and not result["seeded_differ"]


@pytest.mark.parametrize("path", VALID)
def test_bodies_made_from_the_openapi_description_get_no_5xx(server, path):
    operation = schemathesis.openapi.from_dict(server.call("/openapi.json")[1])[path]["POST"]
    valid, limit = VALID[path], LIMIT_FIELDS.get(path)
    modes = (schemathesis.GenerationMode.POSITIVE, schemathesis.GenerationMode.NEGATIVE)
    statuses = set()

    @hypothesis.given(
        hypothesis.strategies.one_of([operation.as_strategy(generation_mode=m) for m in modes])
    )
    @hypothesis.settings(
        max_examples=25 if path in (CHAT, TEXT) else 3,
        deadline=None,
        derandomize=True,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    def check(case):
        bodies = [case.body]
        if isinstance(case.body, dict):  # One bad field would hide the others.
            bodies += [valid | {name: value} for name, value in case.body.items()]
        for body in bodies:
            if limit and isinstance(body, dict) and type(body.get(limit)) is int:
                body[limit] = 2 if body[limit] == -1 else min(body[limit], 2)
            elif limit and isinstance(body, dict) and body.get(limit) is None:
                body[limit] = 2
            status, answer = server.call(path, json.dumps(body, default=repr).encode())
            assert status < 500, (body, answer)
            statuses.add(status)

    check()
    assert {200, 400} <= statuses


def test_the_benchmark_counts_the_tokens_that_its_clients_were_sent(server):
    before = server.metrics().get("generation_tokens_total", 0)
    try:
        timing = server.run(Work([[1, 2], [3]], max_tokens=5))
    finally:
        server.process.resume()
    assert server.becomes_idle()
    assert timing.new_tokens == server.metrics()["generation_tokens_total"] - before == 10


@pytest.mark.parametrize("streams", [False, True])
def test_each_way_of_ending_is_counted_under_its_status(server, streams):
    def counts():
        with server.stream("/metrics") as response:
            found = re.findall(
                r'http_requests_total\{.*status="(\d+)"\} (\S+)', response.read().decode()
            )
        return Counter({int(status): float(count) for status, count in found})

    assert server.becomes_idle()
    before, body = counts(), {"prompt": "x", "stream": streams}
    server.call(TEXT, body)
    server.call(TEXT, body | {"guided_regex": "ab", "allowed_token_ids": [ord("a")]})
    with raw_request(server, json.dumps(ENDLESS | body | {"n": 64}).encode()):
        wait_for(lambda: server.metrics()["num_requests_running"])
    wait_for(lambda: counts() - before == {200: 1, 400: 1, 499: 1})
    assert server.becomes_idle()
