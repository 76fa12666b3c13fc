"""A simulated cluster whose pools have the fake provider."""

from collections import Counter

from orlop.control import nodes, why
from orlop.control.scaling import explain
from orlop.model.scaling import MachineSpec, Scaling
from orlop.model.views import PoolChange
from tests.control.harness import Cluster

GB = 2**30
SMALL = MachineSpec("small", {"cpu": 2}, price=2)
LARGE = MachineSpec("large", {"cpu": 8}, price=6)


class Elastic(Cluster):
    def __init__(self, *types, count=0, cpu=8, boot_s=60, pool=None, **scaling):
        super().__init__(count, cpu)
        self.provider.boot_s = boot_s
        if types or scaling:
            self.scale_pool("default", *types, pool=pool, **scaling)

    def scale_pool(self, name, *types, pool=None, **scaling):
        self.set_pool(name, scaling=Scaling("fake", types=types, **scaling), **pool or {})

    def set_pool(self, name="default", **settings):
        self.do(nodes.set_pool, name, PoolChange(**settings), create=name not in self.state.pools)

    def fleet(self):
        """What is really paid for, by type."""
        return dict(
            Counter(m.order.type.name if m.order.type else "" for m in self.provider.machines.values())
        )

    def zones(self):
        return dict(Counter(m.order.labels["zone"] for m in self.provider.machines.values()))

    def why_pool(self, name="default"):
        answer = explain.why_pool(self.state, self.state.pools[name])
        return "\n".join([answer.summary, *answer.details])

    def why_node(self, name):
        return "\n".join(why.why_node(self.state, self.state.nodes[name]).details)

    def fail(self, call, *faults):
        """The next calls of this kind go wrong in these ways."""
        left = list(faults)
        self.provider.script = lambda kind, order: left.pop(0) if kind == call and left else ""
