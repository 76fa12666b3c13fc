"""Waiting for a change to run its course, with a line for each service meanwhile."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from orlop.cli.output import printable, say
from orlop.client import Client
from orlop.model.errors import OrlopError, TimedOut
from orlop.model.views import Changes, ServiceView

_FAILED = ("failed", "rolled-back")
_COLOURS = {
    "ready": "green",
    "completed": "green",
    "scheduled": "green",
    "failed": "red",
    "rolled-back": "red",
}


def follow(client: Client, changes: Changes, timeout_s: float) -> list[ServiceView]:
    """Returns the services once all have settled well, and raises otherwise."""
    for note in changes.notes:
        say(f"note: {note}")
    services: list[ServiceView] = []
    try:
        with _display() as display:
            for app in client.watch(changes.app, timeout_s=timeout_s):
                services = [service for service in app.services if service.name in changes.services]
                display(services)
                if _is_over(services):
                    break
    except TimedOut as error:
        raise _late(changes.app, services, error) from None
    _check_outcome(changes, services)
    return services


def _is_over(services: list[ServiceView]) -> bool:
    """What depends on a service that has failed would wait for ever, so only a rollback is seen out."""
    if any(service.state in _FAILED for service in services):
        return all(service.settled or service.state == "waiting" for service in services)
    return all(service.settled for service in services)


def _check_outcome(changes: Changes, services: list[ServiceView]) -> None:
    wanted = {name for name, outcome in changes.services.items() if outcome not in ("removed", "stopped")}
    failed = [service for service in services if service.state in _FAILED and service.name in wanted]
    for service in failed:
        if service.last_output:
            say(f"The last output of {service.name}:")
            say("\n".join(f"  | {line}" for line in service.last_output.splitlines()))
    if failed:
        raise OrlopError("\n       ".join(map(_failure, failed)))
    present = {service.name: service for service in services if service.state not in ("stopped", "removing")}
    for name in wanted:
        if name not in present or present[name].revision != changes.revisions[name]:
            raise OrlopError(
                f"{name} was changed by someone else meanwhile", f"See `orlop events -p {changes.app}`."
            )


def _failure(service: ServiceView) -> str:
    what = "failed and was rolled back" if service.state == "rolled-back" else "failed"
    return f"{service.name} {what}: {service.message}"


def _late(app: str, services: list[ServiceView], error: TimedOut) -> TimedOut:
    behind = [service for service in services if not service.settled]
    causes = "; ".join(f"{s.name} is {s.state}{f': {s.message}' if s.message else ''}" for s in behind[:5])
    hint = f"The cluster carries on with it. See `orlop why -p {app} {behind[0].name}`." if behind else ""
    return TimedOut(f"{error.message}: {causes}" if causes else error.message, hint)


def _counts(service: ServiceView) -> str:
    if service.state in ("removing", "stopping", "stopped", "scheduled"):
        return ""
    return f"{service.ready + service.completed}/{service.replicas}"


@contextmanager
def _display() -> Iterator[Callable[[list[ServiceView]], None]]:
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.table import Table
    from rich.text import Text

    spinner = Spinner("dots")

    def draw(services: list[ServiceView]) -> None:
        table = Table.grid(padding=(0, 1))
        for service in services:
            colour = _COLOURS.get(service.state, "yellow")
            mark = Text("✘" if service.state in _FAILED else "✔", colour) if service.settled else spinner
            message = Text(printable(service.message), "dim")
            table.add_row(
                mark, Text(service.name, "bold"), Text(service.state, colour), _counts(service), message
            )
        live.update(table)

    with Live(console=Console(stderr=True), refresh_per_second=10) as live:
        yield draw


class _Lines:
    """For a log: a line whenever a service has something new to say. Failures are told once, at the end."""

    def __init__(self) -> None:
        self._said: dict[str, str] = {}

    def __call__(self, services: list[ServiceView]) -> None:
        for service in services:
            message = service.message if service.state == "waiting" else ""
            line = " ".join(
                filter(
                    None, (f"{service.name}:", service.state, _counts(service), message and f"({message})")
                )
            )
            if self._said.get(service.name) != line:
                self._said[service.name] = line
                say(line)
