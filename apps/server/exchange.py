"""One request to generate, from its first byte to the last of its answer."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any, Self

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from specstep.apps.server import sizes
from specstep.apps.server.answers import Answer
from specstep.apps.server.errors import ApiError
from specstep.apps.server.metrics import JobTimer
from specstep.apps.server.order import make_jobs
from specstep.apps.server.protocol import Body
from specstep.apps.server.reading import read_object
from specstep.apps.server.service import Service
from specstep.apps.server.writing import DONE, to_events, to_json
from specstep.core.outputs import RequestOutput

CLIENT_LEFT = 499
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

    async def respond(self, request: Request, body_type: type[Body]) -> Response:
        """Returns the response, or raises `ApiError` or `ClientDisconnect`."""
        self._service.supervisor.check()
        self._held.enter_context(self._service.places.hold(1))
        data = await self._read_body(request)
        return await _unless_client_leaves(request, self._answer(data, body_type))

    async def _read_body(self, request: Request) -> bytes:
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

    def parse(self, data: bytes, body_type: type[Body]) -> Body:
        """Reads and checks a body, or raises `ApiError`. Batch files come in here too."""
        bounds = self._service.bounds
        fields = read_object(data, bounds)
        sizes.check_lengths(fields, bounds)
        body = body_type.read(fields)
        self._service.check_model(body.model)
        sizes.check_options(body, bounds)
        return body

    async def _answer(self, data: bytes, body_type: type[Body]) -> Response:
        service = self._service
        body = await service.in_worker(self.parse, data, body_type)
        self._held.enter_context(service.places.hold(body.num_choices - 1))
        jobs = await service.in_worker(make_jobs, service.llm, body, service.bounds)
        for job in jobs:
            job.listeners.append(JobTimer(service.metrics, job, self._arrival).update)
        answer = Answer(body, jobs, service.model, service.logprob_writer)
        results = service.supervisor.results(jobs, is_eager=body.stream)
        self._held.push_async_callback(results.aclose)
        headers = {"x-request-id": answer.id, "cache-control": "no-cache"}
        if body.stream:
            events = self._events(answer, results)
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        async for parts in results:
            answer.add(parts)
        whole = await self._render(to_json, answer.whole, answer)
        headers["content-length"] = str(len(whole))
        return StreamingResponse(self._end(whole), headers=headers, media_type="application/json")

    async def _events(
        self, answer: Answer, results: AsyncIterator[list[RequestOutput]]
    ) -> AsyncIterator[bytes]:
        try:
            async for parts in results:
                answer.add(parts)
                async for piece in _slices(await self._render(to_events, answer.chunks, answer)):
                    yield piece
            last, status = answer.usage_chunks(), 200
        except ApiError as error:
            last, status = [error.body()], error.status
        yield to_events(last) + DONE
        self._status = status

    async def _end(self, data: bytes) -> AsyncIterator[bytes]:
        async for piece in _slices(data):
            yield piece
        self._status = 200

    async def _render(
        self, encode: Callable[..., bytes], take: Callable[[], Any], answer: Answer
    ) -> bytes:
        if answer.is_slow_to_write:
            return await self._service.in_worker(lambda: encode(take(), is_long=True))
        return encode(take(), is_long=False)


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
