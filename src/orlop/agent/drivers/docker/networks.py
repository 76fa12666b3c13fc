"""The engine's own networks: one for each cluster and name, shared by that cluster's agents on the engine.

Those agents have no lock in common, so the engine must settle their races. Docker 20.10 lets two networks
have one name, but never one bridge: we derive the bridge's name from the network's, and the second creation
fails. A network may also be removed just as another agent starts a container on it. That start fails, sees
that its network has changed, and begins again.
"""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.concurrency import InTurn, Shared
from orlop.agent.drivers.docker import marks
from orlop.agent.drivers.docker.api import Api, Json, Refused, route
from orlop.agent.drivers.docker.failures import could_not
from orlop.model.errors import CouldNotStart, Unavailable
from orlop.model.network import is_cluster_wide
from orlop.model.spec import Network, TaskSpec

# It holds the node's subnet of the cluster's network. Of a container's networks, the one whose name sorts
# first has the default route, and that is the way to the other nodes.
NODE_NETWORK = "00-orlop"

_BUILT_IN = ("host", "none", "bridge")
_LOST_RACE = re.compile(r"already exists|already used|same bridge name|overlaps", re.IGNORECASE)
_WAITS_FOR_WINNER_S = (0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6)


@dataclass(frozen=True)
class Attachment:
    name: str  # On the engine.
    id: str
    settings: Json  # The container's aliases and addresses there.


class Networks:
    def __init__(self, api: Api, owner: str) -> None:
        self._api = api
        self._owner = owner
        self._lookups: Shared[str] = Shared()
        self._node_lookups: Shared[Json | None] = Shared()
        self._turns = InTurn()
        self._held: Counter[str] = Counter()

    async def close(self) -> None:
        await self._turns.close()

    async def check(self, launch: Launch) -> None:
        external = [network for network in _wanted(launch.spec) if network.external]
        if external and await self._node_network():
            # There, an external network is made by naming it.
            external = [network for network in external if not is_cluster_wide(network)]
        for network in external:
            await self._external(launch.cluster_id, network)

    @contextmanager
    def holding(self, launch: Launch) -> Iterator[None]:
        """Keeps this agent from removing a task's networks before its container is on them."""
        names = Counter(own_names(launch))
        self._held += names
        try:
            yield
        finally:
            self._held -= names

    async def provide(self, launch: Launch) -> list[Attachment]:
        attachments = [await self._on_node_network(launch)] if launch.address else []
        for network in await self.beside_bridge(launch) if launch.address else _wanted(launch.spec):
            find = self._external if network.external else self._own
            name, network_id = await find(launch.cluster_id, network)
            attachments.append(Attachment(name, network_id, _settings(launch, network)))
        return attachments

    async def beside_bridge(self, launch: Launch) -> list[Network]:
        """The engine's networks that a task needs even though it is on the cluster's."""
        return [
            network
            for network in _wanted(launch.spec)
            if _needs_engine(network) or (network.external and await find_network(self._api, network.name))
        ]

    async def connect(self, container_id: str, attachment: Attachment) -> None:
        body = {"Container": container_id, "EndpointConfig": attachment.settings}
        await self._api.call("POST", route("networks", attachment.name, "connect"), body)

    async def release(self, names: Iterable[str]) -> None:
        """Removes those that a cluster made and that no container is on, running or not."""
        for name in names:
            if name != NODE_NETWORK:
                await self._remove_if_unused(name)

    async def prune(self) -> None:
        made = await self._api.call("GET", "networks", filters={"label": [f"{marks.OWNER}={self._owner}"]})
        await self.release(network["Name"] for network in made or ())

    async def _node_network(self) -> Json | None:
        found = await self._node_lookups.run(NODE_NETWORK, lambda: find_network(self._api, NODE_NETWORK))
        return found if found and (found["Labels"] or {}).get(marks.OWNER) == self._owner else None

    async def _on_node_network(self, launch: Launch) -> Attachment:
        found = await self._node_network()
        if found is None:
            raise Unavailable(f"the engine's network {NODE_NETWORK} has been removed")
        settings = {"IPAMConfig": {"IPv4Address": launch.address}, "GwPriority": 1}
        return Attachment(NODE_NETWORK, f"{found['Id']} {launch.address}", settings)

    async def _external(self, cluster_id: str, network: Network) -> tuple[str, str]:
        # Another app of the cluster may have made it, under the name that we give to such a network.
        for name in (engine_name(cluster_id, network.name), network.name):
            if found := await find_network(self._api, name):
                return name, found["Id"]
        raise CouldNotStart(
            f"the external network {network.name} is not on the node",
            "Make it there with `docker network create`, or deploy the app that has it first",
        )

    async def _own(self, cluster_id: str, network: Network) -> tuple[str, str]:
        name = engine_name(cluster_id, network.name)

        async def in_turn() -> str:
            return await self._turns.run(name, lambda: self._find_or_create(name, cluster_id, network))

        return name, await self._lookups.run(name, in_turn)

    async def _find_or_create(self, name: str, cluster_id: str, network: Network) -> str:
        waits = list(_WAITS_FOR_WINNER_S)
        while not (found := await find_network(self._api, name)):
            try:
                found = await self._api.call("POST", "networks/create", self._body(name, cluster_id, network))
                break
            except Refused as error:
                if not waits or not _LOST_RACE.search(error.reason):
                    raise could_not(f"create the network {network.name}", error.reason) from error
                await asyncio.sleep(waits.pop(0))
        return str(found["Id"])

    async def _remove_if_unused(self, name: str) -> None:
        async def remove() -> None:
            if self._held[name] or await self._api.containers(stopped_too=True, network=[name]):
                return
            found = await find_network(self._api, name)
            if found and marks.CLUSTER in (found["Labels"] or ()) and not self._held[name]:
                await self._api.delete(route("networks", found["Id"]))

        with suppress(Refused):  # Another agent has just joined it, or removed it.
            await self._turns.run(name, remove)

    def _body(self, name: str, cluster_id: str, network: Network) -> Json:
        # An overlay needs a swarm. On one engine, a bridge does all that it would.
        driver = "bridge" if network.driver in ("", "overlay") else network.driver
        options = dict(network.driver_options)
        if driver == "bridge" and not self._api.podman:
            options.setdefault("com.docker.network.bridge.name", f"br-{marks.digest(name)}")
        fields = {"subnet": "Subnet", "gateway": "Gateway", "ip_range": "IPRange"}
        pools = [{fields[key]: pool[key] for key in fields if key in pool} for pool in network.subnets]
        return {
            "Name": name,
            "CheckDuplicate": True,
            "Driver": driver,
            "Options": options,
            "Internal": network.internal,
            "EnableIPv6": network.ipv6,
            "IPAM": {"Driver": "default", "Config": pools} if pools else None,
            "Labels": {**network.labels, marks.CLUSTER: cluster_id, marks.OWNER: self._owner},
        }


