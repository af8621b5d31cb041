"""Who may use the server: no web page but those named, and with a key only those who have it."""

import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi.security.utils import get_authorization_scheme_param
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from specstep.apps.server.errors import ApiError
from specstep.apps.server.limits import MAX_NAME_CHARACTERS

_OPEN_PATH = "/health"


@dataclass(frozen=True, kw_only=True)
class Access:
    """The rules that every request must pass.

    Any page in a browser can send a POST to any address, which its `Origin` gives away. One whose
    DNS name is then pointed at this machine can also read answers, which its `Host` gives away.

    Attributes:
        api_key: What clients must send, as a bearer token or as Anthropic's `x-api-key`.
        listens_on: The name or address that the server was told to listen on.
        is_loopback: Whether only this machine can reach it.
        allowed_hosts: Other names that it goes by, in lower case, such as a proxy's.
        allowed_origins: The pages that may call it and read its answers, as browsers name them.
    """

    api_key: str | None
    listens_on: str
    is_loopback: bool
    allowed_hosts: frozenset[str]
    allowed_origins: frozenset[str] = frozenset()

    def check(self, path: str, headers: Headers) -> None:
        """Raises a 403 for a foreign host or page, and a 401 for want of the key."""
        host, origin = headers.get("host"), headers.get("origin")
        # On a network, names that we cannot know lead here, unless the operator has listed them.
        knows_its_names = self.is_loopback or bool(self.allowed_hosts)
        if host and knows_its_names and not self._is_ours(_name_in(f"//{host}")):
            raise _foreign("Host", host)
        if origin is not None and not self._is_our_page(origin, host):
            raise _foreign("Origin", origin)
        if path != _OPEN_PATH and not self.has_key(headers):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    def has_key(self, headers: Headers) -> bool:
        """Says whether a request has the key, or needs none."""
        if self.api_key is None:
            return True
        scheme, token = get_authorization_scheme_param(headers.get("authorization"))
        sent = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        # Starlette decodes a header as Latin-1, so this gives back the bytes that were sent.
        return any(
            hmac.compare_digest(key.encode("latin-1"), self.api_key.encode()) for key in sent
        )

    def _is_ours(self, name: str) -> bool:
        if name in self.allowed_hosts or name in ("localhost", self.listens_on.lower()):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self.is_loopback
        except ValueError:
            return False

    def _is_our_page(self, origin: str, host: str | None) -> bool:
        """A page on another port of this machine is another program's."""
        name = _name_in(origin)
        is_same_origin = origin.partition("://")[2] == host
        is_named = name in self.allowed_hosts or origin in self.allowed_origins
        return is_named or (is_same_origin and self._is_ours(name))


class Gate:
    """Middleware that applies `Access` before routing, so that no route can be left out."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Refuses a request, or passes it on."""
        answer = self._app
        try:
            self._access.check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            answer = error.response(scope["path"])
        await answer(scope, receive, send)


def _name_in(url: str) -> str:
    try:
        return (urlsplit(url).hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _foreign(header: str, value: str) -> ApiError:
    message = (
        f"the {header} {value[:MAX_NAME_CHARACTERS]!r} is not this server's; "
        "its operator can add the name with --allowed-host"
    )
    if header == "Origin":
        message += ", or the page with --allowed-origin"
    return ApiError(403, message, code=f"foreign_{header.lower()}")
