"""What is kept on disk about a guest. libvirt knows whether it runs, and this knows all the rest."""

from msgspec import Struct

from orlop.agent.drivers.base import Exit, Found, Started


class Attachment(Struct, frozen=True):
    name: str
    path: str
    read_only: bool


class Identity(Struct, frozen=True):
    """A guest keeps this when it is resumed as another task, since its saved memory is bound to it."""

    name: str
    uuid: str


class Record(Struct, frozen=True, omit_defaults=True):
    task: str
    cluster: str
    incarnation: str
    app: str
    service: str
    identity: Identity
    checksums: tuple[str, ...] = ()  # Of what it needs from the cache.
    attachments: tuple[Attachment, ...] = ()
    ip: str = ""
    warning: str = ""
    run_id: str = ""  # Of its latest start that got as far as running.
    exit: Exit | None = None
    starting: bool = False  # Its domain may exist, but has yet to be let run.
    paused: bool = False
    saved_to: str = ""  # Set before it is saved. Once it also has an `exit`, the saving has succeeded.
    saved_in: str = ""  # The shared store's id, if that is where.

    @property
    def is_up(self) -> bool:
        return bool(self.run_id) and self.exit is None

    def started(self) -> Started:
        return Started(self.run_id, ip=self.ip, warning=self.warning, paused=self.paused)

    def found(self) -> Found:
        started = self.started() if self.run_id else None
        return Found(self.task, self.cluster, self.incarnation, self.app, self.service, started, self.exit)
