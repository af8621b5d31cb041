"""llama.cpp, through its server on loopback."""

import json
import socket
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from typing import Any

from specstep.apps.bench.engines.base import Timing, Work
from specstep.apps.bench.engines.process import HOST, Child
from specstep.core.errors import SpecstepError

_REPLY_SECONDS = 3600


@dataclass(frozen=True, kw_only=True)
class LlamaSpec:
    """One server. Requests cannot change its speculation, so each setting has its own.

    Attributes:
        server: The path of `llama-server`.
        gguf: The target. Servers map the file, and so share its memory.
        context: The tokens that each slot holds.
        flags: Those for speculation, and the user's own.
        slots: The requests that run at once.
        reuses_prefill: Whether work that repeats the last prompts may find them cached.
    """

    server: str
    gguf: str
    context: int
    flags: tuple[str, ...] = ()
    slots: int = 1
    reuses_prefill: bool = False

    def start(self, threads: int) -> "LlamaServer":
        """See `EngineSpec.start`."""
        return LlamaServer(self, threads)


def speculation_flags(
    draft: tuple[str, int, float] | None = None, ngram: tuple[int, int] | None = None
) -> tuple[str, ...]:
    """Returns the flags for either kind, or for both: the model then drafts where nothing matches.

    Args:
        draft: The model's file, the most drafts, and the probability below which it stops.
        ngram: The length of a match, and of the copy that follows it.
    """
    kinds, flags = [], list[object]()
    if draft:
        gguf, length, p_min = draft
        kinds.append("draft-simple")
        flags += ["--model-draft", gguf, "--spec-draft-n-max", length, "--spec-draft-p-min", p_min]
    if ngram:
        kinds.append("ngram-simple")
        flags += ["--spec-ngram-simple-size-n", ngram[0], "--spec-ngram-simple-size-m", ngram[1]]
    return ("--spec-type", ",".join(kinds), *map(str, flags))


class LlamaServer(Child):
    """An `Engine`. Its times are the server's own, so HTTP costs it nothing."""

    def __init__(self, spec: LlamaSpec, threads: int) -> None:
        self._spec = spec
        self._last_prompts: list[list[int]] = []
        with socket.create_server((HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        options = {
            "--model": spec.gguf,
            "--host": HOST,
            "--port": self._port,
            "--threads": threads,
            "--ctx-size": spec.context * spec.slots,
            "--parallel": spec.slots,
            "--cache-ram": 0,
        }
        command = [spec.server, *(str(word) for pair in options.items() for word in pair)]
        super().__init__("llama-server", [*command, *spec.flags], threads)
        self.wait_for(self._is_ready)

    def run(self, work: Work) -> Timing:
        """See `Engine.run`."""
        is_repeat, self._last_prompts = work.prompts == self._last_prompts, work.prompts
        # Its default chain has a top-k and a min-p, and applies the temperature last.
        sampling = {"samplers": ["temperature", "top_p"], "top_p": work.top_p}
        body = {
            "prompt": work.prompts,
            "n_predict": work.max_tokens,
            "temperature": work.temperature,
            "ignore_eos": work.ignore_eos,
            "cache_prompt": self._spec.reuses_prefill and is_repeat,
            **(sampling if work.temperature else {"samplers": ["top_k"], "top_k": 1}),
        }
        with self.awake():
            try:
                status, text = self._request("POST", "/completion", json.dumps(body))
            except (OSError, HTTPException):
                raise self.failure("did not answer") from None
        if status != 200:
            raise SpecstepError(f"llama-server refused a request with {status}: {text[:300]}")
        reply = json.loads(text)
        slots = [slot["timings"] for slot in (reply if isinstance(reply, list) else [reply])]
        return self._to_timing(work, slots)

    def _to_timing(self, work: Work, slots: list[dict[str, Any]]) -> Timing:
        def total(name: str) -> int:
            return sum(slot.get(name, 0) for slot in slots)

        # `predicted_n` counts the first token, but `predicted_ms` starts after it.
        decode_tokens = total("predicted_n") - len(slots)
        first_ms = max(slot["prompt_ms"] for slot in slots)
        last_ms = max(slot["prompt_ms"] + slot["predicted_ms"] for slot in slots)
        return Timing(
            prompt_tokens=sum(map(len, work.prompts)),
            cached_tokens=total("cache_n"),
            new_tokens=total("predicted_n"),
            first_token_seconds=first_ms / 1000,
            decode_tokens=decode_tokens,
            decode_seconds=(last_ms - first_ms) / 1000,
            steps=decode_tokens - total("draft_n_accepted"),
            drafted=total("draft_n"),
            accepted=total("draft_n_accepted"),
            peak_bytes=self.peak_bytes(),
        )

    def _is_ready(self) -> bool:
        with suppress(OSError, HTTPException):  # It is not listening yet.
            return self._request("GET", "/health")[0] == 200
        return False

    def _request(self, method: str, path: str, body: str | None = None) -> tuple[int, str]:
        with closing(HTTPConnection(HOST, self._port, timeout=_REPLY_SECONDS)) as connection:
            connection.request(method, path, body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read().decode(errors="replace")
