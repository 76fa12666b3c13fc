"""Each gives the violations that it finds."""

import io
import tarfile
import zlib

import msgspec

from orlop.agent.memory import MemoryFiles
from orlop.model.records import Cluster
from tests.support import until


class Checks:
    def __init__(self, rig, work):
        self._rig, self._work, self._client = rig, work, rig.client()
        self._epoch_starts = {}
        self._incarnation = self._cluster().incarnation
        self._steady_starts = work.steady_log.read_text()

    def all(self):
        with self._work.lock:
            found = [*self._work.violations, *self._writes(), *self._orders(), *self._tasks(), *self._bugs()]
            self._work.violations.clear()
        return found

    def _writes(self):
        work, client = self._work, self._client
        present = {service.app for service in client.services()}
        yield from (f"the acknowledged app {app} is lost" for app in work.apps if app not in present)
        applied = client.service("counter", "count").service.revision - 1
        if applied < work.restarts_acknowledged:
            yield f"{work.restarts_acknowledged} restarts were acknowledged, and only {applied} applied"
        if applied > work.restarts_acknowledged + work.restarts_in_doubt:
            yield f"{applied} restarts were applied, which is more than were asked for"
        work.restarts_acknowledged, work.restarts_in_doubt = applied, 0
        if work.version:
            deployed = int(client.service("rolling", "sleep").spec["task"]["command"][-1])
            if deployed < work.version:
                yield f"version {work.version} was acknowledged, and {deployed} is deployed"

    def _orders(self):
        # Read before the history is, so that nothing in them can be newer than it.
        lines = (self._rig.directory / "crowd.orders").read_text().split("\n")[:-1]
        obeyed = [(name, int(epoch), int(sequence)) for name, epoch, sequence in map(str.split, lines)]
        for name, agent in self._rig.agents.items():
            obeyed += [(name, epoch, None) for epoch in self._rig.epochs_obeyed(agent)]
            fence = MemoryFiles(agent.directory).load()[0].fence
            obeyed.append((f"{name}'s memory", fence.epoch, fence.sequence))
        cluster = self._cluster()
        self._epoch_starts |= cluster.epoch_starts
        yield from stale_orders(obeyed, self._epoch_starts)
        if cluster.incarnation != self._incarnation:
            self._incarnation = cluster.incarnation
            yield "an agent has obeyed an order that the store knows nothing of"

    def _tasks(self):
        work = self._work
        lost, work.lost_node = work.lost_node, ""
        if lost:
            until(
                lambda: all(service.settled for service in self._client.services()), "its tasks' successors"
            )
        now, kept = work.standing(), {key: was for key, was in work.steady.items() if was[0] != lost}
        if changed := [key for key, was in kept.items() if now.get(key) != was]:
            example = f"{changed[0]} was {kept[changed[0]]} and is {now.get(changed[0])}"
            yield f"{len(changed)} tasks were disturbed: {example}"
        starts = work.steady_log.read_text()
        started = starts.removeprefix(self._steady_starts).split()
        if again := [key for key in started if key in kept or not lost]:
            yield f"steady tasks were started: {again}"
        work.steady = {key: found for key, found in now.items() if found[0] != lost}
        self._steady_starts = starts
        rolled = work.rolling_log.read_text().splitlines()
        if len(rolled) != len(set(rolled)):
            yield "a task of the rolling app was started twice"

    def _bugs(self):
        return [f"{log} has a traceback" for log in self._rig.logs() if "Traceback" in log.read_text()]

    def _cluster(self):
        """The store's own record, by way of a backup, of which the beginning will do."""
        data = b""
        for chunk in self._client.backup(keys=False):
            data += chunk
            if b"blobs/" in data[-len(chunk) - 6 :]:
                break
        with tarfile.open(fileobj=io.BytesIO(data), mode="r|") as tar:
            packed = next(tar.extractfile(member).read() for member in tar if member.name == "records")
        records = msgspec.msgpack.decode(zlib.decompress(packed))
        return next(msgspec.msgpack.decode(v, type=Cluster) for kind, _, v in records if kind == "cluster")


def stale_orders(obeyed, epoch_starts):
    """An order is a deposed leader's if it comes after a later leader's, or tells of a commit that the next
    leader did not find. `obeyed` has each node's orders in turn: (node, epoch, sequence number or None)."""
    newest = {}
    for node, epoch, sequence in obeyed:
        if epoch < newest.get(node, 0):
            yield f"{node} took orders of epoch {epoch} after those of epoch {newest[node]}"
        newest[node] = max(epoch, newest.get(node, 0))
        end = min((start for later, start in epoch_starts.items() if later > epoch), default=None)
        if None not in (sequence, end) and sequence > end:
            yield f"{node} took order {sequence} of epoch {epoch}, which had ended at {end}"
