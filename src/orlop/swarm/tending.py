"""A machine's way from bought to joined, and from leaving to gone.

Each turn compares the books with a fresh snapshot and asks for at most one change to each node, so a change
that fails, or a crash between two, needs no handling of its own.

A node that is to go is paused first. Swarm may have just placed a task there, and a drain would kill it.
"""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from orlop.model.errors import Invalid
from orlop.model.scaling import ZONE
from orlop.model.units import format_duration
from orlop.model.validation import check_name
from orlop.swarm.books import (
    GIVEN_LABEL,
    KEEP_LABEL,
    POOL,
    TYPE_LABEL,
    Books,
    Departure,
    Owned,
    Purchase,
    Sample,
)
from orlop.swarm.requests import describe_node, lasting_volume
from orlop.swarm.settings import Settings
from orlop.swarm.snapshot import Snapshot, SwarmNode

NEVER_JOINED = "it did not join in time"

_NOTE_EVERY_S = 10
_BLIND_S = 60  # After a longer gap, a node may have been busy unseen.
_REHOUSE_S = 30  # For which moved tasks may wait, before their node is given back to them.
_DRAIN_S = 600

log = logging.getLogger("orlop.swarm")


class Change(NamedTuple):
    node: SwarmNode
    availability: str = ""
    labels: Mapping[str, str] = {}
    remove: bool = False


