"""Applies our nftables tables, and keeps the few iptables rules that let their verdicts stand."""

import re
from collections.abc import Collection

import structlog

from orlop.agent.network import tools
from orlop.agent.network.rules import CALLED, LINKS, MARK, TABLE
from orlop.agent.network.ruleset import Ruleset, deletion, script
from orlop.model.errors import Unavailable

_COMMENT = "-m comment --comment orlop"
# Each as `iptables -S` prints it.
_ACCEPT = f"-m mark --mark {MARK:#x}/{MARK:#x} {_COMMENT} -j ACCEPT"
_FORWARD = (_ACCEPT, f"-o {LINKS}+ {_COMMENT} -j DROP")
_CHAINS = ("INPUT", "DOCKER-USER", "FORWARD")
_REPLY_SOURCE = re.compile(r"src=.* src=(\S+)")

log = structlog.get_logger()


class Table:
    """One of our tables in the kernel. Its chain `witness` shows whether it is still as we left it."""

    def __init__(self, name: str, witness: str) -> None:
        self._name, self._witness = name, witness
        self._applied: Ruleset | None = None
        self._listed = ""

    async def apply(self, table: Ruleset) -> None:
        old, self._applied = self._applied, None
        try:
            if changes := script(old, table):
                await tools.run("nft", "-f", "-", input=changes)
        except Unavailable as error:
            if old is None:
                raise
            log.warning("an nftables table was not as it was left, and is made anew", cause=str(error))
            await self.apply(table)
            return
        if old is None or old.chains[self._witness] != table.chains[self._witness]:
            self._listed = await self._list()
        self._applied = table

    async def verify(self) -> None:
        """Reloading the node's firewall may have flushed it. The next `apply` then makes it anew."""
        if self._applied and await self._list() != self._listed:
            self._applied = None

    async def _list(self) -> str:
        return (
            await tools.attempt("nft", "--terse", "list", "chain", *self._name.split(), self._witness) or ""
        )


async def remove_table(name: str) -> None:
    if tools.find("nft"):
        await tools.run("nft", "-f", "-", input=deletion(name))


async def ensure_iptables() -> None:
    if tools.find("iptables"):
        rules = await _iptables_rules()
        await _ensure("INPUT", rules["INPUT"], (_ACCEPT,))
        # Docker puts its own rules ahead of all in FORWARD, except for this chain, which is its users'.
        chain = "DOCKER-USER" if "-j DOCKER-USER" in rules["FORWARD"] else "FORWARD"
        await _ensure(chain, rules[chain], _FORWARD)


async def clear_iptables() -> None:
    if tools.find("iptables"):
        for chain, rules in (await _iptables_rules()).items():
            await _delete_ours(chain, rules)


async def was_called(address: str) -> bool:
    """Whether this node has passed it a new connection in the last few seconds."""
    return (
        await tools.attempt("nft", "get", "element", *TABLE.split(), CALLED, f"{{ {address} }}") is not None
    )


async def forget_flows(addresses: Collection[str]) -> None:
    """A UDP client that keeps sending would otherwise stay with a task that has gone, for ever."""
    balanced = ("-p", "udp", "--dst-nat")
    flows = await tools.attempt("conntrack", "-L", *balanced) or ""
    for address in set(_REPLY_SOURCE.findall(flows)).intersection(addresses):
        await tools.attempt("conntrack", "-D", *balanced, "--reply-src", address)


async def _iptables_rules() -> dict[str, list[str]]:
    lines = (await tools.run("iptables", "--wait", "-S")).splitlines()
    return {
        chain: [line.removeprefix(f"-A {chain} ") for line in lines if line.startswith(f"-A {chain} ")]
        for chain in _CHAINS
    }


async def _ensure(chain: str, rules: list[str], wanted: tuple[str, ...]) -> None:
    if tuple(rule for rule in rules if _COMMENT in rule) == wanted:
        return
    await _delete_ours(chain, rules)
    theirs = [rule for rule in rules if _COMMENT not in rule]
    # An operator's own rules in DOCKER-USER keep the first word, as they have for Docker's ports.
    first = len(theirs) - (theirs[-1:] == ["-j RETURN"]) if chain == "DOCKER-USER" else 0
    for position, rule in enumerate(wanted, first + 1):
        await tools.run("iptables", "--wait", "-I", chain, position, *rule.split())


async def _delete_ours(chain: str, rules: list[str]) -> None:
    for rule in rules:
        if _COMMENT in rule:
            await tools.run("iptables", "--wait", "-D", chain, *rule.split())
