"""The rules that depend on what a node already holds.

Each function takes `rows`, where None stands for every row and spares the cost of picking them out.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from orlop.placement import devices
from orlop.placement.ledger import FEW_ROWS, Ledger, gather
from orlop.placement.request import Port, Request, addresses_clash
from orlop.placement.values import GPU, UNIT, Ints, Mask

Check = tuple[str, Any, Mask]  # A kind of rule, what it is about, and the rows that pass.


def checks(
    ledger: Ledger, request: Request, rows: Ints | None, waived: Collection[str] = ()
) -> Iterator[Check]:
    """Resources come last, so that a node that fails twice is blamed for the more particular rule."""
    for port in request.ports:
        yield "port", port, _port_is_free(ledger, port, rows)
    if request.max_per_node:
        yield "max_per_node", request.name, _replicas(ledger, request.name, rows) < request.max_per_node
    for name in request.affinity:
        yield "affinity", name, _replicas(ledger, name, rows) > 0
    for name in request.anti_affinity:
        yield "anti_affinity", name, _replicas(ledger, name, rows) == 0
    if request.name in ledger.shunned:
        yield "shunned", request.name, gather(ledger.shunned[request.name], rows, ledger.size) == 0
    for name, amount in request.amounts.items():
        if name not in waived:
            yield "resource", name, available(ledger, name, amount, rows) >= amount
        elif name == GPU:  # A waiver shares devices; it cannot make them.
            yield "resource", name, select(ledger.devices.count, rows) >= devices.split(amount)[0]


def fitting(
    ledger: Ledger, request: Request, allowed: Mask, rows: Ints | None, waived: Collection[str] = ()
) -> Ints:
    """Those of `rows` that are allowed and have room for one replica."""
    fits = select(allowed, rows)
    for _, _, passing in checks(ledger, request, rows, waived):
        passing &= fits
        fits = passing
    return fits.nonzero()[0] if rows is None else rows[fits]


def capacity(ledger: Ledger, request: Request, rows: Ints, most: int, waived: Collection[str]) -> Ints:
    """How many replicas, up to `most`, each fitting row could take if devices were no object."""
    if request.ports or request.name in request.anti_affinity:
        return np.ones(len(rows), np.int64)
    room = np.full(len(rows), most)
    if request.max_per_node:
        own = _replicas(ledger, request.name, rows)
        room = np.minimum(room, min(request.max_per_node, 2**62) - own)
    for name, amount in request.amounts.items():
        if name not in waived and name != GPU:
            room = np.minimum(room, ledger.resource(name).free[rows] // amount)
    return room


def available(ledger: Ledger, name: str, amount: int, rows: Ints | None) -> NDArray[Any]:
    """What is free in the form that `amount` needs it: for GPUs, on one device or as whole devices."""
    if name != GPU:
        return select(ledger.resource(name).free, rows)
    if amount < UNIT:
        return select(ledger.devices.largest, rows)
    whole: Ints = select(ledger.devices.whole, rows)
    return whole * UNIT


def port_holders(ledger: Ledger, port: Port, row: int) -> list[str]:
    holders = ledger.ports.get(port[1:], {}).get(row, ())
    return [name for host_ip, name in holders if addresses_clash(host_ip, port[0])]


def select(array: NDArray[Any], rows: Ints | None) -> NDArray[Any]:
    return array if rows is None else array[rows]


def _port_is_free(ledger: Ledger, port: Port, rows: Ints | None) -> Mask:
    if rows is not None:
        return np.array([not port_holders(ledger, port, row) for row in rows.tolist()], bool)
    held = list(ledger.ports.get(port[1:], ()))
    free = np.ones(ledger.size, bool)
    free[[row for row in held if port_holders(ledger, port, row)] if port[0] else held] = False
    return free


def _replicas(ledger: Ledger, name: str, rows: Ints | None) -> Ints:
    if rows is not None and len(rows) <= FEW_ROWS:
        return np.array([ledger.replicas(name, row) for row in rows.tolist()], np.int64)
    counts: Ints = select(ledger.own(name), rows)
    return counts + gather(ledger.leaving[name], rows, ledger.size) if name in ledger.leaving else counts
