"""Starts real server processes on loopback, over the tiny pair."""

import json
import socket
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import openai

from specstep.apps.bench.engines.process import HOST
from specstep.apps.bench.engines.server import ServerProcess

KEY = "s3cret"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "x", "max_tokens": None, "ignore_eos": True}


class Server(ServerProcess):
    @contextmanager
    def send(self, path, body=None):
        """Sends a request without waiting for any answer, and hangs up on leaving."""
        with closing(HTTPConnection(HOST, self.port, 120)) as connection:
            data = body and json.dumps(body)
            connection.request("POST" if body else "GET", path, data, self.headers)
            yield connection


def start_server(pair, *flags, command=(sys.executable, "-m", "specstep"), **variables):
    """Returns a `Server` to enter, whose model is called "tiny"."""
    models = ("--model", pair.target, "--draft", pair.draft, "--draft-len", 3)
    flags = (*models, "--served-model-name", "tiny", *flags)
    return closing(Server(flags, 1, command, variables))


@contextmanager
def serve_here(llm, generation_config="auto", **access):
    """Serves a model as "tiny" from a thread of this process, where a test can reach into it."""
    import uvicorn

    from specstep.apps.server.access import Access
    from specstep.apps.server.app import create_app
    from specstep.apps.server.limits import Bounds
    from specstep.apps.server.service import Service

    sizes = {"vocab_size": llm.engine.vocab_size, "max_seq_len": llm.max_seq_len}
    bounds = Bounds(**sizes, num_places=8, max_body_bytes=2**20, client_timeout=9)
    rules = {"api_key": KEY, "listens_on": HOST, "is_loopback": True, "allowed_hosts": frozenset()}
    service = Service(llm, "tiny", bounds, generation_config)
    app = create_app(service, Access(**rules | access))
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield SimpleNamespace(port=listener.getsockname()[1])
        finally:
            server.should_exit = server.force_exit = True
            thread.join()
            service.workers.shutdown()


def anthropic_client_of(server, key=KEY):
    import anthropic

    url, direct = f"http://{HOST}:{server.port}", anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct
    )


def client_of(server, key=KEY):
    url = f"http://{HOST}:{server.port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
