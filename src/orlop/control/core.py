"""The cycle that every change goes through.

    begin(now), then run(command) for each command, then plan(), then committed() or undo()

Between `begin` and the last step the state is ahead of the store, and nobody else may read it.
"""

from collections.abc import Callable, Iterable, Iterator
from random import Random
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from orlop.control import network, pruning, scheduler
from orlop.control.liveness import Liveness
from orlop.control.rewinding import rewind
from orlop.control.settings import Settings
from orlop.control.settling import settling
from orlop.control.state import Change, State
from orlop.model.records import DEFAULT_POOL, Cluster, Event, Pool, Record
from orlop.model.wire import Fence

T = TypeVar("T")

_KEPT_EPOCHS = 50
_PRUNE_INTERVAL_S = 60.0
_REVIEW_INTERVAL_S = 10.0


class Plan(NamedTuple):
    sequence: int
    changes: list[Change]


class Control:
    def __init__(
        self,
        records: Iterable[Record],
        epoch: int,
        sequence: int,
        settings: Settings,
        random: Random,
        now: float,
    ) -> None:
        self.state = State(settings, random, now)
        self.state.load(records)
        self.liveness = Liveness(self.state)
        self.epoch = epoch
        self.sequence = sequence
        self._pruned_at = self._reviewed_at = self._began_at = now
        self._committed_at: float | None = None  # The time of the last cycle that was not undone.
        self._looked_at: dict[str, None] = {}

    @property
    def fence(self) -> Fence:
        cluster = self.state.cluster
        return Fence(cluster.id, cluster.incarnation, self.epoch, self.sequence)

    @property
    def next_wake(self) -> float:
        """When to begin again, if nothing arrives before."""
        state = self.state
        return state.now if state.agenda.dirty else min(state.agenda.next_alarm, state.now + 0.5)

    def begin(self, now: float) -> None:
        self.state.now = self._began_at = now
        if self._committed_at is None or now < self._committed_at:
            rewind(self.state, self._committed_at or now)
        if not self.state.clusters or self.epoch not in self.state.cluster.epoch_starts:
            self._open_epoch()
        self.liveness.sweep()
        self.state.agenda.ring(now)

    def run(self, command: Callable[[State], T], author: str = "") -> T:
        """A command that raises has changed nothing."""
        mark = self.state.mark
        self.state.author = author
        try:
            return command(self.state)
        except BaseException:
            self.state.undo(mark)
            raise
        finally:
            self.state.author = ""

    def plan(self) -> Plan:
        for _ in self.planning():
            pass
        return self.planned()

    def planning(self) -> Iterator[None]:
        """The work of `plan` in small steps, for a caller that has heartbeats to take in between."""
        state = self.state
        network.allot(state)  # First, since a node without a subnet may get no task that needs one.
        yield from self._settle()
        if abs(state.now - self._reviewed_at) >= _REVIEW_INTERVAL_S:
            self._reviewed_at = state.now
            scheduler.review_queue(state)
            yield from self._settle()
        if abs(state.now - self._pruned_at) >= _PRUNE_INTERVAL_S:
            self._pruned_at = state.now
            pruning.prune_expired(state)
        network.allot(state)
        pruning.prune_events(state)

    def planned(self) -> Plan:
        return Plan(self.sequence + 1, self.state.changes())

    def _settle(self) -> Iterator[None]:
        for service_id in settling(self.state):
            self._looked_at[service_id] = None
            yield

    def committed(self, plan: Plan) -> None:
        """An empty plan needs no commit, and uses up no sequence number."""
        self.state.keep_changes()
        self._looked_at.clear()
        self._committed_at = self._began_at
        if plan.changes:
            self.sequence = plan.sequence

    def undo(self) -> None:
        was_pruned = any(change.kind is Event and change.before for change in self.state.changes())
        self.state.undo()
        if was_pruned:
            pruning.reorder_events(self.state)
        self.state.agenda.dirty.update(self._looked_at)
        self.state.agenda.forget_undone(self.state.tasks)
        self.state.agenda.room_changed = True

    def lacks_history(self, seen: Fence | None) -> bool:
        """Whether an agent has seen commits that the store lacks, as an old copy of it would."""
        cluster = self.state.cluster
        if seen is None or (seen.cluster, seen.incarnation) != (cluster.id, cluster.incarnation):
            return False
        later = [start for epoch, start in cluster.epoch_starts.items() if epoch > seen.epoch]
        return seen.epoch > self.epoch or seen.sequence > min(later, default=self.sequence)

    def doubt_history(self, seen: Fence | None) -> None:
        """Takes a new incarnation, so that tasks from the missing time are not stopped for being absent."""
        state = self.state
        if self.lacks_history(seen):
            state.put(replace(state.cluster, incarnation=_random_id(state)))
            state.record("store", "the store is older than what agents have seen; tasks that it lacks stay")

    def _open_epoch(self) -> None:
        state = self.state
        if not state.clusters:
            state.put(Cluster(_random_id(state), _random_id(state)))
            state.put(Pool(DEFAULT_POOL))
        starts = sorted((state.cluster.epoch_starts | {self.epoch: self.sequence}).items())
        state.put(replace(state.cluster, epoch_starts=dict(starts[-_KEPT_EPOCHS:])))


def _random_id(state: State) -> str:
    return f"{state.random.getrandbits(64):016x}"
