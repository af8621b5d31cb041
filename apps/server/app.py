"""The routes and their OpenAPI description."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specstep import __version__
from specstep.apps.server.access import Access, Gate
from specstep.apps.server.errors import ApiError
from specstep.apps.server.exchange import CLIENT_LEFT, Exchange
from specstep.apps.server.protocol import ChatBody, CompletionBody
from specstep.apps.server.service import Service

_SCHEMAS = "#/components/schemas/"


def create_app(service: Service, access: Access) -> FastAPI:
    """Makes the application."""
    # The interactive pages would load scripts from another host.
    app = FastAPI(title="specstep", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Gate, access=access)
    # This only puts the key in the description. The gate checks it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if access.api_key else []
    app.include_router(_openai_routes(service), dependencies=keyed)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _on_error)

    @app.get("/health")
    async def health(request: Request) -> dict[str, str]:
        """Succeeds while the engine runs. It needs no key, and gives a cause only with one."""
        try:
            service.supervisor.check_health()
        except ApiError as error:
            if access.has_key(request.headers):
                raise
            raise ApiError(error.status, "the engine is not running", code=error.code) from None
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, dependencies=keyed)
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    bodies: list[Any] = [(ChatBody, "validation"), (CompletionBody, "validation")]
    _, schemas = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    return app


def _openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1")
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "specstep",
        "max_model_len": service.llm.max_seq_len,
    }

    async def open_exchange() -> AsyncIterator[Exchange]:
        async with Exchange(service) as exchange:
            yield exchange  # FastAPI comes back here after the response, however that ends.

    opened = Depends(open_exchange)

    @router.post("/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat_completions(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Answers a conversation."""
        return await exchange.respond(request, ChatBody)

    @router.post("/completions", openapi_extra=_takes(CompletionBody))
    async def completions(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Continues one prompt or several."""
        return await exchange.respond(request, CompletionBody)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        """Lists the one model."""
        return {"object": "list", "data": [card]}

    @router.get("/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        """Describes the model."""
        service.check_model(model)
        return card

    return router


def _takes(body_type: type) -> dict[str, Any]:
    """Describes a body that the route reads itself, to keep its parsing off the event loop."""
    content = {"application/json": {"schema": {"$ref": _SCHEMAS + body_type.__name__}}}
    responses = {
        "200": {"content": {"text/event-stream": {}}},
        "default": {"description": "An error, in OpenAI's form."},
    }
    return {"requestBody": {"required": True, "content": content}, "responses": responses}


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path'][:200]!r}"
        return ApiError(error.status_code, message).response(error.headers)
    return ApiError(500, "the server failed; its log has the cause").response()
