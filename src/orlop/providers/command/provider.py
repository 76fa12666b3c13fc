"""What the commands are told, and what their answers mean.

orders/KEY      the run of spawn_command. Its output is our record of the machines, until they are released.
destroy         the run of destroy_command, and the names that it was given
released/NAME   a mark, so that a release whose answer was lost need not find the machine again
"""

import asyncio
import json
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import msgspec
import structlog

from orlop.model.errors import Invalid, OrlopError, Unavailable
from orlop.model.files import write_private
from orlop.model.machines import Machine, Order, Refused, SoldOut
from orlop.model.scaling import ZONE, MachineSpec
from orlop.model.spec import Spec
from orlop.model.units import format_duration
from orlop.model.validation import check_name
from orlop.providers.base import Provider
from orlop.providers.command.runner import OUTCOME
from orlop.providers.command.runs import Outcome, Run, read_outcome, turn
from orlop.providers.command.template import check_command, describe

_NOT_NOW = 2
_MARKS_KEPT_S = 3600
_ALWAYS = ("cluster", "pool")
_OF_ORDERS = (
    "slots",
    "cpus",
    "image",
    "service_ids",
    "service_count",
    "key",
    "name",
    "type",
    "zone",
    "labels",
)
_PLACEHOLDERS = {
    "spawn_command": (*_OF_ORDERS, "join_token", "swarm_manager", *_ALWAYS),
    "destroy_command": ("nodes", *_ALWAYS),
    "list_command": _ALWAYS,
    "command_failure_command": ("failed_command", *_ALWAYS),
}

log = structlog.get_logger()


class _Settings(Spec, frozen=True):
    destroy_command: str | tuple[str, ...]
    spawn_command: str | tuple[str, ...] | None = None  # Each type may have its own instead.
    list_command: str | tuple[str, ...] | None = None
    command_failure_command: str | tuple[str, ...] | None = None
    command_retries: int = 0
    command_retry_wait_s: float = 10
    command_timeout_s: float = 600


