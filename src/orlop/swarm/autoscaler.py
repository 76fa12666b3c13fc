"""One turn of the loop: read the Swarm, tend our machines, plan, save, and only then act."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from pathlib import Path

from orlop.control.planner import Buy, Decision, Release, plan
from orlop.model.errors import Conflict, NotFound
from orlop.providers import Account
from orlop.providers.registry import open_provider
from orlop.swarm.books import POOL, BooksFile, Departure, Purchase
from orlop.swarm.manager import Manager
from orlop.swarm.picture import Painter
from orlop.swarm.purchasing import Purchaser
from orlop.swarm.report import describe_buy
from orlop.swarm.settings import Settings
from orlop.swarm.snapshot import Snapshot, dig, runs_once
from orlop.swarm.tending import Change, Tender

# Galaxy's services, and its limits, ask for nodes by these.
_IMAGE_LABEL, _CPUS_LABEL = "_galaxy_image", "_galaxy_cpus"

log = logging.getLogger("orlop.swarm")


class Autoscaler:
    def __init__(
        self,
        settings: Settings,
        directory: Path,
        manager: Manager,
        swarm_id: str,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._settings, self._manager, self._clock = settings, manager, clock
        self._file = BooksFile(directory)
        self.books = books = self._file.load()
        if books.swarm_id != swarm_id and (books.machines or books.orders):
            raise Conflict(
                f"{self._file.path} has the machines of another Swarm", "Give this one its own --dir."
            )
        books.swarm_id = swarm_id
        provider = open_provider(settings.scaling, Account(swarm_id, POOL, directory / "providers"))
        self.purchaser = Purchaser(provider, settings.scaling, books, manager.invitation, clock)
        self.snapshot, self.decision = Snapshot({}, {}, []), Decision()

    async def look(self) -> list[Change]:
        """Changes nothing but our own memory."""
        snapshot = await self._manager.snapshot()
        # In another Swarm, all of our nodes would seem to have been removed.
        if await self._manager.swarm_id() != self.books.swarm_id:
            raise Conflict("the engine now belongs to another Swarm")
        now = self._clock()
        changes = Tender(self._settings, self.books, snapshot, now).tend()
        picture = Painter(self._settings, self.books, snapshot, now).picture()
        self.snapshot, self.decision = snapshot, await asyncio.to_thread(plan, picture)
        return changes

    async def turn(self) -> None:
        changes = await self.look()
        for buy in self.decision.buy:
            self._order(buy)
        for release in self.decision.release:
            self._dismiss(release)
        self._file.save(self.books)
        self.purchaser.carry_out()
        for change in changes:
            await self._change(change)
        await self._remove_finished()

    async def close(self) -> None:
        await self.purchaser.close()
        self._file.save(self.books)

    @property
    def is_idle(self) -> bool:
        """Nothing runs, waits or is under way, and time alone would release no node."""
        books, snapshot = self.books, self.snapshot
        is_busy = any(not task.has_ended and not snapshot.is_global(task) for task in snapshot.tasks)
        is_changing = any(m.departure or m.down_at or not m.joined_at for m in books.machines.values())
        is_short = any(self._clock() < setback.until for setback in books.shortages.values())
        is_due = self.decision.next_at < float("inf")
        return not (is_busy or is_changing or is_short or is_due or books.orders or self.purchaser.calls)

    def _order(self, buy: Buy) -> None:
        by_name = {service.name: service for service in self.snapshot.services.values()}
        services = [by_name[name] for name in buy.planned if name in by_name]
        template = services[0].template if services else {}
        cpus = dig(template, "Resources.Reservations.NanoCPUs", 0) / 1e9 or _number(
            buy.labels.get(_CPUS_LABEL)
        )
        key = secrets.token_hex(6)
        self.books.orders[key] = Purchase(
            key,
            f"{self._settings.counted or f'{POOL}-'}{key}",
            at=self._clock(),
            type=buy.type,
            zone=buy.zone,
            labels=dict(buy.labels),
            given=dict(buy.given),
            slots=buy.slots,
            planned=dict(buy.planned),
            replaces=buy.replaces,
            service_ids=tuple(service.id for service in services),
            image=dig(template, "ContainerSpec.Image") or buy.labels.get(_IMAGE_LABEL, ""),
            cpus=cpus,
            boot_timeout_s=buy.boot_timeout_s,
        )
        log.info("ordering %s %s (order %s)", describe_buy(buy), buy.reason, key)

    def _dismiss(self, release: Release) -> None:
        owned, moving = self.books.machines[release.node], tuple(move.work for move in release.moves)
        services = {task.service_id for task in self.snapshot.on_node[owned.node_id] if task.id in moving}
        owned.departure = Departure(release.reason, self._clock(), moving, tuple(sorted(services)))
        if owned.down_at:
            self.books.healed_at = self._clock()
        log.info("releasing %s, because %s", release.node, release.reason)

    async def _change(self, change: Change) -> None:
        try:
            if change.remove:
                await self._manager.remove_node(change.node)
            else:
                await self._manager.update(change.node, change.availability, change.labels)
        except (Conflict, NotFound) as error:
            level = logging.DEBUG if "out of sequence" in error.message else logging.WARNING
            log.log(level, "%s was not changed, and will be looked at again: %s", change.node.name, error)

    async def _remove_finished(self) -> None:
        if (prefix := self._settings.remove_finished) is None:
            return
        for service in self.snapshot.services.values():
            tasks = self.snapshot.of_service[service.id]
            has_ended = 0 < service.replicas <= len(tasks) and all(task.has_ended for task in tasks)
            if has_ended and service.name.startswith(prefix) and runs_once(service.template):
                try:
                    await self._manager.remove_service(service)
                    log.info("removed the service %s, which has ended as %s", service.name, tasks[0].state)
                except (Conflict, NotFound) as error:
                    log.warning("the service %s has ended, but was not removed: %s", service.name, error)


def _number(text: str | None) -> float:
    return float(text) if text and text.isascii() and text.replace(".", "", 1).isdigit() else 0
