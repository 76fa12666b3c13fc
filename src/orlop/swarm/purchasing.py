"""Calls to the provider. They may take minutes, so they run beside the loop, and write to the books."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any

from msgspec.structs import replace

from orlop.model.errors import OrlopError
from orlop.model.machines import Machine, Order, Refused, SoldOut
from orlop.model.scaling import Scaling
from orlop.providers import Provider
from orlop.swarm.books import Books, Departure, Owned, Purchase
from orlop.swarm.manager import Invitation
from orlop.swarm.tending import NEVER_JOINED

_ORDERS_AT_ONCE = 8
_LIST_EVERY_S = 60
_DOUBTED_S = 3600  # For which a failed order's machine is looked for.

log = logging.getLogger("orlop.swarm")


class Purchaser:
    def __init__(
        self,
        provider: Provider,
        scaling: Scaling,
        books: Books,
        invitation: Callable[[], Awaitable[Invitation]],
        clock: Callable[[], float],
    ) -> None:
        self._provider, self._books, self._invitation, self._clock = provider, books, invitation, clock
        self._kinds = {kind.name: kind for kind in scaling.types}
        self.calls: dict[str, asyncio.Task[None]] = {}
        self._listed_at = -math.inf
        self._strangers: set[str] = set()

    def carry_out(self) -> None:
        """Starts whatever the books call for. They must have been saved."""
        books, now = self._books, self._clock()
        leaving = [name for name, owned in books.machines.items() if _is_due(owned.departure, now)]
        # Galaxy's commands never overlapped, and may give a new machine the name of one just destroyed.
        if (
            leaving
            and "release" not in self.calls
            and (self._kinds or self.calls.keys().isdisjoint(books.orders))
        ):
            self._start("release", self._release(leaving))
        for key, purchase in books.orders.items() if self._kinds or not leaving else ():
            if len(self.calls) < (_ORDERS_AT_ONCE if self._kinds else 1) and key not in self.calls:
                self._start(key, self._buy(purchase))
        if now >= self._listed_at + _LIST_EVERY_S and "list" not in self.calls:
            self._listed_at = now
            self._start("list", self._compare())

    async def close(self) -> None:
        calls = list(self.calls.values())
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    def _start(self, key: str, work: Coroutine[Any, Any, None]) -> None:
        self.calls[key] = asyncio.create_task(work)
        self.calls[key].add_done_callback(lambda _: self.calls.pop(key))

    async def _buy(self, purchase: Purchase) -> None:
        books = self._books
        try:
            invitation = await self._invitation()
        except OrlopError:
            return  # The loop reports it, and the order stands.
        try:
            if not self._receive(purchase, await self._provider.buy(self._order(purchase, invitation))):
                raise SoldOut("the provider named no machine that it had not named before")
        except Exception as error:
            _report(f"the order {purchase.key} came to nothing", error)
            if isinstance(error, Refused) and purchase.service_ids:
                books.refused.update(purchase.service_ids)
            elif self._clock() >= (shortage := books.shortage(purchase)).until:  # Once for a whole batch.
                shortage.suffer(str(error), self._clock())
            if not isinstance(error, Refused | SoldOut):
                books.doubtful[purchase.key] = replace(purchase, at=self._clock())
                await self._compare()  # While the order still counts, so that nothing is bought in its place.
        del books.orders[purchase.key]

    def _order(self, purchase: Purchase, invitation: Invitation) -> Order:
        return Order(
            purchase.key,
            purchase.name,
            invitation.token,
            self._kinds.get(purchase.type),
            purchase.labels,
            purchase.slots,
            purchase.cpus,
            purchase.image,
            purchase.service_ids,
            invitation.address,
        )

    def _receive(self, purchase: Purchase, machines: Sequence[Machine]) -> bool:
        books = self._books
        for name in (machine.name for machine in machines if machine.name in books.machines):
            if (departure := books.machines[name].departure) and departure.is_gone:
                books.machines[f"the earlier {name}"] = books.machines.pop(
                    name
                )  # Its node is still to be removed.
        new = [machine for machine in machines if machine.name not in books.machines]
        # Those that do not say how large they are share what the others leave.
        unsaid = sum(machine.slots is None for machine in new)
        share = max(1.0, (purchase.slots - sum(machine.slots or 0 for machine in new)) / max(unsaid, 1))
        for machine in new:
            slots = purchase.slots if purchase.type else share if machine.slots is None else machine.slots
            own = replace(purchase, name=machine.name, slots=slots, at=self._clock())
            own.is_sized = machine.slots is not None
            books.machines[machine.name] = Owned(own)
            log.info("%s is on its way", machine.name)
        return bool(new)

    async def _release(self, names: list[str]) -> None:
        departures = {name: going for name in names if (going := self._books.machines[name].departure)}
        gone: Sequence[str] = ()
        reason = "the provider does not say that it is gone"
        try:
            for name, departure in departures.items():
                if departure.reason == NEVER_JOINED and not departure.setback.count:
                    await self._provider.report_missing(name)
            gone = await self._provider.release(names)
        except Exception as error:
            _report("a release failed", error)
            reason = str(error)
        for name, departure in departures.items():
            departure.is_gone = name in gone
            if not departure.is_gone:
                departure.setback.suffer(reason, self._clock())
                log.warning("%s is not released yet, and will be tried again: %s", name, reason)

    async def _compare(self) -> None:
        """Finds what failed orders bought. Any other unknown machine is reported and left alone."""
        books = self._books
        known, open_orders = set(books.machines), set(books.orders)
        try:
            listed = await self._provider.machines()
        except Exception as error:
            _report("the provider's machines cannot be listed", error)
            return
        for key, purchase in list(books.doubtful.items()):
            found = self._receive(purchase, [machine for machine in listed if machine.key == key])
            if found or self._clock() > purchase.at + _DOUBTED_S:
                del books.doubtful[key]
        known, open_orders = known | set(books.machines), open_orders | set(books.orders)
        strangers = {m.name for m in listed if m.name not in known and m.key not in open_orders}
        for name in sorted(strangers - self._strangers):
            log.warning("the provider has a machine %s of which there is no record; it is left alone", name)
        self._strangers = strangers


def _is_due(departure: Departure | None, now: float) -> bool:
    return bool(departure and departure.is_final and not departure.is_gone and now >= departure.setback.until)


def _report(what: str, error: Exception) -> None:
    """A plug-in may raise anything."""
    log.warning("%s: %s", what, error, exc_info=None if isinstance(error, OrlopError) else error)
