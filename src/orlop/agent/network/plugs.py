"""Holds each container to its own addresses, at its port of the bridge.

The rules know a task by its address. All apps share the bridge, and a container may write raw frames by
default, so without this one could answer ARP for another app's task and speak in its name.
"""

import asyncio
import json
import socket
from collections.abc import Iterable, Mapping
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
        self._turn = asyncio.Lock()

    async def fasten(self, addresses: Mapping[str, str]) -> None:
        """`addresses` are by task."""
        found = {key: plug for key, address in addresses.items() if (plug := await self._find(key, address))}
        # A bridge sends nothing back by the port it came from, and a container may be its own backend.
        await tools.try_each(
            "ip", [f"link set {p.port} type bridge_slave hairpin on" for p in found.values()]
        )
        self._plugs.update(found)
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
            loose = view.residents.keys() - self._plugs.keys()
            await self.fasten({k: view.residents[k].address for k in loose if not view.residents[k].is_guest})

    async def _apply(self) -> None:
        async with self._turn:
            await self._table.apply(build(self._plugs.values(), self._gateway))

    async def _find(self, task_id: str, address: str) -> Plug | None:
        """None if the container is not running."""
        assert self._engine
        try:
            if not (pid := await self._engine.pid(task_id)):
                return None
            inside = f"--net=/proc/{pid}/ns/net"
            links = json.loads(
                await tools.run("nsenter", inside, tools.find("ip"), "-json", "address", "show")
            )
            for link in links:
                if "link_index" in link and any(each["local"] == address for each in link["addr_info"]):
                    port = socket.if_indextoname(link["link_index"])
                    return Plug(port, str(IPv4Address(address)), link["address"])
        except (OrlopError, OSError):
            pass
        return None
