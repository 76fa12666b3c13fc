"""How a server was started."""

from dataclasses import dataclass, field
from pathlib import Path

from orlop.control.settings import Settings


@dataclass(frozen=True)
class Config:
    directory: Path
    listen: str
    advertise: str = ""  # HOST or HOST:PORT, as agents and clients reach this server.
    tls: bool = False  # On loopback too. Anywhere else it is always on.
    local: bool = False
    settings: Settings = field(default_factory=Settings)
