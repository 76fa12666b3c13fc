"""A task's ports as the engine's bindings, and the bindings that it made as endpoints."""

import ipaddress
import random

from msgspec.structs import replace

from orlop.agent.drivers.docker.api import Api, Json
from orlop.model.errors import CouldNotStart
from orlop.model.node import Endpoint
from orlop.model.spec import Port

_EVERY_ADDRESS = ("", "0.0.0.0", "::")


async def requests(api: Api, ports: tuple[Port, ...], bind_address: str) -> tuple[Port, ...]:
    """What to ask of the engine. In these, `published` is a port of this node, or 0 for any."""
    asked = tuple(_request(port, bind_address) for port in ports)
    if api.podman and any(port.published_end for port in asked):
        return await _choose_from_ranges(api, asked)
    return asked


def bindings(asked: tuple[Port, ...]) -> dict[str, list[Json]]:
    result: dict[str, list[Json]] = {}
    for port in asked:
        number = f"{port.published}-{port.published_end}" if port.published_end else str(port.published or "")
        result.setdefault(key(port), []).append({"HostIp": port.host_ip, "HostPort": number})
    return result


def endpoints(asked: tuple[Port, ...], made: dict[str, list[Json] | None]) -> tuple[Endpoint, ...]:
    """Pairs requests with bindings, which the engine lists by target and in no useful order."""
    found: dict[int, Endpoint] = {}
    # The choosiest go first, so that one that would take any binding cannot take theirs.
    order = sorted(enumerate(asked), key=lambda entry: (not entry[1].published, entry[1].published_end))
    for index, port in order:
        host_ip = "" if port.host_ip in _EVERY_ADDRESS else port.host_ip
        fitting = [
            Endpoint(port.target, port.protocol, int(binding["HostPort"]), host_ip)
            # Docker may choose another number for IPv6 than for IPv4.
            for binding in sorted(made.get(key(port)) or (), key=lambda binding: ":" in binding["HostIp"])
            if _fits(port, binding)
        ]
        if fitting:
            found[index] = next((each for each in fitting if each not in found.values()), fitting[0])
    return tuple(found[index] for index in sorted(found))


def key(port: Port) -> str:
    return f"{port.target}/{port.protocol}"


def _request(port: Port, bind_address: str) -> Port:
    if port.fixed or port.published_end:
        return port
    keeps_address = port.host_ip and (not port.balanced or _is_loopback(port.host_ip))
    return replace(port, published=0, host_ip=port.host_ip if keeps_address else bind_address)


def _fits(port: Port, binding: Json) -> bool:
    if _canonical(port.host_ip) != _canonical(binding["HostIp"]):
        return False
    last = port.published_end or port.published or 65535
    return port.published <= int(binding["HostPort"]) <= last


async def _choose_from_ranges(api: Api, asked: tuple[Port, ...]) -> tuple[Port, ...]:
    """Podman takes no range. We choose at random, so that tasks that start together seldom collide."""
    running = await api.containers(stopped_too=False)
    taken = {port.get("PublicPort") for container in running for port in container["Ports"] or ()}
    chosen = []
    for port in asked:
        if port.published_end:
            free = [n for n in range(port.published, port.published_end + 1) if n not in taken]
            if not free:
                raise CouldNotStart(
                    f"every port from {port.published} to {port.published_end} is taken", "Widen the range"
                )
            port = replace(port, published=random.choice(free), published_end=0)
            taken.add(port.published)
        chosen.append(port)
    return tuple(chosen)


def _canonical(address: str) -> str:
    return "" if address in _EVERY_ADDRESS else str(ipaddress.ip_address(address))


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
