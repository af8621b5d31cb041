import openai
import pytest
from starlette.datastructures import Headers

from specstep.apps.server.access import Access
from specstep.apps.server.errors import ApiError
from support.cli import specstep
from support.servers import TEXT, client_of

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
    assert {"/metrics", "/health"} < paths
    for headers in ({}, {"Authorization": b"Bearer \xe9"}, {"Authorization": "Bearer"}):
        monkeypatch.setattr(server, "headers", headers)
        assert {path for path in paths if server.call(path)[0] != 401} == {"/health"}
        assert server.call("/health") == (200, {"status": "ok"})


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
