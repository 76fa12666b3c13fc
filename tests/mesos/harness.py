"""A simulated cluster with a Mesos master, driven as the server's endpoint drives it."""

import json
from itertools import count

from orlop.control.frameworks import calls
from orlop.control.frameworks.master import Master, Session
from orlop.model.mesos import parse_call
from orlop.model.records import Token, User
from orlop.simulation.agents import Behaviour
from tests.control.harness import IMAGES, Cluster

GIB = 2**30


def scalars(**amounts):
    return [{"name": name, "type": "SCALAR", "scalar": {"value": value}} for name, value in amounts.items()]


def ports(first, last):
    return {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": first, "end": last}]}}


def task(name, command="forever", cpus=1, mem=64, **fields):
    """The command is the name of a behaviour."""
    resources = scalars(cpus=cpus, mem=mem)
    return {
        "name": name,
        "task_id": {"value": name},
        "resources": resources,
        "command": {"value": command},
    } | fields


def amounts(offer):
    return {
        each["name"]: each["scalar"]["value"]
        if "scalar" in each
        else [tuple(r.values()) for r in each["ranges"]["range"]]
        for each in offer["resources"]
    }


class MesosCluster(Cluster):
    def __init__(self, count=1, cpu=4, pool="default"):
        self.master, self.pool = None, pool
        super().__init__()
        self.script = lambda _, spec: IMAGES.get(spec.task.image or spec.task.command[-1], Behaviour())
        self.on_commit.append(lambda plan: self.master.note(plan.changes))
        self.frameworks = []
        self.add_user("admin", "admin")
        for name in "abcdefghij"[:count]:
            self.add_node(name, {"cpu": cpu, "memory": 4 * GIB})

    def add_user(self, name, role="deployer", **limits):
        """Its framework's token has its name as the id."""
        self.write(
            lambda state: (state.put(User(name, role, **limits)), state.put(Token(name, "framework", name)))
        )

    def restart_server(self):
        super().restart_server()
        self.master = Master(self.state, self.pool, 60, {"id": f"m{self.control.epoch}"})

    def subscribe(self, name="f", owner="admin", **info):
        framework = Framework(self, owner, {"name": name, "user": "", **info})
        self.frameworks.append(framework)
        framework.subscribe()
        return framework

    def run(self, seconds=0.5):
        """The master is given a turn only when it has asked for one."""
        end = self.now + seconds
        while True:
            for _ in range(50):
                if self.master.next_wake > self.now:
                    break
                self.state.now = self.now
                self.master.tick(self.state)
                if self.master.has_books_to_keep(self.state):
                    self.write(self.master.keep_books)
            else:
                raise AssertionError("the master never rests")
            if any([framework.react() for framework in self.frameworks]):  # noqa: C419
                continue
            if self.now >= end:
                return
            self.advance(
                min(end, self.master.next_wake) - self.now + 0.001, lambda: self.master.next_wake <= self.now
            )


class Framework:
    def __init__(self, cluster, owner, info):
        self.cluster, self.owner, self.info = cluster, owner, info
        self.events, self.offers, self.statuses = [], {}, []
        self.acknowledges = True
        self.on_offer = None
        self._seen = 0
        self._names = count(1)

    @property
    def id(self):
        return self.session.framework

    def subscribe(self, **more):
        cluster = self.cluster
        call = self._parse("SUBSCRIBE", {"framework_info": self.info, **more}).payload
        found = cluster.write(lambda state: cluster.master.register(state, call, self.owner), self.owner)
        self.info["id"] = {"value": found}
        self.session = Session(f"s{len(self.events)}", found, self.owner, self.events.append)
        self.offers.clear()
        cluster.master.connect(cluster.state, self.session, call.suppressed_roles)

    def hang_up(self):
        self.cluster.master.disconnect(self.session)

    def call(self, kind, **payload):
        call, master = self._parse(kind, payload), self.cluster.master

        def apply(state):
            return calls.handle(
                master, state, calls.session_of(master, state, call, self.owner, self.session.id), call
            )

        self.events += self.cluster.write(apply, self.owner)

    def launch(self, *tasks, offer=None, **more):
        offer = offer or next(iter(self.offers.values()))
        self.offers.pop(offer["id"]["value"], None)
        infos = [{"agent_id": offer["agent_id"], **each} for each in tasks]
        self.call(
            "ACCEPT",
            offer_ids=[offer["id"]],
            operations=[{"type": "LAUNCH", "launch": {"task_infos": infos}}],
            **more,
        )

    def decline(self, **filters):
        ids, self.offers = [offer["id"] for offer in self.offers.values()], {}
        self.call("DECLINE", offer_ids=ids, filters=filters)

    def keep_busy(self, command, cpus, mem):
        """From now on it fills every offer."""

        def fill(offer):
            free = amounts(offer)
            fitting = int(min(free.get("cpus", 0) // cpus, free.get("mem", 0) // mem))
            self.launch(
                *(task(f"t{next(self._names)}", command, cpus, mem) for _ in range(fitting)), offer=offer
            )

        self.on_offer = fill

    def react(self):
        news, self._seen = self.events[self._seen :], len(self.events)
        for event in filter(None, news):
            match event["type"]:
                case "OFFERS":
                    self.offers |= {offer["id"]["value"]: offer for offer in event["offers"]["offers"]}
                case "RESCIND":
                    self.offers.pop(event["rescind"]["offer_id"]["value"], None)
                case "UPDATE":
                    self.statuses.append(status := event["update"]["status"])
                    if self.acknowledges and "uuid" in status:
                        self.acknowledge(status)
        for offer in list(self.offers.values()) if self.on_offer else ():
            self.on_offer(offer)
        return bool(news)

    def acknowledge(self, status):
        self.call("ACKNOWLEDGE", **{key: status[key] for key in ("agent_id", "task_id", "uuid")})

    def states(self, name):
        return [s["state"].removeprefix("TASK_") for s in self.statuses if s["task_id"]["value"] == name]

    def of_type(self, kind):
        return [event[kind.lower()] for event in self.events if event and event["type"] == kind]

    def offered(self, resource="cpus"):
        """By node."""
        found = {}
        for offer in self.offers.values():
            node = offer["agent_id"]["value"]
            found[node] = found.get(node, 0) + amounts(offer).get(resource, 0)
        return found

    def live(self):
        return sum(
            each.state in ("TASK_STAGING", "TASK_RUNNING") for each in self.cluster.state.launched_by[self.id]
        )

    def _parse(self, kind, payload):
        fields = {"type": kind, "framework_id": self.info.get("id"), kind.lower(): payload}
        return parse_call(json.dumps(fields).encode())


def started(**options):
    """A cluster, and a framework that has its first offers."""
    info = {key: options.pop(key) for key in ("capabilities", "failover_timeout") if key in options}
    info["capabilities"] = [{"type": name} for name in info.get("capabilities", ())]
    cluster = MesosCluster(**options)
    framework = cluster.subscribe(**info)
    cluster.run()
    return cluster, framework
