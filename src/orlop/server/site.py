"""The parts of a server that last as long as its process, whether or not it leads."""

from concurrent.futures import Executor
from dataclasses import dataclass

from orlop.pki.sealing import Sealer
from orlop.server.config import Config
from orlop.server.door import Door
from orlop.server.peers import Peers
from orlop.store.blobs import Blobs


@dataclass
class Site:
    config: Config
    door: Door
    peers: Peers
    sealer: Sealer
    blobs: Blobs
    fingerprint: str
    store_thread: Executor  # Every call to the store is made here.
    has_led: bool = False
    mesos_door: Door | None = None
