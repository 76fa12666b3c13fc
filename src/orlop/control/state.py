"""The cluster's records in memory, with their indexes and a journal of uncommitted changes.

Every change, whether it is made, undone or loaded, passes through `_set`. That keeps the indexes and the
placement engine in step, and marks what must be reconciled, so no rule has to remember to do either.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from orlop.control.agenda import Agenda
from orlop.control.findings import Findings
from orlop.control.index import Index
from orlop.control.leases import Leases, is_node
from orlop.control.occupancy import Occupancy
from orlop.control.requests import service_ids
from orlop.control.settings import Settings
from orlop.model.records import (
    App,
    Availability,
    Cluster,
    ClusterNetwork,
    Content,
    Event,
    Framework,
    FrameworkTask,
    HookRun,
    Intent,
    Lease,
    Machine,
    Node,
    Pool,
    Purchase,
    Receipt,
    Record,
    Revision,
    Service,
    Spending,
    Supplier,
    Task,
    TaskHook,
    Token,
    User,
    Volume,
)
from orlop.model.spec import ServiceSpec


class Change(NamedTuple):
    kind: type[Record]
    id: str
    before: Any
    after: Any


class State:
    def __init__(self, settings: Settings, random: Random, now: float) -> None:
        self.settings = settings
        self.random = random
        self.now = now
        self.author = ""  # Of the command in hand.
        self.agenda = Agenda()
        self.findings = Findings()

        self.clusters: dict[str, Cluster] = {}
        self.users: dict[str, User] = {}
        self.tokens: dict[str, Token] = {}
        self.pools: dict[str, Pool] = {}
        self.suppliers: dict[str, Supplier] = {}
        self.spendings: dict[str, Spending] = {}
        self.purchases: dict[str, Purchase] = {}
        self.machines: dict[str, Machine] = {}
        self.networks: dict[str, ClusterNetwork] = {}
        self.leases: dict[str, Lease] = {}
        self.nodes: dict[str, Node] = {}
        self.apps: dict[str, App] = {}
        self.contents: dict[str, Content] = {}
        self.revisions: dict[str, Revision] = {}
        self.services: dict[str, Service] = {}
        self.volumes: dict[str, Volume] = {}
        self.tasks: dict[str, Task] = {}
        self.frameworks: dict[str, Framework] = {}
        self.framework_tasks: dict[str, FrameworkTask] = {}
        self.hooks: dict[str, TaskHook] = {}
        self.hook_runs: dict[str, HookRun] = {}
        self.events: dict[str, Event] = {}
        self.receipts: dict[str, Receipt] = {}

        self.apps_of = Index[App]()  # By owner.
        self.services_of = Index[Service]()  # By app.
        self.contents_of = Index[Content]()  # By app.
        self.revisions_of = Index[Revision]()  # By service.
        self.tasks_of = Index[Task]()  # By service.
        self.tasks_on = Index[Task]()  # By node.
        self.holds_on = Index[Task]()  # By node.
        self.moving_to = Index[Task]()  # By node.
        self.purchases_in = Index[Purchase]()  # By pool.
        self.machines_in = Index[Machine]()  # By pool.
        self.machines_of = Index[Machine]()  # By purchase.
        self.launched_by = Index[FrameworkTask]()  # By framework.
        self.copies_of = Index[Volume]()  # By name.
        self.volumes_on = Index[Volume]()  # By node.
        self.volumes_of = Index[Volume]()  # By app.
        self.image_volumes_of = Index[Volume]()  # By service.
        self.hook_runs_of = Index[HookRun]()  # By service.
        self.hook_run_of = Index[HookRun]()  # By task.
        self.hook_debts = Counter[str]()  # By hook, the runs that owe it a destroy call.
        self.global_services: dict[str, None] = {}
        self.publishers: dict[str, None] = {}  # Services with a published port.
        self.watchers = Index[Service]()  # By the service that they depend on or must be near.
        self._watched: dict[str, list[str]] = {}

        self.occupancy = Occupancy(self.revisions, self.services, self.pools)
        self.addresses = Leases(self.networks, self.leases)
        self._outlook = self.addresses.outlook
        self._journal: list[tuple[type[Record], str, Record | None]] = []
        self._last_id = 0
        self._tables: dict[type[Record], tuple[dict[str, Any], Callable[[str, Any, Any], None] | None]] = {
            Cluster: (self.clusters, None),
            User: (self.users, None),
            Token: (self.tokens, None),
            Pool: (self.pools, self._pool_changed),
            Supplier: (self.suppliers, None),
            Spending: (self.spendings, None),
            Purchase: (self.purchases, self._purchase_changed),
            Machine: (self.machines, self._machine_changed),
            ClusterNetwork: (self.networks, self._network_changed),
            Lease: (self.leases, self._lease_changed),
            Node: (self.nodes, self._node_changed),
            App: (self.apps, self._app_changed),
            Content: (self.contents, self._content_changed),
            Revision: (self.revisions, self._revision_changed),
            Service: (self.services, self._service_changed),
            Volume: (self.volumes, self._volume_changed),
            Task: (self.tasks, self._task_changed),
            Framework: (self.frameworks, None),
            FrameworkTask: (self.framework_tasks, self._framework_task_changed),
            TaskHook: (self.hooks, None),
            HookRun: (self.hook_runs, self._hook_run_changed),
            Event: (self.events, None),
            Receipt: (self.receipts, None),
        }

    @property
    def cluster(self) -> Cluster:
        (cluster,) = self.clusters.values()
        return cluster

    def spec(self, of: Service | Task) -> ServiceSpec:
        return self.revisions[of.revision].spec

    def new_id(self) -> str:
        """Ids sort by time, which keeps writes to the store close together, and never repeat."""
        floor = int(self.now * 1000) << 20
        self._last_id = self._last_id + 1 if self._last_id >= floor else floor + self.random.getrandbits(19)
        return f"{self._last_id:016x}"

    def record(self, kind: str, message: str, service: str = "", task: str = "", node: str = "") -> None:
        app, _, name = service.partition("/")
        self.put(Event(self.new_id(), self.now, kind, message, app, name, task, node, self.author))

    def load(self, records: Iterable[Record]) -> None:
        for record in records:
            self._set(type(record), record.id, record)
        # The clock may have gone back since these were made.
        for table in (self.tasks, self.revisions, self.events):
            self._last_id = max(self._last_id, int(max(table, default="0"), 16))

    def put(self, record: Record) -> None:
        self._change(type(record), record.id, record)

    def delete(self, record: Record) -> None:
        self._change(type(record), record.id, None)

    def annotate(self, service_id: str, **changes: Any) -> None:
        """Stores what was found out about a service, which is no reason to look at it again."""
        service = self.services[service_id]
        if (changed := replace(service, **changes)) != service:
            was_dirty = service_id in self.agenda.dirty
            self.put(changed)
            if not was_dirty:
                del self.agenda.dirty[service_id]

    @property
    def mark(self) -> int:
        """A point to undo to. It moves with every change."""
        return len(self._journal)

    def undo(self, mark: int = 0) -> None:
        while len(self._journal) > mark:
            self._set(*self._journal.pop())

    @contextmanager
    def trial(self) -> Iterator[int]:
        """Whatever is changed inside is undone."""
        mark = self.mark
        try:
            yield mark
        finally:
            self.undo(mark)

    def changes(self, mark: int = 0) -> list[Change]:
        first = {(kind, key): before for kind, key, before in reversed(self._journal[mark:])}
        changes = (
            Change(kind, key, was, self._tables[kind][0].get(key)) for (kind, key), was in first.items()
        )
        return [change for change in changes if change.before != change.after][::-1]

    def keep_changes(self) -> None:
        self._journal.clear()

    def _change(self, kind: type[Record], key: str, record: Record | None) -> None:
        self._journal.append((kind, key, self._tables[kind][0].get(key)))
        self._set(kind, key, record)

    def _set(self, kind: type[Record], key: str, record: Record | None) -> None:
        table, changed = self._tables[kind]
        before = table.get(key)
        if record is not None:
            table[key] = record
        elif before is None:
            return
        else:
            del table[key]
        if changed:
            changed(key, before, record)

    def _task_changed(self, key: str, before: Task | None, after: Task | None) -> None:
        task = after or before
        assert task
        self.tasks_of.update(key, task.service, task.service if after else None, after)
        old_node, old_hold = (before.node, before.held_on) if before else ("", "")
        new_node, new_hold = (after.node, after.held_on) if after else ("", "")
        if old_node or new_node:
            self.tasks_on.update(key, old_node, new_node, after)
        if old_hold or new_hold:
            self.holds_on.update(key, old_hold, new_hold, after)
        if task.move_to or (before and before.move_to):
            old_move, new_move = (t.move_to if t and not t.leaving else "" for t in (before, after))
            self.moving_to.update(key, old_move, new_move, after)
        if (old_node or new_node or old_hold or new_hold) and self.occupancy.follow(key, after):
            self.agenda.room_changed = True
        self.agenda.dirty[task.service] = None
        if after is None:
            self.addresses.task_went(key)
        elif before is None and self.spec(after).task.driver == "vm":
            self.addresses.guest_came(after)
        # Global tasks are the last to leave a draining node, so they wait on all the others there.
        if old_node and self.global_services and self._is_draining(old_node):
            self.agenda.dirty.update(self.global_services)

    def _hook_run_changed(self, key: str, before: HookRun | None, after: HookRun | None) -> None:
        run = after or before
        assert run
        self.hook_runs_of.update(key, run.service, run.service if after else None, after)
        self.hook_run_of.update(key, before.task.id if before else "", after.task.id if after else "", after)
        self.hook_debts.subtract(before.owed if before else ())
        self.hook_debts.update(after.owed if after else ())
        self.agenda.dirty[run.service] = None

    def _is_draining(self, name: str) -> bool:
        return name in self.nodes and self.nodes[name].availability is Availability.DRAINING

    def _app_changed(self, key: str, before: App | None, after: App | None) -> None:
        self.apps_of.update(key, before.owner if before else None, after.owner if after else None, after)

    def _service_changed(self, key: str, before: Service | None, after: Service | None) -> None:
        self.services_of.update(key, before.app if before else None, after.app if after else None, after)
        self.agenda.dirty[key] = None
        for watcher in self.watchers[key]:
            self.agenda.dirty[watcher.id] = self.agenda.untried[watcher.id] = None
        for other in self._watched.get(key, ()):
            if other in self.services and self.services[other].intent is not Intent.RUNNING:
                self.agenda.dirty[other] = None  # It stops once those that depend on it have.
        if before and after and before.owner != after.owner:
            # A request names the owner, for nodes that are reserved.
            for revision in self.revisions_of[key]:
                self.occupancy.forget_revision(revision.id)
                self.occupancy.request(revision.id)
            self.agenda.room_changed = True
        if before and after and before.revision == after.revision:
            return
        self.addresses.unsettled[key] = None
        self.global_services.pop(key, None)
        self.publishers.pop(key, None)
        for other in self._watched.pop(key, ()):
            self.watchers.update(key, other, None, None)
        if after:
            self._index_spec(after, self.spec(after))

    def _index_spec(self, service: Service, spec: ServiceSpec) -> None:
        if spec.mode.is_global:
            self.global_services[service.id] = None
        if any(port.published for port in spec.task.ports):
            self.publishers[service.id] = None
        names = (*(dependency.service for dependency in spec.depends_on), *spec.placement.affinity)
        if names:
            others = dict.fromkeys(service_ids(service.app, names))
            self._watched[service.id] = [other for other in others if other != service.id]
            for other in self._watched[service.id]:
                self.watchers.update(service.id, None, other, service)

    def _node_changed(self, key: str, before: Node | None, after: Node | None) -> None:
        self.addresses.node_changed(key, before, after)
        self._follow_outlook()
        self.occupancy.set_node(key, after, self.addresses.bar(after) if after else "")
        self.agenda.room_changed = True
        self.agenda.dirty.update(self.global_services)
        for task in self.tasks_on[key]:
            self.agenda.dirty[task.service] = None

    def _network_changed(self, key: str, before: ClusterNetwork | None, after: ClusterNetwork | None) -> None:
        self.addresses.unsettled.update(dict.fromkeys([*self.services, *self.addresses.slots]))
        self._follow_outlook()

    def _lease_changed(self, key: str, before: Lease | None, after: Lease | None) -> None:
        self.addresses.lease_changed(key, before, after)
        if is_node(key) and (node := self.nodes.get(key)):
            self._node_changed(key, node, node)
        self._follow_outlook()

    def _follow_outlook(self) -> None:
        if self._outlook != self.addresses.outlook:
            self._outlook = self.addresses.outlook
            for node in self.nodes.values():
                self._node_changed(node.id, node, node)

    def _pool_changed(self, key: str, before: Pool | None, after: Pool | None) -> None:
        for node in self.nodes.values():
            if node.pool == key:
                self._node_changed(node.id, node, node)
        self.agenda.room_changed = True

    def _purchase_changed(self, key: str, before: Purchase | None, after: Purchase | None) -> None:
        self.purchases_in.update(key, getattr(before, "pool", None), getattr(after, "pool", None), after)

    def _machine_changed(self, key: str, before: Machine | None, after: Machine | None) -> None:
        for index, field in ((self.machines_in, "pool"), (self.machines_of, "purchase")):
            index.update(key, getattr(before, field, None), getattr(after, field, None), after)

    def _revision_changed(self, key: str, before: Revision | None, after: Revision | None) -> None:
        self.revisions_of.update(
            key, before.service if before else None, after.service if after else None, after
        )
        if after is None:
            self.occupancy.forget_revision(key)

    def _framework_task_changed(
        self, key: str, before: FrameworkTask | None, after: FrameworkTask | None
    ) -> None:
        self.launched_by.update(
            key, before.framework if before else None, after.framework if after else None, after
        )

    def _content_changed(self, key: str, before: Content | None, after: Content | None) -> None:
        app = key.partition("/")[0]
        self.contents_of.update(key, app if before else None, app if after else None, after)

    def _volume_changed(self, key: str, before: Volume | None, after: Volume | None) -> None:
        for index, field in (
            (self.copies_of, "name"),
            (self.volumes_on, "node"),
            (self.volumes_of, "app"),
            (self.image_volumes_of, "service"),
        ):
            index.update(key, getattr(before, field, None), getattr(after, field, None), after)
        self.agenda.room_changed = True
