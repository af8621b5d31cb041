"""One request with a body, from its first byte to the last of its answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, Self, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from specstep.apps.server import sizes
from specstep.apps.server.answers import Answer
from specstep.apps.server.blocks import BlockAnswer
from specstep.apps.server.errors import ApiError
from specstep.apps.server.fields import RequestBody
from specstep.apps.server.metrics import JobTimer
from specstep.apps.server.order import make_jobs
from specstep.apps.server.protocol import Body, TranslatedBody
from specstep.apps.server.reading import read_object
from specstep.apps.server.service import Service
from specstep.apps.server.writing import to_json
from specstep.core.outputs import RequestOutput

B = TypeVar("B", bound=RequestBody)

CLIENT_LEFT = 499
# A comment. It shows proxies and clients that a stream lives while a tool call is held back.
_STILL_HERE = b":\n\n"
_SLICE_BYTES = 64 * 1024


class Exchange:
    """Reads a request, runs it and answers.

    It stays entered until the response has been sent or its client has left. Leaving it aborts
    what still runs, frees the request's places and counts its status.
    """

    def __init__(self, service: Service) -> None:
        self._service, self._held = service, AsyncExitStack()
        self._arrival = time.monotonic()
        self._status = CLIENT_LEFT  # Until the answer's last byte has gone.

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        await self._held.aclose()
        if error and not isinstance(error, ClientDisconnect):
            self._status = error.status if isinstance(error, ApiError) else 500
        self._service.metrics.count_response(self._status)

    async def respond(
        self,
        request: Request,
        body_type: type[RequestBody],
        answer_type: type[BlockAnswer] | None = None,
    ) -> Response:
        """Returns the response, or raises `ApiError` or `ClientDisconnect`.

        Args:
            request: The client's.
            body_type: What its body must be.
            answer_type: Writes the answer to a `TranslatedBody`.
        """
        data = await self._read_body(request)
        return await _unless_client_leaves(request, self._answer(data, body_type, answer_type))

    async def look_up(
        self, request: Request, body_type: type[B], find: Callable[[Service, B], Any]
    ) -> Response:
        """Answers with what `find` makes of a body, and generates nothing."""
        data = await self._read_body(request)

        def work() -> bytes:
            return to_json(find(self._service, self._read(data, body_type)), is_long=True)

        async def answer() -> Response:
            return self._whole(await self._service.in_worker(work), {})

        return await _unless_client_leaves(request, answer())

    async def _read_body(self, request: Request) -> bytes:
        self._service.supervisor.check()
        self._held.enter_context(self._service.places.hold(1))
        bounds, body = self._service.bounds, bytearray()
        too_large = ApiError(413, f"the body is larger than {bounds.max_body_bytes} bytes")
        if int(request.headers.get("content-length", 0)) > bounds.max_body_bytes:
            raise too_large
        try:
            async with asyncio.timeout(bounds.client_timeout):
                async for chunk in request.stream():
                    if len(body) + len(chunk) > bounds.max_body_bytes:
                        raise too_large
                    if len(body) + len(chunk) > _SLICE_BYTES:  # Small requests always have room.
                        self._held.enter_context(self._service.body_bytes.hold(len(chunk)))
                    body += chunk
        except TimeoutError:
            raise ApiError(408, f"the body took over {bounds.client_timeout:g} s") from None
        return bytes(body)

    def _read(self, data: bytes, body_type: type[B]) -> B:
        fields = read_object(data, self._service.bounds)
        sizes.check_lengths(fields, self._service.bounds)
        body = body_type.read(fields)
        self._service.check_model(body.model)
        return body

    def parse(self, data: bytes, body_type: type[RequestBody]) -> tuple[Any, Body]:
        """Returns a body as it came and as it runs, or raises `ApiError`. Batch files use it."""
        given: Any = self._read(data, body_type)
        body = given.as_chat() if isinstance(given, TranslatedBody) else given
        body.fill(self._service.defaults)
        sizes.check_options(body, self._service.bounds)
        return given, body

    async def _answer(
        self, data: bytes, body_type: type[RequestBody], answer_type: type[BlockAnswer] | None
    ) -> Response:
        service = self._service
        given, body = await service.in_worker(self.parse, data, body_type)
        self._held.enter_context(service.places.hold(body.num_choices - 1))
        jobs = await service.in_worker(make_jobs, service.llm, body, service.bounds)
        for job in jobs:
            job.listeners.append(JobTimer(service.metrics, job, self._arrival).update)
        answer = (
            answer_type(given, jobs[0], service.model)
            if answer_type
            else Answer(body, jobs, service.model, service.logprob_writer)
        )
        results = service.supervisor.results(jobs, is_eager=body.stream)
        self._held.push_async_callback(results.aclose)
        headers = {answer.id_header: answer.id, "cache-control": "no-cache"}
        if body.stream:
            events = self._events(answer, results)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        async for parts in results:
            answer.add(parts)
        whole = await self._render(lambda is_long: to_json(answer.whole(), is_long=is_long), answer)
        return self._whole(whole, headers)

    async def _events(
        self, answer: Answer | BlockAnswer, results: AsyncIterator[list[RequestOutput]]
    ) -> AsyncIterator[bytes]:
        try:
            async for parts in results:
                answer.add(parts)
                async for piece in _slices(
                    await self._render(answer.events, answer) or _STILL_HERE
                ):
                    yield piece
            last, status = answer.last_events(None), 200
        except ApiError as error:
            last, status = answer.last_events(error), error.status
        yield last
        self._status = status

    def _whole(self, data: bytes, headers: dict[str, str]) -> Response:
        headers["content-length"] = str(len(data))
        return StreamingResponse(self._end(data), headers=headers, media_type="application/json")

    async def _end(self, data: bytes) -> AsyncIterator[bytes]:
        async for piece in _slices(data):
            yield piece
        self._status = 200

    async def _render(self, write: Callable[..., bytes], answer: Answer | BlockAnswer) -> bytes:
        if answer.is_slow_to_write:
            return await self._service.in_worker(lambda: write(is_long=True))
        return write(is_long=False)


async def _slices(data: bytes) -> AsyncIterator[bytes]:
    """Cuts data up, so that what a slow client has not taken is not buffered again."""
    for start in range(0, len(data), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)  # Sending yields only to a client that falls behind.
        yield data[start : start + _SLICE_BYTES]


async def _unless_client_leaves(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Starlette watches a client only while it streams. After the body, any message is the last."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
        await asyncio.wait((working, leaving))