class CommandProvider(Provider):
    def check(self, kind: MachineSpec | None) -> None:
        if others := set(kind.settings if kind else ()) - {"spawn_command"}:
            raise Invalid(f"{min(others)} cannot be set for one type", "Only spawn_command can.")
        settings = self._read(_Settings, kind)
        if settings.spawn_command is None:
            raise Invalid("settings: spawn_command is missing")
        for key, placeholders in _PLACEHOLDERS.items():
            if (command := getattr(settings, key)) is not None:
                check_command(key, command, placeholders)
        if not settings.command_timeout_s:
            raise Invalid("command_timeout is 0, so no command could finish")

    async def buy(self, order: Order) -> list[Machine]:
        check_name("an order", order.key)
        self.check(order.type)
        async with turn(self._folder / "orders" / order.key) as run:
            outcome = read_outcome(run.folder)
            try:
                if outcome is None or outcome.code not in (0, _NOT_NOW):
                    outcome = await self._spawn(run, order)
                return _bought(outcome, order.key, order.join_token)
            except OrlopError:
                run.forget()
                raise

    async def release(self, names: Sequence[str]) -> list[str]:
        for name in names:
            check_name("a node", name)
        async with turn(self._folder / "destroy") as run:
            await self._note_destroyed(run)  # By a run whose caller did not live to hear of it.
            # Commands may give a new machine an old name.
            gone = self._recently_released() - {machine.name for machine in await self.machines()}
            if asked := [name for name in names if name not in gone]:
                gone |= await self._destroy(run, asked)
        return [name for name in names if name in gone]

    async def machines(self) -> list[Machine]:
        recorded = {machine.name: machine for machine in await asyncio.to_thread(self._recorded)}
        if self._settings.list_command is None:
            return list(recorded.values())
        return [recorded.get(machine.name, machine) for machine in await self._listed()]

    async def report_missing(self, name: str) -> None:
        await self._report_failure(f"wait_for_spawning_node {name}")

    @cached_property
    def _settings(self) -> _Settings:
        return self._read(_Settings)

    @property
    def _folder(self) -> Path:
        return self.account.directory.absolute() / "command" / self.account.owner / self.account.pool

    async def _spawn(self, run: Run, order: Order) -> Outcome:
        async def bought_before() -> Outcome | None:
            """By an attempt that then failed, or by another server."""
            listed = await self._listed() if self._settings.list_command is not None else []
            if not (found := [machine for machine in listed if machine.key == order.key]):
                return None
            outcome = Outcome(0, _words(found))
            write_private(run.folder / OUTCOME, msgspec.json.encode(outcome))
            return outcome

        command = self._read(_Settings, order.type).spawn_command
        assert command is not None
        return await self._persist(
            run, "spawn_command", command, _values(order), (0, _NOT_NOW), bought_before
        )

    async def _destroy(self, run: Run, names: list[str]) -> set[str]:
        write_private(run.folder / "asked", " ".join(names).encode())
        failure = None
        try:
            values = {"nodes": " ".join(names)}
            await self._persist(run, "destroy_command", self._settings.destroy_command, values)
        except Unavailable as error:
            failure = error
        gone = await self._note_destroyed(run)
        if self._settings.list_command is not None and len(gone) < len(names):
            unlisted = set(names) - gone - {machine.name for machine in await self._listed()}
            await self._note_released(unlisted)
            gone |= unlisted
        if failure and not gone:
            raise failure
        return gone

    async def _persist(
        self,
        run: Run,
        key: str,
        command: str | tuple[str, ...],
        values: Mapping[str, str],
        good: tuple[int, ...] = (0,),
        done_before: Callable[[], Awaitable[Outcome | None]] | None = None,
    ) -> Outcome:
        settings, values = self._settings, self._with_account(values)
        for attempt in range(settings.command_retries + 1):
            await asyncio.sleep(settings.command_retry_wait_s if attempt else 0)
            outcome = done_before and await done_before()
            outcome = outcome or await run.execute(command, values, settings.command_timeout_s)
            if outcome.code in good:
                return outcome
            failure = _failure(key, outcome, settings.command_timeout_s, values.get("join_token", ""))
            log.warning("a provider's command failed", pool=self.account.pool, cause=failure)
        await self._report_failure(describe(command, values | {"join_token": "TOKEN"}))
        raise Unavailable(failure)

    async def _report_failure(self, failed_command: str) -> None:
        """Tried once, and its own failure is only logged."""
        settings = self._settings
        if settings.command_failure_command is None:
            return
        async with turn(self._folder / "failure") as run:
            values = self._with_account({"failed_command": failed_command})
            outcome = await run.execute(settings.command_failure_command, values, settings.command_timeout_s)
        if outcome.code != 0:
            cause = _failure("command_failure_command", outcome, settings.command_timeout_s)
            log.warning("a provider's command failed", pool=self.account.pool, cause=cause)

    def _with_account(self, values: Mapping[str, str]) -> dict[str, str]:
        return {**values, "cluster": self.account.owner, "pool": self.account.pool}

    async def _listed(self) -> list[Machine]:
        command = self._settings.list_command
        assert command is not None
        async with turn(self._folder / "list") as run:
            outcome = await self._persist(run, "list_command", command, {})
        try:
            if outcome.is_cut:
                raise Invalid("it is longer than 1 MiB")
            lines = filter(None, map(str.split, outcome.output.splitlines()))
            return [_listed_machine(*words) for words in lines]
        except Invalid as error:
            hint = "Each line must be NAME or NAME:SLOTS, and may end with the key of its order."
            raise Unavailable(f"the output of list_command is wrong: {error.message}", hint) from None

    def _recorded(self) -> list[Machine]:
        machines = []
        for folder in sorted(self._folder.glob("orders/*")):
            if outcome := read_outcome(folder):
                with suppress(OrlopError):
                    machines += _bought(outcome, folder.name)
        return machines

    async def _note_destroyed(self, run: Run) -> set[str]:
        """A command that failed may have printed anything, so only one that exited 0 is believed."""
        gone, outcome = set[str](), read_outcome(run.folder)
        if outcome and outcome.code == 0:
            gone = set(outcome.output.split()) & set((run.folder / "asked").read_text().split())
            await self._note_released(gone)
        (run.folder / OUTCOME).unlink(missing_ok=True)
        return gone

    async def _note_released(self, names: set[str]) -> None:
        (marks := self._folder / "released").mkdir(exist_ok=True)
        for name in names:
            (marks / name).touch()
        for key in {m.key for m in await asyncio.to_thread(self._recorded) if m.name in names}:
            async with turn(self._folder / "orders" / key) as run:
                outcome = read_outcome(run.folder)
                if outcome and (left := [m for m in _bought(outcome, key) if m.name not in names]):
                    write_private(run.folder / OUTCOME, msgspec.json.encode(Outcome(0, _words(left))))
                else:
                    run.forget()

    def _recently_released(self) -> set[str]:
        for mark in list(self._folder.glob("released/*")):
            with suppress(FileNotFoundError):
                if mark.stat().st_mtime < time.time() - _MARKS_KEPT_S:
                    mark.unlink()
        return {mark.name for mark in self._folder.glob("released/*")}


