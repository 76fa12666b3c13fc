"""A node's own part of `orlop doctor`. Nothing here changes the machine."""

import json
import os
import random
import re
import socket
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from orlop.agent.drivers.docker.api import Api
from orlop.agent.drivers.docker.bridge import check_engine
from orlop.agent.drivers.docker.discovery import find_engine
from orlop.agent.network import guard, joining, tools
from orlop.agent.network.picture import View
from orlop.agent.network.probing import find_silent
from orlop.agent.network.rules import LINKS, MARK
from orlop.agent.network.tunnel import Underlay, inner_mtu
from orlop.model.errors import OrlopError
from orlop.model.network import NetworkSettings, gateway_of
from orlop.model.units import plural
from orlop.model.views import Check, Diagnosis

_MOST_PEERS = 20
_UFW = "ufw allow from {} to any port {} proto udp"
_IPTABLES = "iptables -I INPUT -s {} -p udp --dport {} -j ACCEPT"
_CONNTRACK = Path("/proc/sys/net/netfilter")
_TRIAL_TABLES = {
    "nf_tables and nft_nat": "add table inet t { chain c { type nat hook prerouting priority 0;"
    " fib daddr type local dnat ip to numgen random mod 1 map { 0 : 10.0.0.1 }; }; }",
    "nf_tables for bridges": "add table bridge t { chain c { type filter hook prerouting priority 0; }; }",
}


async def check_newcomer() -> Diagnosis:
    """A machine that has not joined, and so is held against the default settings."""
    settings = NetworkSettings()
    checks = [await _check_engine(), *await check_kernel(settings), *await check_routes(settings)]
    if not os.geteuid():
        checks += await check_firewall(settings, ())
    return Diagnosis(socket.gethostname(), checks)


async def check_kernel(settings: NetworkSettings) -> list[Check]:
    try:
        joining.check_machine()
    except OrlopError as error:
        return [Check("kernel", "fault", error.message, error.hint or "The cluster's network needs root.")]
    lacking = await _lacking_features(settings)
    faults = [Check("kernel", "fault", f"it lacks {name}", remedy) for name, remedy in lacking.items()]
    with suppress(OSError, ValueError):
        used, most = (int((_CONNTRACK / f"nf_conntrack_{name}").read_text()) for name in ("count", "max"))
        if used > 0.8 * most > 0:
            remedy = f"Run `sysctl -w net.netfilter.nf_conntrack_max={2 * most}`."
            faults.append(
                Check("kernel", "warning", f"it tracks {used} of at most {most} connections", remedy)
            )
    return faults or [Check("kernel", "ok", f"{os.uname().release} has all that the network needs")]


async def check_routes(settings: NetworkSettings) -> list[Check]:
    if route := joining.collision(settings.range, await tools.ip_show("route", "show")):
        message = f"the range {settings.range} collides with its route to {route}"
        return [Check("routes", "fault", message, "Choose another with `orlop network set --range`.")]
    return []


async def check_guard() -> list[Check]:
    if await tools.attempt("nft", "list", "table", *guard.TABLE.split()) is not None:
        return []
    message = "`nft flush ruleset` would lift all isolation until the agent has noticed"
    return [Check("firewall", "warning", message, "Use Linux 5.13 and nftables 1.0, or later ones.")]


async def check_firewall(settings: NetworkSettings, peers: Collection[str]) -> list[Check]:
    """It reads the rules only roughly, so it warns. Whether nodes reach each other is the proof."""
    port, checks = settings.tunnel_port, []
    sources = sorted(peers) if 0 < len(peers) <= _MOST_PEERS else ["NODES"]
    rules = await tools.attempt("iptables", "--wait", "-S") or ""
    is_shut = re.search(r"^-P INPUT DROP|^-A INPUT -j (DROP|REJECT)", rules, re.MULTILINE)
    if is_shut and not re.search(rf"-p udp .*\b{port}\b.* -j ACCEPT", rules):
        is_ufw = "-j ufw-user-input" in rules
        command = _UFW if is_ufw else _IPTABLES
        remedy = "\n".join(["Run:", *(command.format(source, port) for source in sources)])
        message = f"{'ufw' if is_ufw else 'iptables'} has no rule for the tunnel's port, {port}/udp"
        checks.append(Check("firewall", "warning", message, remedy))
    for table, chain, hook in await _closed_chains():
        text = await tools.attempt("nft", "list", "table", *table.split()) or ""
        body = await tools.attempt("nft", "list", "chain", *table.split(), chain) or ""
        needed = [f"meta mark and {MARK:#x} != 0 accept"] * (f"{MARK:#010x}" not in body)
        if hook == "input" and not re.search(rf"\b{port}\b", text):
            needed.append(f"ip saddr {{ {', '.join(sources)} }} udp dport {port} accept")
        if hook == "forward" and f'"{LINKS}' not in body:
            needed.append(f'iifname "{LINKS}0" accept')
        if needed:
            message = f"the chain {chain} of the nftables table {table} drops the network's packets"
            checks.append(Check("firewall", "warning", message, "\n".join(["Add to that chain:", *needed])))
    return checks or [Check("firewall", "ok", "no rule is seen to be in the way")]


