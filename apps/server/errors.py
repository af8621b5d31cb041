"""Errors, in OpenAI's form or in Anthropic's."""

from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_ROUTES = "/v1/messages"
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
}


class ApiError(Exception):
    """An error that the client is told.

    Args:
        status: The HTTP status.
        message: One line that names the cause.
        param: The field at fault.
        code: A name for programs to match.
    """

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        """Returns the JSON for a response, or for the last event of a stream."""
        usual = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": str(self), "type": _TYPES.get(self.status, usual)}
        return {"error": error | {"param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        """Returns the same for Anthropic's clients."""
        usual = "api_error" if self.status >= 500 else "invalid_request_error"
        error = {"type": _ANTHROPIC_TYPES.get(self.status, usual), "message": str(self)}
        return {"type": "error", "error": error}

    def response(self, path: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
        """Returns the whole response, in the form of the route that was asked for."""
        body = self.anthropic_body() if path.startswith(_ANTHROPIC_ROUTES) else self.body()
        usual = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return JSONResponse(body, self.status, headers or usual.get(self.status))
