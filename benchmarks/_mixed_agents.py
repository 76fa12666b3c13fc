"""Stand-ins for agents that differ in pool, zone and size.

`python -m benchmarks._mixed_agents ADMIN_TOKEN_FILE COUNT`
"""

import random

from benchmarks._agents import Crowd, main
from orlop.client import Client
from orlop.model.node import NodeFacts
from orlop.pki.tokens import Ticket, parse_token

GIB = 2**30


class MixedCrowd(Crowd):
    def __init__(self, admin: Ticket, count: int) -> None:
        super().__init__(admin, count)
        client = Client(token=str(admin))
        client.create_pool("batch", exclusive=True)
        client.create_pool("gpu", exclusive=True, strategy="pack")
        self._joins = {pool: parse_token(client.join_token(pool)) for pool in ("default", "batch", "gpu")}

    def origin(self, name: str) -> tuple[Ticket, NodeFacts]:
        chance = random.Random(name)
        (pool,) = chance.choices(list(self._joins), (70, 24, 6))
        cpu = 96 if pool == "gpu" else chance.choice((32, 48, 64))
        resources = {"cpu": cpu, "memory": 4 * cpu * GIB} | ({"gpu": 8} if pool == "gpu" else {})
        labels = {"zone": chance.choice("abc")}
        return self._joins[pool], NodeFacts(
            "127.0.0.1", resources=resources, labels=labels, drivers=("docker",)
        )


if __name__ == "__main__":
    main(MixedCrowd)
