"""Random nodes and requests, drawn from few enough values that they often tie, clash and run out of room."""

from orlop.model.constraints import STRATEGIES
from orlop.placement import Cluster, Node, Request
from tests.placement.reference import Reference, Replica

NAMES = ("api", "db", "web", "job", "cache")
CONSTRAINTS = (
    "node.labels.zone != x",
    "node.labels.zone in (X, y)",
    "node.labels.rack",
    "node.labels.rack >= 2",
    "node.name not in (n0, n3)",
    "node.platform.arch == x86_64",
)


def sometimes(random, chance, **options):
    """Each option, with this chance, set to one of its values."""
    return {key: random.choice(choices) for key, choices in options.items() if random.random() < chance}


def random_node(random, name):
    return Node(
        name,
        sometimes(random, 0.9, cpu=(2, 4, 8, 2.5), memory=(8, 16, 64), gpu=(0, 1, 2, 4)),
        sometimes(random, 0.9, zone="xyz", rack="123"),
        **sometimes(
            random,
            0.12,
            pool=["fast"],
            state=["cordoned", "lost"],
            reserved_for=[["ann"], ["ann", "bob"]],
            drivers=[["docker"], ["docker", "process"]],
            platform=["linux/amd64", "linux/arm64"],
            overcommit=[{"cpu": 1.5}, {"memory": 0.7}, {"gpu": 2}],
        ),
    )


def random_request(random, nodes):
    name = random.choice(NAMES)
    return Request(
        name,
        sometimes(random, 0.55, cpu=(0.1, 0.5, 1, 3), memory=(1, 2.8, 8), gpu=(0.25, 0.3, 0.7, 1, 2)),
        random.choice((1, 1, 1, 2, 3, 5, 12)),
        random.choice(STRATEGIES),
        random.choice(((), (), ("zone",), ("zone", "rack"), ("rack",))),
        **sometimes(
            random,
            0.08,
            constraints=[[constraint] for constraint in CONSTRAINTS],
            pools=[["default"], ["fast"], ["default", "fast"]],
            nodes=[random.sample(nodes, len(nodes) // 2)],
            target=nodes,
            user=["ann", "bob"],
            driver=["process"],
            platform=["linux/amd64"],
            ports=[
                [(ip, 80, protocol)] for ip in ("", "10.0.0.1", "10.0.0.2") for protocol in ("tcp", "udp")
            ],
            max_per_node=[1, 2],
            affinity=[[other] for other in NAMES if other != name],
            anti_affinity=[[other] for other in NAMES],
            avoid=[random.sample(nodes, len(nodes) // 2)],
            waive=[["cpu"], ["cpu", "memory"], ["gpu"]],
        ),
        target_fallback=random.random() < 0.6,
    )


class Scene:
    """A cluster and its reference, changed in step."""

    def __init__(self, random, size):
        self.random = random
        self.names = [f"n{index}" for index in range(size)]
        nodes = [random_node(random, name) for name in self.names]
        self.cluster, self.reference = Cluster(nodes), Reference(nodes)

    def request(self):
        return random_request(self.random, self.names)

    def fill(self, requests):
        for _ in range(requests):
            request = self.request()
            placement = self.cluster.place(request)
            for node, devices in zip(placement.nodes, placement.devices, strict=True):
                self.reference.add(Replica(request, node, devices))
            self.disturb()

    def add(self, replica):
        self.cluster.add(replica.request, [replica.node], [replica.devices], leaving=replica.leaving)
        self.reference.add(replica)

    def remove(self, replica):
        self.cluster.remove(replica.request, [replica.node], [replica.devices], leaving=replica.leaving)
        self.reference.remove(replica)

    def disturb(self):
        """Ends some replicas, marks others as leaving, and now and then changes, adds or removes a node."""
        random, replicas = self.random, self.reference.replicas
        for replica in random.sample(replicas, min(len(replicas), random.randrange(3))):
            self.remove(replica)
            if random.random() < 0.4:
                self.add(replica._replace(leaving=True))
        name = random.choice([*self.names, "late"])
        if random.random() < 0.15:
            self.reference.nodes[name] = random_node(random, name)
            self.cluster.set_node(self.reference.nodes[name])
        elif random.random() < 0.08 and self.reference.nodes.pop(name, None):
            self.cluster.remove_node(name)
