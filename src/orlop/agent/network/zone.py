"""The names that each container may look up, and the answers. Nothing here does I/O."""

import random
from ipaddress import IPv4Address, IPv4Network

import dns.exception
import dns.flags
import dns.message
import dns.name
import dns.rcode
import dns.rdatatype
import dns.reversename
import dns.rrset
from dns.rdataclass import IN
from dns.rdatatype import ANY, PTR, SRV, A
from msgspec import Struct

_TTL_S = 5
_SUFFIX = ".internal"


class Asker(Struct, frozen=True):
    networks: tuple[str, ...]
    may_forward: bool
    servers: tuple[str, ...]  # Its own, in place of the node's.


class Named(Struct, frozen=True):
    """A service."""

    full_name: str  # SERVICE.APP.internal
    addresses: tuple[str, ...]  # What its name gives: the virtual address, or else its tasks'.
    tasks: dict[str, str]  # Their addresses, by id.
    targets: tuple[tuple[int, str], ...]


class Zone(Struct, frozen=True):
    version: str
    gateway: str
    range: str
    servers: tuple[str, ...]  # To forward to. Empty is those of the node's resolv.conf.
    askers: dict[str, Asker]  # By address.
    services: dict[str, Named]
    names: dict[str, dict[str, list[str]]]  # By network and then by name, the services that have it.


def full_name(service_id: str) -> str:
    app, _, service = service_id.lower().partition("/")
    return f"{service}.{app}{_SUFFIX}"


def answer(zone: Zone, source: str, query: dns.message.Message) -> dns.message.Message | None:
    """None if the question is for other servers."""
    response = dns.message.make_response(query, recursion_available=True)
    asker = zone.askers.get(source)
    if asker is None or len(query.question) != 1 or query.opcode() or query.question[0].rdclass != IN:
        response.set_rcode(dns.rcode.REFUSED)
        return response
    question = query.question[0]
    name = b".".join(question.name.labels[:-1]).decode(errors="replace").lower()
    records = _records(zone, asker, name)
    if records is None:
        if asker.may_forward and not _is_ours(zone, asker, question.name, name):
            return None
        response.set_rcode(dns.rcode.NXDOMAIN)
    response.flags |= dns.flags.AA
    # A name with no record of the asked type, such as AAAA, gets an empty answer and no error.
    for kind, values in (records or {}).items():
        if values and question.rdtype in (kind, ANY):
            shuffled = random.sample(values, len(values))
            response.answer.append(dns.rrset.from_text_list(question.name, _TTL_S, IN, kind, shuffled))
    return response


def _records(zone: Zone, asker: Asker, name: str) -> dict[dns.rdatatype.RdataType, list[str]] | None:
    if services := _find(zone, asker, name):
        return {A: [each for service in services for each in service.addresses], SRV: _srv(services)}
    first, _, rest = name.partition(".")
    if services := _find(zone, asker, rest):
        tasks = {key: address for service in services for key, address in service.tasks.items()}
        if first == "tasks":
            return {A: list(tasks.values()), SRV: _srv(services)}
        if first in tasks:
            return {A: [tasks[first]]}
    second, _, rest = rest.partition(".")
    if first.startswith("_") and second.startswith("_") and (services := _find(zone, asker, rest)):
        return {SRV: _srv(services, first[1:], second[1:])}
    if name.endswith(".in-addr.arpa") and (found := _reverse(zone, asker, name)):
        return {PTR: found}
    return None


def _find(zone: Zone, asker: Asker, name: str) -> list[Named]:
    """As in Docker, the first of its networks that has the name decides."""
    for network in asker.networks:
        if found := zone.names.get(network, {}).get(name):
            return [zone.services[key] for key in found]
    return []


def _visible(zone: Zone, asker: Asker) -> list[Named]:
    keys = (
        key for network in asker.networks for found in zone.names.get(network, {}).values() for key in found
    )
    return [zone.services[key] for key in dict.fromkeys(keys)]


def _srv(services: list[Named], label: str = "", protocol: str = "") -> list[str]:
    """Compose gives ports no names, so a label that is not a number asks for all of the protocol's."""
    return [
        f"0 1 {port} {name}"
        for service in services
        for port, its_protocol in service.targets
        if protocol in ("", its_protocol) and (not label.isdecimal() or label == str(port))
        for task in service.tasks
        if (name := _as_name(f"{task}.{service.full_name}"))
    ]


def _reverse(zone: Zone, asker: Asker, name: str) -> list[str]:
    address = ".".join(reversed(name.split(".")[:-2]))
    for service in _visible(zone, asker):
        names = [f"{task}.{service.full_name}" for task, own in service.tasks.items() if own == address]
        names = names or [service.full_name] * (address in service.addresses)
        if names:
            return list(filter(None, map(_as_name, names)))
    return []


def _is_ours(zone: Zone, asker: Asker, question: dns.name.Name, name: str) -> bool:
    """Other names under `internal`, such as a cloud's own, are not."""
    if name.endswith(_SUFFIX):
        apps = {service.full_name.split(".")[-2] for service in _visible(zone, asker)}
        return name.split(".")[-2] in apps
    try:
        return IPv4Address(dns.reversename.to_address(question)) in IPv4Network(zone.range)
    except (dns.exception.DNSException, ValueError):
        return False


def _as_name(text: str) -> str:
    """Empty if it is too long for DNS, which a service's name may be."""
    try:
        return dns.name.from_text(text).to_text()
    except dns.exception.DNSException:
        return ""
