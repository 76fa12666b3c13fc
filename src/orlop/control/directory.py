"""Which node must hear what of the others. It follows committed changes, and is never stored.

Each entry has topics: the networks that it is on, and `everyone` for a node or for what has a published
port. A node hears `everyone`, and the networks of its own tasks. So a change to one task costs one entry for
each node that hears of it, however many tasks there are.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from orlop.control import entries
from orlop.control.leases import is_guest, is_node
from orlop.control.state import Change, State
from orlop.control.tasks import STEADY_S
from orlop.model.network import SITE, Entry, Listing, Member, News, cluster_networks
from orlop.model.records import Lease, Node, Service, Task

_EVERYONE = ""


@dataclass
class Bulletin:
    """For one node, `by_node` goes over `common`."""

    common: News = field(default_factory=dict)
    by_node: dict[str, News] = field(default_factory=dict)

    def tell(self, node: str, key: str, entry: Entry | None) -> None:
        self.by_node.setdefault(node, {})[key] = entry


class Directory:
    def __init__(self, state: State) -> None:
        self._state = state
        self._entries: dict[str, Entry] = {}
        self._on_topic: dict[str, dict[str, Entry]] = {}
        self._hearers: dict[str, dict[str, None]] = {}  # By topic.
        self._heard: dict[str, Counter[str]] = {}  # By node, how many of its tasks are on each network.
        self._interests: dict[str, tuple[str, tuple[str, ...]]] = {}  # By task, its node and networks.
        self._subnets: dict[str, str] = {}
        self._gists: dict[str, object] = {}
        self._young: list[tuple[float, str]] = []  # Tasks that time alone will make ready.
        self._outlook = state.addresses.outlook
        self._has_network = bool(state.networks)
        self._bulletin = Bulletin()
        self._follow(state.nodes, state.services, {})

    def whole(self, node: str) -> News:
        news: News = {SITE: entries.site(self._state, node)}
        for topic in (_EVERYONE, *self._heard.get(node, ())):
            news.update(self._on_topic.get(topic, {}))
        return news

    def follow(self, changes: Iterable[Change]) -> Bulletin:
        state = self._state
        nodes: dict[str, None] = {}
        services: dict[str, None] = {}
        tasks: dict[str, None] = {}
        for kind, key, before, after in changes:
            if kind is Task:
                tasks[key] = None
            elif kind is Service:
                services[key] = None
            elif kind is Lease and is_guest(key):
                tasks.update(dict.fromkeys(task.id for task in state.tasks_of[key.rpartition("/")[0]]))
            elif kind is Lease:
                (nodes if is_node(key) else services)[key] = None
            elif kind is Node:
                nodes[key] = None
                self._withdraw_strangers(before, after)
        if (self._outlook, self._has_network) != (state.addresses.outlook, bool(state.networks)):
            self._outlook, self._has_network = state.addresses.outlook, bool(state.networks)
            nodes.update(dict.fromkeys(state.nodes))
            services.update(dict.fromkeys(state.services))
        while self._young and self._young[0][0] <= state.now:
            tasks[heapq.heappop(self._young)[1]] = None
        return self._follow(nodes, services, tasks)

    def _follow(self, nodes: Iterable[str], services: Iterable[str], tasks: dict[str, None]) -> Bulletin:
        state = self._state
        self._follow_nodes(list(nodes), tasks)
        for key in services:
            service = state.services.get(key)
            self._put(key, entries.listing(state, service) if service else None)
        for key in tasks:
            self._follow_task(key, state.tasks.get(key))
        # Last, so that a node which begins or ceases to hear a topic is told of its entries as they now are.
        self._follow_interests(tasks)
        bulletin, self._bulletin = self._bulletin, Bulletin()
        return bulletin

    def _follow_nodes(self, names: list[str], tasks: dict[str, None]) -> None:
        """Adds the tasks whose entries depend on what has changed."""
        state, addresses = self._state, self._state.addresses
        # Withdrawals come first, since another node may have taken over the subnet in the same commit.
        for name in names:
            if name in self._subnets and self._subnets[name] != addresses.of(name):
                self._put(self._subnets.pop(name), None)
        for name in names:
            node = state.nodes.get(name)
            if node is None:
                self._gists.pop(name, None)
                continue
            site = entries.site(state, name)
            if site.subnet:
                self._subnets[name] = site.subnet
                self._put(site.subnet, entries.peer(state, node))
            gist = (site, node.facts.address, node.state, node.facts.drivers, addresses.is_joined(node))
            if gist != self._gists.get(name):
                self._gists[name] = gist
                self._bulletin.tell(name, SITE, site)
                tasks.update(dict.fromkeys(task.id for task in state.tasks_on[name]))

    def _follow_task(self, key: str, task: Task | None) -> None:
        member = entries.member(self._state, task) if task else None
        if task and member and member.rotation == "new":
            heapq.heappush(self._young, (task.since + STEADY_S, key))
        self._put(key, member)

    def _follow_interests(self, task_ids: Iterable[str]) -> None:
        ended = []
        for key in task_ids:
            if key in self._interests:
                ended.append(self._interests.pop(key))
            task = self._state.tasks.get(key)
            if task and task.node in self._subnets and not task.finished:
                networks = cluster_networks(self._state.spec(task).task)
                self._interests[key] = (task.node, tuple(network.name for network in networks))
                self._listen(*self._interests[key])
        for interest in ended:
            self._stop_listening(*interest)

    def _withdraw_strangers(self, before: Node | None, after: Node | None) -> None:
        """Nodes keep what an earlier store told them of a task, until it is known to have gone."""
        for stranger in set(before.strangers if before else ()) - set(after.strangers if after else ()):
            if stranger.id not in self._entries:
                self._bulletin.common[stranger.id] = None

    def _listen(self, node: str, topics: tuple[str, ...]) -> None:
        for topic in topics:
            heard = self._heard.setdefault(node, Counter())
            heard[topic] += 1
            if heard[topic] == 1:
                self._hearers.setdefault(topic, {})[node] = None
                self._bulletin.by_node.setdefault(node, {}).update(self._on_topic.get(topic, {}))

    def _stop_listening(self, node: str, topics: tuple[str, ...]) -> None:
        for topic in topics:
            heard = self._heard[node]
            heard[topic] -= 1
            if heard[topic]:
                continue
            del heard[topic]
            _discard(self._hearers, topic, node)
            for key, entry in self._on_topic.get(topic, {}).items():
                if not any(other == _EVERYONE or other in heard for other in _topics(entry)):
                    self._bulletin.tell(node, key, None)
        if not self._heard.get(node):
            self._heard.pop(node, None)

    def _put(self, key: str, entry: Entry | None) -> None:
        before = self._entries.get(key)
        if entry == before:
            return
        old, new = _topics(before), _topics(entry)
        for topic in old:
            _discard(self._on_topic, topic, key)
        if entry is None:
            del self._entries[key]
        else:
            self._entries[key] = entry
            for topic in new:
                self._on_topic.setdefault(topic, {})[key] = entry
        # Those who hear it no longer have it withdrawn. For those who still do, the second word stands.
        for topics, news in ((old, None), (new, entry)):
            if _EVERYONE in topics:
                self._bulletin.common[key] = news
            for topic in topics if _EVERYONE not in new else ():
                for node in self._hearers.get(topic, ()):
                    self._bulletin.tell(node, key, news)


def _topics(entry: Entry | None) -> tuple[str, ...]:
    if isinstance(entry, Member):
        return (*entry.networks, _EVERYONE) if entry.backends else entry.networks
    if isinstance(entry, Listing):
        return (*entry.names, _EVERYONE) if entry.published else tuple(entry.names)
    return (_EVERYONE,) if entry else ()


def _discard(groups: dict[str, dict[str, Any]], group: str, key: str) -> None:
    if group in groups:
        groups[group].pop(key, None)
        if not groups[group]:
            del groups[group]
