"""The node's resolv.conf, and those of its containers."""

from pathlib import Path
from typing import NamedTuple

from orlop.model.container import ContainerOptions

PATH = "/etc/resolv.conf"


class ResolvConf(NamedTuple):
    servers: list[str]
    search: list[str]


def read_resolv_conf() -> ResolvConf:
    try:
        lines = [line.split() for line in Path(PATH).read_text(errors="replace").splitlines()]
    except OSError:
        lines = []
    servers = [words[1] for words in lines if words[1:] and words[0] == "nameserver"]
    searches = [words[1:] for words in lines if words[:1] in (["search"], ["domain"])]
    return ResolvConf(servers or ["127.0.0.1"], searches[-1] if searches else [])


def for_container(gateway: str, options: ContainerOptions, node_search: list[str]) -> str:
    search = [name for name in options.dns_search or node_search if name != "."]
    # With ndots:0, `db` is asked as it stands before any search domain is tried. A later option wins.
    lines = [("nameserver", gateway), ("search", *search), ("options", "ndots:0", *options.dns_opt)]
    return "".join(f"{' '.join(' '.join(words).split())}\n" for words in lines if words[1:])
