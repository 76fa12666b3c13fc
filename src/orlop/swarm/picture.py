"""The Swarm and our books, as the planner takes them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from orlop.control.planner import Member, Phase, Picture, Supply, Waiting, Work
from orlop.placement import Node, Request
from orlop.swarm.books import POOL, Books, Owned, Purchase
from orlop.swarm.requests import describe_node, describe_task, why_it_stays
from orlop.swarm.settings import Settings
from orlop.swarm.snapshot import Json, Snapshot, SwarmNode, Task

_OTHERS = "others"  # The pool of nodes that may take work, but count towards no bound.
_HEAL_EVERY_S = 60
_WARY_S = 3600  # After a move has failed. Swarm may have a rule that we do not know of.


class Painter:
    def __init__(self, settings: Settings, books: Books, snapshot: Snapshot, now: float) -> None:
        self._settings, self._books, self._snapshot, self._now = settings, books, snapshot, now
        self._requests: dict[str, list[tuple[Json, Request]]] = {}
        self._overhead = [
            describe_task(service.name, service.template, service)
            for service in snapshot.services.values()
            if service.is_global
        ]
        self._short = {task.service_id for task in snapshot.waiting}
        self._may_heal = now >= books.healed_at + _HEAL_EVERY_S

    def picture(self) -> Picture:
        return Picture(self._now, [self._supply()], list(self._members()), self._waiting(), self._overhead)

    def _supply(self) -> Supply:
        books, services = self._books, self._snapshot.services
        samples = {
            kind: Node(kind or "sample", each.resources, platform=each.platform, attributes=each.attributes)
            for kind, each in books.samples.items()
        }
        unavailable = {
            (key.partition("/")[0], key.partition("/")[2]): setback.reason
            for key, setback in books.shortages.items()
            if self._now < setback.until
        }
        refused = {services[each].name for each in books.refused if each in services}
        return Supply(POOL, self._settings.scaling, unavailable=unavailable, refused=refused, samples=samples)

    def _waiting(self) -> list[Waiting]:
        counts, since = Counter[Request](), dict[Request, float]()
        for task in self._snapshot.waiting:
            counts[request := self._request(task)] += 1
            since[request] = min(since.get(request, self._now), task.created_at)
        return [Waiting(replace(r, count=counts[r]), since[r]) for r in sorted(since, key=since.__getitem__)]

    def _members(self) -> Iterator[Member]:
        books, nodes = self._books, self._snapshot.nodes
        for order in books.orders.values():
            yield self._absent(order, f"order {order.key}", Phase.COMING)
        for name, owned in books.machines.items():
            if owned.joined_at and owned.node_id in nodes:
                yield self._ours(nodes[owned.node_id], name, owned)
            elif not owned.joined_at and not owned.departure:
                yield self._absent(owned.purchase, name, Phase.COMING)
            else:
                yield self._absent(owned.purchase, name, Phase.LEAVING)
        ours = {owned.node_id for owned in books.machines.values()}
        names = Counter([*books.machines, *(node.name for node in nodes.values() if node.id not in ours)])
        for node in nodes.values():
            # Swarm keeps a dead node until somebody removes it, and it must not use up the maximum.
            if node.id not in ours and node.is_ready:
                yield self._theirs(node, node.name if names[node.name] == 1 else f"{node.name} ({node.id})")

    def _theirs(self, node: SwarmNode, name: str) -> Member:
        prefix, is_active = self._settings.counted, node.availability == "active"
        is_counted = is_active and prefix is not None and node.name.startswith(prefix)
        described = describe_node(node, name, POOL if is_counted else _OTHERS)
        phase = Phase.READY if is_active else Phase.CLOSED
        return Member(described, phase, self._work(node, described), given=described.labels)

    def _ours(self, node: SwarmNode, name: str, owned: Owned) -> Member:
        described, (phase, keep) = describe_node(node, name, POOL), self._standing(node, owned)
        return Member(
            described,
            phase,
            self._work(node, described) if node.is_ready else (),
            owned=True,
            type=owned.purchase.type,
            given=owned.purchase.given,
            keep="it is a manager"
            if node.is_manager
            else owned.keep or self._settings.cannot_release or keep,
            joined_at=owned.joined_at,
            filled_at=owned.changed_at,
            freed_at=owned.down_at or owned.changed_at,
            replaces=owned.purchase.replaces,
        )

    def _standing(self, node: SwarmNode, owned: Owned) -> tuple[Phase, str]:
        scaling = self._settings.scaling
        if owned.departure:
            return Phase.LEAVING, ""
        if node.availability != "active":
            return Phase.CLOSED, f"somebody has set it to {node.availability}"
        if node.is_ready:
            return Phase.READY, ""
        if self._now <= owned.down_at + scaling.heal_after_s:
            return Phase.SILENT, ""
        if not scaling.heal:
            return Phase.CLOSED, "it is down, and heal is off"
        if owned.keep or node.is_manager:
            return Phase.DEAD, ""
        may_heal, self._may_heal = self._may_heal, False
        return Phase.DEAD, "" if may_heal else "dead nodes are released one a minute"

    def _work(self, node: SwarmNode, described: Node) -> list[Work]:
        work, free = [], list(range(len(described.device_limits)))
        for task in self._snapshot.on_node[node.id]:
            if not task.is_placed:
                continue
            request, service = self._request(task), self._snapshot.services.get(task.service_id)
            # Swarm counts GPUs and does not say which, so any will do.
            count = int(request.resources.get("gpu", 0))
            devices, free = tuple(free[:count]), free[count:]
            if len(devices) < count:
                request = replace(request, resources={**request.resources, "gpu": len(devices)})
            stays = why_it_stays(request.name, task.spec, service) or self._why_not_now(task, request.name)
            work.append(Work(task.id, request, devices, stays, self._snapshot.is_global(task)))
        return work

    def _why_not_now(self, task: Task, name: str) -> str:
        if task.service_id in self._short:
            return f"{name} has tasks waiting already"
        return "Swarm found no room when work was last moved" * (
            self._now < self._books.stranded_at + _WARY_S
        )

    def _request(self, task: Task) -> Request:
        known = self._requests.setdefault(task.service_id, [])
        if not (request := next((request for spec, request in known if spec == task.spec), None)):
            service = self._snapshot.services.get(task.service_id)
            request = describe_task(service.name if service else "(no service)", task.spec, service)
            known.append((task.spec, request))
        return request

    def _absent(self, purchase: Purchase, name: str, phase: Phase) -> Member:
        """A machine that has no node. One of unknown size is expected to hold the work it was asked for."""
        slots = purchase.slots
        if not (purchase.type or purchase.is_sized):
            slots += math.ceil(
                sum(self._settings.scaling.slots_for(each.resources) for each in self._overhead)
            )
        return Member(
            Node(name, labels=purchase.labels, pool=POOL),
            phase,
            owned=True,
            type=purchase.type,
            slots=slots,
            given=purchase.given,
            planned=purchase.planned,
            replaces=purchase.replaces,
        )
