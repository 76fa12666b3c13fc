"""Shorthand for driving a simulated cluster, and the invariants that are checked after every commit."""

from collections import Counter

from msgspec.structs import replace

from orlop.control import apps, nodes, views, why
from orlop.control.apps import Sealed
from orlop.control.tasks import is_never_twice, is_ready, may_be_running, slot_key
from orlop.model.spec import (
    AppSpec,
    HealthCheck,
    PlacementSpec,
    ServiceSpec,
    TaskSpec,
)
from orlop.model.views import NodeChange
from orlop.simulation.agents import Behaviour
from orlop.simulation.world import World

CHECKED = HealthCheck("command", ("check",))
# What each image does, unless a test has a script of its own.
IMAGES = {
    "sick": Behaviour(healthy=False),
    "crash": Behaviour(run_s=0.2, exit_code=1),
    "absent": Behaviour(start_error="no such image"),
    "brief": Behaviour(run_s=5),
    "long": Behaviour(run_s=100),
    "slow": Behaviour(health_s=20),
}


def service(name, replicas=1, *, image="v1", cpu=0, **fields):
    """Each further argument goes to whichever part of the spec has a field of that name."""
    task = {key: fields.pop(key) for key in list(fields) if key in TaskSpec.__struct_fields__}
    wishes = {key: fields.pop(key) for key in list(fields) if key in PlacementSpec.__struct_fields__}
    task.setdefault("reservations", {"cpu": cpu} if cpu else {})
    return ServiceSpec(
        name, TaskSpec(image=image, **task), replicas=replicas, placement=PlacementSpec(**wishes), **fields
    )


def with_image(spec, image):
    return replace(spec, task=replace(spec.task, image=image))


class Cluster(World):
    def __init__(self, count=0, cpu=8, **options):
        super().__init__(lambda task, spec: IMAGES.get(spec.task.image, Behaviour()), **options)
        self.on_commit.append(lambda plan: self.check())
        self.may_overcommit = False
        for name in "abcdefghij"[:count]:
            self.add_node(name, {"cpu": cpu})

    def submit(self, *specs, app="app", **options):
        return self.write(lambda state: apps.deploy(state, Sealed(AppSpec(app, specs)), **options))

    def up(self, *specs, app="app", **options):
        """Deploys and waits as `orlop up` does. Returns the first service's view."""
        self.submit(*specs, app=app, **options)
        self.until(lambda: all(self.view(spec.name, app).settled for spec in specs))
        return self.view(specs[0].name, app)

    def do(self, command, *arguments, **options):
        return self.write(lambda state: command(state, *arguments, **options))

    def change_node(self, name, **change):
        self.do(nodes.change_node, name, NodeChange(**change))

    def until(self, condition, limit_s=300):
        assert self.advance(limit_s, condition), views.service_views(self.state, self.state.services.values())

    def view(self, name, app="app"):
        return views.service_view(self.state, self.state.services[f"{app}/{name}"])

    def why(self, name, app="app"):
        answer = why.why_service(self.state, self.state.services[f"{app}/{name}"])
        return "\n".join([answer.summary, *answer.details])

    def tasks(self, name, app="app"):
        return list(self.state.tasks_of[f"{app}/{name}"])

    def running(self, name, app="app"):
        """Task id to node, for what really runs, whatever the server believes."""
        return {
            key: agent.name
            for agent in self.agents.values()
            for key in agent.running(self.now)
            if (agent.runs[key].found.app, agent.runs[key].found.service) == (app, name)
        }

    def spread(self, name, app="app"):
        return dict(Counter(self.running(name, app).values()))

    def images(self, name, app="app"):
        return sorted(self.state.spec(self.state.tasks[key]).task.image for key in self.running(name, app))

    def ready(self, name, app="app"):
        return sum(is_ready(self.state, task) and not task.leaving for task in self.tasks(name, app))

    def events(self, kind):
        return [event.message for event in self.state.events.values() if event.kind == kind]

    def track(self, measure):
        """The values that `measure` takes, after each commit from now on."""
        seen = []
        self.on_commit.append(lambda plan: seen.append(measure()))
        return seen

    def check(self):
        state = self.state
        for node in state.nodes.values():
            live = [task for task in state.tasks_on[node.id] if may_be_running(task)]
            used = sum((task.reserved or state.spec(task).task.reservations).get("cpu", 0) for task in live)
            limit = node.facts.resources.get("cpu", 0) * state.pools[node.pool].overcommit.get("cpu", 1)
            assert used <= limit + 1e-9 or self.may_overcommit, f"{node.id} is overcommitted"
        for key, found in state.services.items():
            spec, tasks = state.spec(found), state.tasks_of[key]
            holders = Counter((slot_key(t), t.run, t.desired) for t in tasks if not t.leaving)
            assert max(holders.values(), default=1) == 1, f"a slot of {key} has two holders"
            overlaps = spec.update.order == "start-first" or (
                spec.schedule and spec.schedule.overlap == "allow"
            )
            if is_never_twice(state, key, spec) and not overlaps:
                slots = Counter(slot_key(task) for task in tasks if may_be_running(task))
                assert max(slots.values(), default=1) == 1, f"a slot of {key} may be running twice"
