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
    if api.podman:  # Podman 4 takes 0.0.0.0 for one address, at which nothing ever arrives.
        asked = tuple(replace(port, host_ip=_canonical(port.host_ip)) for port in asked)
    if api.podman and any(port.published_end for port in asked):
        return await _choose_from_ranges(api, asked)
    return asked


def bindings(asked: tuple[Port, ...]) -> dict[str, list[Json]]:
    result: dict[str, list[Json]] = {}
    for port in asked:
        number = f"{port.published}-{port.published_end}" if port.published_end else str(port.published or "")
        binding = {"HostIp": port.host_ip, "HostPort": number}
        # Docker 28 gives equal requests the same port, and then finds it taken. One binding serves both.
        if binding not in result.setdefault(key(port), []):
            result[key(port)].append(binding)
    return result


def endpoints(asked: tuple[Port, ...], made: dict[str, list[Json] | None]) -> tuple[Endpoint, ...]:
    """Pairs requests with bindings, which the engine lists by target and in no useful order."""
    found = []
    for port in asked:
        fitting = [binding for binding in made.get(key(port)) or () if _fits(port, binding)]
        # Any that fits leads to the target. Docker may choose another number for IPv6 than for IPv4.
        if binding := min(fitting, key=lambda each: (":" in each["HostIp"], each["HostPort"]), default=None):
            host_ip = "" if port.host_ip in _EVERY_ADDRESS else port.host_ip
            found.append(Endpoint(port.target, port.protocol, int(binding["HostPort"]), host_ip))
    return tuple(found)


def key(port: Port) -> str:
    return f"{port.target}/{port.protocol}"


def _request(port: Port, bind_address: str) -> Port:
    try:
        address = ipaddress.ip_address(port.host_ip) if port.host_ip else None
    except ValueError as error:  # Docker 20.10 would take it to mean every address.
        raise CouldNotStart(f"the `host_ip` {port.host_ip!r} is not an IP address") from error
    if port.fixed or port.published_end:
        return port
    keeps_address = address and (not port.balanced or address.is_loopback)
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
