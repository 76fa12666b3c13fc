"""The faults. Each does its harm, sees that writes resume, and mends what it broke."""

import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

from orlop.client import NotFound, OrlopError
from orlop.control.settings import Settings
from orlop.model.servers import DEFAULT_SESSION_TIMEOUT_S
from tests.chaos.rig import PORT
from tests.support import until

CLEAN_STOP_S = 1.0
CRASH_S = DEFAULT_SESSION_TIMEOUT_S + 2
REFUSAL_S = 1.0  # With no quorum.


class Faults:
    def __init__(self, rig, work, random):
        self._rig, self._work, self._random = rig, work, random
        self._client = rig.client()
        self.timing = (
            None  # Of the last fault: what was timed, how long it took, and its limit if it has one.
        )
        self.catalogue = {
            "stop the leader": partial(self._leader, self._stopped, CLEAN_STOP_S),
            "kill the leader": partial(self._leader, self._killed, CRASH_S),
            "pause the leader": self._pause_leader,
            "partition the leader": partial(self._leader, self._cut_off, CRASH_S),
            "partition the leader from ZooKeeper": partial(self._leader, self._cut_from_ensemble, CRASH_S),
            "kill ZooKeeper's quorum": self._no_quorum,
        }
        for verb, harm in (("kill", self._killed), ("pause", self._paused), ("partition", self._cut_off)):
            self.catalogue |= {
                f"{verb} a standby": partial(self._standby, harm),
                f"{verb} ZooKeeper's leader": partial(self._member, harm, "leader"),
                f"{verb} a ZooKeeper follower": partial(self._member, harm, "follower"),
                f"{verb} an agent": partial(self._agent, harm),
            }

    def lose_leaders_disk(self):
        """Then a new node, whose engine has never seen the built image, must be able to run it."""
        rig, leader, host = self._rig, self._rig.leader(), self._rig.lab.hosts[1]
        assert not host.docker("images", "--quiet"), "the new node has an image already"
        with self._work.lock:  # The stream looks at the servers' disks.
            leader.kill()
            shutil.rmtree(leader.directory)
            self._time_a_write(time.monotonic(), CRASH_S)
        (rig.directory / "join.token").write_text(self._client.join_token())
        rig.add_agent(host)
        container = until(lambda: host.docker("ps", "--quiet"), "the built image to start on a new node", 180)
        assert host.docker("exec", container, "cat", "/www/index.html") == "built here"
        until(lambda: self._client.services("built")[0].running == 2, "the new task to be reported")
        rig.start_servers(leader)
        blobs = list(self._work.apps.values())
        until(
            lambda: all((leader.directory / "blobs" / b).exists() for b in blobs),
            "its blobs to come back",
            60 + len(blobs),
        )

    def _leader(self, harm, limit_s):
        with harm(self._rig.leader()) as began_at:
            self._time_a_write(began_at, limit_s)

    def _pause_leader(self):
        """On waking it still believes that it leads, and finds a read and a write waiting."""
        leader = self._rig.leader()
        direct, pool = self._rig.client(leader), f"pool{self._random.getrandbits(32)}"
        direct.cluster()
        with ThreadPoolExecutor(2) as threads, self._paused(leader) as began_at:
            self._time_a_write(began_at, CRASH_S)
            self._client.create_pool(pool)
            read, write = threads.submit(direct.pools), threads.submit(direct.create_pool, f"{pool}-late")
            time.sleep(self._random.uniform(0.2, 1))
        assert read.exception() or pool in names(read.result()), (
            "a deposed leader answered from its old state"
        )
        assert write.exception() or f"{pool}-late" in names(self._client.pools()), "its write was lost"
        for name in (pool, f"{pool}-late"):
            with suppress(NotFound):
                self._client.remove_pool(name)

    def _standby(self, harm):
        with harm(self._random.choice(self._rig.standbys())) as began_at:
            self._time_a_write(began_at)
            time.sleep(self._random.uniform(1, 9))

    def _member(self, harm, mode):
        members = [member for member in self._rig.ensemble.members if member.mode() == mode]
        with harm(self._random.choice(members)) as began_at:
            self._time_a_write(began_at)
            time.sleep(self._random.uniform(1, 7))

    def _agent(self, harm):
        """Briefly. On a slow machine the node may still be lost, and its tasks rightly replaced."""
        name, agent = self._random.choice(list(self._rig.agents.items()))
        with harm(agent) as began_at:
            self._time_a_write(began_at)
            time.sleep(self._random.uniform(0.5, 5))
        if time.monotonic() - began_at > Settings.lost_after_s - Settings().heartbeat_s:
            print(f"     {name} was away for long enough to be lost, so its tasks may be replaced")
            self._work.lost_node = name

    def _no_quorum(self):
        first, second = self._random.sample(self._rig.ensemble.members, 2)
        with self._killed(first), self._killed(second):
            time.sleep(DEFAULT_SESSION_TIMEOUT_S)
            began_at = time.monotonic()
            try:
                self._work.count(self._client)
            except OrlopError as error:
                assert "no quorum" in error.message, f"a write failed without naming the cause: {error}"
            else:
                raise AssertionError("a write was acknowledged with no quorum")
            self.timing = ("a write was refused", time.monotonic() - began_at, REFUSAL_S)

    def _time_a_write(self, began_at, limit_s=None):
        """A client rides out a failover by itself, so one that had to be asked again is worth a remark."""
        failures = []

        def write():
            try:
                self._work.count(self._client)
            except OrlopError as error:
                failures.append(error.message)
                return False
            return True

        until(write, "writes to resume")
        remark = f" (after a refusal: {failures[0]})" if failures and limit_s else ""
        self.timing = (f"writes resumed{remark}", time.monotonic() - began_at, limit_s)

    @contextmanager
    def _stopped(self, daemon):
        began_at = time.monotonic()
        daemon.process.terminate()
        # A write that slipped in before the signal was handled would show nothing.
        until_closed(daemon)
        yield began_at
        assert daemon.process.wait(60) == 0, "the server did not exit cleanly"
        self._restart(daemon)

    @contextmanager
    def _killed(self, daemon):
        began_at = time.monotonic()
        daemon.kill()
        yield began_at
        self._restart(daemon)

    @contextmanager
    def _paused(self, daemon):
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            yield time.monotonic()
        finally:
            daemon.process.send_signal(signal.SIGCONT)

    @contextmanager
    def _cut_off(self, daemon):
        daemon.machine.cut_off()
        yield time.monotonic()
        daemon.machine.heal()

    @contextmanager
    def _cut_from_ensemble(self, daemon):
        """Clients and agents still reach it."""
        hosts = ",".join(member.address[0] for member in self._rig.ensemble.members)
        daemon.machine.run(["iptables", "-I", "OUTPUT", "-d", hosts, "-j", "DROP"])
        yield time.monotonic()
        daemon.machine.run(["iptables", "-D", "OUTPUT", "-d", hosts, "-j", "DROP"])

    def _restart(self, daemon):
        if daemon in self._rig.servers:
            self._rig.start_servers(daemon)
        elif daemon in self._rig.agents.values():
            connections = daemon.count("] connected")
            daemon.start()
            daemon.wait_to_say("] connected", connections + 1)
        else:
            daemon.start()


def until_closed(server):
    def is_closed():
        with suppress(ConnectionError), socket.create_connection((server.machine.address, PORT), 5):
            return False
        return True

    until(is_closed, "the server to close its port")


def names(views):
    return {view.name for view in views}
