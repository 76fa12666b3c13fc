"""A simulated cluster whose nodes join the network, and whose tasks have addresses."""

import dataclasses
from ipaddress import IPv4Network
from itertools import count
from typing import ClassVar

from msgspec.structs import replace

from orlop.control.reports import apply_report
from orlop.model.network import NetworkFacts
from orlop.model.node import NodeFacts
from orlop.model.spec import Network
from orlop.model.wire import Report
from tests.control.harness import Cluster


def on(*names):
    return tuple(map(Network, names))


class Networked(Cluster):
    BASICS: ClassVar = {"resources": {"cpu": 8, "memory": 2**36}, "drivers": ("docker", "process", "vm")}

    def __init__(self, nodes=0):
        super().__init__()
        for name in "abcdefgh"[:nodes]:
            self.join(name)

    def join(self, name, address=None):
        address = address or f"10.0.0.{len(self.agents) + 1}"
        own = NetworkFacts(able=True, address=address, mtu=1500)
        facts = NodeFacts(address, **self.BASICS, engine_id=name, network=own)
        self.add_node(name, facts=facts)
        if not (subnet := self.state.addresses.of(name)):
            return
        joined = replace(own, subnet=subnet, settings=self.state.addresses.settings)
        self.do(apply_report, name, Report(facts=replace(facts, network=joined)))
        driver, numbers = self.agents[name].driver, count(2)
        start = driver.start
        driver.start = lambda *arguments: dataclasses.replace(
            start(*arguments), ip=str(IPv4Network(subnet)[next(numbers) % 250 + 2])
        )
