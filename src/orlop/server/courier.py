"""Paces the sending of orders, which for a large deploy costs more than deciding and storing it did.

Were thousands of streams written at once, every request and heartbeat would wait behind them. So they take
turns, a few at a time. A long line also stands back, briefly, while callers' writes keep coming: the orders
that those add go out in the same message.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from orlop.server.writer import Writer

_AT_ONCE = 32


class Courier:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._line = OrderedDict[Callable[[], None], float]()  # With when each began to wait.

    def add(self, send: Callable[[], None]) -> None:
        if not self._line:
            asyncio.get_running_loop().call_soon(self._take_turn)
        self._line.setdefault(send, time.monotonic())

    def _take_turn(self) -> None:
        loop, line = asyncio.get_running_loop(), self._line
        if wait_s := self._writer.deferral_s(len(line), next(iter(line.values()))):
            loop.call_later(wait_s, self._take_turn)
            return
        for _ in range(min(len(line), _AT_ONCE)):
            line.popitem(last=False)[0]()
        if line:
            loop.call_soon(self._take_turn)
