"""The real autoscaler on a fake clock, for faults and races that a real Swarm cannot be made to show on cue.

The stand-in for the manager schedules nothing: each test says where tasks go.
"""

import asyncio
import copy
import itertools
from datetime import UTC, datetime

from orlop.model.errors import Conflict
from orlop.providers import Machine, Provider
from orlop.swarm.autoscaler import Autoscaler
from orlop.swarm.manager import Invitation
from orlop.swarm.snapshot import Snapshot


class Cloud(Provider):
    def __init__(self, settings, account, held=None):
        super().__init__(settings, account)
        self.held = {} if held is None else held
        self.orders, self.missing = [], []
        self.before = self.after = self.on_release = None  # Errors to raise.
        self.is_slow = False

    def check(self, kind):
        pass

    async def buy(self, order):
        self.orders.append(order)
        if self.before:
            raise self.before
        self.held[order.name] = Machine(order.name, order.key)
        if self.after:
            raise self.after
        if self.is_slow:
            await asyncio.Future()
        return [self.held[order.name]]

    async def release(self, names):
        if self.on_release:
            raise self.on_release
        for name in names:
            self.held.pop(name, None)
        return list(names)

    async def machines(self):
        return list(self.held.values())

    async def report_missing(self, name):
        self.missing.append(name)


class World:
    def __init__(self, settings, directory, monkeypatch):
        self.settings, self.directory, self.now = settings, directory, 1.7e9
        self.nodes, self.services, self.tasks, self.id = {}, {}, {}, "swarm1"
        self.cloud, self._versions = Cloud({}, None), itertools.count(1)
        monkeypatch.setattr("orlop.swarm.autoscaler.open_provider", lambda *_: self.cloud)
        self.start()

    def start(self):
        self.autoscaler = Autoscaler(self.settings, self.directory, self, self.id, lambda: self.now)

    async def crash(self, for_s=1):
        """Nothing is saved on the way out."""
        await self.autoscaler.purchaser.close()
        self.now += for_s
        self.start()

    async def run(self, seconds=1, step=1):
        for _ in range(0, seconds, step):
            self.now += step
            await self.autoscaler.turn()
            for _ in range(3):
                await asyncio.sleep(0)

    async def grow(self, cpus=2):
        """Runs until there are machines, joins them, and returns their names."""
        await self.run(8)
        names = [name for name in self.cloud.held if name not in self.nodes]
        for name in names:
            self.join(name, cpus)
        await self.run(2)
        return names

    def join(self, name, cpus=2, role="worker", labels=None, id=None):
        self.nodes[id or name] = {
            "ID": id or name,
            "Spec": {"Role": role, "Availability": "active", "Labels": labels},
            "Description": {
                "Hostname": name,
                "Platform": {"OS": "linux", "Architecture": "x86_64"},
                "Resources": {"NanoCPUs": cpus * 10**9, "MemoryBytes": 2**33},
            },
            "Status": {"State": "ready"},
        }
        self.touch(self.nodes[id or name])

    def deploy(self, name, replicas=1, cpus=1, constraints=(), mode=None, **template):
        template = {
            "ContainerSpec": {"Image": f"{name}:1"},
            "Resources": {"Reservations": {"NanoCPUs": int(cpus * 1e9)}},
            "Placement": {"Constraints": list(constraints)},
        } | template
        mode = mode or {"Replicated": {"Replicas": replicas}}
        self.services[name] = {"ID": name, "Spec": {"Name": name, "TaskTemplate": template, "Mode": mode}}
        for number in range(replicas):
            self.add_task(name, f"{name}.{number}")

    def add_task(self, service, task):
        self.tasks[task] = {
            "ID": task,
            "ServiceID": service,
            "CreatedAt": datetime.fromtimestamp(self.now, UTC).strftime("%Y-%m-%dT%H:%M:%S.000000001Z"),
            "Spec": self.services[service]["Spec"]["TaskTemplate"],
            "DesiredState": "running",
            "Status": {"State": "pending"},
        }

    def put(self, task, node, state="running"):
        self.tasks[task] |= {"NodeID": node, "Status": {"State": state}}
        self.touch(self.tasks[task])

    def undeploy(self, name):
        del self.services[name]
        self.tasks = {key: task for key, task in self.tasks.items() if task["ServiceID"] != name}

    def availability(self, name):
        return self.nodes[name]["Spec"]["Availability"]

    def touch(self, thing):
        thing["Version"] = {"Index": next(self._versions)}

    # As the manager

    async def swarm_id(self):
        return self.id

    async def invitation(self):
        return Invitation("SWMTKN", "manager:2377")

    async def snapshot(self):
        return Snapshot.of(
            *(copy.deepcopy([*kind.values()]) for kind in (self.nodes, self.services, self.tasks))
        )

    async def update(self, node, availability="", labels=None):
        if self.nodes[node.id]["Version"]["Index"] != node.version:
            raise Conflict("update out of sequence")
        self.nodes[node.id]["Spec"] |= {
            "Availability": availability or node.availability,
            "Labels": node.labels | (labels or {}),
        }
        self.touch(self.nodes[node.id])

    async def remove_node(self, node):
        del self.nodes[node.id]

    async def remove_service(self, service):
        self.undeploy(service.id)
