"""How a server was started."""

from dataclasses import dataclass, field
from pathlib import Path

from orlop.control.settings import Settings
from orlop.model.records import DEFAULT_POOL


@dataclass(frozen=True)
class MesosConfig:
    listen: str
    pool: str = DEFAULT_POOL
    offer_timeout_s: float = 60
    plain_http: bool = False  # Off loopback too.
    zookeeper: str = ""  # Where the leader announces itself as a Mesos master does.


@dataclass(frozen=True)
class Config:
    directory: Path
    listen: str
    advertise: str = ""  # HOST or HOST:PORT, as agents and clients reach this server.
    tls: bool = False  # On loopback too. Anywhere else it is always on.
    local: bool = False
    settings: Settings = field(default_factory=Settings)
    mesos: MesosConfig | None = None
