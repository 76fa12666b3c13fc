"""tsuru's rules, which size a whole pool by its count of tasks or by its memory."""

import math

from orlop.control.planner.groups import Berth, Stock, offered
from orlop.control.planner.picture import Phase
from orlop.placement import Request

HEADROOM = "(headroom)"


def nodes_wanted(stock: Stock) -> tuple[int, str]:
    """The fewest nodes to have, and the setting that asks for them."""
    scaling = stock.scaling
    by_count = math.ceil(_tasks(stock) / scaling.by_count.max_tasks) if scaling.by_count else 0
    return max((scaling.min_nodes, "min_nodes"), (by_count, "by_count"))


def nodes_kept(stock: Stock) -> tuple[int, str]:
    """The fewest to shrink to. The gap between this and `nodes_wanted` keeps the pool from flapping."""
    scaling, nodes, kept = stock.scaling, stock.nodes[Phase.READY], [nodes_wanted(stock)]
    if scaling.by_count and (tasks := _tasks(stock)):
        free = nodes * scaling.by_count.max_tasks - tasks
        step = int(scaling.by_count.max_tasks * scaling.scale_down_ratio)
        kept.append((nodes - (free // step if free > step else 0), "by_count"))
    usable = sum(offered(berth.node).get("memory", 0) for berth in _open(stock))
    if usable and (largest := _largest(stock)):
        promised = sum(berth.member.lasting_load.get("memory", 0) for berth in _open(stock))
        needed = (promised + largest * scaling.scale_down_ratio) / (usable / len(_open(stock)))
        kept.append((int(needed) + 1, "by_memory"))
    return max(kept)


def headroom(stock: Stock) -> Request | None:
    """The task for which by_memory keeps room."""
    largest = _largest(stock)
    if not largest:
        return None
    return Request(HEADROOM, {"memory": largest}, strategy="most-tasks", pools=[stock.name])


def _open(stock: Stock) -> list[Berth]:
    return [berth for berth in stock.berths if berth.phase in (Phase.READY, Phase.COMING)]


def _tasks(stock: Stock) -> int:
    return sum(
        not work.is_passing for berth in _open(stock) for work in (*berth.member.own_work, *berth.added)
    )


def _largest(stock: Stock) -> float:
    rule = stock.scaling.by_memory
    if rule is None:
        return 0
    sizes = (w.request.resources.get("memory", 0) for berth in _open(stock) for w in berth.member.own_work)
    return rule.largest_task_bytes or max(sizes, default=0)
