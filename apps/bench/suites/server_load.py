"""Many mixed requests at once on tiny models, some of them dropped midway."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import httpx

from specstep.apps.bench.engines.server import ServerProcess

_ROUNDS = 4
_DROPPED_ONE_IN = 10
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
_OPTIONS: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 0},
    {"top_k": 20, "top_p": 0.9},
    {"n": 3},
    {"stop": ["e", "ab"]},
    {"repetition_penalty": 1.2, "presence_penalty": 0.5},
    {"draft_len": 0},
    {"prompt_logprobs": 2},
    {"guided_regex": "[a-f]{5,30}"},
    {"guided_json": _SCHEMA},
    {"cache_salt": "tenant"},
    {"prediction": {"type": "content", "content": "word word word"}},
)


def run_load(server: ServerProcess, num_requests: int, num_clients: int) -> dict[str, Any]:
    """Sends the requests in rounds, and then each seeded one again, alone.

    Returns:
        Plain data: the count of each outcome, whether all pages came back, the resident memory
        after each round, and how many seeded answers differ from their solo ones.
    """
    answers: dict[int, Any] = {}
    outcomes: Counter[str] = Counter()
    memory, start = [], time.perf_counter()
    with ThreadPoolExecutor(num_clients) as clients:
        for first in range(_ROUNDS):
            numbers = range(first * num_requests // _ROUNDS, (first + 1) * num_requests // _ROUNDS)
            results = clients.map(partial(_ask, server), numbers)
            for number, (outcome, answer) in zip(numbers, results, strict=True):
                outcomes[outcome] += 1
                if outcome == "200" and "seed" in _request(number)[1]:
                    answers[number] = answer
            memory.append(server.process.memory_info().rss // 2**20)
    seconds, pages_back = time.perf_counter() - start, server.becomes_idle()
    return {
        "requests": num_requests,
        "clients": num_clients,
        "seconds": seconds,
        "outcomes": dict(outcomes),
        "pages_back": pages_back,
        "memory_mib": memory,
        "seeded": len(answers),
        "seeded_differ": sum(_ask(server, n)[1] != answer for n, answer in answers.items()),
    }


def _request(number: int) -> tuple[str, dict[str, Any]]:
    draw = random.Random(number)
    text = "word " * draw.randrange(30) + str(draw.randrange(100))
    body = {"max_tokens": draw.randint(1, 32), "stream": draw.random() < 0.5}
    body |= draw.choice(_OPTIONS) | {"return_token_ids": True}
    if draw.random() < 0.25:
        body["seed"] = number
    if draw.random() < 0.5:
        return "/v1/completions", body | {"prompt": text, "logprobs": draw.choice((None, 2))}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


def _ask(server: ServerProcess, number: int) -> tuple[str, dict[int, list[int]]]:
    """Returns a request's outcome, and the tokens of each choice."""
    path, body = _request(number)
    tokens: dict[int, list[int]] = {}
    try:
        if number % _DROPPED_ONE_IN == 0:
            _drop(server, path, body | {"max_tokens": 1000, "ignore_eos": True})
            return "dropped", tokens
        status, answer = server.call(path, body)
    except httpx.TransportError as error:
        return type(error).__name__, tokens
    for chunk in answer if isinstance(answer, list) else [answer]:
        if "error" in chunk:
            return f"{status} with an error", tokens
        for choice in chunk["choices"]:
            tokens.setdefault(choice["index"], []).extend(choice.get("token_ids", ()))
    return str(status), tokens


def _drop(server: ServerProcess, path: str, body: dict[str, Any]) -> None:
    """Hangs up at a stream's first event, or a moment after asking for a whole answer."""
    if body["stream"]:
        with server.stream(path, body) as response:
            next(response.iter_bytes())
    else:
        with suppress(httpx.ReadTimeout), server.stream(path, body, patience=0.05):
            pass