async def find_network(api: Api, name: str) -> Json | None:
    # Listing is cheaper than inspecting, which reads every endpoint and also matches ids by prefix.
    listed = await api.call("GET", "networks", filters={"name": [re.escape(name)]})
    return next((network for network in listed or () if network["Name"] == name), None)


def engine_name(cluster_id: str, name: str) -> str:
    return marks.plain(f"{name}-{marks.digest(cluster_id, name)}")


def own_names(launch: Launch) -> list[str]:
    return [engine_name(launch.cluster_id, network.name) for network in _wanted(launch.spec)]


def network_mode(spec: TaskSpec) -> str:
    """Stack files ask for the node's own network as an external one called `host`."""
    built_in = (network.name for network in spec.networks if network.external and network.name in _BUILT_IN)
    return spec.network_mode or next(built_in, "")


def _wanted(spec: TaskSpec) -> tuple[Network, ...]:
    return () if network_mode(spec) else spec.networks


def _needs_engine(network: Network) -> bool:
    """The cluster's network has one address for a task, in IPv4, and chooses it itself."""
    is_exacting = network.subnets or network.ipv6 or network.ipv4_address or network.mac_address
    return bool(is_exacting) or not is_cluster_wide(network)


def _settings(launch: Launch, network: Network) -> Json:
    options = launch.spec.container
    aliases = filter(None, [launch.service, options.container_name, *network.aliases])
    addresses = {"IPv4Address": network.ipv4_address, "IPv6Address": network.ipv6_address}
    return {
        "Aliases": list(dict.fromkeys(aliases)),
        "Links": list(options.external_links) or None,
        "IPAMConfig": addresses if any(addresses.values()) else None,
        "MacAddress": network.mac_address,
    }
