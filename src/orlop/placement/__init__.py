"""Which node, which device, which to remove, what to buy, and why.

>>> cluster = Cluster([Node("a", {"cpu": 2}), Node("b", {"cpu": 2})])
>>> cluster.place(Request("web", {"cpu": 1}, count=3)).nodes
['a', 'b', 'a']
"""

from orlop.placement.cluster import Cluster
from orlop.placement.eviction import Eviction, Occupant
from orlop.placement.explanation import Explanation
from orlop.placement.fleet import Fleet, MachineType, cheapest_fleet
from orlop.placement.node import Node
from orlop.placement.request import Request
from orlop.placement.result import Placement

__all__ = [
    "Cluster",
    "Eviction",
    "Explanation",
    "Fleet",
    "MachineType",
    "Node",
    "Occupant",
    "Placement",
    "Request",
    "cheapest_fleet",
]
