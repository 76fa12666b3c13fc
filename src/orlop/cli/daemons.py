"""`orlop server` and `orlop agent`."""

import asyncio
import ipaddress
import signal
import sys
from collections.abc import Coroutine, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import structlog

from orlop.cli.daemon_log import log_options, start_log
from orlop.cli.options import AMOUNT, SECONDS, SIZE, pairs, resources
from orlop.cli.output import say
from orlop.cli.servers import list_servers, remove_server, store_option
from orlop.client import Invalid, OrlopError, home
from orlop.model.servers import DEFAULT_SESSION_TIMEOUT_S
from orlop.model.validation import DRIVERS, check_name
from orlop.pki.trust import DEFAULT_PORT

if TYPE_CHECKING:
    from orlop.server.config import Config, MesosConfig
    from orlop.server.site import Site

_INSIST_S = 10.0
_FOLDER = click.Path(path_type=Path, file_okay=False)


@click.group(
    invoke_without_command=True, commands=[list_servers, remove_server], subcommand_metavar="[COMMAND]"
)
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
@store_option
@click.option(
    "--session-timeout",
    type=SECONDS,
    default=DEFAULT_SESSION_TIMEOUT_S,
    show_default=True,
    help="How long ZooKeeper waits for a silent leader.",
)
@click.option(
    "--join", default="", metavar="TOKEN", help="An admin's token, for a further server's first start."
)
@click.option("--join-file", type=click.Path(path_type=Path), help="A file that holds that token.")
@click.option("--mesos-listen", default="", metavar="HOST[:PORT]", help="Answer Mesos frameworks here.")
@click.option("--mesos-pool", default="", metavar="POOL", help="The pool to offer them.  [default: default]")
@click.option("--mesos-offer-timeout", type=SECONDS, help="How long an offer stands.  [default: 60]")
@click.option("--mesos-plain-http", is_flag=True, help="Answer them without TLS, off loopback too.")
@click.option(
    "--mesos-zookeeper", default="", metavar="zk://HOSTS/PATH", help="Where they look for the leading master."
)
@click.option("--local", is_flag=True, hidden=True)
@log_options
def server(**flags: Any) -> None:
    """Run a server, which keeps the cluster's state and decides where tasks go.

    It writes two tokens into its folder: admin.token, for ORLOP_TOKEN, and join.token, for `orlop agent`.
    """
    if click.get_current_context().invoked_subcommand:
        return
    from orlop.server.main import serve, tune_process

    config = _server_config(flags)
    tune_process()
    start_log(flags["log_format"], flags["log_level"])
    _run(serve(config, partial(_announce, is_for_people=flags["log_format"] == "text")))


def _server_config(flags: dict[str, Any]) -> "Config":
    from orlop.control.settings import Settings
    from orlop.server.config import Config
    from orlop.store.zookeeper import parse_location

    if not 0 < flags["suspect_after"] <= flags["lost_after"]:
        raise Invalid("--suspect-after must be above 0, and --lost-after no less than it")
    if not 1 <= flags["session_timeout"] <= 600:
        raise Invalid("--session-timeout must be from 1 to 600 seconds")
    store = "" if flags["local"] else flags["store"]
    if (flags["join"] or flags["join_file"]) and not store:
        raise Invalid("several servers need ZooKeeper", "Give --store the address that the others have.")
    return Config(
        directory=flags["directory"] or home.server_directory(),
        listen=flags["listen"],
        advertise=flags["advertise"],
        tls=flags["tls"],
        local=flags["local"],
        settings=Settings(flags["suspect_after"], flags["lost_after"]),
        store=parse_location(store) if store else None,
        session_timeout_s=flags["session_timeout"],
        join=flags["join"],
        join_file=flags["join_file"],
        mesos=_mesos_config(flags),
    )


def _mesos_config(flags: dict[str, Any]) -> "MesosConfig | None":
    from orlop.server.config import MesosConfig

    names = {
        "pool": "pool",
        "offer_timeout": "offer_timeout_s",
        "plain_http": "plain_http",
        "zookeeper": "zookeeper",
    }
    given = {field: flags[f"mesos_{flag}"] for flag, field in names.items() if flags[f"mesos_{flag}"]}
    if flags["mesos_offer_timeout"] is not None and flags["mesos_offer_timeout"] < 1:
        raise Invalid("--mesos-offer-timeout must be 1 s or more")
    if not flags["mesos_listen"]:
        if given:
            raise Invalid("the other --mesos flags need --mesos-listen")
        return None
    config = MesosConfig(flags["mesos_listen"], **given)
    check_name("a pool", config.pool)
    if config.zookeeper:
        from orlop.mesos.detector import open_zookeeper

        try:
            open_zookeeper(config.zookeeper)
        except ValueError as error:
            raise Invalid(f"--mesos-zookeeper is wrong: {error}") from None
    return config


