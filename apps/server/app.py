"""The routes and their OpenAPI description."""

import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from specstep import __version__
from specstep.apps.server import tokenizing
from specstep.apps.server.access import Access, Gate
from specstep.apps.server.errors import ApiError
from specstep.apps.server.exchange import CLIENT_LEFT, Exchange
from specstep.apps.server.messages.answer import MessagesAnswer
from specstep.apps.server.messages.body import CountBody, MessagesBody
from specstep.apps.server.protocol import ChatBody, CompletionBody
from specstep.apps.server.responses.answer import ResponsesAnswer
from specstep.apps.server.responses.body import ResponsesBody
from specstep.apps.server.service import Service
from specstep.apps.server.tokenizing import DetokenizeBody, TokenizeBody

_SCHEMAS = "#/components/schemas/"
_GENERATING = (ChatBody, CompletionBody, ResponsesBody, MessagesBody)
_BODIES = (*_GENERATING, CountBody, TokenizeBody, DetokenizeBody)


def create_app(service: Service, access: Access) -> ASGIApp:
    """Makes the application."""
    # The interactive pages would load scripts from another host.
    app = FastAPI(title="specstep", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Gate, access=access)
    # This only puts the key in the description. The gate checks it.
    keyed = [Depends(HTTPBearer(auto_error=False))] if access.api_key else []
    for router in (_body_routes(service), _model_routes(service)):
        app.include_router(router, dependencies=keyed)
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

    bodies: list[Any] = [(body, "validation") for body in _BODIES]
    _, schemas = models_json_schema(bodies, ref_template=_SCHEMAS + "{model}")
    app.openapi().setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
    if not access.allowed_origins:
        return app
    # Around all the rest: a browser's first question has no key, and pages must see errors too.
    return CORSMiddleware(
        app,
        allow_origins=sorted(access.allowed_origins),
        allow_methods=("GET", "POST"),
        allow_headers=("*",),
        expose_headers=("x-request-id", "request-id", "retry-after"),
    )


def _body_routes(service: Service) -> APIRouter:
    async def open_exchange() -> AsyncIterator[Exchange]:
        async with Exchange(service) as exchange:
            yield exchange  # FastAPI comes back here after the response, however that ends.

    router, opened = APIRouter(), Depends(open_exchange)

    @router.post("/v1/chat/completions", openapi_extra=_takes(ChatBody))
    async def chat_completions(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Answers a conversation."""
        return await exchange.respond(request, ChatBody)

    @router.post("/v1/completions", openapi_extra=_takes(CompletionBody))
    async def completions(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Continues one prompt or several."""
        return await exchange.respond(request, CompletionBody)

    @router.post("/v1/responses", openapi_extra=_takes(ResponsesBody))
    async def responses(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Answers a conversation in the form of OpenAI's Responses, and stores nothing."""
        return await exchange.respond(request, ResponsesBody, ResponsesAnswer)

    @router.post("/v1/messages", openapi_extra=_takes(MessagesBody))
    async def messages(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Answers a conversation in Anthropic's form."""
        return await exchange.respond(request, MessagesBody, MessagesAnswer)

    @router.post("/v1/messages/count_tokens", openapi_extra=_takes(CountBody))
    async def count_tokens(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Counts the tokens of such a conversation's prompt."""
        return await exchange.look_up(request, CountBody, tokenizing.count_tokens)

    @router.post("/tokenize", openapi_extra=_takes(TokenizeBody))
    async def tokenize(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Gives the tokens of a text, or of a conversation's prompt."""
        return await exchange.look_up(request, TokenizeBody, tokenizing.tokenize)

    @router.post("/detokenize", openapi_extra=_takes(DetokenizeBody))
    async def detokenize(request: Request, exchange: Annotated[Exchange, opened]) -> Response:
        """Gives the text of tokens, special ones included."""
        return await exchange.look_up(request, DetokenizeBody, tokenizing.detokenize)

    return router


def _model_routes(service: Service) -> APIRouter:
    router = APIRouter()
    card = {
        "id": service.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "specstep",
        "max_model_len": service.llm.max_seq_len,
    }

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """Lists the one model."""
        return {"object": "list", "data": [card]}

    @router.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        """Describes the model."""
        service.check_model(model)
        return card

    @router.get("/tokenizer_info")
    async def tokenizer_info() -> dict[str, Any]:
        """Describes the tokenizer, its chat template and the formats that answers are read in."""
        return await service.in_worker(tokenizing.describe, service)

    return router


def _takes(body_type: type) -> dict[str, Any]:
    """Describes a body that the route reads itself, to keep its parsing off the event loop."""
    content = {"application/json": {"schema": {"$ref": _SCHEMAS + body_type.__name__}}}
    owner = "Anthropic" if body_type in (MessagesBody, CountBody) else "OpenAI"
    responses: dict[str, Any] = {"default": {"description": f"An error, in {owner}'s form."}}
    if body_type in _GENERATING:
        responses["200"] = {"content": {"text/event-stream": {}}}
    return {"requestBody": {"required": True, "content": content}, "responses": responses}


async def _on_error(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, ApiError):
        return error.response(path)
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path[:200]!r}"
        return ApiError(error.status_code, message).response(path, error.headers)
    return ApiError(500, "the server failed; its log has the cause").response(path)
