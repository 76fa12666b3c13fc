"""Paces the sending of orders, which for a large deploy costs more than deciding and storing it did.

Were thousands of streams written at once, every request and heartbeat would wait behind them. So they take
turns, a few at a time. A long line also stands back, briefly, while callers' writes keep coming: the orders
that those add go out in the same message.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable

from orlop.server.writer import LONGEST_DEFERRAL_S, Writer

_AT_ONCE = 32
_PAUSE_S = 0.01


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
        is_overdue = time.monotonic() - next(iter(line.values())) > LONGEST_DEFERRAL_S
        if len(line) > _AT_ONCE and self._writer.has_callers and not is_overdue:
            loop.call_later(_PAUSE_S, self._take_turn)
            return
        for _ in range(min(len(line), _AT_ONCE)):
            line.popitem(last=False)[0]()
        if line:
            loop.call_soon(self._take_turn)
