"""How things stand and why, for the log and for a dry run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from orlop.control.planner import Buy, Decision, Verdict
from orlop.model.units import format_number, plural
from orlop.swarm.books import Books, Owned
from orlop.swarm.snapshot import Snapshot, dig


class Entry(Struct, frozen=True):
    name: str
    reason: str


class Report(Struct, frozen=True):
    buy: list[Entry]
    release: list[Entry]
    groups: list[Entry]
    waiting: list[Entry]
    nodes: list[Entry]  # The rest of those that count towards the bounds.

    def lines(self) -> Iterator[str]:
        yield from (f"buy {entry.name} {entry.reason}" for entry in self.buy)
        yield from (f"release {entry.name}, because {entry.reason}" for entry in self.release)
        for kind, entries in (("group", self.groups), ("service", self.waiting), ("node", self.nodes)):
            yield from (f"{kind} {entry.name}: {entry.reason}" for entry in entries)


def make_report(snapshot: Snapshot, books: Books, decision: Decision) -> Report:
    counts = Counter(snapshot.services[task.service_id].name for task in snapshot.waiting)
    waiting = [
        Entry(
            name, f"{plural(count, 'task')} waiting; {decision.waiting.get(name, 'there seems to be room')}"
        )
        for name, count in counts.items()
    ]
    released = {release.node for release in decision.release}
    states = {name: _state(owned) for name, owned in books.machines.items() if name not in released}
    states |= {name: f"stays, because {why}" for name, why in decision.staying.items()}
    return Report(
        [Entry(describe_buy(buy), buy.reason) for buy in decision.buy],
        [Entry(release.node, release.reason) for release in decision.release],
        [_group(group) for group in decision.groups],
        waiting,
        [Entry(*each) for each in sorted(states.items())],
    )


def describe_buy(buy: Buy) -> str:
    text = f"one {buy.type}" if buy.type else plural(int(buy.slots), "slot")
    text += f" in {buy.zone}" if buy.zone else ""
    return f"{text} with {', '.join(f'{k}={v}' for k, v in buy.given.items())}" if buy.given else text


def task_lines(snapshot: Snapshot, variables: Sequence[str]) -> Iterator[str]:
    """Each task that has any of these variables, by which Galaxy's admins tell whose it is."""
    for task in snapshot.tasks:
        found = [
            each for each in dig(task.spec, "ContainerSpec.Env", []) if each.partition("=")[0] in variables
        ]
        if found and not task.has_ended and (service := snapshot.services.get(task.service_id)):
            where = f" on {node.name}" if (node := snapshot.nodes.get(task.node_id)) else ""
            yield f"task {task.id} of {service.name}: {task.state}{where} [{', '.join(found)}]"


def _group(group: Verdict) -> Entry:
    amounts = {"ready": group.slots, "coming": group.coming, "used": group.used, "waiting": group.waiting}
    slots = ", ".join(f"{format_number(amount)} {word}" for word, amount in amounts.items())
    notes = "".join(f"; it {note}" for note in group.notes)
    return Entry(", ".join(group.constraints) or "(unconstrained)", f"slots {slots}{notes}")


def _state(owned: Owned) -> str:
    if departure := owned.departure:
        failure = f"; the last try failed: {departure.setback.reason}" if departure.setback.count else ""
        return f"leaving, because {departure.reason}{failure}"
    return "down" if owned.down_at else "ready" if owned.joined_at else "on its way"
