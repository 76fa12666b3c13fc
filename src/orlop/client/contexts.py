"""The clusters that a user has logged in to, and which of them is meant."""

import os
from pathlib import Path

import msgspec

from orlop.model.errors import Invalid, NotFound
from orlop.model.files import write_private

LOCAL = "local"  # Stands for the cluster on this machine.
_VERSION = 1


class Login(msgspec.Struct, frozen=True):
    user: str
    token: str
    server: str = ""  # In place of the address in the token.


class Contexts(msgspec.Struct):
    version: int = _VERSION
    current: str = LOCAL
    logins: dict[str, Login] = {}

    def find(self, name: str) -> Login | None:
        if name != LOCAL and name not in self.logins:
            raise NotFound(f"there is no context {name}", f"There are: {', '.join([LOCAL, *self.logins])}.")
        return self.logins.get(name)

    @property
    def selected(self) -> str:
        return os.environ.get("ORLOP_CONTEXT") or self.current


def load(home: Path) -> Contexts:
    path = home / "contexts.json"
    try:
        data = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        if msgspec.json.decode(data, type=_Versioned).version > _VERSION:
            raise Invalid(f"{path} was written by a newer Orlop", "Upgrade this one.")
        return msgspec.json.decode(data, type=Contexts)
    except (FileNotFoundError, NotADirectoryError):
        return Contexts()
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"{path} is damaged: {error}", "Mend it, or remove it and log in again.") from error
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from error


def save(home: Path, contexts: Contexts) -> None:
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_private(home / "contexts.json", msgspec.json.format(msgspec.json.encode(contexts)) + b"\n")


class _Versioned(msgspec.Struct):
    version: int = _VERSION
