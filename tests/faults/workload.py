"""The services that a seed runs, and how their tasks behave."""

from msgspec.structs import replace

from orlop.model.guest import Asset, Guest
from orlop.model.network import NetworkFacts
from orlop.model.node import NodeFacts, Usage
from orlop.model.spec import (
    Autoscale,
    Dependency,
    Mode,
    Mount,
    Network,
    Port,
    RestartPolicy,
    Schedule,
    UpdatePolicy,
)
from orlop.model.validation import DRIVERS
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, service

APP = "app"
IMAGES = ("v1", "v2", "v3", "v4", "sick", "crash", "absent")

_KINDS = {
    "web": lambda: service("web", 3, cpu=1, health=CHECKED, ports=(Port(80, 8080),)),
    "api": lambda: service("api", 2, cpu=1.5, depends_on=(Dependency("db", "healthy"),), spread=("zone",)),
    "db": lambda: service("db", cpu=1, health=CHECKED, mounts=(Mount("volume", "/data", "db"),), priority=5),
    "shard": lambda: service("shard", 2, cpu=0.5, mounts=(Mount("volume", "/data", "s{{.Task.Slot}}"),)),
    "solo": lambda: service("solo", 2, cpu=1, never_twice=True, preemptible=True),
    "edge": lambda: service("edge", 2, ports=(Port(80, 80, mode="host"),)),
    "zoned": lambda: service("zoned", 2, cpu=1, constraints=("node.labels.zone == x",), max_per_node=2),
    "model": lambda: service("model", 2, reservations={"cpu": 0.5, "gpu": 0.5}, priority=2),
    "elastic": lambda: service("elastic", 2, cpu=1, autoscale=Autoscale(5, 1, {"cpu": 0.5}, 10)),
    "guest": lambda: service("guest", 2, cpu=1, driver="vm", guest=Guest(Asset("https://images.test/a"))),
    "logs": lambda: service("logs", cpu=0.5, mode=Mode.GLOBAL, priority=9),
    "pair": lambda: service("pair", 2, cpu=2, gang="pair", priority=1),
    "job": lambda: service("job", 2, cpu=1, mode=Mode.REPLICATED_JOB, restart=RestartPolicy("on-failure")),
    "cron": lambda: service("cron", cpu=1, mode=Mode.REPLICATED_JOB, restart=RestartPolicy("no")),
}
# Stated here, and not asked of control, which is what is being checked.
NEVER_TWICE = {"db", "shard", "solo", "job", "cron", "guest"}


class Workload:
    """Each seed has a few kinds of service, so that no kind's ways are drowned out by the others'."""

    def __init__(self, run):
        self._run = run
        random = run.random
        names = random.sample(sorted(_KINDS), random.randint(2, 4))
        names += ["db"] * ("api" in names and "db" not in names)
        self._has_network = random.random() < 0.3
        self.specs = {name: self._vary(_KINDS[name]()) for name in names}

    def facts(self, name, resources=None, labels=None):
        random = self._run.random
        resources = resources or {"cpu": random.choice([2, 4, 4, 8]), "gpu": random.choice([0, 1, 2])}
        address = f"192.0.2.{len(self._run.machines) + 1}"
        return NodeFacts(
            address,
            name,
            "linux/amd64",
            resources,
            labels or {"zone": random.choice("xxy")},
            DRIVERS,
            engine_id=name,
            guest_store=random.choice(["", "shared", "shared"]),
            network=NetworkFacts(able=True, address=address) if self._has_network else None,
        )

    def _vary(self, spec):
        random = self._run.random
        policy = UpdatePolicy(
            random.choice([0, 1, 1, 2]),
            random.choice([0, 0, 2]),
            random.choice([None, None, 3]),
            random.choice(["pause", "continue", "rollback"]),
            order=random.choice([None, None, "stop-first"]),
        )
        spec = replace(spec, update=policy, rollback=replace(policy, failure_action="pause"))
        if self._has_network:
            spec = replace(
                spec, task=replace(spec.task, networks=(Network(random.choice(["front", "back"])),))
            )
        if spec.name == "cron":
            overlap = random.choice(["skip", "queue", "replace"])
            return replace(spec, schedule=Schedule("* * * * *", overlap=overlap))
        if not spec.mode.is_job and random.random() < 0.2:
            return replace(spec, restart=RestartPolicy(max_attempts=1))
        return spec

    def usage(self, tasks):
        """A load that swings during the storm, and is just at its target afterwards."""
        cpu = [0.05, 1.0][int(self._run.clock.now / 40) % 2] if self._run.is_stormy else 0.5
        return {task.id: Usage(cpu, 0) for task in tasks if task.service == "elastic"}

    def behaviour(self, task, spec):
        run, random = self._run, self._run.random
        image = spec.task.image if run.is_stormy else "mended"
        return Behaviour(
            start_s=random.uniform(0, 3),
            start_error="no such image" if image == "absent" or run.strikes("failed start") else "",
            health_s=random.uniform(0, 4),
            healthy=image != "sick",
            run_s=random.uniform(0, 12) if spec.mode.is_job or image == "crash" else None,
            exit_code=int(image == "crash"),
            stop_s=random.uniform(0, 4),
            freeze_s=random.uniform(0, 3),
            freeze_error="as scripted" if run.strikes("failed freeze") else "",
        )
