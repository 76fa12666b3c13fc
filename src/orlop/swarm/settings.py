"""The autoscaler's settings."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from orlop.model.errors import Invalid
from orlop.model.scaling import Scaling
from orlop.model.settings_file import Document, scaling_from

DEFAULT_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


@dataclass(frozen=True)
class Settings:
    scaling: Scaling
    engines: tuple[str, ...] = ()  # Tried in turn. With none, that of the `docker` command.
    adopt: str | None = None  # Workers whose names begin so are taken to be the provider's.
    counted: str | None = None  # Other people's nodes whose names begin so count towards the bounds.
    cannot_release: str = ""  # Completes "the node stays, because ...".
    remove_finished: str | None = None  # One-off services whose names begin so are removed once they end.
    terminate_when_idle: bool = False
    pid_file: Path | None = None
    log_file: Path | None = None
    log_level: str = "INFO"
    log_format: str = DEFAULT_LOG_FORMAT
    log_variables: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def from_pool_file(document: Document) -> Settings:
    scaling = scaling_from(document)
    if scaling.provider == "local":
        raise document.error("provider", "local starts Orlop agents, which cannot join a Swarm")
    if scaling.waive:
        raise document.error("waive", "Swarm places the tasks, and waives nothing")
    if any(kind.drivers is not None for kind in scaling.types):
        raise Invalid(f"{document.name}: a type has drivers, which Swarm's nodes do not")
    # Swarm stops a task before it starts the replacement, so moving work has to be asked for.
    is_asked = document.data.get("consolidate") is not None
    return Settings(replace(scaling, consolidate=scaling.consolidate and is_asked))
