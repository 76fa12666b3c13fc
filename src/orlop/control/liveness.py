"""Which nodes and callers are still there. Heartbeats are not stored; only the verdicts are."""

from collections import OrderedDict

from msgspec.structs import replace

from orlop.control.state import State
from orlop.model.records import Intent, NodeState

# Time that passes in a single step is time in which we were not listening, or the clock was set.
_LONGEST_STEP_S = 2.0
_DOUBTED_INTERVAL_S = 5.0
_LEASE_S = 15.0

_NEWS = {
    NodeState.READY: "the node is back",
    NodeState.SUSPECT: "the node has fallen silent",
    NodeState.LOST: "the node is lost",
}


class Liveness:
    def __init__(self, state: State) -> None:
        self._state = state
        self._last_now = state.now
        self._clock = 0.0  # Counts only the time in which we were listening.
        # Each is ordered by when the node was last heard, so only its head needs looking at.
        self._live = OrderedDict((n.id, 0.0) for n in state.nodes.values() if n.state is not NodeState.LOST)
        self._suspects = OrderedDict[str, float]()
        self._doubted = OrderedDict[str, float]()  # Silent, but the fault may be ours.
        self._unheard = set(self._live)  # Since this server started.
        self._next_doubted_at = 0.0
        self._verdicts: dict[str, NodeState] = {}  # Not yet stored.
        self._leases = {s.id: state.settings.doubt_s for s in state.services.values() if s.leased}

    def heard(self, name: str, now: float) -> bool:
        """Takes a heartbeat, and says whether it changes anything."""
        self._advance(now)
        is_news = name not in self._live or name in self._unheard
        self._live[name] = self._clock
        self._live.move_to_end(name)
        if is_news:
            self._unheard.discard(name)
            self._suspects.pop(name, None)
            self._doubted.pop(name, None)
            self._verdicts[name] = NodeState.READY
        return is_news

    def renew_lease(self, service_id: str, for_s: float = _LEASE_S) -> None:
        self._leases[service_id] = self._clock + for_s

    def sweep(self) -> None:
        self._advance(self._state.now)
        self._note_joined()
        self._find_suspects()
        self._find_lost()
        self._store_verdicts()
        self._end_leases()

    def _advance(self, now: float) -> None:
        self._clock += min(max(now - self._last_now, 0), _LONGEST_STEP_S)
        self._last_now = now

    def _note_joined(self) -> None:
        """Joining counts as a heartbeat, or a node that never sent another would be ready for ever."""
        state = self._state
        for name in state.agenda.joined:
            node = state.nodes.get(name)
            if node and node.state is NodeState.READY and name not in self._live:
                self.heard(name, state.now)
        state.agenda.joined.clear()

    def _take_silent(self, nodes: OrderedDict[str, float], for_s: float) -> tuple[str, float] | None:
        if nodes and self._clock - next(iter(nodes.values())) > for_s:
            return nodes.popitem(last=False)
        return None

    def _find_suspects(self) -> None:
        while silent := self._take_silent(self._live, self._state.settings.suspect_after_s):
            name, heard_at = silent
            if name in self._state.nodes:
                (self._doubted if name in self._unheard else self._suspects)[name] = heard_at
                self._verdicts[name] = NodeState.SUSPECT
        silent_count = len(self._suspects) + len(self._doubted)
        if self._suspects and silent_count > len(self._live) and silent_count + len(self._live) >= 3:
            self._doubted.update(self._suspects)
            self._suspects.clear()

    def _find_lost(self) -> None:
        settings = self._state.settings
        while silent := self._take_silent(self._suspects, settings.lost_after_s):
            self._verdicts[silent[0]] = NodeState.LOST
        if self._clock >= self._next_doubted_at:
            for _ in range(max(1, len(self._state.nodes) // 100)):
                if silent := self._take_silent(self._doubted, max(settings.doubt_s, settings.lost_after_s)):
                    self._verdicts[silent[0]] = NodeState.LOST
                    self._next_doubted_at = self._clock + _DOUBTED_INTERVAL_S

    def _store_verdicts(self) -> None:
        # A verdict is dropped only when a later sweep finds it in the state, so it outlives an undone plan.
        for name, verdict in list(self._verdicts.items()):
            node = self._state.nodes.get(name)
            if node is None or node.state is verdict:
                del self._verdicts[name]
            else:
                self._state.put(replace(node, state=verdict))
                self._state.record(verdict.value, _NEWS[verdict], node=name)

    def _end_leases(self) -> None:
        for service_id, expiry in list(self._leases.items()):
            service = self._state.services.get(service_id)
            if service is None or not service.leased:
                del self._leases[service_id]
            elif expiry < self._clock:
                self._state.put(replace(service, intent=Intent.REMOVED, leased=False))
                self._state.record("abandoned", "its caller has gone, so the task is removed", service_id)
