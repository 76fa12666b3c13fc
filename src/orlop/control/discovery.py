"""Where services' tasks are, in the forms that Traefik and Prometheus ask for."""

import copy
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from orlop.control.entries import rotation
from orlop.control.network import address_of
from orlop.control.state import State
from orlop.control.tasks import is_lost, slot_key
from orlop.model import traefik
from orlop.model.errors import Invalid
from orlop.model.network import first_port
from orlop.model.records import Intent, Service, Task
from orlop.model.status import TaskState
from orlop.model.traefik import Tree

_SAME_PROVIDER = re.compile("@(docker|swarm|http)$")
_SCRAPE = "prometheus.io/"


class Routing(NamedTuple):
    document: Tree
    problems: dict[str, str]  # By service, why it is left out.


def for_traefik(state: State, *, via_nodes: bool) -> Routing:
    """Names are APP:NAME, so that two apps from one file do not clash."""
    routing = Routing({}, {})
    for key, service in sorted(state.services.items()):
        if service.intent is not Intent.RUNNING or service.one_off:
            continue
        try:
            if tree := copy.deepcopy(traefik.routes_of(state.spec(service))):
                _add_servers(state, service, tree, via_nodes)
                _merge(routing.document, service.app, tree)
        except Invalid as error:
            routing.problems[key] = error.message
    _resolve_references(routing.document)
    return routing


def for_prometheus(state: State, *, via_nodes: bool) -> list[Tree]:
    """Unhealthy tasks too, since those are the ones whose figures are wanted most."""
    groups = []
    for key, service in sorted(state.services.items()):
        spec = state.spec(service)
        if (spec.task.labels | spec.labels).get(f"{_SCRAPE}scrape", "").lower() != "true":
            continue
        for task in state.tasks_of[key]:
            is_up = task.status.state is TaskState.RUNNING and not (task.leaving or is_lost(state, task))
            if is_up and (group := _scrape_group(state, service, task, via_nodes)):
                groups.append(group)
    return groups


def way_to(state: State, task: Task, port: int, protocol: str, via_nodes: bool) -> str:
    """HOST:PORT, or empty if there is none."""
    node, spec = state.nodes[task.node].facts.address, state.spec(task).task
    own = "" if via_nodes else address_of(state, task) or task.status.ip
    ways = [(own, port)] if own else []
    ways += [
        (e.host_ip or node, e.port)
        for e in task.status.endpoints
        if (e.target, e.protocol) == (port, protocol)
    ]
    if spec.network_mode == "host" or spec.driver == "process":
        ways.append((node, port))
    return next((f"[{host}]:{number}" if ":" in host else f"{host}:{number}" for host, number in ways), "")


def _scrape_group(state: State, service: Service, task: Task, via_nodes: bool) -> Tree | None:
    spec = state.spec(task)
    labels = spec.task.labels | spec.labels
    given = labels.get(f"{_SCRAPE}port", "")
    port = int(given) if re.fullmatch("[0-9]{1,5}", given) else 0 if given else first_port(spec.task, "tcp")
    if not (0 < port < 65536 and (way := way_to(state, task, port, "tcp", via_nodes))):
        return None
    said = {"app": service.app, "service": service.name, "node": task.node, "slot": str(slot_key(task))}
    said["__meta_orlop_task"] = task.id
    said |= {f"__meta_orlop_label_{re.sub('[^A-Za-z0-9]', '_', k)}": v for k, v in sorted(labels.items())}
    for ours, theirs in (("path", "__metrics_path__"), ("scheme", "__scheme__")):
        if value := labels.get(_SCRAPE + ours):
            said[theirs] = value
    return {"targets": [way], "labels": said}


def _add_servers(state: State, service: Service, tree: Tree, via_nodes: bool) -> None:
    ranked: dict[str, list[Task]] = {}
    for task in state.tasks_of[service.id]:
        ranked.setdefault(rotation(state, task), []).append(task)
    tasks = sorted(
        ranked.get("ready") or ranked.get("new") or ranked.get("doubted", []), key=lambda task: task.id
    )
    for protocol, section in tree.items():
        for name, each in section.get("services", {}).items():
            balancer = each["loadbalancer"]
            server = balancer.pop("server")
            found = (_server(state, task, protocol, name, server, via_nodes) for task in tasks)
            balancer["servers"] = list({str(entry): entry for entry in found if entry}.values())


def _server(state: State, task: Task, protocol: str, name: str, latest: Tree, via_nodes: bool) -> Tree | None:
    """During an update, each task is reached as its own revision says."""
    try:
        server = dict(
            traefik.routes_of(state.spec(task))[protocol]["services"][name]["loadbalancer"]["server"]
        )
    except (Invalid, KeyError):
        server = dict(latest)
    port, scheme = server.pop("port"), server.pop("scheme", "http")
    if "url" in server:
        return server
    if way := way_to(state, task, port, "udp" if protocol == "udp" else "tcp", via_nodes):
        return server | ({"url": f"{scheme}://{way}"} if protocol == "http" else {"address": way})
    return None


def _merge(document: Tree, app: str, tree: Tree) -> None:
    """As in Traefik, services may repeat a definition, and those that share a balancer pool their tasks."""
    entries = [
        (protocol, kind, f"{app}:{name}", entry)
        for protocol, section in tree.items()
        for kind, named in section.items()
        for name, entry in named.items()
    ]
    for protocol, kind, name, entry in entries:
        earlier = document.get(protocol, {}).get(kind, {}).get(name, entry)
        if _without_servers(earlier) != _without_servers(entry):
            raise Invalid(f"another service of its app has other labels for {name.partition(':')[2]}")
    for protocol, kind, name, entry in entries:
        kept = document.setdefault(protocol, {}).setdefault(kind, {}).setdefault(name, entry)
        if kind == "services" and kept is not entry:
            kept["loadbalancer"]["servers"] += entry["loadbalancer"]["servers"]


def _without_servers(entry: Tree) -> Tree:
    return entry["loadbalancer"] | {"servers": []} if "loadbalancer" in entry else entry


def _resolve_references(document: Tree) -> None:
    """A plain name is the app's own, or else that of the one other app that has it."""
    for section in document.values():
        apps: dict[tuple[str, str], list[str]] = {}
        for kind, named in section.items():
            for app, _, name in (key.partition(":") for key in named):
                apps.setdefault((kind, name), []).append(app)
        for app, holder, field, kind in _references(section):
            given = holder[field]
            found = [_resolve(n, app, kind, apps) for n in (given if isinstance(given, list) else [given])]
            holder[field] = found if isinstance(given, list) else found[0]


def _references(section: Tree) -> Iterator[tuple[str, Tree, str, str]]:
    for key, entry in (*section.get("routers", {}).items(), *section.get("middlewares", {}).items()):
        holders: list[Any] = [entry, entry.get("chain", {}), entry.get("errors", {})]
        for holder in holders:
            for field, kind in (("service", "services"), ("middlewares", "middlewares")):
                if field in holder:
                    yield key.partition(":")[0], holder, field, kind


def _resolve(reference: str, app: str, kind: str, apps: dict[tuple[str, str], list[str]]) -> str:
    name = _SAME_PROVIDER.sub("", reference)
    if "@" in name or ":" in name:
        return name
    having = apps.get((kind, name), [])
    return f"{having[0] if len(having) == 1 else app}:{name}"
