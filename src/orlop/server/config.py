"""How a server was started."""

from dataclasses import dataclass, field
from pathlib import Path

from orlop.control.settings import Settings
from orlop.model.records import DEFAULT_POOL
from orlop.model.servers import DEFAULT_SESSION_TIMEOUT_S
from orlop.store.zookeeper import Location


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
    store: Location | None = None  # With none, the store is SQLite in the folder.
    session_timeout_s: float = DEFAULT_SESSION_TIMEOUT_S
    join: str = field(default="", repr=False)  # An admin's token, with which a new server gets the keys.
    join_file: Path | None = None  # Read only if the keys are missing, so it can be deleted afterwards.
