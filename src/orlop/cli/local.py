"""`orlop local`."""

import click

from orlop.cli.local_cluster import LocalCluster
from orlop.cli.options import AMOUNT, SIZE
from orlop.cli.output import json_option, say, show, show_json, show_table
from orlop.client import Client, Unavailable, home
from orlop.model.units import plural


def client_for_deploy() -> Client:
    """With no cluster selected and none running, a deploy starts the local one."""
    cluster = LocalCluster()
    if home.is_local_meant() and not cluster.pid("server"):
        count = cluster.start()
        say(f"Started a local cluster of {plural(count, 'node')} (`orlop local stop` ends it)")
    return Client()


@click.group()
def local() -> None:
    """A server and agents on this machine. It needs no root, and changes no route or firewall rule."""


@local.command()
@click.option("--nodes", type=click.IntRange(1, 64), help="How many agents. At first, one.")
@click.option("--cpus", type=AMOUNT, help="Cores that each offers. At first, the machine's.")
@click.option("--memory", type=SIZE, help="Memory that each offers. At first, the machine's.")
@click.option("--libvirt", metavar="URI", help="Also run guests, on this daemon, such as qemu:///session.")
@click.option("--vm-emulate/--vm-kvm", default=None, help="Emulate guests, which is slow. At first, KVM.")
def start(
    nodes: int | None, cpus: float | None, memory: float | None, libvirt: str | None, vm_emulate: bool | None
) -> None:
    """Start whichever of the local cluster's processes are not running."""
    cluster = LocalCluster()
    count = cluster.start(nodes, cpus, memory, libvirt, vm_emulate)
    if nodes and nodes < count:
        say(f"warning: the cluster keeps its {count} nodes; use another ORLOP_HOME for a smaller one")
    say(f"The local cluster has {plural(count, 'node')}")
    show(cluster.url)


@local.command()
@json_option
def status(as_json: bool) -> None:
    """Show the local cluster's address and processes. One that is not running has no pid."""
    cluster = LocalCluster()
    if not cluster.node_names:
        raise Unavailable(
            f"there is no local cluster in {home.home()}", "Start one with `orlop local start`."
        )
    server, agents = cluster.pid("server"), {name: cluster.pid(name) for name in cluster.node_names}
    logs = {name: cluster.log(name) for name in ("server", *agents)}
    for machine in cluster.bought():
        agents[machine.name], logs[machine.name] = machine.pid(), machine.log
    if as_json:
        running = {name: pid for name, pid in agents.items() if pid}
        show_json({"url": cluster.url, "server_pid": server, "agent_pids": running})
        return
    show(cluster.url)
    rows = ((name, pid or "not running", logs[name]) for name, pid in ({"server": server} | agents).items())
    show_table(("PROCESS", "PID", "LOG"), rows)


@local.command()
def stop() -> None:
    """Stop the local cluster and its tasks. Its state stays, and `start` brings the tasks back."""
    LocalCluster().stop()
    say("The local cluster is stopped")
