"""The containers' DNS server.

It is a process of its own, so that it answers while the agent restarts. The agent hands it bound sockets and
keeps its zone file current. It ends when that file goes, or is meant for another address or version.
"""

import asyncio
import os
import socket
import sys
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Address, ip_address
from pathlib import Path
from typing import Any

import dns.asyncquery
import dns.exception
import dns.flags
import dns.message
import dns.rcode
import msgspec

from orlop import __version__
from orlop.agent.network.resolv_conf import read_resolv_conf
from orlop.agent.network.zone import Zone, answer

_FORWARD_S = 2.0
_MOST_SERVERS = 3
_MOST_FORWARDS = 100  # At once for each asker, so that one cannot starve the others.
_MOST_STREAMS = 200
_IDLE_S = 10.0
_LOOK_S = 0.2


class Resolver(asyncio.DatagramProtocol):
    def __init__(self, path: Path, gateway: str) -> None:
        self._path = path
        self._gateway = gateway
        self._stamp: tuple[int, int] | None = None
        self._zone: Zone | None = None
        self._forwards: dict[str, set[asyncio.Task[None]]] = {}
        self._streams = 0

    def zone(self) -> Zone | None:
        """None once this process is no longer wanted."""
        try:
            status = os.stat(self._path)
            if (stamp := (status.st_ino, status.st_mtime_ns)) != self._stamp:
                self._zone, self._stamp = msgspec.msgpack.decode(self._path.read_bytes(), type=Zone), stamp
        except (FileNotFoundError, msgspec.DecodeError):
            return None
        zone = self._zone
        return zone if zone and (zone.version, zone.gateway) == (__version__, self._gateway) else None

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def datagram_received(self, data: bytes, client: Any) -> None:
        zone, query = self.zone(), _parse(data)
        if zone is None or query is None:
            return

        def send(response: dns.message.Message) -> None:
            size = max(512, query.payload) if query.edns >= 0 else 512
            self._transport.sendto(response.to_wire(max_size=size, prefer_truncation=True), client)

        async def forward() -> None:
            send(await _forward(zone, client[0], query, dns.asyncquery.udp))

        if response := answer(zone, client[0], query):
            send(response)
        elif len(forwards := self._forwards.setdefault(client[0], set())) < _MOST_FORWARDS:
            forwards.add(task := asyncio.create_task(forward()))
            task.add_done_callback(forwards.discard)

    async def serve_stream(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._streams += 1
        try:
            with suppress(OSError, EOFError):
                while self._streams <= _MOST_STREAMS and await self._serve_one(reader, writer):
                    pass
        finally:
            self._streams -= 1
            writer.close()

    async def _serve_one(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        async with asyncio.timeout(_IDLE_S):
            query = _parse(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
        zone, source = self.zone(), writer.get_extra_info("peername")[0]
        if zone is None or query is None:
            return False
        response = answer(zone, source, query) or await _forward(zone, source, query, dns.asyncquery.tcp)
        writer.write(response.to_wire(max_size=65535, prepend_length=True, prefer_truncation=True))
        await asyncio.wait_for(writer.drain(), _IDLE_S)
        return True


def _parse(data: bytes) -> dns.message.Message | None:
    try:
        query = dns.message.from_wire(data)
    except (dns.exception.DNSException, ValueError):
        return None
    return None if query.flags & dns.flags.QR else query


async def _forward(zone: Zone, source: str, query: dns.message.Message, ask: Any) -> dns.message.Message:
    own = [server for server in zone.askers[source].servers if _is_outside(zone, server)]
    for server in (own or zone.servers or read_resolv_conf().servers)[:_MOST_SERVERS]:
        with suppress(OSError, EOFError, ValueError, dns.exception.DNSException):
            response: dns.message.Message = await ask(query, server, timeout=_FORWARD_S)
            return response
    response = dns.message.make_response(query, recursion_available=True)
    response.set_rcode(dns.rcode.SERVFAIL)
    return response


def _is_outside(zone: Zone, server: str) -> bool:
    """Asking for it from here must not take a container where it could not go itself."""
    try:
        address = ip_address(server)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        address = address.ipv4_mapped or address
    return not (address.is_loopback or address.is_unspecified or address in IPv4Network(zone.range))


async def _serve(path: Path, udp: socket.socket, tcp: socket.socket) -> None:
    resolver = Resolver(path, udp.getsockname()[0])
    await asyncio.get_running_loop().create_datagram_endpoint(lambda: resolver, sock=udp)
    await asyncio.start_server(resolver.serve_stream, sock=tcp)
    while resolver.zone():
        await asyncio.sleep(_LOOK_S)


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1]), *(socket.socket(fileno=int(each)) for each in sys.argv[2:])))
