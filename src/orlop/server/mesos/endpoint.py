"""The scheduler API of a server that leads."""

import asyncio
import base64
import time
import uuid
from contextlib import suppress
from functools import partial

import structlog
from aiohttp import web

from orlop.control.core import Plan
from orlop.control.frameworks import calls, events, registry
from orlop.control.frameworks.master import Master, Session
from orlop.control.state import State
from orlop.mesos.stream import STREAM_ID
from orlop.model import mesos
from orlop.model.errors import Conflict, Forbidden, Invalid, OrlopError, Unauthorized, Unavailable
from orlop.model.records import Token
from orlop.pki.tokens import hash_secret, parse_token
from orlop.server.config import MesosConfig
from orlop.server.context import Context
from orlop.server.door import Door
from orlop.server.load import Load, Share
from orlop.server.mesos.announcing import announced, master_info
from orlop.server.mesos.door import new_app
from orlop.server.mesos.stream import EventStream
from orlop.server.writer import Writer

_JSON = "application/json"
_RETRY_S = 1.0
_LONGEST_SLEEP_S = 15.0  # The clock may be set meanwhile.

_Answers = tuple[Session, list[events.Event]]

log = structlog.get_logger()


async def serve_frameworks(server: Context) -> None:
    config, door = server.config.mesos, server.mesos_door
    if config and door:
        endpoint = await server.writer.read(partial(Endpoint, server.writer, config, door))
        async with door.serving(new_app(endpoint.handle)), announced(config.zookeeper, endpoint.info):
            await endpoint.run()


