"""Hands the bodies of an OpenAI batch file to the server's own code. It needs the `serve` extra."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from specstep.apps.files.input_file import InputLine
from specstep.apps.lines.order import Order, RefusedBody
from specstep.apps.server.answers import Answer
from specstep.apps.server.blocks import BlockAnswer
from specstep.apps.server.errors import ApiError
from specstep.apps.server.exchange import Exchange
from specstep.apps.server.fields import RequestBody
from specstep.apps.server.limits import Bounds
from specstep.apps.server.order import make_jobs
from specstep.apps.server.protocol import ChatBody, CompletionBody
from specstep.apps.server.responses.answer import ResponsesAnswer
from specstep.apps.server.responses.body import ResponsesBody
from specstep.apps.server.service import Service
from specstep.apps.server.writing import to_json
from specstep.core.outputs import RequestOutput
from specstep.executor.job import Job
from specstep.llm import LLM

_BODIES: dict[str, type[RequestBody]] = {
    "/v1/chat/completions": ChatBody,
    "/v1/completions": CompletionBody,
    "/v1/responses": ResponsesBody,
}
_MAX_BODY_BYTES = 200 * 2**20  # What OpenAI allows a whole file.


class BatchServer:
    """A server that does not listen.

    Args:
        llm: The models.
        model: Their name in the responses. A body may give any other.
        defaults: Fields for the bodies that lack them.
        generation_config: See `Service`.
    """

    def __init__(
        self, llm: LLM, model: str, defaults: Mapping[str, Any], generation_config: str
    ) -> None:
        bounds = Bounds(
            vocab_size=llm.engine.vocab_size,
            max_seq_len=llm.max_seq_len,
            num_places=sys.maxsize,
            max_body_bytes=_MAX_BODY_BYTES,
            client_timeout=0,
        )
        self._service, self._defaults = Service(llm, model, bounds, generation_config), defaults

    def order(self, line: InputLine, remake: Callable[[Job], Job]) -> Order:
        """Checks a line's body and makes its jobs, or raises `RefusedBody`.

        Args:
            line: One without an error.
            remake: Turns each of the server's jobs into the one to run.
        """
        service, url, given = self._service, line.fields["url"], line.fields["body"]
        defaults = dict(self._defaults)
        if _BODIES.get(url) is ResponsesBody:
            defaults["max_output_tokens"] = defaults.pop("max_tokens", None)
        defaults = {name: value for name, value in defaults.items() if given.get(name) is None}
        data = json.dumps(given | defaults | {"model": service.model}).encode()
        with _as_refusal():
            if url not in _BODIES:
                message = f"the url {url[:100]!r} is not one of {', '.join(_BODIES)}"
                raise ApiError(404, message, code="invalid_url")
            asked, body = Exchange(service).parse(data, _BODIES[url])
            if body.stream:
                raise ApiError(400, "a batch cannot stream; remove 'stream'", param="stream")
            jobs = list(map(remake, make_jobs(service.llm, body, service.bounds)))
        answer = (
            ResponsesAnswer(asked, jobs[0], service.model)
            if isinstance(asked, ResponsesBody)
            else Answer(body, jobs, service.model, service.logprob_writer)
        )
        return Order(jobs, partial(self._respond, answer))

    def _respond(
        self, answer: Answer | BlockAnswer, results: list[RequestOutput]
    ) -> dict[str, Any]:
        with _as_refusal():
            self._service.supervisor.check_parts(results)
            answer.add(results)
            return json.loads(to_json(answer.whole(), is_long=False))


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise RefusedBody(str(error), error.status, error.body()) from None
