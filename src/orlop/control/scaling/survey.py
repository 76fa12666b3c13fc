"""The state, as a picture for the planner. Only nodes that have changed are described again."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

from orlop import placement
from orlop.control import scheduler, seating, steering, volumes
from orlop.control.planner import Member, Phase, Picture, Supply, Waiting, Work
from orlop.control.requests import by_pool, describe_node, service_ids
from orlop.control.scaling.purchases import supplier
from orlop.control.scaling.releases import machine_of, why_kept
from orlop.control.state import Change, State
from orlop.control.tasks import may_be_running
from orlop.model.records import (
    Intent,
    Machine,
    Node,
    NodeState,
    Pool,
    Purchase,
    Revision,
    Service,
    Supplier,
    Task,
    Volume,
)
from orlop.model.scaling import MachineSpec, Scaling
from orlop.model.status import Desired

SAMPLE_TRUSTED_S = 3600.0
# A picture is taken on the event loop. What waits behind these has its turn as the first are placed.
_MOST_WAITING = 1_000
_TASKS_AT_ONCE = 2_000


class Survey:
    """When work came and went is not stored, so after a restart every node waits out its idle time anew."""

    def __init__(self, state: State) -> None:
        self._state = state
        self.up_since = state.now
        self.lost_at = {name: state.now for name, node in state.nodes.items() if node.state is NodeState.LOST}
        self._freed_at: dict[str, float] = {}
        self._members: dict[str, Member] = {}
        self._work: dict[str, dict[str, Work]] = {}  # By node and task.
        self._choices: dict[str, tuple[placement.Request, ...]] = {}  # By revision.
        self._near = {
            key: service_ids(s.app, names)
            for key, s in state.services.items()
            if (names := state.spec(s).placement.affinity)
        }

    def follow(self, changes: Iterable[Change]) -> None:
        for kind, key, before, after in changes:
            if kind is Task:
                self._task_changed(before, after)
            elif kind is Node:
                self._node_changed(key, after)
            elif kind is Machine:
                self._members.pop(key, None)
            elif kind is Volume:
                self._members.pop((after or before).node, None)
                self._forget(self._state.tasks_on[(after or before).node])
            elif kind is Pool:
                self._members.clear()
                self._work.clear()
                self._choices.clear()
            elif kind is Revision:
                self._choices.pop(key, None)
            elif kind is Service and _standing(before) != _standing(after):
                self._service_changed(before, after)

    def catch_up(self, state: State) -> bool:
        """Describes a part of what has changed, and says whether that was all. It keeps `picture` short."""
        left = _TASKS_AT_ONCE
        for name, node in state.nodes.items():
            if name not in self._members:
                self._members[name] = self._member(node)
                if (left := left - 5 - len(state.tasks_on[name])) < 0:
                    return False
        return True

    def picture(self, served: Iterable[str] = ()) -> Picture:
        """`served` are services for which room is being made already."""
        state = self._state
        for name, node in state.nodes.items():
            known = self._members.get(name)
            if known is None or known.node.off_network or state.addresses.bar(node):
                self._members[name] = self._member(node)
        members = [self._members[name] for name in state.nodes]
        return Picture(
            state.now,
            [_supply(state, pool) for pool in state.pools.values() if pool.scaling],
            [*members, *_without_nodes(state)],
            list(islice(chain(_waiting(state, set(served)), _excess(state, members)), _MOST_WAITING)),
            list(_overhead(state)),
        )

    def _forget(self, tasks: Iterable[Task]) -> None:
        for task in tasks:
            self._members.pop(task.node, None)
            self._work.get(task.node, {}).pop(task.id, None)

    def _task_changed(self, before: Task | None, after: Task | None) -> None:
        if self._members or self._work:  # Where no pool scales, nothing has been described.
            for task in filter(None, (before, after)):
                self._forget([task])
                for name in (task.held_on, task.move_to):
                    self._members.pop(name, None)
        if (
            before
            and may_be_running(before)
            and not before.bound_to
            and not (after and may_be_running(after))
        ):
            self._freed_at[before.node] = self._state.now

    def _service_changed(self, before: Service | None, after: Service | None) -> None:
        state, service = self._state, after or before
        assert service
        self._forget(state.tasks_of[service.id])
        if before and after and before.owner != after.owner:
            for revision in state.revisions_of[service.id]:
                self._choices.pop(revision.id, None)
        near = self._near.pop(service.id, ())  # It holds these where they are, or has done so.
        if after and (names := state.spec(after).placement.affinity):
            self._near[after.id] = service_ids(after.app, names)
        for other in (*near, *self._near.get(service.id, ())):
            self._forget(state.tasks_of[other])

    def _node_changed(self, name: str, node: Node | None) -> None:
        self._members.pop(name, None)
        if node and node.state is NodeState.LOST:
            self.lost_at.setdefault(name, self._state.now)
        else:
            self.lost_at.pop(name, None)
        if node is None:
            self._freed_at.pop(name, None)
            self._work.pop(name, None)

    def _member(self, node: Node) -> Member:
        state = self._state
        machine, known = machine_of(state, node), self._work.setdefault(node.id, {})
        described = describe_node(node, state.pools.get(node.pool), state.addresses.bar(node))
        if machine and described.off_network and machine.state == "joined":
            purchase = state.purchases.get(machine.purchase)
            if purchase:  # It is still joining the network, and must not be bought a second time.
                return replace(_coming(purchase, node.id, machine.slots), node=described)
        live = [task for task in state.tasks_on[node.id] if may_be_running(task)]
        for task in live:
            if task.id not in known and not task.leaving:
                known[task.id] = self._describe(task, node.pool)
        # Tasks that are stopping are left out, so that nothing is bought for work that their room will take.
        work = [known[task.id] for task in live if not task.leaving]
        keep = why_kept(state, node)
        if node.state is NodeState.LOST:
            work = []
        elif any(task.leaving for task in live):
            keep = keep or "tasks are still stopping there"
        expected = [
            *state.holds_on[node.id],
            *(t for t in state.moving_to[node.id] if t.desired is Desired.RUN),
        ]
        for task in expected:
            kept = self._describe(task, node.pool)._replace(is_passing=False)
            devices = kept.devices if task.held_on else ()
            work.append(kept._replace(id="", devices=devices, stays=f"room there is kept for {task.service}"))
        since = max(self.up_since, machine.since if machine else 0)
        return Member(
            described,
            _phase(state, node, machine),
            work,
            owned=machine is not None,
            type=machine.type if machine else "",
            given=machine.given if machine else {},
            keep=keep,
            joined_at=machine.joined_at if machine else 0,
            filled_at=max(since, max((task.placed_at for task in live if not task.bound_to), default=0)),
            freed_at=max(since, self._freed_at.get(node.id, 0)),
            replaces=machine.replaces if machine else (),
        )

    def _describe(self, task: Task, pool: str) -> Work:
        state = self._state
        if task.revision not in self._choices:
            found = by_pool(state.occupancy.request(task.revision), state.pools, state.spec(task))
            self._choices[task.revision] = tuple(found)
        choices = self._choices[task.revision]
        own = next((request for request in choices if pool in request.pools or not request.pools), None)
        request = own or state.occupancy.request(task.revision)
        resources = task.reserved or state.spec(task).task.reservations
        if task.node and resources != request.resources:
            request = replace(request, resources=resources)  # The pool's default has changed since.
        stays = steering.why_fixed(state, task)
        is_passing = bool(task.move_to) or task.desired is Desired.RETIRE
        return Work(task.id, request, task.devices, stays, bool(task.bound_to), choices, is_passing)


def _standing(service: Service | None) -> tuple[object, ...] | None:
    if service is None:
        return None
    return (service.revision, service.rollout.state == "failed", service.intent, service.owner)


def _phase(state: State, node: Node, machine: Machine | None) -> Phase:
    if machine and machine.state != "joined":
        return Phase.DEAD if machine.state == "dead" else Phase.LEAVING
    if node.state is NodeState.LOST:
        scaling = state.pools[node.pool].scaling
        will_heal = machine and scaling and scaling.heal and not why_kept(state, node)
        return Phase.SILENT if will_heal else Phase.CLOSED
    if node.state is NodeState.SUSPECT:
        return Phase.SILENT
    return Phase.READY if node.condition == "ready" else Phase.CLOSED


def _supply(state: State, pool: Pool) -> Supply:
    assert pool.scaling
    found = supplier(state, pool.id)
    unavailable = {}
    for key, shortage in found.shortages.items():
        if shortage.until > state.now:
            type, _, zone = key.partition("/")
            unavailable[type, zone] = shortage.cause
    services = state.services
    refused = {
        key
        for key, revision in found.refused.items()
        if key in services and services[key].revision == revision
    }
    samples = {type: _sample(state, pool.scaling, found, type) for type in found.samples}
    return Supply(pool.id, pool.scaling, pool.overcommit, unavailable, refused, samples)


def _sample(state: State, scaling: Scaling, found: Supplier, type: str) -> placement.Node:
    """A driver or a GPU may have been missing by mischance, which must not keep a pool at zero for good."""
    sample = describe_node(Node(found.id, "", found.samples[type]), None)
    if state.now < found.sampled_at[type] + SAMPLE_TRUSTED_S:
        return sample
    kind = next((kind for kind in scaling.types if kind.name == type), MachineSpec("", {}))
    seen = {name: amount for name, amount in sample.resources.items() if amount}
    return replace(sample, resources=kind.resources | seen, drivers=kind.drivers)


def _without_nodes(state: State) -> Iterator[Member]:
    for purchase in state.purchases.values():
        joined = [state.nodes[m.id] for m in state.machines_of[purchase.id] if m.id in state.nodes]
        scaling = state.pools[purchase.pool].scaling if purchase.state == "ordering" else None
        if scaling and not (purchase.type and purchase.joins):
            slots = purchase.slots - sum(scaling.slots_in(node.facts.resources) for node in joined)
            if purchase.type or slots > 0:
                yield _coming(purchase, f"({purchase.name})", slots)
    for machine in state.machines.values():
        if machine.state == "booting":
            yield _coming(state.purchases[machine.purchase], f"({machine.id})", machine.slots)
        elif machine.id not in state.nodes:
            node = placement.Node(f"({machine.id})", labels=machine.given, pool=machine.pool)
            yield Member(
                node, Phase.LEAVING, owned=True, type=machine.type, slots=machine.slots, given=machine.given
            )


def _coming(purchase: Purchase, name: str, slots: float) -> Member:
    """Its name is in brackets, since a node that somebody else has started may have taken it."""
    return Member(
        placement.Node(name, labels=purchase.labels, pool=purchase.pool),
        Phase.COMING,
        owned=True,
        type=purchase.type,
        slots=None if purchase.type else slots,
        given=purchase.given,
        planned=purchase.planned if purchase.type else {},
    )


def _waiting(state: State, served: set[str]) -> Iterator[Waiting]:
    queue = state.agenda.queue
    refused = [key for key in queue if state.services[key].waiting and key not in served]
    for key in scheduler.in_order(state, refused):
        service = state.services[key]
        gang = state.spec(service).placement.gang
        tasks = [task for task in queue[key] if _wants_a_node(state, task)]
        if not tasks or (gang and _is_held_up(state, service, gang)):
            continue
        for party in seating.parties(state, service, tasks):
            if choices := tuple(_as_for_a_new_node(state, party)):
                request = replace(choices[0], count=len(party.tasks))
                since = min(task.created_at for task in party.tasks)
                yield Waiting(request, since, gang and f"{service.app}/{gang}", choices)


def _wants_a_node(state: State, task: Task) -> bool:
    if task.bound_to or ((old := state.tasks.get(task.replaces)) and old.move_to):
        return False
    return not any(other.leaving and may_be_running(other) for other in state.tasks_on[task.held_on])


def _is_held_up(state: State, service: Service, gang: str) -> bool:
    """A gang with a member that waits for something other than room could not start on any node."""
    return any(
        state.spec(member).placement.gang == gang
        and member.progress.pending > len(state.agenda.queue.get(member.id, ()))
        for member in state.services_of[service.app]
    )


def _as_for_a_new_node(state: State, party: seating.Party) -> Iterator[placement.Request]:
    """Data that does not exist yet may go to any node that suits all who share it, present or not."""
    tie = party.tie
    if tie is None or any(volumes.copies(state, name) for name in tie.names):
        yield from (request for request in party.requests if not request.waive)
        return
    shared = [text for member in tie.services for text in state.spec(member).placement.constraints]
    task = party.tasks[0]
    for request in by_pool(state.occupancy.request(task.revision), state.pools, state.spec(task)):
        yield replace(request, constraints=tuple(dict.fromkeys((*request.constraints, *shared))))


def _excess(state: State, members: list[Member]) -> Iterator[Waiting]:
    """Work that was placed past a waived limit is demand, as if it still waited."""
    waived = {
        pool.id: pool.scaling.waive for pool in state.pools.values() if pool.scaling and pool.scaling.waive
    }
    for member in members:
        if member.node.pool in waived and member.phase is Phase.READY:
            for work in _over_the_limit(member, waived[member.node.pool]):
                yield Waiting(work.request, state.tasks[work.id].placed_at, choices=work.choices)


def _over_the_limit(member: Member, resources: Iterable[str]) -> list[Work]:
    over = Counter({name: -member.node.limits.get(name, 0) for name in resources})
    for work in member.work:
        if not work.is_passing:
            over.update({name: work.request.amounts.get(name, 0) for name in over})
    excess = []
    for work in reversed(member.own_work):
        if not work.stays and any(over[name] > 0 for name in work.request.amounts):
            over.subtract({name: work.request.amounts.get(name, 0) for name in over})
            excess.append(work)
    return excess


def _overhead(state: State) -> Iterator[placement.Request]:
    for service in (state.services[key] for key in state.global_services):
        spec = state.spec(service)
        if service.intent is Intent.RUNNING and not spec.mode.is_job:
            yield from by_pool(state.occupancy.request(service.revision), state.pools, spec)