def _announce(site: "Site", *, is_for_people: bool) -> None:
    structlog.get_logger().info("listening", address=site.door.address, tls=bool(site.fingerprint))
    if site.has_led and is_for_people:
        path = site.config.directory / "join.token"
        # A token is shown to a person, and kept out of logs.
        token = path.read_text().strip() if sys.stderr.isatty() else f"$(cat {path})"
        say(f"To add a node, within a day, run on it:\n    orlop agent --join {token}")


@click.group(invoke_without_command=True)
@click.option("--join", default="", metavar="TOKEN", envvar="ORLOP_JOIN_TOKEN", help="Needed the first time.")
@click.option("--join-file", type=click.Path(path_type=Path), help="A file that holds that token.")
@click.option("--join-wait", type=SECONDS, default=0, help="How long to wait for a server to join.")
@click.option(
    "--server", "address", default="", metavar="HOST:PORT,...", help="In place of the token's addresses."
)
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
    help="Also allow `process` or `vm`, which are off by default.",
)
@click.option("--no-docker", is_flag=True, help="Run no containers, even if there is an engine.")
@click.option(
    "--engine", metavar="URL", help="The container engine. By default, that of the `docker` command."
)
@click.option("--libvirt", default="", metavar="URI", help="For guests. By default qemu:///system, for root.")
@click.option("--vm-emulate", is_flag=True, help="Emulate guests, which is slow, in place of using KVM.")
@click.option("--vm-shared-dir", type=_FOLDER, help="A folder that nodes share, so that guests can move.")
@click.option("--dns", metavar="ADDRESS", multiple=True, help="A DNS server for names outside the cluster.")
@click.option(
    "--max-actions", type=click.IntRange(min=0), default=0, help="The most starts and stops at once."
)
@click.option(
    "--min-free-disk", type=SIZE, default="500M", show_default=True, help="With less, it takes no new work."
)
@click.option("--forwarder-dir", type=_FOLDER, hidden=True)
@log_options
def agent(**flags: Any) -> None:
    """Run an agent, which makes this machine a node. Its tasks keep running when it stops."""
    from orlop.agent.config import Config, VmSettings
    from orlop.agent.main import run_agent

    drivers = [
        name for name in DRIVERS if (not flags["no_docker"] if name == "docker" else name in flags["driver"])
    ]
    shared = flags["vm_shared_dir"]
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
        vm=VmSettings(flags["libvirt"], flags["vm_emulate"], shared and shared.absolute()),
        dns=tuple(map(_dns_server, flags["dns"])),
        max_actions=flags["max_actions"],
        min_free_disk_bytes=flags["min_free_disk"],
        forwarder_directory=flags["forwarder_dir"],
    )
    start_log(flags["log_format"], flags["log_level"])
    context = click.get_current_context()
    if context.invoked_subcommand:
        context.obj = config
    else:
        _run(run_agent(config))


@agent.command()
@click.option("--dir", "directory", type=_FOLDER, help="The agent's state. By default, ORLOP_HOME/agent.")
@click.option("--force", is_flag=True, help="Stop the tasks that the node still has.")
@click.pass_obj
def leave(config: Any, directory: Path | None, force: bool) -> None:
    """Take this machine out of its cluster. The agent must have been stopped.

    It removes the node's tasks and identity, and every route, rule and interface that the agent added.
    Volumes and images stay. Flags such as --engine go before `leave`.
    """
    from orlop.agent import leaving

    async def work() -> None:
        name = await leaving.leave(
            replace(config, directory=(directory or config.directory).absolute()), force
        )
        say(f"{name} has left. To have the server forget it, run `orlop node rm {name}`.")

    _run(work())


def _dns_server(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise Invalid(f"--dns takes an IP address, not {text!r}") from None


def _address(text: str) -> str:
    if text.count(":") == 1 or any(character in text for character in "/[] "):
        raise Invalid(f"--advertise takes an address or a host name, with no port, not {text!r}")
    return text


def _run(work: Coroutine[Any, Any, None]) -> None:
    async def until_signalled() -> None:
        task, loop = asyncio.create_task(work), asyncio.get_running_loop()

        def stop(tasks: Iterable["asyncio.Task[Any]"]) -> None:
            for each in tasks:
                each.cancel()
            # A cancellation can be lost in a race with a time-out, and a task group sends only one.
            loop.call_later(_INSIST_S, lambda: stop(asyncio.all_tasks()))

        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, stop, [task])
        with suppress(asyncio.CancelledError):
            await task

    try:
        asyncio.run(until_signalled())
    except ExceptionGroup as errors:
        first: Exception = errors
        while isinstance(first, ExceptionGroup):
            first = first.exceptions[0]
        raise first if isinstance(first, OrlopError) else errors from None
