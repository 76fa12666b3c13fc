"""Finds the engine that the user's own `docker` command would talk to."""

import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from orlop.model.errors import Unavailable


@dataclass(frozen=True)
class Address:
    url: str
    context: str = ""  # The Docker context that named it, which may also hold its TLS keys.

    @property
    def socket(self) -> str | None:
        return self.url.removeprefix("unix://") if self.url.startswith("unix://") else None


def find_engine() -> Address:
    if url := os.environ.get("DOCKER_HOST"):
        return Address(url)
    if address := _from_context():
        return address
    sockets = usual_sockets()
    present = [path for path in sockets if os.path.exists(path)]
    # One that we may not use is still worth choosing, as its error says how to get permission.
    for path in sorted(present, key=lambda path: not os.access(path, os.R_OK | os.W_OK)):
        return Address(f"unix://{path}")
    raise Unavailable(
        f"there is no container engine at {', '.join(map(str, sockets))}",
        "Start Docker or Podman's socket, or set DOCKER_HOST",
    )


def usual_sockets() -> list[Path]:
    runtime = Path(os.environ.get("XDG_RUNTIME_DIR") or f"/run/user/{os.getuid()}")
    return [
        Path("/var/run/docker.sock"),
        runtime / "docker.sock",
        Path.home() / ".docker/run/docker.sock",
        runtime / "podman/podman.sock",
        Path("/run/podman/podman.sock"),
    ]


def _from_context() -> Address | None:
    folder = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")
    name = os.environ.get("DOCKER_CONTEXT") or _current_context(folder / "config.json")
    if name in ("", "default"):
        return None
    file = folder / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest() / "meta.json"
    try:
        return Address(str(json.loads(file.read_bytes())["Endpoints"]["docker"]["Host"]), name)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Unavailable(
            f"the Docker context {name!r} cannot be read from {file}",
            "Choose another with `docker context use`, or set DOCKER_HOST",
        ) from error


def _current_context(file: Path) -> str:
    try:
        return str(json.loads(file.read_bytes()).get("currentContext") or "")
    except (OSError, ValueError, AttributeError):
        return ""  # The docker command also carries on without a file that it cannot read.
