import importlib.util

import pytest

_NEEDED = ("fastapi", "uvicorn", "prometheus_client", "llguidance", "openai", "schemathesis")
_NEEDED += ("anthropic", "langchain_openai")
if not all(map(importlib.util.find_spec, _NEEDED)):
    collect_ignore_glob = ["test_http_*.py"]


@pytest.fixture(scope="session")
def server(pair):
    from support.servers import KEY, start_server

    flags = ("--max-batch-size", 8, "--max-queue", 200, "--kv-cache-tokens", 8192)
    flags += ("--allowed-host", "LLM.example.com", "--allowed-origin", "HTTPS://app.example:443/")
    with start_server(pair, *flags, "--client-timeout", 2, SPECSTEP_API_KEY=KEY) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def library(pair):
    from specstep import LLM

    with LLM(pair.target, kv_cache_tokens=2048) as llm:
        yield llm