def _values(order: Order) -> dict[str, str]:
    return {
        "slots": str(math.ceil(order.slots)),
        "cpus": f"{order.cpus:g}" if order.cpus else "",
        "image": order.image,
        "service_ids": ",".join(order.service_ids),
        "service_count": str(len(order.service_ids)),
        "key": order.key,
        "name": order.name,
        "type": order.type.name if order.type else "",
        "zone": order.all_labels.get(ZONE, ""),
        "labels": json.dumps(order.all_labels),
        "join_token": order.join_token,
        "swarm_manager": order.swarm_manager,
    }


def _bought(outcome: Outcome, key: str, secret: str = "") -> list[Machine]:
    if outcome.code != 0:
        raise SoldOut(f"spawn_command says not now{_last_words(outcome.errors or outcome.output, secret)}")
    if not (words := outcome.output.split()):
        raise Refused(f"spawn_command named no node{_last_words(outcome.errors, secret)}")
    try:
        return list({(machine := _machine(word, key)).name: machine for word in words}.values())
    except Invalid as error:
        # Not a failure, which would be tried again, and might start one more unknown machine each time.
        cause = error.message.replace(secret, "TOKEN") if secret else error.message
        hint = "It must print only names, and all else to stderr. Look for any machine that it has started."
        raise Refused(f"the output of spawn_command is wrong: {cause}", hint) from None


def _machine(word: str, key: str) -> Machine:
    name, colon, slots = word.partition(":")
    check_name("a node", name)
    if not colon:
        return Machine(name, key)
    with suppress(ValueError):
        if 0 <= float(slots) < math.inf:
            return Machine(name, key, float(slots))
    raise Invalid(f"{word[:140]!r} does not end in a number of slots")


def _listed_machine(word: str, key: str = "", *others: str) -> Machine:
    if others:
        raise Invalid(f"the line of {word[:140]!r} has more than two words")
    return _machine(word, key)


def _words(machines: list[Machine]) -> str:
    return " ".join(m.name if m.slots is None else f"{m.name}:{m.slots}" for m in machines)


def _failure(key: str, outcome: Outcome, timeout_s: float, secret: str = "") -> str:
    if outcome.code is None:
        ending = f"did not end in {format_duration(timeout_s)}"
    else:
        ending = f"exited {outcome.code}" if outcome.code >= 0 else f"was killed by signal {-outcome.code}"
    return f"{key} {ending}{_last_words(outcome.errors or outcome.output, secret)}"


def _last_words(text: str, secret: str) -> str:
    line = (text.replace(secret, "TOKEN") if secret else text).strip().rpartition("\n")[2]
    return f": {line[:300]}" if line else ""
