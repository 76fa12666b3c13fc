from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class VmSettings:
    libvirt: str = ""  # A URI. Empty is the system's daemon for root, and otherwise the user's own.
    emulate: bool = False
    shared_directory: Path | None = None


@dataclass(frozen=True)
class Config:
    directory: Path
    join: str = field(default="", repr=False)
    join_file: Path | None = None  # Read again whenever the server does not know the node.
    join_wait_s: float = 0  # How long to keep trying, if the server cannot be reached for the first join.
    server: str = ""  # In place of the token's address.
    name: str = ""
    advertise: str = ""
    resources: dict[str, float] = field(default_factory=dict)  # Over what is detected.
    labels: dict[str, str] = field(default_factory=dict)
    drivers: tuple[str, ...] = ("docker",)
    engine: str | None = None
    vm: VmSettings = VmSettings()
    dns: tuple[str, ...] = ()  # Servers for names outside the cluster, in place of the machine's own.
    max_actions: int = 0
    min_free_disk_bytes: int = 500 * 2**20
    forwarder_directory: Path | None = None
