"""Which servers the cluster has. One belongs from its first start until an operator removes it."""

from contextlib import suppress

from msgspec.structs import replace

from orlop.control.core import Plan
from orlop.control.state import State
from orlop.model.errors import Conflict, NotFound, Unavailable
from orlop.model.records import Cluster
from orlop.model.servers import ServerView
from orlop.model.wire import Servers
from orlop.server.context import Context
from orlop.server.peers import Peers
from orlop.server.tokens import readdress_token_files

_LOOK_S = 5.0


async def enrol(server: Context) -> None:
    """A server with SQLite is alone, and is not listed: its address may change from one start to the next."""

    def add(state: State) -> None:
        for member in server.peers.running:
            if member.address and member.address not in state.cluster.servers:
                state.put(replace(state.cluster, servers=(*state.cluster.servers, member.address)))
                state.record("server", f"the server {member.address} joined")

    if server.config.store:
        await server.writer.write(add)


async def keep_current(server: Context) -> None:
    if not server.config.store:
        return

    def tell(plan: Plan) -> None:
        for kind, _, before, after in plan.changes:
            if kind is Cluster and before.servers != after.servers:
                for link in server.agents.links.values():
                    link.send(Servers(after.servers))
                server.peers.announce()

    server.writer.on_commit.append(tell)
    written = ""
    while True:
        with suppress(Unavailable):
            await enrol(server)
            if (addresses := await server.writer.read(lambda _: server.addresses)) != written:
                readdress_token_files(server.config.directory, addresses)
                written = addresses
        await server.peers.changed(_LOOK_S)


def views(state: State, peers: Peers) -> list[ServerView]:
    versions = {member.address: member.version for member in peers.running if member.address}
    return [
        ServerView(
            address,
            "leader" if address == peers.own.address else "standby" if address in versions else "down",
            versions.get(address, ""),
        )
        for address in sorted({*state.cluster.servers, *versions})
    ]


def remove(state: State, peers: Peers, address: str) -> None:
    if any(member.address == address for member in peers.running):
        raise Conflict(f"the server {address} is running", "Stop it first.")
    if address not in state.cluster.servers:
        raise NotFound(f"there is no server {address}", "See `orlop server ls`.")
    state.put(replace(state.cluster, servers=tuple(s for s in state.cluster.servers if s != address)))
    state.record("server", f"the server {address} was removed")
