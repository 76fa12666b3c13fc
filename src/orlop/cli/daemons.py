"""`orlop server` and `orlop agent`."""

import asyncio
import os
import signal
import sys
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import structlog

from orlop.cli.options import AMOUNT, SECONDS, SIZE, pairs, resources
from orlop.cli.output import say
from orlop.client import Invalid, OrlopError, home
from orlop.model.validation import DRIVERS
from orlop.pki.trust import DEFAULT_PORT

_FOLDER = click.Path(path_type=Path, file_okay=False)


@click.command()
@click.option("--dir", "directory", type=_FOLDER, help="Its state. By default, ORLOP_HOME/server.")
@click.option("--listen", default=f"0.0.0.0:{DEFAULT_PORT}", show_default=True, metavar="HOST:PORT")
@click.option(
    "--advertise", default="", metavar="HOST[:PORT]", help="Its address in the tokens that it makes."
)
@click.option("--tls", is_flag=True, help="Use TLS even on loopback. Anywhere else it is always on.")
@click.option(
    "--suspect-after", type=SECONDS, default=5, show_default=True, help="A silent node gets no new work."
)
@click.option(
    "--lost-after", type=SECONDS, default=15, show_default=True, help="A silent node's tasks are replaced."
)
@click.option("--local", is_flag=True, hidden=True)
def server(
    directory: Path | None,
    listen: str,
    advertise: str,
    tls: bool,
    suspect_after: float,
    lost_after: float,
    local: bool,
) -> None:
    """Run a server, which keeps the cluster's state and decides where tasks go.

    It writes two tokens into its folder: admin.token, for ORLOP_TOKEN, and join.token, for `orlop agent`.
    """
    from orlop.control.settings import Settings
    from orlop.server.main import Config, running, tune_process

    if not 0 < suspect_after <= lost_after:
        raise Invalid("--suspect-after must be above 0, and --lost-after no less than it")
    folder = directory or home.server_directory()
    config = Config(folder, listen, advertise, tls, local, Settings(suspect_after, lost_after))
    tune_process()

    async def serve() -> None:
        async with running(config) as context:
            structlog.get_logger().info("listening", address=context.address, tls=bool(context.fingerprint))
            # A token is shown to a person, and kept out of logs.
            token = (
                (folder / "join.token").read_text().strip()
                if sys.stderr.isatty()
                else f"$(cat {folder}/join.token)"
            )
            say(f"To add a node, within a day, run on it:\n    orlop agent --join {token}")
            await asyncio.Future()

    _run(serve())


@click.command()
@click.option("--join", default="", metavar="TOKEN", envvar="ORLOP_JOIN_TOKEN", help="Needed the first time.")
@click.option("--join-file", type=click.Path(path_type=Path), help="A file that holds that token.")
@click.option("--join-wait", type=SECONDS, default=0, help="How long to wait for a server to join.")
@click.option("--server", "address", default="", metavar="HOST:PORT", help="In place of the token's address.")
@click.option("--dir", "directory", type=_FOLDER, help="Its state. By default, ORLOP_HOME/agent.")
@click.option("--name", default="", help="The node's name. By default, the machine's.")
@click.option("--advertise", default="", metavar="ADDRESS", help="Where others reach this node's tasks.")
@click.option("--cpus", type=AMOUNT, help="Cores to offer, in place of those detected.")
@click.option("--memory", type=SIZE, help="Memory to offer, in place of that detected.")
@click.option("--gpus", type=click.IntRange(min=0), help="GPUs to offer, in place of those detected.")
@click.option("--resource", metavar="NAME=AMOUNT", multiple=True, help="Any other resource to offer.")
@click.option("--label", metavar="KEY=VALUE", multiple=True, help="A label, such as zone=a.")
@click.option(
    "--driver",
    type=click.Choice(DRIVERS),
    multiple=True,
    help="Also allow `process`, which is off by default.",
)
@click.option("--no-docker", is_flag=True, help="Run no containers, even if there is an engine.")
@click.option(
    "--engine", metavar="URL", help="The container engine. By default, that of the `docker` command."
)
@click.option(
    "--max-actions", type=click.IntRange(min=0), default=0, help="The most starts and stops at once."
)
@click.option(
    "--min-free-disk", type=SIZE, default="500M", show_default=True, help="With less, it takes no new work."
)
@click.option("--forwarder-dir", type=_FOLDER, hidden=True)
def agent(**flags: Any) -> None:
    """Run an agent, which makes this machine a node. Its tasks keep running when it stops."""
    from orlop.agent.config import Config
    from orlop.agent.main import run_agent

    drivers = [
        name for name in DRIVERS if (not flags["no_docker"] if name == "docker" else name in flags["driver"])
    ]
    config = Config(
        directory=(flags["directory"] or home.home() / "agent").absolute(),
        join=flags["join"],
        join_file=flags["join_file"],
        join_wait_s=flags["join_wait"],
        server=flags["address"],
        name=flags["name"],
        advertise=_address(flags["advertise"]),
        resources=resources(flags["resource"], cpu=flags["cpus"], memory=flags["memory"], gpu=flags["gpus"]),
        labels=pairs(flags["label"]),
        drivers=tuple(drivers),
        engine=flags["engine"],
        max_actions=flags["max_actions"],
        min_free_disk_bytes=flags["min_free_disk"],
        forwarder_directory=flags["forwarder_dir"],
    )
    _run(run_agent(config))


def _address(text: str) -> str:
    if text.count(":") == 1 or any(character in text for character in "/[] "):
        raise Invalid(f"--advertise takes an address or a host name, with no port, not {text!r}")
    return text


def _run(work: Coroutine[Any, Any, None]) -> None:
    async def until_signalled() -> None:
        task = asyncio.create_task(work)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper("iso"),
            # The default formatter prints local variables, among which there are secrets.
            structlog.dev.ConsoleRenderer(
                colors=sys.stderr.isatty(), exception_formatter=structlog.dev.plain_traceback
            ),
        ],
        logger_factory=lambda *_: _Log(),
    )
    try:
        asyncio.run(until_signalled())
    except ExceptionGroup as errors:
        first: Exception = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first if isinstance(first, OrlopError) else errors from None


class _Log:
    """Writes to stderr. A log that cannot be written, as on a full disk, is no reason to stop working."""

    def _write(self, line: str) -> None:
        with suppress(OSError):
            os.write(2, f"{line}\n".encode(errors="replace"))

    debug = info = warning = error = exception = critical = _write
