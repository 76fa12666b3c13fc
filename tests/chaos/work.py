"""What the cluster is given to do: tasks that must never be disturbed, and a stream of deploys."""

import hashlib
import io
import itertools
import os
import threading
from contextlib import contextmanager, suppress

from orlop.client import AppSpec, Deployment, OrlopError, PlacementSpec, ServiceSpec, TaskSpec
from tests.support import until

_REAL = PlacementSpec(constraints=("node.labels.crowd != yes",))
_PER_SERVICE = 100


def deployment(app, *services):
    return Deployment(AppSpec(app, services))


def idle(name, **task):
    return ServiceSpec(name, TaskSpec(driver="process", command=("true",), **task), replicas=0)


def noting(name, replicas, log, note=""):
    """Each start of one of its tasks adds a line to `log`, whatever any server or agent says of it."""
    command = ("sh", "-c", 'echo "$ORLOP_TASK $1" >> "$0"; exec sleep 86400', str(log), note)
    return ServiceSpec(name, TaskSpec(driver="process", command=command), replicas=replicas, placement=_REAL)


class Work:
    def __init__(self, rig):
        self._rig = rig
        self._client = rig.client()
        self.steady_log, self.rolling_log = rig.directory / "steady.starts", rig.directory / "rolling.starts"
        self.steady = {}  # What `standing` gave before the first fault.
        self.lost_node = ""  # In the last fault.
        self.apps = {}  # Each that was acknowledged, with its blob.
        self.version = 0  # The last of the rolling app that was acknowledged.
        self.restarts_acknowledged = self.restarts_in_doubt = self.writes = 0
        self.violations = []
        self.lock = threading.Lock()  # Held during each round of writes.

    def lay_out(self, tasks):
        rig, client = self._rig, self._client
        for log in (self.steady_log, self.rolling_log):
            log.touch()
            log.chmod(0o666)
        crowd = max(1, tasks // 200)
        rig.start_crowd(crowd)
        until(lambda: len(client.nodes()) == crowd + len(rig.agents), "the stand-in nodes")
        seat = TaskSpec(driver="process", command=("true",), reservations={"seats": 1})
        counts = [min(_PER_SERVICE, tasks - start) for start in range(0, tasks, _PER_SERVICE)]
        client.deploy(
            deployment("bulk", *(ServiceSpec(f"s{n}", seat, replicas=c) for n, c in enumerate(counts)))
        )
        client.deploy(deployment("steady", noting("sleep", 2 * len(rig.agents), self.steady_log)))
        client.deploy(deployment("counter", idle("count")))
        self._build()
        until(lambda: all(service.settled for service in client.services()), "all tasks to start", 300)
        self.steady = self.standing()

    def standing(self):
        """Where each task that no deploy touches runs, and as which process."""
        tasks = (task for app in ("bulk", "steady", "built") for task in self._client.tasks(app))
        return {task.id: (task.node, task.state, task.attempt, task.pid) for task in tasks}

    @contextmanager
    def streaming(self):
        stop = threading.Event()
        thread = threading.Thread(target=self._stream, args=(stop,))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def count(self, client):
        """A write that shows how often it was applied: each makes one more revision."""
        try:
            client.restart("counter")
        except OrlopError:
            self.restarts_in_doubt += 1
            raise
        self.restarts_acknowledged += 1
        self.writes += 1

    def clear(self):
        """So that the agents take away what they made, such as control groups."""
        for app in ("steady", "rolling"):
            with suppress(OrlopError):
                self._client.remove(app)
        until(lambda: not self._client.tasks("steady") + self._client.tasks("rolling"), "the tasks to end")

    def _build(self):
        folder = self._rig.directory / "built"
        folder.mkdir()
        (folder / "Dockerfile").write_text("FROM base:1\nRUN echo built here > /www/index.html\n")
        (folder / "compose.yaml").write_text("services: {web: {build: ., deploy: {mode: global}}}")
        self._rig.orlop("up", on=self._rig.lab.hosts[0], cwd=folder)

    def _stream(self, stop):
        client = self._rig.client()
        for number in itertools.count(1):
            if stop.wait(0.25):
                return
            try:
                with self.lock, suppress(OrlopError):
                    self.count(client)
                    self._add_app(client, f"app{number}")
                    if number % 8 == 1:
                        client.deploy(
                            deployment("rolling", noting("sleep", 2, self.rolling_log, str(number)))
                        )
                        self.version, self.writes = number, self.writes + 1
            except Exception as error:
                self.violations.append(f"the client failed with {error!r}")

    def _add_app(self, client, name):
        content = os.urandom(1000)
        digest = hashlib.sha256(content).hexdigest()
        client.put_blob(digest, io.BytesIO(content))
        client.deploy(deployment(name, idle("idle", image_blob=digest)))
        self.apps[name], self.writes = digest, self.writes + 1
        if sum((server.directory / "blobs" / digest).exists() for server in self._rig.servers) < 2:
            self.violations.append(
                f"{name} was acknowledged before its blob was on a majority of the servers"
            )
