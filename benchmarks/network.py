"""Throughput between containers on two nodes, beside Docker Swarm's overlay.

Two real engines in network namespaces run both Orlop and Swarm, each on plain VXLAN. iperf3 sends one TCP
stream to a service's name, in rounds that take turns. It needs root and the packages of tests/lab.
"""

import json
import statistics
from contextlib import suppress

from benchmarks._report import Report, options
from tests.lab import Host, Lab
from tests.lab.cluster import Cluster
from tests.lab.images import from_debian
from tests.support import until

_SERVER, _CLIENT = "iperf3 --server", "sleep 86400"


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seconds", type=int, default=2, help="of each side's turn in a round")
    arguments, report = parser.parse_args(), Report()
    with Lab(2) as lab, Cluster(lab) as cluster:
        image = lab.push("iperf:1", from_debian("iperf3"), StopSignal="SIGKILL")
        clients = {"Orlop": _on_orlop(cluster, image), "Swarm": _on_swarm(lab, image)}
        rates: dict[str, list[float]] = {side: [] for side in clients}
        for side, client in clients.items():
            until(lambda client=client: _is_answered(lab.hosts[0], client), f"the server on {side}")
        for number in range(arguments.rounds):
            for side in sorted(clients, reverse=number % 2 == 1):
                rates[side].append(_measure(lab.hosts[0], clients[side], arguments.seconds))
    report.section(f"One TCP stream across two nodes, the median of {arguments.rounds} rounds")
    for side, found in rates.items():
        report.figure(
            f"{side} ({min(found):.1f} to {max(found):.1f})", statistics.median(found), "Gbit/s", digits=1
        )
    share = statistics.median(ours / theirs for ours, theirs in zip(*rates.values(), strict=True))
    report.figure("Orlop's share of Swarm's in the same round", 100 * share, "%", at_least=90)
    report.finish(arguments.check)


def _on_orlop(cluster: Cluster, image: str) -> str:
    """Through the service's virtual address, as by default. Returns the client's container."""
    services = {
        name: {"image": image, "command": command, "x-orlop": {"target": node}}
        for name, command, node in (("client", _CLIENT, "h1"), ("server", _SERVER, "h2"))
    }
    cluster.up(json.dumps({"services": services}))
    return str(cluster.lab.hosts[0].docker("ps", "-q", "--filter", "label=orlop.service=client"))


def _on_swarm(lab: Lab, image: str) -> str:
    """With `dnsrr`, which spares it its own balancer."""
    manager, worker = lab.hosts
    manager.docker("swarm", "init", "--advertise-addr", manager.address)
    token = manager.docker("swarm", "join-token", "-q", "worker")
    worker.docker("swarm", "join", "--token", token, f"{manager.address}:2377")
    manager.docker("network", "create", "--driver", "overlay", "peer")
    for name, command, node in (("client", _CLIENT, "h1"), ("server", _SERVER, "h2")):
        flags = f"--name {name} --network peer --endpoint-mode dnsrr --constraint node.hostname=={node}"
        manager.docker("service", "create", "--detach", *flags.split(), image, *command.split())
    label = "label=com.docker.swarm.service.name=client"
    return str(until(lambda: manager.docker("ps", "-q", "--filter", label), "Swarm's client"))


def _is_answered(host: Host, container: str) -> bool:
    with suppress(AssertionError, KeyError):
        return _measure(host, container, 1) > 0
    return False


def _measure(host: Host, container: str, seconds: int) -> float:
    flags = f"--client server --time {seconds} --connect-timeout 3000 --json"
    result = json.loads(host.docker("exec", container, "iperf3", *flags.split()))
    return float(result["end"]["sum_received"]["bits_per_second"]) / 1e9


if __name__ == "__main__":
    main()
