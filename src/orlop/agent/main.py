"""Runs an agent: joins if it must, and then keeps a stream to the server for as long as it lives."""

import asyncio
import os
import random
from contextlib import AsyncExitStack, suppress

import aiohttp
import msgspec
import structlog
from msgspec.structs import replace

from orlop.agent.config import Config
from orlop.agent.faults import cause_of, surviving
from orlop.agent.identity import Identity, load_identity, new_identity, save_identity, with_own_address
from orlop.agent.machine import Machine, detect
from orlop.agent.node import Node
from orlop.agent.uplink import Socket, Uplink
from orlop.model import wire
from orlop.model.errors import Invalid, OrlopError, Unauthorized, Unavailable, error_from_code
from orlop.model.files import claim_folder
from orlop.model.validation import check_name
from orlop.model.views import JoinRequest
from orlop.pki.tokens import Ticket, hash_secret, parse_token
from orlop.pki.trust import find_target, find_targets

_DECODER = msgspec.msgpack.Decoder(wire.ToAgent)
_FIRST_RETRY_S = 0.1
_LONGEST_RETRY_S = 2.0
_MISSED_ECHOES = 5

log = structlog.get_logger()


async def run_agent(config: Config) -> None:
    machine = await asyncio.to_thread(detect)
    join = _join_ticket(config)
    if not (join or load_identity(config.directory)):
        raise Invalid(
            "this machine has not joined a cluster", "Pass --join with a token from `orlop node token`."
        )
    async with AsyncExitStack() as stack:
        stack.enter_context(claim_folder(config.directory, "agent"))
        if not os.geteuid():
            config.directory.chmod(0o711)  # Tasks that run as other users pass through to their own files.
        identity = _identity(config, machine, join)
        uplink = Uplink(identity.ticket)
        stack.push_async_callback(uplink.close)
        node = Node(config, identity, machine, uplink.fetch_blob)
        stack.push_async_callback(node.close)
        agent = Agent(config, identity, uplink, node)
        await node.look_around()
        if join and not identity.joined_with:
            await agent.join_patiently(join)
        async with asyncio.TaskGroup() as group:
            group.create_task(node.run())
            group.create_task(agent.keep_connected())


def _join_ticket(config: Config) -> Ticket | None:
    text = config.join
    if config.join_file:
        try:
            text = config.join_file.read_text(errors="replace")
        except OSError as error:
            raise Invalid(f"cannot read {config.join_file}: {error.strerror}") from error
    if not text:
        return None
    ticket = parse_token(text)
    return ticket._replace(address=",".join(target.address for target in find_targets(ticket, config.server)))


def _identity(config: Config, machine: Machine, join: Ticket | None) -> Identity:
    stored = identity = load_identity(config.directory)
    name = config.name or machine.hostname
    check_name("a node", name)
    if join and (identity is None or (not identity.joined_with and identity.name != name)):
        identity = new_identity(config.directory, name, machine.machine_id, join)
    assert identity
    if config.name and config.name != identity.name:
        raise Invalid(
            f"{config.directory} belongs to the node {identity.name}", "Use another --dir for another node."
        )
    if join and (join.fingerprint == identity.fingerprint or not identity.joined_with):
        identity = replace(identity, server=join.address, fingerprint=join.fingerprint)
    identity = replace(identity, server=config.server or identity.server)
    identity = with_own_address(identity, find_target(identity.ticket))
    if identity != stored:
        # Before joining, so that a join whose answer is lost can be repeated with the same secret.
        save_identity(config.directory, identity)
    return identity


