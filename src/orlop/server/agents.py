"""The connected agents, and telling them what has been committed."""

import time
from collections.abc import Callable
from functools import cache, partial

import msgspec
import structlog
from aiohttp import WSMsgType, web

from orlop.control import orders
from orlop.control.core import Plan
from orlop.control.directory import Directory
from orlop.control.state import State
from orlop.model.errors import Conflict, Invalid, Unauthorized, Unavailable
from orlop.model.node import Usage
from orlop.model.records import Node
from orlop.model.wire import (
    OLDEST_PROTOCOL,
    PROTOCOL,
    Bundle,
    Heartbeat,
    Hello,
    Refusal,
    Report,
    Servers,
    ToServer,
)
from orlop.pki.sealing import Sealer
from orlop.server.courier import Courier
from orlop.server.link import Link
from orlop.server.secrets import open_bundle
from orlop.server.writer import Writer

_DECODER = msgspec.msgpack.Decoder(ToServer)
_HELLO_TIMEOUT_S = 30
_ECHO = Heartbeat()
_NOTHING_NEW = Report()

log = structlog.get_logger()


class _Greeting(msgspec.Struct):
    protocol: int


class Agents:
    def __init__(self, writer: Writer, sealer: Sealer) -> None:
        self._writer = writer
        self._sealer = sealer
        self._courier = Courier(writer)
        self.links: dict[str, Link] = {}
        self.measured: dict[str, dict[str, Usage]] = {}  # By node, and then by task.
        self.start_over()
        writer.on_commit.append(self._publish)
        writer.on_reload.append(self.start_over)

    def start_over(self) -> None:
        """Each agent connects again, and so gets its whole assignment."""
        for link in list(self.links.values()):
            link.close()
        self._directory = Directory(self._writer.control.state)

    async def serve(self, name: str, socket: web.WebSocketResponse, drop: Callable[[], None]) -> None:
        link = None
        try:
            hello = await self._receive(socket, is_first=True)
            if not isinstance(hello, Hello):
                return
            if await self._writer.read(lambda _: self._writer.control.lacks_history(hello.fence)):
                await self._writer.write(lambda _: self._writer.control.doubt_history(hello.fence))
            # An agent that has lost its files counts on from its assignment, which must hold its last report.
            if earlier := self.links.get(name):
                earlier.close()
            await self._writer.reported(name)
            link = await self._writer.read(lambda state: self._connect(state, name, socket, drop))
            link.report(Report(facts=hello.facts))
            self._heard(name)
            while message := await self._receive(socket):
                self._heard(name)
                if isinstance(message, Report):
                    self._take_report(link, message)
                else:
                    link.send(_ECHO)  # So that the agent can tell a dead stream from a quiet one.
        except (Conflict, Invalid, Unauthorized) as error:
            log.warning("an agent was refused", node=name, cause=error.message)
            await socket.send_bytes(msgspec.msgpack.encode(Refusal(error.code, error.message, error.hint)))
            await socket.close()
        except (TimeoutError, Unavailable):
            pass  # The agent tries again, at whichever server then leads.
        finally:
            if link:
                link.close()
                if self.links.get(name) is link:
                    del self.links[name]
                    self.measured.pop(name, None)

    def _take_report(self, link: Link, report: Report) -> None:
        if report.measured is not None:
            self.measured[link.name] = report.measured
            report = msgspec.structs.replace(report, measured=None)
            if report == _NOTHING_NEW:
                return  # Measurements decide nothing, so they need no turn of the writer's.
        link.report(report)

    async def _receive(self, socket: web.WebSocketResponse, *, is_first: bool = False) -> ToServer | None:
        message = await socket.receive(_HELLO_TIMEOUT_S if is_first else None)
        if message.type is not WSMsgType.BINARY:
            return None
        try:
            if is_first:  # Before the rest of it, which another version may word differently.
                _check_protocol(msgspec.msgpack.decode(message.data, type=_Greeting).protocol)
            decoded: ToServer = _DECODER.decode(message.data)
        except msgspec.DecodeError as error:
            raise Invalid(f"the server cannot read the agent's message: {error}") from error
        return decoded

    def _heard(self, name: str) -> None:
        if self._writer.control.liveness.heard(name, time.time()):
            self._writer.wake()

    def _connect(
        self, state: State, name: str, socket: web.WebSocketResponse, drop: Callable[[], None]
    ) -> Link:
        if name not in state.nodes:
            raise Unauthorized(f"node {name} has been removed")
        if earlier := self.links.get(name):
            earlier.close()
        fence = self._writer.control.fence
        link = self.links[name] = Link(name, socket, drop, self._writer, self._courier)
        tasks = orders.whole_assignment(state, name)
        link.order(fence, tasks, self._bundles(state), self._directory.whole(name))
        if state.cluster.servers:
            link.send(Servers(state.cluster.servers))
        return link

    def _bundles(self, state: State) -> Callable[[str], Bundle]:
        return cache(partial(open_bundle, self._sealer, state))

    def _publish(self, plan: Plan) -> None:
        state, fence = self._writer.control.state, self._writer.control.fence
        bundle = self._bundles(state)
        news = self._directory.follow(plan.changes)
        by_node = orders.task_orders(state, plan.changes)
        for name in self.links if news.common else by_node.keys() | news.by_node.keys():
            if link := self.links.get(name):
                link.order(fence, by_node.get(name, {}), bundle, news.common, news.by_node.get(name, {}))
        for kind, name, _, after in plan.changes:
            if kind is Node and (link := self.links.get(name)):
                if after is None:
                    link.refuse(Unauthorized(f"node {name} has been removed"))
                elif after.state == "lost":
                    link.close()  # Whatever is at the other end has long stopped listening.


def _check_protocol(protocol: int) -> None:
    if not OLDEST_PROTOCOL <= protocol <= PROTOCOL:
        raise Conflict(
            f"the agent speaks protocol {protocol}, and the server {PROTOCOL}",
            "Upgrade the servers first, and then the agents."
            if protocol > PROTOCOL
            else "Upgrade the agent.",
        )
