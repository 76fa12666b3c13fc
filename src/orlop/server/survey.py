"""A running summary of the committed state, for the dashboard, `orlop top` and the metrics.

Walking 100,000 tasks for each of them would hold up heartbeats. So a commit only marks rows as stale, they
are worked out again a few milliseconds at a time when somebody asks, and a caller is sent only those that
have changed since it last asked. Until the first caller comes, none of this costs anything.
"""

import asyncio
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from orlop.control import overview
from orlop.control.core import Plan
from orlop.control.overview import Key, Row
from orlop.control.state import State
from orlop.model.overview import NodeLoad
from orlop.server.slices import in_slices
from orlop.server.writer import Writer

_MOST_GONE = 10_000


class _Entry(NamedTuple):
    version: int
    row: Row | None
    encoded: msgspec.Raw


class Survey:
    def __init__(self, writer: Writer, links: Mapping[str, object]) -> None:
        self._writer = writer
        self._links = links
        self._connected: set[str] = set()
        self._entries: dict[Key, _Entry] = {}  # The latest change is last.
        self._stale: set[Key] = set()
        self._lock = asyncio.Lock()
        self._series = ""  # Versions mean nothing outside it.
        self._version = self._gone = 0
        self.is_whole = False  # Every row has been worked out at least once.

    async def refresh(self) -> None:
        """Takes in all that was committed before the call."""
        async with self._lock:
            if not self._series:
                await self._writer.read(self._begin)
            self._stale.update(("nodes", name) for name in self._connected.symmetric_difference(self._links))
            self._connected = set(self._links)
            due, self._stale = self._stale, set()
            try:
                await in_slices(self._writer, due, self._work_out)
            finally:
                self._stale |= due
            self.is_whole = True
            if self._gone > _MOST_GONE:
                self._entries = {key: entry for key, entry in self._entries.items() if entry.row}
                self._series, self._gone = secrets.token_hex(4), 0

    def rows(self) -> list[Row]:
        return [entry.row for entry in self._entries.values() if entry.row]

    def since(self, cursor: str) -> dict[str, Any]:
        """The fields of an `Overview`, with its rows already encoded."""
        series, _, version = cursor.partition(".")
        whole = series != self._series or not (version.isascii() and version.isdigit() and len(version) < 20)
        seen = 0 if whole else int(version)
        tables: dict[str, dict[str, msgspec.Raw]] = {"pools": {}, "nodes": {}, "services": {}}
        for (table, name), entry in reversed(self._entries.items()):
            if entry.version <= seen:
                break
            if entry.row or not whole:
                tables[table][name] = entry.encoded
        return {"cursor": f"{self._series}.{self._version}", "whole": whole, "time": time.time(), **tables}

    def _begin(self, state: State) -> None:
        self._series = secrets.token_hex(4)
        self._writer.on_commit.append(self._note)
        self._writer.on_reload.append(self._doubt_everything)
        self._doubt_everything()

    def _doubt_everything(self) -> None:
        self._stale.update(self._entries, overview.all_keys(self._writer.control.state))

    def _note(self, plan: Plan) -> None:
        state = self._writer.control.state
        self._stale.update(overview.touched(state, plan.changes))
        if len(self._stale) > len(self._entries) + len(state.nodes) + len(state.services) + _MOST_GONE:
            self._stale.clear()  # Nobody has asked for long, and most of these have come and gone.
            self._doubt_everything()

    def _work_out(self, state: State, key: Key) -> None:
        row = overview.row(state, key)
        if isinstance(row, NodeLoad) and row.node.name in self._connected:
            row = replace(row, node=replace(row.node, connected=True))
        encoded = msgspec.Raw(msgspec.json.encode(row))
        earlier = self._entries.get(key)
        if earlier.encoded == encoded if earlier else row is None:
            return
        if isinstance(row, NodeLoad):
            row = replace(row, shares=[])  # Most of the memory, and only ever sent.
        self._version += 1
        self._gone += row is None
        self._entries.pop(key, None)
        self._entries[key] = _Entry(self._version, row, encoded)