class Endpoint:
    def __init__(self, writer: Writer, config: MesosConfig, door: Door, state: State) -> None:
        self.info = master_info(door)
        self._writer = writer
        self._config = config
        self._load = Load()
        self._awake = asyncio.Event()
        self._master = Master(state, config.pool, config.offer_timeout_s, self.info)
        writer.on_commit.append(self._note)
        writer.on_reload.append(lambda: self._begin_again(writer.control.state))
        if config.pool not in state.pools:
            log.warning("frameworks get no offers until their pool is created", pool=config.pool)

    async def run(self) -> None:
        """Once this is cancelled, nothing more is stored. So streams that end with the term harm no task."""
        while True:
            self._awake.clear()
            try:
                if await self._writer.read(self._tick):
                    await self._writer.write(lambda state: self._master.keep_books(state))
            except Unavailable:
                await asyncio.sleep(_RETRY_S)
            except Exception:
                log.exception("a bug was met; please report it")
                await asyncio.sleep(_RETRY_S)
                await self._writer.read(self._begin_again)
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self._master.next_wake - time.time(), _LONGEST_SLEEP_S)):
                    await self._awake.wait()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        try:
            token = await self._authenticate(request)
            with self._load.admit(token) as share:
                call = await _read_call(request, share)
                if call.type == "SUBSCRIBE":
                    return await self._subscribe(request, token, call.payload)
                await self._apply(request, token, call)
            return web.Response(status=200 if call.type == "UPDATE_FRAMEWORK" else 202)
        except OrlopError as error:
            challenge = {"WWW-Authenticate": 'Basic realm="orlop"'} if isinstance(error, Unauthorized) else {}
            status = 503 if isinstance(error, Unavailable) else error.http_status
            return web.Response(status=status, text=str(error), headers=challenge)
        except ConnectionError:
            return web.Response(status=400, text="the connection was broken")
        finally:
            self._awake.set()

    def _note(self, plan: Plan) -> None:
        self._master.note(plan.changes)
        self._awake.set()

    def _tick(self, state: State) -> bool:
        self._master.tick(state)
        return self._master.has_books_to_keep(state)

    def _begin_again(self, state: State) -> None:
        """What was sent may not have been stored. Frameworks take this as they would a change of master."""
        for session in self._master.sessions.values():
            session.send(None)
        info = self.info | {"id": str(uuid.uuid4())}  # Offers' ids begin with it, and must not come twice.
        self._master = Master(state, self._config.pool, self._config.offer_timeout_s, info)
        self._awake.set()

    async def _authenticate(self, request: web.Request) -> Token:
        scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
        try:
            name, _, secret = (
                base64.b64decode(encoded if scheme.lower() == "basic" else "").decode().partition(":")
            )
            token_id = hash_secret(parse_token(secret).secret)
        except ValueError:
            raise Unauthorized(
                "this needs Basic authentication, with a user's name and a framework's token",
                "An admin makes one with `orlop mesos token`.",
            ) from None

        def check(state: State) -> Token:
            if (owner := registry.principal_of(state, token_id).id) != name:
                raise Unauthorized(f"the token is for the principal {owner}")
            return state.tokens[token_id]

        return await self._writer.read(check)

    async def _subscribe(
        self, request: web.Request, token: Token, call: mesos.Subscribe
    ) -> web.StreamResponse:
        if call.framework_info.principal not in ("", token.name):
            raise Invalid(f"framework_info.principal is not {token.name}, whose token this is")
        if STREAM_ID in request.headers:
            raise Invalid(f"SUBSCRIBE cannot have the header {STREAM_ID}")
        stream = EventStream(request)
        session = Session(str(uuid.uuid4()), "", token.id, stream.send)
        try:
            try:
                session.framework = await self._writer.write(
                    lambda state: self._master.register(state, call, token.id), token.name
                )
                await self._writer.read(
                    lambda state: self._master.connect(state, session, call.suppressed_roles)
                )
            except (Invalid, Conflict, Forbidden) as error:
                stream.send(events.error(str(error)))
                # Not at once, since pymesos asks again with no pause.
                asyncio.get_running_loop().call_later(_RETRY_S, stream.send, None)
            self._awake.set()
            return await stream.run(session.id)
        finally:
            self._master.disconnect(session)

    async def _apply(self, request: web.Request, token: Token, call: mesos.Call) -> None:
        stream_id = request.headers.get(STREAM_ID, "")

        def apply(state: State) -> _Answers:
            session = calls.session_of(self._master, state, call, token.id, stream_id)
            return session, calls.handle(self._master, state, session, call)

        def after_commit(outcome: "asyncio.Future[_Answers]") -> None:
            self._awake.set()
            if not outcome.cancelled() and not outcome.exception():
                _send(*outcome.result())

        if call.type in calls.WRITES:
            # The answers belong to the stream, and are owed even if this call's connection is lost.
            committed = self._writer.write(apply, token.name)
            committed.add_done_callback(after_commit)
            await asyncio.shield(committed)
        else:
            # Sent from within the read, so that no later update can overtake them.
            await self._writer.read(lambda state: _send(*apply(state)), token.name)


def _send(session: Session, answers: list[events.Event]) -> None:
    for event in answers:
        session.send(event)


async def _read_call(request: web.Request, share: Share) -> mesos.Call:
    if request.method != "POST":
        raise web.HTTPMethodNotAllowed(request.method, ["POST"])
    if "Content-Type" not in request.headers:
        raise Invalid("the call has no Content-Type")
    if request.content_type != _JSON:
        raise web.HTTPUnsupportedMediaType(text=f"Orlop takes calls as {_JSON} only, and not as protobuf")
    _check_size(request.content_length or 0)
    body = await share.read(request)
    _check_size(len(body))
    call = mesos.parse_call(body)
    accepted = {
        kind.partition(";")[0].strip() for kind in request.headers.get("Accept", _JSON).lower().split(",")
    }
    if call.type in ("SUBSCRIBE", "RECONCILE_OPERATIONS") and not accepted & {_JSON, "application/*", "*/*"}:
        raise web.HTTPNotAcceptable(text=f"Orlop sends events as {_JSON} only, and not as protobuf")
    return call


def _check_size(size: int) -> None:
    if size > mesos.MAX_CALL_BYTES:
        text = f"a call may have up to {mesos.MAX_CALL_BYTES >> 20} MiB"
        raise web.HTTPRequestEntityTooLarge(mesos.MAX_CALL_BYTES, size, text=text)