async def check_reach(view: View, underlay: Underlay) -> list[Check]:
    assert view.site
    settings = view.site.settings
    chosen = random.sample(sorted(view.peers), min(len(view.peers), _MOST_PEERS))
    peers = {gateway_of(subnet): view.peers[subnet] for subnet in chosen}
    silent = await find_silent(dict.fromkeys(peers, 64))
    largest = {key: inner_mtu(settings, underlay.mtu, peers[key].mtu) for key in peers.keys() - silent}
    choked = await find_silent(largest)
    checks = []
    if silent:
        port = settings.tunnel_port
        remedy = (
            f"Check that they are up, and open {port}/udp both ways between all nodes, in any cloud firewall "
            f"too. With ufw, on each of them:\n{_UFW.format(underlay.address, port)}"
        )
        names = ", ".join(sorted(peers[key].node for key in silent))
        checks.append(Check("reach", "fault", f"no answer through the tunnel from {names}", remedy))
    if choked:
        names = ", ".join(sorted(peers[key].node for key in choked))
        remedy = "A link between them has a lower MTU. Give that to `orlop network set --mtu`."
        checks.append(Check("reach", "fault", f"only small packets get through to {names}", remedy))
    some = f" of {len(view.peers)}" if len(peers) < len(view.peers) else ""
    message = f"full-sized packets get through to {plural(len(peers), 'other node')}{some}"
    return checks or [Check("reach", "ok", message)] * bool(peers)


async def _check_engine() -> Check:
    try:
        api = await Api.connect(find_engine())
    except OrlopError as error:
        return Check("engine", "fault", error.message, error.hint)
    try:
        check_engine(api)
    except OrlopError as error:
        return Check("engine", "warning", error.message, error.hint)
    finally:
        await api.close()
    return Check(
        "engine", "ok", f"{'Podman' if api.podman else 'Docker'} {api.info.get('ServerVersion', '')} answers"
    )


async def _lacking_features(settings: NetworkSettings) -> dict[str, str]:
    """Each is tried in a network namespace that ends with the command."""

    async def works(program: str, *arguments: str) -> bool:
        return await tools.attempt("unshare", "--net", tools.find(program), *arguments) is not None

    lacking = {}
    if await works("ip", "link", "show"):
        trials: dict[str, tuple[str, ...]] = {name: ("nft", table) for name, table in _TRIAL_TABLES.items()}
        if settings.mode == "vxlan":
            trials["vxlan"] = ("ip", "link", "add", "name", "trial", "type", "vxlan", "id", "1")
        if settings.mode == "wireguard" and not tools.find("wireguard-go"):
            trials["wireguard"] = ("ip", "link", "add", "name", "trial", "type", "wireguard")
        remedy = "Install the kernel's extra modules, or use your distribution's usual kernel."
        lacking = {name: remedy for name, command in trials.items() if not await works(*command)}
    if not (Path("/proc/sys/net/bridge").exists() or await tools.attempt("modinfo", "br_netfilter")):
        lacking["br_netfilter"] = "Install that module."
    return lacking


async def _closed_chains() -> list[tuple[str, str, str]]:
    """Those of iptables, which have capitals, are left out: our own rules there open them."""
    listed = json.loads(await tools.attempt("nft", "--json", "list", "chains") or '{"nftables": []}')
    chains = [item["chain"] for item in listed["nftables"] if "chain" in item]
    return [
        (f"{chain['family']} {chain['table']}", chain["name"], chain["hook"])
        for chain in chains
        if chain.get("policy") == "drop" and chain["hook"] in ("input", "forward")
        if chain["family"] == "inet" or (chain["family"] == "ip" and not chain["name"].isupper())
    ]
