"""The route table, and what happens around every request: its token, its body and its errors."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import structlog
from aiohttp import web

from orlop.control.core import Plan
from orlop.control.state import State
from orlop.model.errors import Invalid, OrlopError
from orlop.model.records import App, Receipt, Token, User
from orlop.model.views import Problem
from orlop.server import access
from orlop.server.channels import hang_up
from orlop.server.context import Context
from orlop.server.load import Load, Share
from orlop.server.meters import measure_requests
from orlop.server.slices import is_long, json_in_slices

T = TypeVar("T")

_LONGEST_WAIT_S = 60

log = structlog.get_logger()


@dataclass(eq=False)
class Call:
    """One request whose token has been accepted."""

    server: Context
    request: web.Request
    token: Token
    role: str  # That the route needs.
    share: Share
    streaming: bool = False

    def authorize(self, state: State) -> None:
        """Again with each read and write, since a token or an app may have changed hands meanwhile."""
        access.authorize(state, self.token.id, self.role, access.app_of(state, self.request))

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
        try:
            body = msgspec.json.decode(await self.share.read(self.request) or b"{}", type=kind)
            # JSON has integers of any size. One that the store cannot hold would fail a whole commit.
            msgspec.msgpack.encode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Invalid(f"the request's body is wrong: {error}") from error
        except OverflowError:
            raise Invalid("the request's body has an integer of more than 64 bits") from None
        return body

    async def read(self, query: Callable[[State], T]) -> T:
        def allowed(state: State) -> T:
            self.authorize(state)
            return query(state)

        return await self.server.writer.read(allowed, self.token.name)

    async def write(self, command: Callable[[State], object]) -> msgspec.Raw:
        """With an Idempotency-Key, a repeated request gets the first one's answer, and changes nothing."""
        key = self.request.headers.get("Idempotency-Key", "")
        if len(key) > 128 or not key.isascii():
            raise Invalid("an Idempotency-Key is up to 128 ASCII characters")
        receipt_id = f"{key} {self.token.name} {self.request.method} {self.request.raw_path}"

        def once(state: State) -> bytes:
            if key and receipt_id in state.receipts:
                return state.receipts[receipt_id].answer
            self.authorize(state)
            answer = msgspec.json.encode({} if (result := command(state)) is None else result)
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

    async def listing(self, answer: object) -> object:
        """What a handler returns for an answer that may be long. If it is, it is made as it is sent."""
        if not is_long(answer):
            return answer
        response = await self.stream("application/json")
        async for part in json_in_slices(answer, self.server.slicing):
            await response.write(part)
        return response

    def drop(self) -> None:
        hang_up(self.request, abort=True)


Handler = Callable[[Call], Awaitable[Any]]


class Route(NamedTuple):
    method: str
    path: str
    role: str
    handler: Handler


@dataclass(frozen=True)
class Streams:
    """In a handler's return annotation, tells the OpenAPI document of content that is not plain JSON."""

    gives: str = ""  # A media type, or "websocket".
    takes: str = ""
    item: Any = None  # The type of each line that it gives, or else of its one JSON answer.


class Routes(list[Route]):
    def add(self, method: str, path: str, role: str = "admin") -> Callable[[Handler], Handler]:
        def register(handler: Handler) -> Handler:
            self.append(Route(method, f"/v1{path}", role, handler))
            return handler

        return register


def build_app(server: Context, routes: list[Route]) -> web.Application:
    app = web.Application(middlewares=[measure_requests, as_problem])
    door = _Door(server)
    for route in routes:
        app.router.add_route(route.method, route.path, partial(door.handle, route))
    return app


class _Door:
    """Every request comes through here."""

    def __init__(self, server: Context) -> None:
        self._server = server
        self._load = Load()
        self._calls: set[Call] = set()  # Users' only. An agent is told when its node is removed.
        server.writer.on_commit.append(self._end_forbidden_streams)

    async def handle(self, route: Route, request: web.Request) -> web.StreamResponse:
        token_id = access.token_id_of(request)
        token = await self._server.writer.read(
            lambda state: access.authorize(state, token_id, route.role, access.app_of(state, request))
        )
        with self._load.admit(token) as share:
            call = Call(self._server, request, token, route.role, share)
            if token.role == "user":
                self._calls.add(call)
            try:
                answer = await route.handler(call)
                if isinstance(answer, web.StreamResponse):
                    return answer
                response = web.Response(body=msgspec.json.encode(answer), content_type="application/json")
                # Sent from here, so that an answer that is not being read still counts as a request.
                await response.prepare(request)
                await response.write_eof()
                return response
            except Exception:
                if call.streaming:
                    call.drop()  # The status has been sent. A cut stream is the only way left to show it.
                raise
            finally:
                self._calls.discard(call)

    def _end_forbidden_streams(self, plan: Plan) -> None:
        if self._calls and any(c.before and c.kind in (Token, User, App) for c in plan.changes):
            for call in [call for call in self._calls if call.streaming]:
                try:
                    call.authorize(self._server.writer.control.state)
                except OrlopError:
                    call.drop()


@web.middleware
async def as_problem(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    headers: dict[str, str] = {}
    try:
        return await handler(request)
    except OrlopError as error:
        status, problem = error.http_status, Problem(error.code, error.message, error.hint)
    except web.HTTPException as error:
        code = "not_found" if error.status == 404 else "invalid"
        headers = {name: value for name, value in error.headers.items() if name == "Allow"}
        status, problem = error.status, Problem(code, f"{request.method} {request.path}: {error.reason}", "")
    except ConnectionError:
        status, problem = 400, Problem("invalid", "the connection was broken", "")
    except web.RequestPayloadError:
        status, problem = 400, Problem("invalid", "the request's body is not encoded as its headers say", "")
    except Exception:
        log.exception("a bug was met; please report it", path=request.path)
        status, problem = 500, Problem("failed", "the server met a bug", "Its log has the details.")
    if status in (429, 503):
        headers["Retry-After"] = "1"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.Response(
        status=status, body=msgspec.json.encode(problem), content_type="application/json", headers=headers
    )
