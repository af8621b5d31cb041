"""Starts real server processes on loopback, over the tiny pair."""

import sys
import time

import openai

from specstep.apps.bench.server_process import HOST, ServerProcess

KEY = "s3cret"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"prompt": "x", "max_tokens": None, "ignore_eos": True}


def start_server(pair, *flags, command=(sys.executable, "-m", "specstep"), **variables):
    """Returns a `ServerProcess` to enter, whose model is called "tiny"."""
    models = ("--model", pair.target, "--draft", pair.draft, "--draft-len", 3)
    environment = {"OMP_NUM_THREADS": "1", **variables}
    flags = (*models, "--served-model-name", "tiny", *flags)
    return ServerProcess(*flags, command=command, environment=environment)


def client_of(server, key=KEY):
    url = f"http://{HOST}:{server.port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=60, http_client=direct)


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
