"""The engine's network that holds this node's subnet of the cluster's network.

All apps' containers are on it, and the agent's rules keep them apart. It lasts for as long as the node is
on the cluster's network.
"""

from orlop.agent.drivers.base import Launch
from orlop.agent.drivers.docker import marks
from orlop.agent.drivers.docker.api import Api, Json, route
from orlop.agent.drivers.docker.networks import NODE_NETWORK, Networks, find_network
from orlop.model.errors import Conflict, Unavailable
from orlop.model.network import gateway_of

_OPTION = "com.docker.network."


def check_engine(api: Api) -> None:
    if not api.is_native:
        raise Unavailable(
            "its engine is rootless, or is not on the agent's machine",
            "Use one that runs there as root.",
        )


class Bridge:
    def __init__(self, api: Api, networks: Networks, owner: str) -> None:
        self._api = api
        self._networks = networks
        self._owner = owner

    def check(self) -> None:
        check_engine(self._api)

    async def provide(self, link: str, subnet: str, mtu: int) -> bool:
        """True if it had to be made."""
        found = await find_network(self._api, NODE_NETWORK)
        if found:
            subnets = [pool.get("Subnet") for pool in found["IPAM"]["Config"] or ()]
            if subnets == [subnet] and (found["Labels"] or {}).get(marks.OWNER) == self._owner:
                return False
            await self._delete(found)
        await self._api.call("POST", "networks/create", self._body(link, subnet, mtu))
        return True

    async def remove(self) -> None:
        if found := await find_network(self._api, NODE_NETWORK):
            await self._delete(found)

    async def has_others(self, launch: Launch) -> bool:
        """Whether the task is on networks of the engine's besides."""
        return bool(await self._networks.beside_bridge(launch))

    async def _delete(self, found: Json) -> None:
        owner = (found["Labels"] or {}).get(marks.OWNER)
        if owner is None:
            raise Conflict(f"its engine has a network named {NODE_NETWORK} that is not Orlop's")
        if await self._api.containers(stopped_too=False, network=[found["Id"]]):
            whose = "on its earlier subnet" if owner == self._owner else "of another agent"
            raise Conflict(
                f"containers {whose} are still running",
                f"`docker ps --filter network={NODE_NETWORK}` lists them.",
            )
        await self._api.delete(route("networks", found["Id"]))

    def _body(self, link: str, subnet: str, mtu: int) -> Json:
        options = {"bridge.name": link, "driver.mtu": str(mtu)}
        if not self._api.podman:
            options["bridge.enable_icc"] = "false"  # What the agent's rules do not allow, the engine's drop.
            options["bridge.enable_ip_masquerade"] = "false"  # The agent's rules do that.
        if not self._api.podman and self._api.version >= (1, 48):
            # Docker 28 otherwise drops what other nodes route to a container.
            options["bridge.gateway_mode_ipv4"] = "nat-unprotected"
        return {
            "Name": NODE_NETWORK,
            "CheckDuplicate": True,
            "Driver": "bridge",
            "Options": {_OPTION + name: value for name, value in options.items()},
            "IPAM": {"Driver": "default", "Config": [{"Subnet": subnet, "Gateway": gateway_of(subnet)}]},
            "Labels": {marks.OWNER: self._owner},
        }
