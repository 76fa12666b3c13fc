"""Where a store is, and how to get in.

zk://[USER:PASSWORD@]HOST[:PORT],.../PATH[?auth=FILE]
zk+tls://[USER:PASSWORD@]HOST[:PORT],.../PATH[?auth=FILE&ca=FILE&cert=FILE&key=FILE]
"""

import codecs
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from orlop.model.errors import Invalid

_URL = re.compile(r"(zk|zk\+tls)://(?:([^?]*)@)?([^/?@]+)(/[^?]*)?(?:\?(.*))?")
_HOST = re.compile(r"(\[[0-9a-fA-F:.]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)(?::([0-9]{1,5}))?", re.ASCII)
_PATH = re.compile(r"(/(?!\.\.?(?:/|$))[\w.-]{1,100}){1,10}", re.ASCII)
_SHAPE = "Write it as zk://HOST1,HOST2,HOST3/PATH."
_CLIENT_PORT = 2181
_LONGEST_LOGIN_BYTES = 4096


@dataclass(frozen=True)
class Location:
    hosts: tuple[str, ...]
    path: str
    login: str = field(default="", repr=False)  # USER:PASSWORD
    tls: bool = False
    ca: str | None = None
    cert: str | None = None
    key: str | None = None

    def __str__(self) -> str:
        """Without the login, so that it can be shown."""
        return f"{'zk+tls' if self.tls else 'zk'}://{','.join(self.hosts)}{self.path}"


def parse_location(text: str) -> Location:
    # No error repeats the text, which may hold a password.
    if not (match := _URL.fullmatch(text.strip())):
        raise Invalid("the store's address is not that of a ZooKeeper ensemble", _SHAPE)
    scheme, login, hosts, path, query = match.groups("")
    path = path.rstrip("/")
    if not _PATH.fullmatch(path) or path.split("/")[1] == "zookeeper":
        raise Invalid("the store's address needs a path of its own, such as /orlop", _SHAPE)
    files = _files(query, is_tls=scheme == "zk+tls")
    if login and "auth" in files:
        raise Invalid("the store's address has both a login and auth=", "Keep one of them.")
    login = _read_login(Path(files["auth"])) if "auth" in files else unquote(login)
    if (login or "auth" in files) and not re.fullmatch(r"[^:\s]+:.+", login):
        raise Invalid("the store's login must be one line, USER:PASSWORD")
    location = Location(
        tuple(dict.fromkeys(map(_host, hosts.split(",")))),
        path,
        login,
        scheme == "zk+tls",
        files.get("ca"),
        files.get("cert"),
        files.get("key", files.get("cert")),
    )
    _check_certificates(location)
    return location


def _host(text: str) -> str:
    match = _HOST.fullmatch(text.strip())
    if not match or not 0 < (port := int(match[2] or _CLIENT_PORT)) < 2**16:
        raise Invalid("each member in the store's address must be HOST or HOST:PORT", _SHAPE)
    return f"{match[1]}:{port}"


def _files(query: str, *, is_tls: bool) -> dict[str, str]:
    files = {}
    for item in filter(None, query.split("&")):
        name, _, path = item.partition("=")
        if name not in ("auth", "ca", "cert", "key") or not path:
            raise Invalid("after `?`, the store's address takes only auth=FILE, ca=FILE, cert=FILE, key=FILE")
        if name != "auth" and not is_tls:
            raise Invalid(f"{name}= is for TLS", "Begin the store's address with zk+tls://.")
        files[name] = unquote(path)
    if "key" in files and "cert" not in files:
        raise Invalid("the store's address has key= and no cert=")
    return files


def _read_login(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_LONGEST_LOGIN_BYTES + 1)
        if len(data) > _LONGEST_LOGIN_BYTES:
            raise Invalid(f"{path} is too long to be a login")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if is_wide else "utf-8-sig").strip()
    except OSError as error:
        raise Invalid(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError:
        raise Invalid(f"{path} is not text", "Save it as UTF-8.") from None


def _check_certificates(location: Location) -> None:
    """kazoo would read them at each attempt to connect, and report only that it could not."""
    context, path = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), location.ca
    try:
        if location.ca:
            context.load_verify_locations(location.ca)
        if path := location.cert:
            context.load_cert_chain(path, location.key, password="")
    except ssl.SSLError as error:
        raise Invalid(f"cannot use {path}", "It must be PEM, and a key must have no passphrase.") from error
    except OSError as error:
        which = path if location.key in (None, path) or path == location.ca else f"{path} or {location.key}"
        raise Invalid(f"cannot read {which}: {error.strerror}") from error