class Tender:
    def __init__(self, settings: Settings, books: Books, snapshot: Snapshot, now: float) -> None:
        self._settings, self._books, self._snapshot, self._now = settings, books, snapshot, now
        claimed = {owned.node_id for owned in books.machines.values()}
        self._unclaimed = [n for n in snapshot.nodes.values() if n.is_ready and n.id not in claimed]

    def tend(self) -> list[Change]:
        """Brings the books up to date, and returns what the Swarm must be told."""
        books, now = self._books, self._now
        if now > books.seen_at + _BLIND_S:
            for owned in books.machines.values():
                owned.changed_at, owned.down_at = now, 0
        if abs(now - books.seen_at) > _NOTE_EVERY_S:
            books.seen_at = now
        books.refused &= {task.service_id for task in self._snapshot.waiting}
        for name, owned in books.machines.items():
            self._match(name, owned)
        for node in self._unclaimed:
            self._recognise(node)
        changes = (self._advance(name, owned) for name, owned in list(books.machines.items()))
        return [change for change in changes if change]

    def _match(self, name: str, owned: Owned) -> None:
        """A machine that joins again is a new node under its old name, and must not be taken for dead."""
        node = self._snapshot.nodes.get(owned.node_id)
        if node and node.is_ready:
            return
        if owned.departure and owned.departure.is_gone and self._books.orders:
            return  # A node of its name may be the machine of an order that is yet to be answered.
        if found := next((node for node in self._unclaimed if node.answers_to(name)), None):
            self._unclaimed.remove(found)
            owned.node_id, owned.joined_at, owned.purchase.at = found.id, 0, self._now

    def _recognise(self, node: SwarmNode) -> None:
        adopt, books = self._settings.adopt, self._books
        is_adopted = adopt is not None and node.name.startswith(adopt) and not node.is_manager
        # With an order unanswered, this may be its machine, which is to get that order's labels.
        if books.orders or node.name in books.machines or not (TYPE_LABEL in node.labels or is_adopted):
            return
        given = dict(node.labels) if self._settings.scaling.label_on_demand else {}
        with suppress(ValueError, TypeError):
            given = {
                key: node.labels[key]
                for key in json.loads(node.labels.get(GIVEN_LABEL, ""))
                if key in node.labels
            }
        given.pop(KEEP_LABEL, None)
        with suppress(Invalid):
            check_name("a node", node.name)
            kind, zone = node.labels.get(TYPE_LABEL, ""), node.labels.get(ZONE, "")
            books.machines[node.name] = Owned(
                Purchase("", node.name, self._now, kind, zone, given=given), node.id
            )
            log.info("%s is taken to be the provider's", node.name)

    def _advance(self, name: str, owned: Owned) -> Change | None:
        node, departure = self._snapshot.nodes.get(owned.node_id), owned.departure
        if departure and departure.is_final:
            return self._finish(name, departure, node)
        if node is None:
            self._miss(name, owned)
            return None
        labels = self._watch(owned, node)
        if departure:
            return self._leave(name, owned, departure, node, labels)
        if not owned.joined_at:
            labels |= self._welcome(name, owned, node)
        return Change(node, labels=labels) if labels else None

    def _miss(self, name: str, owned: Owned) -> None:
        if owned.node_id and owned.keep:
            log.warning(
                "%s was removed from the Swarm; its machine is left alone, since %s", name, owned.keep
            )
            del self._books.machines[name]
        elif owned.node_id:
            self._give_up(name, owned, "it was removed from the Swarm")
        elif self._now > owned.purchase.at + (limit_s := owned.purchase.boot_timeout_s):
            self._books.shortage(owned.purchase).suffer(
                f"{name} did not join in {format_duration(limit_s)}", self._now
            )
            self._give_up(name, owned, NEVER_JOINED)

    def _give_up(self, name: str, owned: Owned, reason: str) -> None:
        log.warning("releasing %s, because %s", name, reason)
        owned.departure = Departure(reason, self._now, is_final=True)

    def _watch(self, owned: Owned, node: SwarmNode) -> dict[str, str]:
        """Notes what the node has been doing. Returns a label for it, if it has come to hold data."""
        tasks = self._snapshot.own_tasks(node)
        owned.down_at = 0 if node.is_ready else owned.down_at or self._now
        if KEEP_LABEL in node.labels:
            owned.keep = f"it has the label {KEEP_LABEL}={node.labels[KEEP_LABEL]}"
        elif owned.keep.startswith("it has the label"):
            owned.keep = ""  # Somebody has given the data up.
        recent = (
            task for task in tasks if (task.is_placed and node.is_ready) or task.version > owned.version
        )
        volume = next(filter(None, (lasting_volume(task.spec) for task in recent)), "")
        if volume and not owned.keep:
            owned.keep = f"it holds the volume {volume}"
        # By Swarm's count of changes, which also shows a task that came and went between two turns.
        version = max([owned.version, *(task.version for task in tasks)])
        running = sum(task.is_placed for task in tasks)
        if (version, running) != (owned.version, owned.running):
            owned.version, owned.running, owned.changed_at = version, running, self._now
        return {KEEP_LABEL: owned.keep} if owned.keep and KEEP_LABEL not in node.labels else {}

    def _welcome(self, name: str, owned: Owned, node: SwarmNode) -> dict[str, str]:
        """Returns the labels that it lacks. Until it has them it counts as on its way."""
        purchase = owned.purchase
        wanted = purchase.labels | {
            TYPE_LABEL: purchase.type,
            GIVEN_LABEL: json.dumps(sorted(purchase.given)),
        }
        if not wanted.items() <= node.labels.items():
            return wanted
        owned.joined_at = owned.changed_at = self._now
        described = describe_node(node, name, POOL)
        self._books.samples[purchase.type] = Sample(
            dict(described.resources), described.platform, dict(described.attributes)
        )
        self._books.end_shortage(purchase)
        log.info("%s has joined", name)
        return {}

    def _leave(
        self, name: str, owned: Owned, departure: Departure, node: SwarmNode, labels: dict[str, str]
    ) -> Change | None:
        if not departure.is_called_off and (why := self._why_not_leave(owned, departure, node)):
            log.info("%s stays after all, because %s", name, why)
            departure.is_called_off = True
        if departure.is_called_off:
            if node.availability != "active":
                return Change(node, "active", labels)
            owned.departure, owned.changed_at = None, self._now
            return None
        if node.is_ready and node.availability != "drain":
            return Change(node, "pause" if node.availability == "active" else "drain")
        departure.drained_at = departure.drained_at or self._now
        is_empty = not any(task.is_placed for task in self._snapshot.on_node[node.id])
        has_stopped = is_empty or not node.is_ready or self._now > departure.drained_at + _DRAIN_S
        departure.is_final = has_stopped and not self._is_stranded(departure)
        return None

    def _why_not_leave(self, owned: Owned, departure: Departure, node: SwarmNode) -> str:
        if node.is_manager or owned.keep:
            return owned.keep or "it has become a manager"
        running = {task.id for task in self._snapshot.own_tasks(node) if task.is_placed}
        if node.is_ready and running - set(departure.moving):
            return "it has just been given work"
        if (
            departure.drained_at
            and self._now > departure.drained_at + _REHOUSE_S
            and self._is_stranded(departure)
        ):
            self._books.stranded_at = self._now
            return "Swarm has found no other room for its work"
        return ""

    def _is_stranded(self, departure: Departure) -> bool:
        tasks = (task for service in departure.services for task in self._snapshot.of_service[service])
        return any(not task.node_id and not task.has_ended for task in tasks)

    def _finish(self, name: str, departure: Departure, node: SwarmNode | None) -> Change | None:
        if node and departure.is_gone:
            return Change(node, remove=True)
        if node and node.availability != "drain":  # It has joined too late, or is dead and may come back.
            return Change(node, "drain")
        if departure.is_gone:
            del self._books.machines[name]
            log.info("%s is gone", name)
        return None
