"""Passes connections on balanced ports to the tasks behind them.

It is a process of its own, so that restarting an agent drops no connection, and it ends when it has no port
left. Agents write their routes into its folder and wake it through a FIFO; a local cluster shares one.
It is run as a plain script, so it may import only the standard library.
"""

import asyncio
import fcntl
import json
import os
import resource
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

ROUTES_SUFFIX = ".routes"
WAKE = "wake"
STATUS = "status"

Address = tuple[str, int]
Port = tuple[str, int, str]

_CONNECT_S = 2.0
_PATIENCE_S = 3.0  # A task that has just started is given this long to listen, or to be announced.
_UDP_IDLE_S = 60.0
_MOST_FLOWS = 10_000
_CHUNK_BYTES = 2**16


class Balancer:
    def __init__(self) -> None:
        self.backends: list[Address] = []
        self._turn = 0

    def in_turn(self) -> list[Address]:
        self._turn += 1
        first = self._turn % max(1, len(self.backends))
        return self.backends[first:] + self.backends[:first]


class TcpPort(Balancer):
    async def open(self, host: str, port: int) -> None:
        self._server = await asyncio.start_server(self._serve, host or None, port, backlog=1024)

    def close(self) -> None:
        self._server.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if backend := await self._connect():
                try:
                    await asyncio.gather(
                        _pipe(reader, backend[1], writer), _pipe(backend[0], writer, backend[1])
                    )
                finally:
                    backend[1].close()
        finally:
            writer.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        clock = asyncio.get_running_loop().time
        deadline = clock() + _PATIENCE_S
        while clock() < deadline:
            for backend in self.in_turn():
                with suppress(OSError):
                    async with asyncio.timeout(_CONNECT_S):
                        return await asyncio.open_connection(*backend)
            await asyncio.sleep(0.05)
        return None


async def _pipe(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, back: asyncio.StreamWriter
) -> None:
    try:
        while data := await reader.read(_CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
        writer.write_eof()
    except OSError:
        writer.close()
        back.close()


class UdpPort(Balancer, asyncio.DatagramProtocol):
    """Each client keeps to one backend for as long as both last."""

    def __init__(self) -> None:
        super().__init__()
        self.flows: dict[Address, Flow] = {}

    async def open(self, host: str, port: int) -> None:
        loop = asyncio.get_running_loop()
        self.transport, _ = await loop.create_datagram_endpoint(lambda: self, (host or "0.0.0.0", port))

    def close(self) -> None:
        self.transport.close()
        for flow in list(self.flows.values()):
            flow.close()

    def datagram_received(self, data: bytes, client: Any) -> None:
        if (flow := self.flows.get(client)) and flow.backend not in self.backends:
            flow.close()
        if client not in self.flows and self.backends and len(self.flows) < _MOST_FLOWS:
            with suppress(OSError):
                self.flows[client] = Flow(self, client, self.in_turn()[0])
        if flow := self.flows.get(client):
            flow.send(data)


class Flow:
    def __init__(self, port: UdpPort, client: Address, backend: Address) -> None:
        self.backend = backend
        self._port, self._client = port, client
        self._loop = asyncio.get_running_loop()
        self._socket = socket.socket(
            socket.AF_INET6 if ":" in backend[0] else socket.AF_INET, socket.SOCK_DGRAM
        )
        self._socket.setblocking(False)
        self._socket.connect(backend)
        self._loop.add_reader(self._socket, self._answer)
        self._timer = self._loop.call_later(_UDP_IDLE_S, self.close)

    def send(self, data: bytes) -> None:
        self._stay_open()
        with suppress(OSError):
            self._socket.send(data)

    def close(self) -> None:
        del self._port.flows[self._client]
        self._timer.cancel()
        self._loop.remove_reader(self._socket)
        self._socket.close()

    def _answer(self) -> None:
        self._stay_open()
        with suppress(OSError):
            self._port.transport.sendto(self._socket.recv(_CHUNK_BYTES), self._client)

    def _stay_open(self) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(_UDP_IDLE_S, self.close)


def _read_routes(directory: Path) -> dict[Port, list[Address]]:
    """Of all the agents' files, the one that has heard most from the incarnation that spoke last."""
    files = []
    for path in directory.glob(f"*{ROUTES_SUFFIX}"):
        with suppress(OSError, ValueError):
            files.append((path.stat().st_mtime_ns, json.loads(path.read_bytes())))
    if not files:
        return {}
    incarnation = max(files, key=lambda file: file[0])[1]["incarnation"]
    latest = max(
        (routes for _, routes in files if routes["incarnation"] == incarnation), key=lambda r: r["order"]
    )
    return {tuple(port): [tuple(each) for each in backends] for port, backends in latest["listeners"]}


async def _apply(
    routes: dict[Port, list[Address]], ports: dict[Port, TcpPort | UdpPort]
) -> list[tuple[Port, str]]:
    """Returns the ports that it could not open, and why."""
    for gone in ports.keys() - routes.keys():
        ports.pop(gone).close()
    problems = []
    for (host, number, protocol), backends in routes.items():
        port = ports.get((host, number, protocol))
        if port is None:
            port = TcpPort() if protocol == "tcp" else UdpPort()
            try:
                await port.open(host, number)
            except OSError as error:
                problems.append(((host, number, protocol), os.strerror(error.errno or 0)))
                continue
        port.backends = backends
        ports[host, number, protocol] = port
    return problems


async def _serve(directory: Path) -> None:
    woken = asyncio.Event()
    fifo = os.open(directory / WAKE, os.O_RDWR | os.O_NONBLOCK)

    def wake() -> None:
        os.read(fifo, 4096)
        woken.set()

    asyncio.get_running_loop().add_reader(fifo, wake)
    ports: dict[Port, TcpPort | UdpPort] = {}
    said = None
    while routes := _read_routes(directory):
        problems = await _apply(routes, ports)
        if (status := {"open": list(ports), "problems": problems}) != said:
            with suppress(OSError):
                (directory / f"{STATUS}.new").write_text(json.dumps(status))
                (directory / f"{STATUS}.new").replace(directory / STATUS)
                said = status
        with suppress(TimeoutError):
            async with asyncio.timeout(2 if problems else 30):
                await woken.wait()
        woken.clear()
    (directory / STATUS).unlink(missing_ok=True)
    os.close(fifo)


def main() -> None:
    directory = Path(sys.argv[1])
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 2**20), most_files))
    # An agent that wrote just as this one was leaving found it awake, so it looks once more when unlocked.
    while _read_routes(directory):
        with (directory / "lock").open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return
            asyncio.run(_serve(directory))


if __name__ == "__main__":
    main()
