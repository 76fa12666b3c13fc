"""A scratch copy of the cluster, on which purchases, placements and releases are tried and undone."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

from orlop.control.planner.groups import Berth, Group, Stock, offered
from orlop.control.planner.offers import Offer, Templates, make_offers
from orlop.control.planner.picture import Decision, Member, Phase, Picture, Work, total_of
from orlop.placement import Cluster, Node, Request
from orlop.placement.fleet.catalogue import Blank
from orlop.placement.values import GPU

_OPEN = (Phase.READY, Phase.COMING)
_JUST_AFTER_S = 0.001  # The limits on time must be exceeded, not only reached.


class Mark(NamedTuple):
    steps: int
    purchases: int


class Trial:
    def __init__(self, picture: Picture) -> None:
        self.picture, self.now = picture, picture.now
        self.decision = Decision()
        self.stocks = {supply.pool: Stock(supply) for supply in picture.supplies}
        self.berths: dict[str, Berth] = {}
        self.in_vain: set[str] = set()  # Gangs that cannot be completed. Their seats keep no node.
        wanted = [request for each in picture.waiting for request in each.choices or (each.request,)]
        named = {name for request in (*wanted, *picture.overhead) for name in request.resources}
        self.templates = {
            name: Templates(stock, picture.members, sorted({*named, *stock.scaling.slot_size}))
            for name, stock in self.stocks.items()
        }
        self._undo: list[Callable[[], None]] = []
        self._named: set[str] = set()
        for member in picture.members:
            self._admit(member)
        self.offers = [
            offer
            for name, stock in self.stocks.items()
            for offer in make_offers(stock, self.templates[name], wanted, picture.overhead)
        ]
        for group in self.groups:
            group.remember()

    @property
    def groups(self) -> list[Group]:
        return [group for stock in self.stocks.values() for group in stock.groups]

    def has_passed(self, time: float, grain_s: float = 0) -> bool:
        """If it has not, the next decision is due when it does. Times within one grain share a decision."""
        if self.now <= time:
            due = math.ceil(time / grain_s) * grain_s if grain_s else time
            self.decision.next_at = min(self.decision.next_at, due + _JUST_AFTER_S)
        return self.now > time

    @property
    def mark(self) -> Mark:
        return Mark(len(self._undo), len(self.decision.buy))

    def undo(self, mark: Mark) -> None:
        while len(self._undo) > mark.steps:
            self._undo.pop()()
        del self.decision.buy[mark.purchases :]

    def add(self, offer: Offer) -> Berth:
        """A machine of this kind, as if it were on its way."""
        engine, name = self._engine, f"new node {len(self.berths)}"
        node = replace(offer.node, name=name)
        berth = self._admit(Member(node, Phase.COMING, owned=True, type=offer.type, given=offer.given))
        self._enter(engine, berth)
        self._undo.append(partial(self._expel, berth))
        return berth

    def set_phase(self, berth: Berth, phase: Phase) -> None:
        self._undo.append(partial(self._set_phase, berth, berth.phase))
        self._set_phase(berth, phase)

    def place(
        self, choices: Sequence[Request], count: int, among: Collection[str] | None = None
    ) -> list[Berth]:
        """Places as many as fit, and returns the berth of each."""
        taken: list[Berth] = []
        for request in choices:
            if len(taken) == count:
                break
            self._enter_names(request)
            nodes = request.nodes
            if among is not None:
                nodes = [name for name in among if request.allow_list is None or name in request.allow_list]
            result = self._engine.place(replace(request, count=count - len(taken), nodes=nodes, waive=()))
            self._undo.append(partial(self._engine.remove, request, result.nodes, result.devices))
            for name, devices in zip(result.nodes, result.devices, strict=True):
                taken.append(self.berths[name])
                self._load(taken[-1], Work("", request, tuple(devices)))
        return taken

    @cached_property
    def replicas(self) -> dict[str, list[tuple[str, Work]]]:
        """By name, the work in the picture and its nodes."""
        found: dict[str, list[tuple[str, Work]]] = {}
        for member in self.picture.members:
            for work in member.work:
                found.setdefault(work.request.name, []).append((member.node.name, work))
        return found

    def _admit(self, member: Member) -> Berth:
        node, stock = member.node, self.stocks.get(member.node.pool)
        if stock and member.phase is Phase.COMING:
            node = self.templates[stock.name].node(node.name, member.type, node.labels, member.slots)
            overhead = Blank(node, self.picture.overhead).overhead
            member = replace(member, work=[Work("", request, is_global=True) for request in overhead])
        group = stock.group_of(node, member.given) if stock else None
        berth = self.berths[node.name] = Berth(member, node, member.phase, group)
        if group:
            berth.slots = group.rules.slots_in(offered(node)) if member.slots is None else member.slots
            berth.used = group.rules.slots_for(member.lasting_load)
            group.stock.berths.append(berth)
            group.names.append(node.name)
            group.count(berth, 1)
        return berth

    def _expel(self, berth: Berth) -> None:
        assert berth.group
        self._set_phase(berth, Phase.LEAVING)
        berth.group.count(berth, -1)
        berth.group.stock.berths.pop()
        berth.group.names.pop()
        for work in berth.member.work:
            self._engine.remove(work.request, [berth.name])
        self._engine.remove_node(berth.name)
        del self.berths[berth.name]

    def _set_phase(self, berth: Berth, phase: Phase) -> None:
        if berth.group:
            berth.group.count(berth, -1)
        berth.phase = phase
        if berth.group:
            berth.group.count(berth, 1)
        if "_engine" in vars(self):
            self._engine.set_node(_as_it_stands(berth))

    def _load(self, berth: Berth, work: Work) -> None:
        slots = berth.group.rules.slots_for(work.request.resources) if berth.group else 0

        def change(sign: int) -> None:
            berth.used += sign * slots
            if berth.group:
                berth.group.used += sign * slots
            berth.added.append(work) if sign > 0 else berth.added.pop()

        change(1)
        self._undo.append(partial(change, -1))

    @cached_property
    def _engine(self) -> Cluster:
        """Most decisions place nothing, and so never pay for this."""
        engine = Cluster()
        for berth in self.berths.values():
            self._enter(engine, berth)
        return engine

    def _enter(self, engine: Cluster, berth: Berth) -> None:
        """A node's plain work goes in as one replica, since entering each would take most of the time."""
        engine.set_node(_as_it_stands(berth))
        if berth.member.phase is Phase.COMING:
            for work in berth.member.work:
                engine.add(work.request, [berth.name])
            return
        plain = []
        for work in berth.member.work:
            if _is_plain(work.request):
                plain.append(work)
            else:
                engine.add(work.request, [berth.name], [work.devices])
        if plain:
            amounts = berth.member.load if len(plain) == len(berth.member.work) else total_of(plain)
            engine.add(Request("(load)", amounts), [berth.name])

    def _enter_names(self, request: Request) -> None:
        """Replicas that went in as mere load are entered again, weightless, once their name matters."""
        for name in (request.name, *request.affinity, *request.anti_affinity):
            if name not in self._named:
                self._named.add(name)
                if nodes := [node for node, work in self.replicas.get(name, ()) if _is_plain(work.request)]:
                    self._engine.add(Request(name), nodes)


def _is_plain(request: Request) -> bool:
    return not (request.ports or request.anti_affinity or GPU in request.amounts)


def _as_it_stands(berth: Berth) -> Node:
    is_open = berth.node.state == "ready"
    return (
        replace(berth.node, state=berth.phase.value) if is_open and berth.phase not in _OPEN else berth.node
    )
