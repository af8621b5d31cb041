"""Starts real server processes on loopback, over the tiny pair."""

import json
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import openai

from specstep.apps.bench.engines.process import HOST
from specstep.apps.bench.engines.server import ServerProcess

KEY = "s3cret"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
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


def client_of(server, key=KEY):
    url = f"http://{HOST}:{server.port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
