"""Keeps the placement engine's picture equal to the records. Load is derived, never counted by hand."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from msgspec import Struct

from orlop import placement
from orlop.control.requests import describe_node, describe_service
from orlop.model.records import Node, Pool, Revision, Service, Task
from orlop.model.status import FINISHED, Desired


class Claim(Struct, frozen=True, gc=False):
    """The room that one task takes, or that is held for it."""

    request: placement.Request
    leaving: bool
    node: str
    devices: tuple[int, ...]


class Occupancy:
    def __init__(
        self, revisions: Mapping[str, Revision], services: Mapping[str, Service], pools: Mapping[str, Pool]
    ) -> None:
        self._revisions = revisions
        self._services = services
        self._pools = pools
        self._engine = placement.Cluster()
        self._requests: dict[str, placement.Request] = {}
        self.claims: dict[str, Claim] = {}
        self._lifted: dict[str, Claim | None] = {}
        self._unsent: list[Claim] = []  # Alike claims, which the engine takes much faster together.
        self._priorities = Counter[int]()
        self._priority_of: dict[str, int] = {}

    @property
    def engine(self) -> placement.Cluster:
        self._flush()
        return self._engine

    def request(self, revision_id: str) -> placement.Request:
        """A revision's request, before pools and volumes have their say."""
        if revision_id not in self._requests:
            revision = self._revisions[revision_id]
            self._requests[revision_id] = describe_service(self._services[revision.service], revision.spec)
            self._priority_of[revision_id] = revision.spec.placement.priority
            self._priorities[revision.spec.placement.priority] += 1
        return self._requests[revision_id]

    def forget_revision(self, revision_id: str) -> None:
        if self._requests.pop(revision_id, None):
            self._priorities -= Counter([self._priority_of.pop(revision_id)])

    def may_have_work_below(self, priority: int) -> bool:
        return any(other < priority for other in self._priorities)

    def set_node(self, name: str, node: Node | None, off_network: str) -> None:
        if node:
            self.engine.set_node(describe_node(node, self._pools.get(node.pool), off_network))
        else:
            self.engine.remove_node(name)

    def follow(self, task_id: str, task: Task | None) -> bool:
        """Takes note of a changed task, and says whether that freed any room."""
        new = self._claim_of(task) if task else None
        if task_id in self._lifted:
            old = self._lifted.pop(task_id)
        else:
            old = self.claims.get(task_id)
            if old == new:
                return False
            self._release(task_id)
        if new:
            self._take(task_id, new)
        return old is not None and (new is None or new.node != old.node)

    @contextmanager
    def without(self, task_ids: Iterable[str] = ()) -> Iterator[list[str]]:
        """Sets claims aside, to see what would fit. `lift` may add more to the list that it yields."""
        lifted: list[str] = []
        try:
            self.lift(task_ids, lifted)
            yield lifted
        finally:
            for task_id in lifted:
                if claim := self._lifted.pop(task_id, None):
                    self._take(task_id, claim)

    def lift(self, task_ids: Iterable[str], lifted: list[str]) -> None:
        for task_id in task_ids:
            if task_id in self.claims:
                self._lifted[task_id] = self._release(task_id)
                lifted.append(task_id)

    def _claim_of(self, task: Task) -> Claim | None:
        node = task.node or task.held_on
        if not node or task.status.state in FINISHED:
            return None
        request = self.request(task.revision)
        if task.reserved is not None:
            request = replace(request, resources=task.reserved)
        return Claim(request, task.desired is not Desired.RUN, node, task.devices)

    def _take(self, task_id: str, claim: Claim) -> None:
        first = self._unsent[0] if self._unsent else claim
        if first.request is not claim.request or first.leaving != claim.leaving:
            self._flush()
        self.claims[task_id] = claim
        self._unsent.append(claim)

    def _release(self, task_id: str) -> Claim | None:
        claim = self.claims.pop(task_id, None)
        if claim:
            self.engine.remove(claim.request, [claim.node], [claim.devices], leaving=claim.leaving)
        return claim

    def _flush(self) -> None:
        if self._unsent:
            claims, self._unsent = self._unsent, []
            nodes, devices = [claim.node for claim in claims], [claim.devices for claim in claims]
            self._engine.add(claims[0].request, nodes, devices, leaving=claims[0].leaving)
