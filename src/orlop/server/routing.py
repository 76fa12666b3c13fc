"""The route table, and what happens around every request: its token, its body and its errors."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import structlog
from aiohttp import web

from orlop.control.state import State
from orlop.model.errors import Forbidden, Invalid, OrlopError, Unauthorized
from orlop.model.limits import MAX_REQUEST_BYTES
from orlop.model.records import Receipt, Token
from orlop.model.views import Problem
from orlop.pki.tokens import hash_secret, parse_token
from orlop.server.context import Context

T = TypeVar("T")

_LONGEST_WAIT_S = 60
_ROLES = {
    "admin": "a user's token",
    "join": "a join token",
    "node": "a node's own token",
    "discovery": "a discovery token",
}
_REMEDIES = {
    "admin": "The server keeps one in admin.token.",
    "discovery": "Make one with `orlop network token`.",
}

log = structlog.get_logger()


@dataclass
class Call:
    """One request whose token has been accepted."""

    server: Context
    request: web.Request
    token: Token
    streaming: bool = False

    def path(self, name: str) -> str:
        return self.request.match_info[name]

    def text(self, name: str) -> str:
        return self.request.query.get(name, "")

    def flag(self, name: str) -> bool:
        if self.text(name) not in ("", "true", "false"):
            raise Invalid(f"{name} must be true or false")
        return self.text(name) == "true"

    def number(self, name: str) -> float | None:
        if not self.text(name):
            return None
        try:
            if math.isfinite(value := float(self.text(name))) and 0 <= value < 2**53:
                return value
        except ValueError:
            pass
        raise Invalid(f"{name} must be a number, and not negative")

    async def body(self, kind: type[T]) -> T:
        if (self.request.content_length or 0) > MAX_REQUEST_BYTES:
            raise Invalid(f"the request has more than {MAX_REQUEST_BYTES >> 20} MiB")
        try:
            return msgspec.json.decode(await self.request.read() or b"{}", type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Invalid(f"the request's body is wrong: {error}") from error

    async def read(self, query: Callable[[State], T]) -> T:
        return await self.server.writer.read(query, self.token.name)

    async def write(self, command: Callable[[State], object]) -> msgspec.Raw:
        """With an Idempotency-Key, a repeated request gets the first one's answer, and changes nothing."""
        key = self.request.headers.get("Idempotency-Key", "")
        if len(key) > 128 or not key.isascii():
            raise Invalid("an Idempotency-Key is up to 128 ASCII characters")
        receipt_id = f"{key} {self.token.name} {self.request.method} {self.request.raw_path}"

        def once(state: State) -> bytes:
            if key and receipt_id in state.receipts:
                return state.receipts[receipt_id].answer
            answer = msgspec.json.encode(command(state) or {})
            if key:
                state.put(Receipt(receipt_id, state.now, answer))
            return answer

        return msgspec.Raw(await self.server.writer.write(once, self.token.name))

    async def wait_for_change(self, subject: str, longest_s: float = _LONGEST_WAIT_S) -> None:
        """Honours `after`, a version that the caller has seen, and `wait`, in seconds."""
        after, wait_s = self.number("after"), self.number("wait")
        if after is not None and wait_s:
            await self.server.watch.changed(subject, int(after), min(wait_s, longest_s))

    async def stream(self, content_type: str, headers: dict[str, str] | None = None) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": content_type, **(headers or {})})
        await response.prepare(self.request)
        self.streaming = True
        return response

    def drop(self) -> None:
        if self.request.transport:
            self.request.transport.abort()


Handler = Callable[[Call], Awaitable[Any]]


class Route(NamedTuple):
    method: str
    path: str
    role: str
    handler: Handler


class Routes(list[Route]):
    def add(self, method: str, path: str, role: str = "admin") -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, f"/v1{path}", role, handler))
            return handler

        return register


def build_app(server: Context, routes: list[Route]) -> web.Application:
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_as_problem])
    for route in routes:
        app.router.add_route(route.method, route.path, _guarded(server, route))
    return app


def _guarded(server: Context, route: Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def handle(request: web.Request) -> web.StreamResponse:
        call = Call(server, request, await _authenticate(server, request, route.role))
        try:
            answer = await route.handler(call)
        except Exception:
            if call.streaming:
                call.drop()  # The status has been sent. A cut stream is the only way left to show a failure.
            raise
        if isinstance(answer, web.StreamResponse):
            return answer
        return web.Response(body=msgspec.json.encode(answer), content_type="application/json")

    return handle


async def _authenticate(server: Context, request: web.Request, role: str) -> Token:
    scheme, _, text = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthorized("the request has no token", "Set ORLOP_TOKEN.")
    try:
        token_id = hash_secret(parse_token(text).secret)
    except Invalid as error:
        raise Unauthorized(error.message, error.hint) from None
    token, now = await server.writer.read(lambda state: (state.tokens.get(token_id), state.now))
    remedy = _REMEDIES.get(role, "Make a join token with `orlop node token`.")
    if token is None:
        raise Unauthorized("the server does not know this token", remedy)
    if 0 < token.expires_at < now:
        raise Unauthorized("the token has expired", remedy)
    if token.role != role:
        raise Forbidden(f"this needs {_ROLES[role]}, and was given {_ROLES[token.role]}", remedy)
    return token


@web.middleware
async def _as_problem(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except OrlopError as error:
        status, problem = error.http_status, Problem(error.code, error.message, error.hint)
    except web.HTTPException as error:
        code = "not_found" if error.status == 404 else "invalid"
        status, problem = error.status, Problem(code, f"{request.method} {request.path}: {error.reason}", "")
    except ConnectionError:
        status, problem = 400, Problem("invalid", "the connection was broken", "")
    except Exception:
        log.exception("a bug was met; please report it", path=request.path)
        status, problem = 500, Problem("failed", "the server met a bug", "Its log has the details.")
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return web.Response(
        status=status, body=msgspec.json.encode(problem), content_type="application/json", headers=headers
    )