class Agent:
    def __init__(self, config: Config, identity: Identity, uplink: Uplink, node: Node) -> None:
        self._config = config
        self._identity = identity
        self._uplink = uplink
        self._node = node
        self._heartbeat_s = 2.0
        self._retry_s = _FIRST_RETRY_S
        self._last_failure = ""

    async def join(self, ticket: Ticket) -> None:
        identity = self._identity
        await self._uplink.join(
            ticket, JoinRequest(identity.name, hash_secret(identity.secret), self._node.facts())
        )
        self._identity = replace(
            identity,
            server=ticket.address,
            fingerprint=ticket.fingerprint,
            joined_with=hash_secret(ticket.secret),
            servers=(),
        )
        save_identity(self._config.directory, self._identity)
        self._uplink.ticket = self._identity.ticket
        log.info("joined", node=identity.name, server=ticket.address)

    async def join_patiently(self, ticket: Ticket) -> None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + self._config.join_wait_s
        while True:
            try:
                return await self.join(ticket)
            except Unavailable as error:
                if clock() >= deadline:
                    raise
                self._note_failure("cannot join yet", error)
            await self._back_off()

    async def keep_connected(self) -> None:
        while True:
            try:
                await self._connect()
            except Exception as error:
                self._note_failure("no stream to the server; the tasks carry on", error)
            await self._back_off()

    def _note_failure(self, event: str, error: Exception) -> None:
        if (cause := cause_of(error)) != self._last_failure:
            self._last_failure = cause
            log.warning(event, cause=cause)

    async def _back_off(self) -> None:
        # The jitter spreads out the agents of a server that has just come back.
        await asyncio.sleep(self._retry_s * random.uniform(0.5, 1))
        self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)

    async def _connect(self) -> None:
        try:
            async with self._uplink.stream() as socket:
                await self._converse(socket)
        except Unauthorized:
            # A removed node stays out, unless somebody has given it a token that it has not used.
            ticket = _join_ticket(self._config)
            if ticket is None or hash_secret(ticket.secret) == self._identity.joined_with:
                raise
            await self.join(ticket)
            self._retry_s = _FIRST_RETRY_S

    async def _converse(self, socket: Socket) -> None:
        outbox = asyncio.Queue[wire.ToServer]()
        outbox.put_nowait(wire.Hello(wire.PROTOCOL, self._node.facts(), self._node.supervisor.memory.fence))
        self._node.report_to(outbox.put_nowait)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._send(socket, outbox))
                await self._receive(socket, group)
        except ExceptionGroup as errors:
            # Not `except*`: before Python 3.11.4, what is raised under it comes out wrapped in a group.
            known, others = errors.split(OrlopError)
            raise (known.exceptions[0] if known and not others else errors) from None
        finally:
            self._node.report_to(None)

    async def _send(self, socket: Socket, outbox: asyncio.Queue[wire.ToServer]) -> None:
        clock = asyncio.get_running_loop().time
        due = clock() + self._heartbeat_s
        while True:
            try:
                async with asyncio.timeout_at(due):
                    message = await outbox.get()
            except TimeoutError:
                message, due = wire.Heartbeat(), clock() + self._heartbeat_s
            try:
                await socket.send_bytes(msgspec.msgpack.encode(message))
            except (OSError, aiohttp.ClientError) as error:
                raise Unavailable("the stream was broken") from error

    async def _receive(self, socket: Socket, group: asyncio.TaskGroup) -> None:
        while True:
            match await self._next_message(socket):
                case wire.Orders() as orders:
                    self._node.obey(orders)
                    if orders.whole:
                        self._heartbeat_s, self._retry_s, self._last_failure = (
                            orders.heartbeat_s,
                            _FIRST_RETRY_S,
                            "",
                        )
                        log.info(
                            "connected",
                            server=self._uplink.target.address,
                            epoch=orders.fence.epoch,
                            tasks=len(orders.tasks),
                        )
                case wire.Servers(addresses):
                    self._learn_servers(addresses)
                case wire.OpenChannel() as request:
                    group.create_task(self._run_errand(request))
                case wire.Refusal(code, message, hint):
                    raise error_from_code(code, message, hint)

    def _learn_servers(self, addresses: tuple[str, ...]) -> None:
        if addresses != self._identity.servers:
            self._identity = replace(self._identity, servers=addresses)
            self._uplink.ticket = self._identity.ticket
            with suppress(Unavailable):  # On a full disk they are known until the agent restarts.
                save_identity(self._config.directory, self._identity)

    async def _next_message(self, socket: Socket) -> wire.ToAgent:
        patience_s = max(10, _MISSED_ECHOES * self._heartbeat_s)
        if len(self._identity.servers) > 1:
            patience_s *= 0.6  # With another server to turn to, it pays to give up sooner.
        try:
            message = await socket.receive(patience_s)
        except TimeoutError:
            raise Unavailable("the server has stopped answering") from None
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise Unavailable("the stream was closed")
        try:
            decoded: wire.ToAgent = _DECODER.decode(message.data)
        except msgspec.DecodeError as error:
            raise Unavailable(
                f"the agent cannot read the server's message: {error}", "Upgrade the agent."
            ) from error
        return decoded

    async def _run_errand(self, request: wire.OpenChannel) -> None:
        # After an OrlopError the server has given up waiting, and has told its caller.
        with surviving("an errand failed"), suppress(OrlopError):
            async with self._uplink.socket(f"channels/{request.id}") as socket:
                await self._node.errands.run(request.errand, socket)
