"""What users ask of the cluster. Each write states its effects, which the checker of writes then expects."""

from functools import partial
from hashlib import sha256
from itertools import count

from msgspec import UNSET
from msgspec.structs import replace

from orlop.control import apps, dry_run, freezing, hooks, nodes, rebalancing, volumes, why
from orlop.control.scaling import rebalance
from orlop.model.records import Intent, Node, Receipt, Token, Volume
from orlop.model.spec import AppSpec
from orlop.model.views import JoinRequest, NodeChange, PoolChange, RebalanceRequest
from orlop.simulation.world import AUTHOR
from tests.faults import cloud
from tests.faults.machine import Machine
from tests.faults.outside import hook
from tests.faults.workload import APP, IMAGES


class Operator:
    def __init__(self, run):
        self._run, self._random = run, run.random
        self._numbers, self._node_numbers = count(1), count(1)
        self._latest = {}  # By service, as last submitted.
        self.acts = [
            *[self.update] * 5,
            *[self.drain, self.scale, self.uncordon] * 2,
            self.redeploy,
            self.restart,
            self.roll_back,
            self.stop,
            self.start,
            self.remove,
            self.cordon,
            self.relabel,
            self.add_node,
            self.give_up_nodes,
            self.change_hook,
            self.look,
            self.rebalance,
            *[self.freeze] * (8 if "guest" in run.workload.specs else 1),
        ]

    def write(self, what, command, effects=None):
        """Like the real client's, each write leaves a receipt, and so is acknowledged only by a commit."""
        run, key = self._run, str(next(self._numbers))

        def with_receipt(state):
            command(state)
            state.put(Receipt(key, state.now, b""))

        if leader := run.some_leader():
            leader.write(with_receipt, run.submitted(f"write {key}: {what}", effects or {}), AUTHOR)

    def _service(self):
        return self._random.choice(list(self._run.workload.specs))

    def _node(self):
        return self._random.choice(list(self._run.machines))

    def deploy(self, names, image):
        specs, mark = self._run.workload.specs, {"write": str(next(self._numbers))}
        for name in names:
            self._latest[name] = replace(
                specs[name], labels=mark, task=replace(specs[name].task, image=image)
            )
        self._submit(names)

    def _submit(self, names):
        specs, effects = tuple(self._latest[name] for name in names), {}
        for spec in specs:
            effects["spec", spec.name] = spec.labels["write"]
            effects |= {} if spec.autoscale else {("replicas", spec.name): spec.replicas}
            effects["intent", spec.name] = Intent.RUNNING
        what = "deploy " + ", ".join(f"{spec.name}:{spec.task.image}" for spec in specs)
        self.write(what, partial(apps.deploy, sealed=apps.Sealed(AppSpec(APP, specs))), effects)

    def update(self):
        names = list(self._run.workload.specs) if self._random.random() < 0.4 else [self._service()]
        self.deploy(names, self._random.choice(IMAGES))

    def redeploy(self):
        self._submit(list(self._latest))

    def scale(self):
        name, replicas = self._service(), self._random.randint(0, 6)
        command = partial(apps.scale, app=APP, replicas={name: replicas})
        effects = {} if self._run.workload.specs[name].autoscale else {("replicas", name): replicas}
        self.write(f"scale {name} to {replicas}", command, effects)

    def _change_intent(self, command, intent, name=None):
        name = name or self._service()
        self.write(
            f"{command.__name__} {name}", partial(command, app=APP, names=[name]), {("intent", name): intent}
        )

    def restart(self):
        self._change_intent(apps.restart, Intent.RUNNING)

    def stop(self):
        self._change_intent(apps.stop, Intent.STOPPED)

    def start(self):
        self._change_intent(apps.start, Intent.RUNNING)

    def remove(self, name=None):
        self._change_intent(apps.remove, Intent.REMOVED, name)

    def freeze(self):
        if "guest" in self._run.workload.specs and self._random.random() < 0.8:
            self.thaw_or_freeze(self._random.choice([freezing.suspend, freezing.resume]), "guest")
        else:
            self.thaw_or_freeze(self._random.choice([freezing.pause, freezing.unpause]), self._service())

    def thaw_or_freeze(self, command, name):
        self.write(f"{command.__name__} {name}", partial(command, app=APP, names=[name]))

    def roll_back(self):
        name = self._service()
        self.write(f"roll back {name}", partial(apps.rollback, app=APP, name=name))

    def _make_node(self, name, availability, stop_pinned=False):
        command = partial(nodes.change_node, name=name, change=NodeChange(availability, stop_pinned))
        # The autoscaler, too, has a say in the nodes that it has bought.
        effects = {("availability", name): availability} if name.startswith("n") else {}
        self.write(f"make {name} {availability}", command, effects)

    def drain(self):
        self._make_node(self._node(), "draining", self._random.random() < 0.3)

    def cordon(self):
        self._make_node(self._node(), "cordoned")

    def uncordon(self, name=None):
        closed = [node.id for node in self._run.store.tables[Node].values() if node.availability != "active"]
        self._make_node(name or self._random.choice(closed or [self._node()]), "active")

    def relabel(self):
        name, zone = self._node(), self._random.choice("xy")
        command = partial(nodes.change_node, name=name, change=NodeChange(labels={"zone": zone}))
        self.write(f"put {name} in zone {zone}", command, {("zone", name): zone})

    def add_node(self):
        name = f"n{next(self._node_numbers)}"
        self._run.machines[name] = Machine(self._run, name, self._run.workload.facts(name))
        self.join(name)

    def join(self, name):
        request = JoinRequest(name, sha256(name.encode()).hexdigest(), self._run.machines[name].agent.facts)
        self.write(
            f"join {name}", lambda state: nodes.join(state, request, Token("", "join"), beside_server=False)
        )

    def give_up_nodes(self):
        """The operator's word that a machine is gone, which here is always true."""
        tables = self._run.store.tables
        for name, machine in self._run.machines.items():
            if machine.is_destroyed and name in tables[Node]:
                for volume in [volume for volume in tables[Volume].values() if volume.node == name]:
                    self.write(f"forget {volume.id}", partial(volumes.forget, name=volume.name, node=name))
                self.write(f"remove {name}", partial(nodes.remove_node, name=name))

    def set_up_pool(self):
        scaling = cloud.scaling(self._random) if self._run.has_provider else UNSET
        change = PoolChange(scaling=scaling, rebalance=self._run.has_provider and self._random.random() < 0.5)
        self.write("set the pool up", partial(nodes.set_pool, name="default", change=change, create=False))

    def rebalance(self):
        def think(state):
            proposals = rebalancing.propose(*rebalance.question(state, RebalanceRequest()))
            self.write("rebalance", partial(rebalance.answer, proposals=proposals, dry_run=False))

        if leader := self._run.some_leader():
            leader.read(think)

    def change_hook(self):
        if self._random.random() < 0.6:
            extra = hook("extra", self._random.choice([0, 150]), self._random.random() < 0.5)
            self.write("set a hook", partial(hooks.set_hook, hook=extra))
        else:
            self.write("remove a hook", partial(hooks.remove_hook, name="extra"))

    def look(self):
        """Questions try changes out on the live state, and must leave no trace of that."""
        spec = self._run.workload.specs[self._service()]
        sealed = apps.Sealed(AppSpec(APP, (replace(spec, replicas=5, task=replace(spec.task, image="v9")),)))

        def ask(state):
            for service in list(state.services.values()):
                why.why_service(state, service)
            for node in list(state.nodes.values()):
                why.why_node(state, node)
            dry_run.plan_deploy(state, sealed)

        if leader := self._run.some_leader():
            leader.read(ask)
