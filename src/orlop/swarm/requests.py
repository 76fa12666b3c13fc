"""Swarm's nodes and tasks, in the placement engine's terms."""

from collections import Counter

from orlop.model.constraints import NODE_LABEL, normalise, parse_constraint
from orlop.model.errors import Invalid
from orlop.placement import Node, Request
from orlop.swarm.snapshot import Json, Service, SwarmNode, dig, runs_once

_ARCHITECTURES = {"386", "amd64", "arm", "arm64", "ppc64le", "riscv64", "s390x"}


def describe_node(node: SwarmNode, name: str, pool: str) -> Node:
    about = dig(node.data, "Description", {})
    architecture = normalise("node.platform.arch", dig(about, "Platform.Architecture", ""))
    attributes = {
        "node.id": node.id,
        "node.hostname": node.hostname,
        "node.role": node.spec.get("Role", "worker"),
        "node.ip": dig(node.data, "Status.Addr", ""),
    }
    attributes |= {f"engine.labels.{key}": value for key, value in dig(about, "Engine.Labels", {}).items()}
    return Node(
        name,
        _amounts(dig(about, "Resources", {})),
        {key: value for key, value in node.labels.items() if key},
        pool=pool,
        platform=f"{dig(about, 'Platform.OS', '')}/{architecture}".strip("/"),
        attributes=attributes,
    )


def describe_task(name: str, spec: Json, service: Service | None) -> Request:
    """A task keeps the spec that it was made with, which during an update is not its service's."""
    placement = dig(spec, "Placement", {})
    constraints = [*dig(placement, "Constraints", []), *_platform_rules(dig(placement, "Platforms", []))]
    is_understood = all(map(_is_understood, constraints))
    spread = (dig(each, "Spread.SpreadDescriptor", "") for each in dig(placement, "Preferences", []))
    return Request(
        name,
        _amounts(dig(spec, "Resources.Reservations", {})),
        spread=[key for key in spread if key.startswith(NODE_LABEL) and key != NODE_LABEL],
        constraints=constraints if is_understood else (),
        nodes=None if is_understood else (),  # So nothing is bought for it, and it is not moved.
        max_per_node=placement.get("MaxReplicas") or 0,
        ports=[
            ("", port["PublishedPort"], port.get("Protocol") or "tcp")
            for port in dig(service and service.spec, "EndpointSpec.Ports", [])
            if port.get("PublishMode") == "host" and 0 < port.get("PublishedPort", 0) < 2**16
        ],
    )


def why_it_stays(name: str, spec: Json, service: Service | None) -> str:
    """Completes "the node stays, because ...". Empty if Swarm could start the task again elsewhere."""
    if service is None:
        return "it runs a container that belongs to no service"
    if service.is_job or runs_once(spec):
        return f"it runs the job {name}"
    if any(not mount.get("ReadOnly") and _is_local(mount) for mount in dig(spec, "ContainerSpec.Mounts", [])):
        return f"{name} keeps data there"
    return ""


def lasting_volume(spec: Json) -> str:
    """The name of a volume that the task writes, and that stays on its node after it."""
    for mount in dig(spec, "ContainerSpec.Mounts", []):
        if (
            mount.get("Type") == "volume"
            and mount.get("Source")
            and not mount.get("ReadOnly")
            and _is_local(mount)
        ):
            return str(mount["Source"])
    return ""


def _is_local(mount: Json) -> bool:
    driver = dig(mount, "VolumeOptions.DriverConfig", {})
    is_remote = str(dig(driver, "Options.type")).startswith(("nfs", "cifs", "smb", "ceph", "tmpfs"))
    return (
        mount.get("Type", "bind") in ("bind", "volume")
        and driver.get("Name", "") in ("", "local")
        and not is_remote
    )


def _amounts(resources: Json) -> dict[str, float]:
    counts = Counter[str]()
    for each in dig(resources, "GenericResources", []):
        kind = dig(each, "DiscreteResourceSpec.Kind") or dig(each, "NamedResourceSpec.Kind") or "unnamed"
        amount = 1 if each.get("NamedResourceSpec") else dig(each, "DiscreteResourceSpec.Value", 0)
        counts["gpu" if kind.lower() in ("gpu", "gpus") else kind] += amount
    amounts = {
        **counts,
        "cpu": dig(resources, "NanoCPUs", 0) / 1e9,
        "memory": dig(resources, "MemoryBytes", 0),
    }
    return {name: amount for name, amount in amounts.items() if amount > 0}


def _platform_rules(platforms: list[Json]) -> list[str]:
    """As what is ruled out, so that a machine whose platform is not known yet passes."""
    systems = {each.get("OS", "") for each in platforms}
    kinds = {normalise("node.platform.arch", each.get("Architecture", "")) for each in platforms}
    rules = ["node.platform.os != linux"] if systems and systems.isdisjoint({"", "linux"}) else []
    if kinds and "" not in kinds and (others := _ARCHITECTURES - kinds):
        rules.append(f"node.platform.arch not in ({', '.join(sorted(others))})")
    return rules


def _is_understood(constraint: str) -> bool:
    try:
        parse_constraint(constraint)
    except Invalid:
        return False
    return True
