import asyncio
from dataclasses import dataclass, field
from functools import cached_property

from orlop.pki.sealing import Sealer
from orlop.server.agents import Agents
from orlop.server.channels import Channel, Channels
from orlop.server.config import Config
from orlop.server.copies import Copies
from orlop.server.door import Door
from orlop.server.peers import Peers
from orlop.server.survey import Survey
from orlop.server.usage import UsageReader
from orlop.server.watch import Watch
from orlop.server.writer import Writer
from orlop.store.blobs import Blobs


@dataclass
class Context:
    """The parts of a running server, as its routes need them."""

    writer: Writer
    agents: Agents
    channels: Channels
    watch: Watch
    sealer: Sealer
    blobs: Blobs
    copies: Copies
    peers: Peers
    config: Config
    local: bool
    fingerprint: str = ""
    address: str = ""
    mesos_door: Door | None = None
    # Open execs, with their tokens' ids.
    sessions: dict[str, tuple[str, Channel]] = field(default_factory=dict)
    slicing: asyncio.Lock = field(default_factory=asyncio.Lock)  # Long answers take turns.

    @cached_property
    def survey(self) -> Survey:
        return Survey(self.writer, self.agents.links)

    @cached_property
    def usage(self) -> UsageReader:
        return UsageReader(self.writer, self.agents.measured)

    @property
    def addresses(self) -> str:
        """Of all the cluster's servers, as tokens carry them."""
        return ",".join(dict.fromkeys((self.address, *self.writer.control.state.cluster.servers)))
