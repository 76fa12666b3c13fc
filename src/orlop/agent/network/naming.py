"""The agent's side of the resolver."""

import asyncio
import fcntl
import socket
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path
from typing import IO

import msgspec
from msgspec.structs import replace

from orlop import __version__
from orlop.agent.network import resolv_conf
from orlop.agent.network.picture import View
from orlop.agent.network.rules import ResolverPorts
from orlop.agent.network.zone import Asker, Named, Zone, full_name
from orlop.model.errors import Unavailable
from orlop.model.network import gateway_of
from orlop.model.spec import Mount, TaskSpec

_END_S = 10.0


class _Listening(msgspec.Struct, frozen=True):
    version: str
    gateway: str
    ports: ResolverPorts


def build_zone(view: View, servers: tuple[str, ...]) -> Zone:
    assert view.site
    services: dict[str, Named] = {}
    names: dict[str, dict[str, list[str]]] = {}
    for key, listing in sorted(view.listings.items()):
        for network in listing.names.keys() & view.networks.keys():
            for name in (*listing.names[network], full_name(key)):
                names.setdefault(network, {}).setdefault(name, []).append(key)
            own = (listing.address,) if listing.address else (m.address for m in view.callable(key).values())
            tasks = {task: member.address for task, member in view.running(key).items()}
            services[key] = Named(full_name(key), tuple(own), tasks, listing.targets)
    askers = {r.address: Asker(r.networks, not r.is_internal, r.dns) for r in view.residents.values()}
    gateway = gateway_of(view.site.subnet)
    return Zone(__version__, gateway, view.site.settings.range, servers, askers, services, names)


class Naming:
    def __init__(self, directory: Path, servers: tuple[str, ...] = ()) -> None:
        self._zone_path = directory / "zone"
        self._lock_path = directory / "resolver"  # The resolver holds it, and it says where that listens.
        self._confs = directory / "resolv.conf.d"
        self._servers = servers
        self._zone: Zone | None = None
        self._process: subprocess.Popen[bytes] | None = None

    async def serve(self, view: View) -> ResolverPorts:
        """Also starts the resolver, if it is not running."""
        zone = build_zone(view, self._servers)
        if zone != self._zone or not self._zone_path.exists():
            self._zone_path.with_suffix(".new").write_bytes(msgspec.msgpack.encode(zone))
            self._zone_path.with_suffix(".new").replace(self._zone_path)
            self._zone = zone
        with self._lock_path.open("a+b") as lock:
            if not _take(lock):
                running = msgspec.json.decode(self._lock_path.read_bytes(), type=_Listening)
                if (running.version, running.gateway) == (zone.version, zone.gateway):
                    return running.ports
                await _wait_for(lock)
            return self._start(lock, zone.gateway)

    async def stop(self) -> None:
        self._zone_path.unlink(missing_ok=True)
        if self._lock_path.exists():
            with self._lock_path.open("rb") as lock:
                await _wait_for(lock)

    def point_at(self, gateway: str, task_id: str, spec: TaskSpec, *, directly: bool) -> TaskSpec:
        """The spec, with the resolver as its DNS server.

        The engine's own resolver answers first with the host names of all containers on the bridge, which
        here are every app's. So it is left out of the way, unless the task also has the engine's networks.
        """
        mounts = spec.mounts
        if directly and not any(mount.target == resolv_conf.PATH for mount in mounts):
            path, search = self._confs / task_id, resolv_conf.read_resolv_conf().search
            try:
                self._confs.mkdir(exist_ok=True)
                path.write_text(resolv_conf.for_container(gateway, spec.container, search))
                path.chmod(0o644)
            except OSError as error:
                raise Unavailable(f"cannot write the task's resolv.conf: {error.strerror}") from error
            mounts += (Mount("bind", resolv_conf.PATH, str(path), selinux="" if ":" in str(path) else "z"),)
        return replace(spec, mounts=mounts, container=replace(spec.container, dns=(gateway,)))

    def keep_only(self, task_ids: Collection[str]) -> None:
        for path in self._confs.glob("*"):
            if path.name not in task_ids:
                path.unlink()

    def _start(self, lock: IO[bytes], gateway: str) -> ResolverPorts:
        # Bound here, so that questions queue up from now on rather than being refused until it is ready.
        with socket.socket(type=socket.SOCK_DGRAM) as udp, socket.create_server((gateway, 0)) as tcp:
            udp.bind((gateway, 0))
            ports = ResolverPorts(udp.getsockname()[1], tcp.getsockname()[1])
            lock.truncate(0)
            lock.write(msgspec.json.encode(_Listening(__version__, gateway, ports)))
            lock.flush()
            sockets = (udp.fileno(), tcp.fileno())
            if self._process:
                self._process.poll()
            self._process = subprocess.Popen(
                [sys.executable, "-m", "orlop.agent.network.resolver", self._zone_path, *map(str, sockets)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                pass_fds=(*sockets, lock.fileno()),
                start_new_session=True,
            )
        return ports


def _take(lock: IO[bytes]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _wait_for(lock: IO[bytes]) -> None:
    deadline = asyncio.get_running_loop().time() + _END_S
    while not _take(lock):
        if asyncio.get_running_loop().time() > deadline:
            raise Unavailable("an earlier resolver does not end", f"End the process that holds {lock.name}.")
        await asyncio.sleep(0.05)
