"""Holds each container to its own addresses, at its port of the bridge.

The rules know a task by its address. All apps share the bridge, and a container may write raw frames by
default, so without this one could answer ARP for another app's task and speak in its name.
"""

import asyncio
import json
import socket
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Address
from typing import NamedTuple

from orlop.agent.drivers.docker import DockerDriver
from orlop.agent.network import firewall, tools
from orlop.agent.network.picture import View
from orlop.agent.network.ruleset import Chain, Ruleset, Set
from orlop.model.errors import OrlopError
from orlop.model.network import Site, gateway_of

TABLE = "bridge orlop"


class Plug(NamedTuple):
    port: str
    address: str
    mac: str


def build(plugs: Iterable[Plug], gateway: str) -> Ruleset:
    """A port is known only once its container runs. Until then it may use any address that no other has."""
    plugs = list(plugs)

    def set_of(kind: str, elements: Iterable[str]) -> Set:
        return Set("set", f"type {kind}", dict.fromkeys(elements, ""))

    sets = {
        "ports": set_of("ifname", (f'"{plug.port}"' for plug in plugs)),
        "held": set_of("ipv4_addr", (gateway, *(plug.address for plug in plugs))),
        "own": set_of(
            "ifname . ether_addr . ipv4_addr",
            (f'"{plug.port}" . {plug.mac} . {plug.address}' for plug in plugs),
        ),
    }
    checks = (
        "ether type ip iifname . ether saddr . ip saddr @own accept",
        "ether type arp iifname . ether saddr . arp saddr ip @own accept",
        "iifname @ports drop",
        "ip saddr @held drop",
        "arp saddr ip @held drop",
    )
    return Ruleset(TABLE, sets, {"sources": Chain(checks, "type filter hook prerouting priority -300")})


class Plugs:
    def __init__(self, site: Site, engine: DockerDriver | None) -> None:
        self._gateway = gateway_of(site.subnet)
        self._engine = engine
        self._table = firewall.Table(TABLE, "sources")
        self._plugs: dict[str, Plug] = {}
        self._turned: set[Plug] = set()  # Those with hairpin mode on.
        self._turn = asyncio.Lock()

    async def fasten(self, task_id: str, address: str) -> None:
        await self._find(task_id, address)
        await self._apply()

    async def loosen(self, task_id: str) -> None:
        """It is about to start again, at a new port."""
        if self._plugs.pop(task_id, None):
            await self._apply()

    async def verify(self, view: View) -> None:
        if self._engine and self._engine.is_open:
            links = tools.links()
            self._plugs = {key: plug for key, plug in self._plugs.items() if plug.port in links}
            async with self._turn:
                await self._table.verify()
            for key, resident in view.residents.items():
                if key not in self._plugs and not resident.is_guest:
                    await self._find(key, resident.address)
            await self._apply()

    async def _find(self, task_id: str, address: str) -> None:
        assert self._engine
        with suppress(OrlopError):
            if plug := await _plug_of(await self._engine.pid(task_id), address):
                self._plugs[task_id] = plug

    async def _apply(self) -> None:
        """Containers that start during one turn are all seen to in the next."""
        async with self._turn:
            plugs = list(self._plugs.values())
            await self._table.apply(build(plugs, self._gateway))
            # A bridge sends nothing back by the port it came from, and a container may be its own backend.
            new = [plug.port for plug in plugs if plug not in self._turned]
            await tools.try_each("ip", [f"link set {port} type bridge_slave hairpin on" for port in new])
            self._turned = set(plugs)


async def _plug_of(pid: int, address: str) -> Plug | None:
    """None if the container is not running."""
    inside = f"--net=/proc/{pid}/ns/net"
    shown = pid and await tools.attempt("nsenter", inside, tools.find("ip"), "-json", "address", "show")
    for link in json.loads(shown or "[]"):
        if "link_index" in link and any(each["local"] == address for each in link["addr_info"]):
            with suppress(OSError):
                return Plug(
                    socket.if_indextoname(link["link_index"]), str(IPv4Address(address)), link["address"]
                )
    return None
