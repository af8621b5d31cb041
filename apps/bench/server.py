"""Measures the server against the library, structured output, start-up, and a run under load."""

import dataclasses
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rich.table import Table

from specstep.apps.bench.server_load import run_load, write_tiny_pair
from specstep.apps.bench.server_process import ServerProcess
from specstep.core.errors import SpecstepError
from specstep.core.sampling_params import GuidedDecodingParams, SamplingParams
from specstep.llm import LLM

ROWS = ("clients", "schema", "help", "load")

_CLIENTS = (1, 8)
# Fixed, so that the server and the library do the same work.
_DRAFT_LEN = 3
_CACHE_TOKENS = 4096
_TOPICS = ("rain", "tides", "bread", "magnets", "sleep", "rust", "echoes", "seasons")
_PERSON = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"},
    "occupation": {"type": "string"},
    "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
_BOOK = {
    "title": {"type": "string"},
    "author": {"type": "string"},
    "year": {"type": "integer"},
    "genre": {"enum": ["novel", "poetry", "history"]},
    "summary": {"type": "string"},
}
_SCHEMA_TASKS = {"Invent a person, in JSON.": _PERSON, "Describe a famous book in JSON.": _BOOK}


def run_server_benchmark(
    model: str,
    draft: str,
    rows: Sequence[str] = ROWS,
    *,
    max_tokens: int = 64,
    rounds: int = 2,
    load_requests: int = 2000,
) -> dict[str, Any]:
    """Takes the measurements. The models are in memory twice for `"clients"`.

    Args:
        model: The target.
        draft: Its draft.
        rows: Some of `ROWS`.
        max_tokens: The length of each answer; twice this bounds a JSON one.
        rounds: How often the server and the library take turns.
        load_requests: The size of the load run, which uses tiny random models.

    Returns:
        Plain data, with an entry for each row. Speeds are in tokens a second.
    """
    result: dict[str, Any] = {}
    if {"clients", "schema"} & set(rows):
        with LLM(model, draft=draft, kv_cache_tokens=_CACHE_TOKENS) as llm:
            if "clients" in rows:
                flags = ("--model", model, "--draft", draft, "--kv-cache-tokens", _CACHE_TOKENS)
                with ServerProcess(*flags) as server:
                    compare = partial(_compare, llm, server, max_tokens, rounds)
                    result["clients"] = [compare(clients) for clients in _CLIENTS]
            if "schema" in rows:
                result["schema"] = _time_schemas(llm, 2 * max_tokens)
    if "help" in rows:
        command = [sys.executable, "-m", "specstep", "--help"]
        show_help = partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)
        result["help_seconds"] = sorted(_seconds(show_help) for _ in range(5))[2]
    if "load" in rows:
        result["load"] = _load_on_tiny_models(load_requests)
    return result


def render(result: Mapping[str, Any]) -> Table:
    """Lays out what `run_server_benchmark` returned."""
    table = Table("Measure", "Result", title="The server")

    def add_ratio(name: str, speeds: Mapping[str, float], ours: str, base: str) -> None:
        ratio = speeds[ours] / speeds[base]
        table.add_row(name, f"{ratio:.2f}x ({speeds[ours]:.1f} and {speeds[base]:.1f} tokens/s)")

    for row in result.get("clients", ()):
        add_ratio(f"Server against library, {row['clients']} at once", row, "server", "library")
    if "schema" in result:
        add_ratio("JSON schema, speculative against plain", result["schema"], "auto", "plain")
    if "help_seconds" in result:
        table.add_row("specstep --help", f"{result['help_seconds']:.2f} s")
    if load := result.get("load"):
        outcomes = ", ".join(f"{name}: {count}" for name, count in load["outcomes"].items())
        table.add_row(f"{load['requests']} requests from {load['clients']} clients", outcomes)
        table.add_row("All pages back", "yes" if load["pages_back"] else "no")
        table.add_row("MiB after each quarter", ", ".join(f"{m:.0f}" for m in load["memory_mib"]))
        table.add_row("Seeded, unlike solo", f"{load['seeded_differ']} of {load['seeded']}")
    return table


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _encode(llm: LLM, text: str) -> list[int]:
    if not llm.tokenizer.chat_template:
        return llm.tokenizer.encode(text)
    return llm.encode_chat([{"role": "user", "content": text}])


def _compare(
    llm: LLM, server: ServerProcess, max_tokens: int, rounds: int, clients: int
) -> dict[str, float]:
    """Times streaming clients against one call of `generate`, from first request to last token."""
    prompts = [_encode(llm, f"Explain {topic} to a child.") for topic in _TOPICS[:clients]]
    options: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "draft_len": _DRAFT_LEN}

    def ask(length: int, prompt: list[int]) -> None:
        body = options | {"prompt": prompt, "max_tokens": length, "stream": True}
        status, chunks = server.call("/v1/completions", body)
        if status != 200 or "error" in chunks[-1]:
            raise SpecstepError(f"the server answered {status}: {chunks}")

    def through_server(length: int) -> None:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(partial(ask, length), prompts))

    def through_library(length: int) -> None:
        llm.generate(prompts, SamplingParams(max_tokens=length, **options))

    ways = {"server": through_server, "library": through_library}
    for way in ways.values():
        way(3)  # Warms both models up, and caches the prompts alike.
    seconds = dict.fromkeys(ways, 0.0)
    for turn in range(rounds):
        for name in sorted(ways, reverse=bool(turn % 2)):
            seconds[name] += _seconds(partial(ways[name], max_tokens))
    tokens = rounds * clients * max_tokens
    return {"clients": clients} | {name: tokens / spent for name, spent in seconds.items()}


def _time_schemas(llm: LLM, max_tokens: int) -> dict[str, float]:
    """Times greedy decoding under a schema, after the first token."""
    tokens, seconds = {"plain": 0, "auto": 0}, {"plain": 0.0, "auto": 0.0}
    for task, properties in _SCHEMA_TASKS.items():
        schema = {"type": "object", "properties": properties, "required": list(properties)}
        guide = GuidedDecodingParams(json=schema | {"additionalProperties": False})
        params = SamplingParams(max_tokens=max_tokens, guided_decoding=guide)
        for name, draft_len in (("plain", 0), ("auto", None)):
            parts = llm.stream(_encode(llm, task), dataclasses.replace(params, draft_len=draft_len))
            next(parts)
            start = time.perf_counter()
            tokens[name] += sum(len(part.outputs[0].token_ids) for part in parts)
            seconds[name] += time.perf_counter() - start
    return {name: tokens[name] / seconds[name] for name in tokens} | {"tokens": tokens["plain"]}


def _load_on_tiny_models(num_requests: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        target, draft = write_tiny_pair(Path(folder))
        flags = ("--model", target, "--draft", draft, "--draft-len", _DRAFT_LEN)
        with ServerProcess(*flags, "--kv-cache-tokens", _CACHE_TOKENS) as server:
            return run_load(server, num_requests, 64)
