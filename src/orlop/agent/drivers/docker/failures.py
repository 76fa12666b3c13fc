"""An engine's complaints, in words that a user can act on. Engines give no codes, so we match their text."""

import re

from orlop.model.errors import CouldNotStart
from orlop.model.spec import Port

_FULL_DISK = (
    r"no space left on device|disk quota exceeded",
    "the engine's disk is full",
    "Free some space on the node; `docker system df` shows what takes it",
)
_TAKEN_PORT = r"port is already allocated|address already in use|all ports are allocated"

_OF_PULLS = (
    _FULL_DISK,
    (
        r"toomanyrequests|rate limit",
        "the registry's rate limit was reached",
        "Run `docker login` where you deploy from and deploy again, or wait",
    ),
    (
        r"pull access denied|requested access to the resource is denied",
        "it does not exist, or it needs a login",
        "Check its name. If it is private, run `docker login` where you deploy from and deploy again",
    ),
    (
        r"unauthorized|authentication required|no basic auth credentials|invalid username|403 forbidden",
        "the registry refused the login",
        "Run `docker login` where you deploy from, and deploy again",
    ),
    (
        r"no matching manifest|no match for platform|no image found in (manifest list|image index)",
        "it is not built for this platform",
        "Set `platform`, or keep the service to nodes that the image is built for",
    ),
    (
        r"manifest unknown|not found|name unknown",
        "the registry has no such image",
        "Check its name and tag, and that it was pushed",
    ),
    (
        r"invalid reference format|must be lowercase|not a valid name",
        "that is not a valid name for an image",
        "Write it as [REGISTRY/]NAME[:TAG], in lower case",
    ),
    (
        r"x509|http response to https client",
        "the engine does not trust the registry",
        "Give the node's engine the registry's certificate, or list the registry as insecure there",
    ),
    (
        r"dial tcp|timeout|no such host|connection refused|unreachable|no route to host",
        "the registry cannot be reached",
        "Check the registry's name, and the node's network and proxy settings",
    ),
)

_OF_STARTS = (
    _FULL_DISK,
    (_TAKEN_PORT, "a port is taken", "Stop what holds it on the node, or publish another"),
    (
        r"executable file .*not found|exec: .*no such file or directory",
        "the program is not in the image",
        "Check `command` and `entrypoint`",
    ),
    (
        r"exec: .*(permission denied|is a directory)",
        "the program cannot be run",
        "Make it executable in the image, or check `command` and `entrypoint`",
    ),
    (r"unable to find (user|group)", "the image has no such user or group", "Give its number instead"),
    (
        r"could not select device driver|unresolvable cdi devices",
        "the engine cannot hand over the devices",
        "For GPUs, install the NVIDIA Container Toolkit on the node and restart the engine",
    ),
    (
        r"non-overlapping ipv4 address pool|address pools have been fully subnetted|find free subnet",
        "the engine has no addresses left for another network",
        "Remove unused networks with `docker network prune`, or widen the engine's `default-address-pools`",
    ),
    (
        r"pool overlaps|subnet .* is already used",
        "another network has that subnet",
        "Remove the other network (`docker compose down` removes those of Compose), or change the subnet",
    ),
)


def could_not_fetch(image: str, reason: str) -> CouldNotStart:
    return _explain(f"could not get the image {image}", reason, _OF_PULLS)


def could_not(action: str, reason: str) -> CouldNotStart:
    return _explain(f"could not {action}", reason, _OF_STARTS)


def could_not_start(ports: tuple[Port, ...], reason: str) -> CouldNotStart:
    # Docker 28 does not always say which port it means.
    fixed = ", ".join(f"{port.published}/{port.protocol}" for port in ports if port.fixed)
    return could_not(f"publish {fixed}" if fixed and is_taken_port(reason) else "start the container", reason)


def is_taken_port(reason: str) -> bool:
    return bool(re.search(_TAKEN_PORT, reason))


def _explain(what: str, reason: str, known: tuple[tuple[str, str, str], ...]) -> CouldNotStart:
    for pattern, cause, hint in known:
        if re.search(pattern, reason, re.IGNORECASE):
            return CouldNotStart(f"{what}: {cause} ({_gist(reason)})", hint)
    return CouldNotStart(f"{what}: {_gist(reason)}")


def _gist(reason: str) -> str:
    """Drops the layers that only say which part of the engine passed the complaint on."""
    layers = r"^.*(unable to start container process|container process caused|on endpoint \S+ \(\w+\)): "
    return re.sub(r": (unknown|OCI [^:]*)$", "", re.sub(layers, "", " ".join(reason.split())))
