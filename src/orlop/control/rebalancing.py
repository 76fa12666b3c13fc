"""The fewest moves that relieve overloaded nodes, make room for waiting tasks, and restore the spread.

A move starts the new task first, so the room that one move frees is never counted on for another.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from orlop.control import steering
from orlop.control.planner import Move, Phase, Picture, Waiting, Work
from orlop.control.state import State
from orlop.control.tasks import label
from orlop.placement import Occupant, Request
from orlop.placement.balance import SPREADING, Gain, Scales

MOST_MOVES = 1_000  # In one run.
_MOST_SERVED = 32  # Waiting tasks, each of which costs a search of the whole cluster.
_MOST_NODES_TRIED = 5
# Unasked, work is moved only for its own spread, or for a gap between nodes that is wider than these.
_CAUTIOUS_TASKS, _CAUTIOUS_LOAD = 2, 0.2


@dataclass(frozen=True)
class Scope:
    """The pools in which each kind of move is made, and which tasks may be moved."""

    spread: frozenset[str]
    room: frozenset[str]
    relief: frozenset[str]
    app: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)  # Of the nodes that they are on.
    is_cautious: bool = False
    spared: frozenset[str] = frozenset()  # Services.


class Proposal(NamedTuple):
    move: Move
    cause: str
    service: str = ""  # The one that it makes room for.


@dataclass(eq=False)
class _Replica:
    work: Work
    home: str
    node: str
    request: Request
    devices: tuple[int, ...]
    cause: str = ""
    service: str = ""


def propose(picture: Picture, scope: Scope) -> list[Proposal]:
    if not (scope.spread or (scope.room and picture.waiting) or _is_any_overloaded(picture, scope)):
        return []
    board = _Board(picture, scope)
    board.relieve()
    for waiting in _one_by_one(picture.waiting if scope.room else ()):
        board.make_room(waiting)
    # Moves for a service's own spread even out the nodes too, and may leave none to make for that alone.
    for for_nodes in (False, True):
        for replicas in board.services():
            board.spread(replicas, for_nodes)
    return [
        Proposal(Move(replica.work.id, replica.home, replica.node), replica.cause, replica.service)
        for replica in board.replicas
        if replica.node != replica.home
    ]


def begin(state: State, proposals: Sequence[Proposal]) -> list[Proposal]:
    """Returns those that still make sense, since the state may have changed after the picture was taken."""
    begun = [proposal for proposal in proposals if steering.may_direct(state, proposal.move)]
    for move, cause, _ in begun:
        steering.direct(state, move, cause)
        task = state.tasks[move.work]
        state.record(
            "move", f"{label(task)} is to move to {move.target}: {cause}", task.service, task.id, task.node
        )
    return begun


def _is_any_overloaded(picture: Picture, scope: Scope) -> bool:
    return any(
        round(amount * 1000) > member.node.limits.get(name, 0)
        for member in picture.members
        if member.node.pool in scope.relief
        for name, amount in member.load.items()
    )


def _one_by_one(waiting: Sequence[Waiting]) -> list[Waiting]:
    """Gangs are left out: room for a part of one would be moves for nothing."""
    singles = [
        each for each in waiting if not each.gang for _ in range(min(each.request.count, _MOST_SERVED))
    ]
    return singles[:_MOST_SERVED]


class _Board:
    def __init__(self, picture: Picture, scope: Scope) -> None:
        self._scope = scope
        members = [member for member in picture.members if not member.node.name.startswith("(")]
        self._nodes = {member.node.name: member.node for member in members}
        self._scales = Scales(self._nodes.values())
        self._freed = {name: Counter[str]() for name in self._nodes}
        self._moved = 0
        self._hopeless: set[str] = set()
        self.replicas: list[_Replica] = []
        for member in members:
            name, labels = member.node.name, member.node.labels
            is_chosen = member.phase is Phase.READY and scope.labels.items() <= labels.items()
            for work in member.work:
                self._scales.add(work.request, [name], [work.devices])
                if is_chosen and self._may_move(work):
                    self.replicas.append(_Replica(work, name, name, work.request, work.devices))

    def services(self) -> Iterator[list[_Replica]]:
        """Each service's replicas, apart for pools that treat it differently."""
        groups: dict[tuple[str, tuple[str, ...]], list[_Replica]] = {}
        for replica in self.replicas:
            request = replica.work.request
            if (
                self._pool(replica) in self._scope.spread
                and request.strategy in SPREADING
                and not replica.service
            ):
                groups.setdefault((request.name, tuple(request.pools)), []).append(replica)
        return iter(groups.values())

    def relieve(self) -> None:
        for replica in reversed(self.replicas):
            home, freed = replica.home, self._freed[replica.home]
            over = [
                name for name in replica.request.amounts if self._scales.free(home, name) + freed[name] < 0
            ]
            if over and self._pool(replica) in self._scope.relief and self._moved < MOST_MOVES:
                self._rehouse(replica, f"{home} is past its limit on {over[0]}")

    def make_room(self, waiting: Waiting) -> None:
        name = waiting.request.name
        if name in self._hopeless:
            return
        for request in waiting.choices or (waiting.request,):
            request = replace(request, count=1)
            if self._scales.place(request).nodes or self._clear_a_node(request):
                return
        self._hopeless.add(name)

    def spread(self, replicas: list[_Replica], for_nodes: bool) -> None:
        request, on = self._confined(replicas[0].work.request), dict[str, list[_Replica]]()
        for replica in replicas:
            on.setdefault(replica.node, []).append(replica)
        while on and self._moved < MOST_MOVES:
            (source,) = self._scales.victims(request, 1, dict.fromkeys(on, 1))
            # One that has moved already moves on, which costs no further move.
            replica = max(on[source], key=lambda each: each.node != each.home)
            if self._improve(replica, request, for_nodes):
                on[source].remove(replica)
                if not on[source]:
                    del on[source]
            else:  # It was the worst placed of its domain, so the others there cannot do better.
                domain = self._scales.domain(request, source)
                on = {
                    node: found for node, found in on.items() if self._scales.domain(request, node) != domain
                }

    def _may_move(self, work: Work) -> bool:
        name = work.request.name
        is_in_app = not self._scope.app or name.startswith(f"{self._scope.app}/")
        return is_in_app and not (work.stays or work.is_global or name in self._scope.spared)

    def _pool(self, replica: _Replica) -> str:
        return self._nodes[replica.home].pool

    def _confined(self, request: Request) -> Request:
        pools = sorted(self._scope.spread)
        return replace(request, pools=[pool for pool in pools if not request.pools or pool in request.pools])

    def _improve(self, replica: _Replica, request: Request, for_nodes: bool) -> bool:
        source = replica.node
        self._scales.remove(replica.request, [source], [replica.devices])
        chosen = self._scales.choose(request)
        cause = ""
        if chosen.nodes and chosen.nodes[0] != source:
            gain = self._scales.gain(request, source, chosen.nodes[0], self._freed[source])
            cause = self._cause(request, gain, for_nodes)
        self._scales.add(replica.request, [source], [replica.devices])
        if cause and chosen.nodes[0] != replica.home:
            self._move(replica, request, chosen.nodes[0], tuple(chosen.devices[0]), cause)
            return True
        return False

    def _cause(self, request: Request, gain: Gain, for_nodes: bool) -> str:
        if any(gain.spread):
            return "to restore its service's spread" if gain.spread > (0,) * len(gain.spread) else ""
        is_cautious = self._scope.is_cautious
        if request.strategy == "least-loaded" and request.amounts:
            is_better = gain.load > (_CAUTIOUS_LOAD if is_cautious else 1e-9)
        else:
            is_better = gain.tasks >= (_CAUTIOUS_TASKS if is_cautious else 1)
        return "to even out the nodes" if for_nodes and is_better else ""

    def _move(
        self, replica: _Replica, request: Request, node: str, devices: tuple[int, ...], cause: str
    ) -> None:
        self._scales.remove(replica.request, [replica.node], [replica.devices])
        if replica.node == replica.home:
            self._scales.add(replica.request, [replica.home], [replica.devices], leaving=True)
            self._freed[replica.home].update(replica.request.amounts)
            self._moved += 1
        self._scales.add(request, [node], [devices])
        replica.node, replica.request, replica.devices, replica.cause = (
            node,
            request,
            devices,
            replica.cause or cause,
        )

    def _rehouse(self, replica: _Replica, cause: str) -> bool:
        others = [name for name in self._nodes if name != replica.home]
        for request in replica.work.choices or (replica.work.request,):
            nodes = (
                others if request.nodes is None else [name for name in request.nodes if name != replica.home]
            )
            chosen = self._scales.choose(replace(request, nodes=nodes))
            if chosen.nodes:
                self._move(replica, request, chosen.nodes[0], tuple(chosen.devices[0]), cause)
                return True
        return False

    def _move_back(self, replica: _Replica) -> None:
        work = replica.work
        self._scales.remove(replica.request, [replica.node], [replica.devices])
        self._scales.remove(work.request, [replica.home], [work.devices], leaving=True)
        self._scales.add(work.request, [replica.home], [work.devices])
        self._freed[replica.home].subtract(work.request.amounts)
        self._moved -= 1
        replica.node, replica.request, replica.devices, replica.cause = (
            replica.home,
            work.request,
            work.devices,
            "",
        )

    def _clear_a_node(self, request: Request) -> bool:
        """Finds the fewest tasks in the way. Of equally few, the smallest, which are easiest to move."""
        movable = {
            each.work.id: each
            for each in self.replicas
            if each.node == each.home
            and self._pool(each) in self._scope.room
            and each.request.name != request.name
        }
        occupants = [
            Occupant(key, each.home, each.request, each.devices, 1 + self._share(each) / 100)
            for key, each in movable.items()
        ]
        for _ in range(_MOST_NODES_TRIED):
            eviction = self._scales.evict_for(request, occupants)
            if eviction is None:
                break
            victims = sorted((movable[key] for key in eviction.occupants), key=self._share, reverse=True)
            stuck = next(
                (each for each in victims if not self._rehouse(each, f"to make room for {request.name}")),
                None,
            )
            if stuck is None:
                for each in victims:
                    each.service = request.name
                self._scales.add(request, [eviction.node], [eviction.devices])
                return True
            for each in victims[: victims.index(stuck)]:
                self._move_back(each)
            occupants = [each for each in occupants if each.request.amounts != stuck.request.amounts]
        return False

    def _share(self, replica: _Replica) -> float:
        limits = self._nodes[replica.home].limits
        return max(
            (amount / max(1, limits.get(name, 0)) for name, amount in replica.request.amounts.items()),
            default=0,
        )
