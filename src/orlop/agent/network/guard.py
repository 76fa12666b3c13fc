"""Keeps the network closed when somebody flushes the node's firewall.

`nft flush ruleset`, with which many a firewall's file begins, takes away our rules and Docker's alike. The
kernel spares only a table that a living process owns. So an idle `nft` owns one, which drops
whatever our main table has not marked. It reads its orders from a FIFO, and outlives the agent.
"""

import asyncio
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from orlop.agent.network import tools
from orlop.agent.network.rules import LINKS, MARK

TABLE = "inet orlop-guard"

# It comes after all others, and takes the mark off: VXLAN looks up the route anew for each marked packet.
_CHAIN = (
    "type filter hook forward priority 1000; "
    f"meta mark & {MARK} != 0 meta mark set meta mark ^ {MARK} accept; "
    f'oifname "{LINKS}*" drop;'
)
_CREATION = f"add table {TABLE} {{ flags owner; chain forward {{ {_CHAIN} }}; }}"


class Guard:
    def __init__(self, directory: Path) -> None:
        self._fifo = directory / "guard"
        self._process: subprocess.Popen[bytes] | None = None

    def keep(self) -> None:
        """A kernel before 5.13 has no owned tables. `orlop doctor` then says so."""
        if self._tell(""):
            return
        with suppress(FileExistsError):
            os.mkfifo(self._fifo, 0o600)
        if self._process:
            self._process.poll()
        orders = os.open(self._fifo, os.O_RDWR)  # Being a writer too, it never reads an end.
        try:
            self._process = subprocess.Popen(
                [tools.find("nft") or "nft", "--interactive"],
                stdin=orders,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={"HOME": str(self._fifo.parent)},  # For its history.
                start_new_session=True,
            )
        finally:
            os.close(orders)
        self._tell(f"{_CREATION}\n")

    async def end(self) -> None:
        self._tell("quit\n")
        for _ in range(200):
            if not self._tell(""):
                break
            await asyncio.sleep(0.05)

    def _tell(self, text: str) -> bool:
        """False if nobody listens."""
        try:
            fifo = os.open(self._fifo, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        with suppress(OSError):
            os.write(fifo, text.encode())
        os.close(fifo)
        return True
