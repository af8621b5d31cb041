import httpx
import openai
import pytest
from starlette.datastructures import Headers

from specstep.apps.bench.engines.process import HOST
from specstep.apps.server.access import Access
from specstep.apps.server.errors import ApiError
from support.cli import specstep
from support.servers import KEY, TEXT, client_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Content-Type": "application/x-www-form-urlencoded"}, 200),  # As `curl -d` sends it.
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "llm.EXAMPLE.com.:443"}, 200),
        ({"Origin": "https://llm.example.com"}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Content-Type": "text/plain", "Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://["}, 403),
        ({"Origin": "https://llm.example.com.page.example"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:3000"}, 403),
        ({"Host": "page.example", "Origin": "http://page.example"}, 403),
        ({"Host": "page.example"}, 403),
        ({"Host": "127.0.0.1.page.example"}, 403),
        ({"Host": "192.0.2.1"}, 403),
    ],
)
def test_a_foreign_page_or_host_is_refused_on_every_route(server, monkeypatch, headers, status):
    monkeypatch.setattr(server, "headers", server.headers | headers)
    answers = [server.call(TEXT, {"prompt": "x", "max_tokens": 1})]
    answers += [server.call(path) for path in ("/v1/models", "/health", "/openapi.json")]
    assert [got for got, _ in answers] == [status] * 4
    assert status == 200 or "--allowed-host" in answers[0][1]["error"]["message"]


@pytest.mark.parametrize(
    ("allowed", "headers", "passes"),
    [
        ((), {"host": "service.internal"}, True),
        ((), {"host": "page.example", "origin": "http://page.example"}, False),
        ((), {"host": "192.0.2.1", "origin": "http://192.0.2.2"}, False),
        (("llm.example.com",), {"host": "service.internal"}, False),
        (("llm.example.com",), {"host": "192.0.2.1:8000"}, True),
    ],
)
def test_on_a_network_any_name_passes_until_some_are_listed(allowed, headers, passes):
    rules = {"listens_on": "0.0.0.0", "is_loopback": False, "allowed_hosts": frozenset(allowed)}
    access = Access(api_key=None, **rules)
    if passes:
        access.check(TEXT, Headers(headers))
    else:
        with pytest.raises(ApiError, match="not this server's"):
            access.check(TEXT, Headers(headers))


def test_the_key_guards_every_route_but_health(server, monkeypatch):
    with client_of(server, "wrong") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.completions.create(model="tiny", prompt="x")
    paths = {*server.call("/openapi.json")[1]["paths"], "/openapi.json", "/metrics/", "/other"}
    assert {"/metrics", "/health", "/v1/messages", "/tokenize", "/tokenizer_info"} < paths
    for headers in (
        {},
        {"Authorization": b"Bearer \xe9"},
        {"Authorization": "Bearer"},
        {"x-api-key": ""},
    ):
        monkeypatch.setattr(server, "headers", headers)
        assert {path for path in paths if server.call(path)[0] != 401} == {"/health"}
        assert server.call("/health") == (200, {"status": "ok"})


def test_only_a_named_origin_may_read_answers(server):
    def ask(origin, method="POST", **headers):
        url = f"http://{HOST}:{server.port}{TEXT}"
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        body = {"prompt": "x", "max_tokens": 1}
        response = client.request(method, url, json=body, headers=headers | {"origin": origin})
        return response.status_code, response.headers.get("access-control-allow-origin")

    page, question = "https://app.example", {"access_control_request_method": "POST"}
    with httpx.Client(trust_env=False) as client:
        assert ask(page, "OPTIONS", **question, access_control_request_headers="x-api-key") == (
            200,
            page,
        )
        assert (ask(page, x_api_key=KEY), ask(page)) == ((200, page), (401, page))
        for other in ("http://app.example", "https://app.example:8443", "null"):
            assert ask(other, "OPTIONS", **question) == (400, None)
            assert ask(other, x_api_key=KEY) == (403, None)


@pytest.mark.parametrize("origin", ["*", "null", "app.example", "https://app.example/page"])
def test_an_origin_that_names_no_one_page_is_refused(origin):
    done = specstep("serve", "--model", "unread", "--port", 0, "--allowed-origin", origin)
    assert done.status == 2 and "--allowed-origin" in done.err


@pytest.mark.parametrize("key", ["", " ", "key\n", "a\nb"])
def test_a_key_that_no_client_could_send_starts_no_server(monkeypatch, key):
    by_flag = specstep("serve", "--model", "unread", "--port", 0, "--api-key", key)
    monkeypatch.setenv("SPECSTEP_API_KEY", key)
    for done in (by_flag, specstep("serve", "--model", "unread", "--port", 0)):
        assert done.status == 2 and "SPECSTEP_API_KEY" in done.err


@pytest.mark.parametrize("name", ["", "*", "https://llm.example.com", "llm.example.com:443"])
def test_an_allowed_host_that_could_never_match_is_refused(name):
    done = specstep("serve", "--model", "unread", "--port", 0, "--allowed-host", name)
    assert done.status == 2 and "--allowed-host" in done.err
