"""One agent's stream. What waits in either direction is merged, not queued, so a slow agent costs a bounded
amount of memory and holds up nobody else."""

import asyncio
from collections.abc import Callable, Mapping

import msgspec
from aiohttp import web

from orlop.control.reports import apply_report
from orlop.model.errors import OrlopError, Unavailable
from orlop.model.network import News
from orlop.model.status import Desired
from orlop.model.wire import Assignment, Bundle, Fence, Heartbeat, Message, Orders, Refusal, Report
from orlop.server.courier import Courier
from orlop.server.writer import Writer

_ENCODER = msgspec.msgpack.Encoder()
_RETRY_S = 1.0


class Link:
    def __init__(
        self,
        name: str,
        socket: web.WebSocketResponse,
        drop: Callable[[], None],
        writer: Writer,
        courier: Courier,
    ) -> None:
        self.name = name
        self.closed = asyncio.get_running_loop().create_future()
        self.trial_blobs: set[str] = set()  # It may fetch these although no task of its own needs them yet.
        self._socket = socket
        self._drop = drop
        self._writer = writer
        self._courier = courier
        self._fence = writer.control.fence
        self._whole = True
        self._tasks: dict[str, Assignment | None] = {}
        self._bundles: dict[str, Bundle] = {}
        self._directory: News = {}
        self._messages: list[Message] = []
        self._sender: asyncio.Task[None] | None = None
        self._report: Report | None = None
        self._is_reporting = False

    def order(
        self,
        fence: Fence,
        tasks: Mapping[str, Assignment | None],
        bundle: Callable[[str], Bundle],
        *news: News,
    ) -> None:
        self._fence = fence
        self._tasks.update(tasks)
        for part in news:
            self._directory.update(part)
        for task in tasks.values():
            # A stop may come with a new revision, for its grace period.
            if task and task.desired is not Desired.REMOVE:
                self._bundles[task.revision] = bundle(task.revision)
        self._courier.add(self._start_sending)

    def send(self, message: Message) -> None:
        if not (isinstance(message, Heartbeat) and self._messages):
            self._messages.append(message)
            self._start_sending()

    def refuse(self, error: OrlopError) -> None:
        """Tells the agent why, and then ends the stream."""
        self.send(Refusal(error.code, error.message, error.hint))

    def close(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)
            self._drop()

    def report(self, report: Report) -> None:
        self._report = self._report.then(report) if self._report else report
        self._start_reporting()

    def _start_sending(self) -> None:
        if self._sender is None and not self.closed.done():
            self._sender = asyncio.create_task(self._send_all())

    async def _send_all(self) -> None:
        try:
            while message := self._next_message():
                await self._socket.send_bytes(_ENCODER.encode(message))
                if isinstance(message, Refusal):
                    await self._socket.close()
        except OSError:
            self.close()
        finally:
            self._sender = None

    def _next_message(self) -> Message | None:
        # Orders go first, so that an errand never arrives ahead of the task that it is about.
        if not (self._whole or self._tasks or self._directory):
            return self._messages.pop(0) if self._messages else None
        orders = Orders(
            self._fence,
            self._whole,
            tuple(filter(None, self._tasks.values())),
            tuple(key for key, task in self._tasks.items() if task is None),
            self._bundles,
            self._directory,
            self._writer.settings.heartbeat_s if self._whole else 0,
        )
        self._whole, self._tasks, self._bundles, self._directory = False, {}, {}, {}
        return orders

    def _start_reporting(self) -> None:
        if self._is_reporting or self._report is None:
            return
        report, self._report, self._is_reporting = self._report, None, True
        stored = self._writer.report(self.name, lambda state: apply_report(state, self.name, report))
        stored.add_done_callback(lambda _: self._reported(report, stored.exception()))

    def _reported(self, report: Report, error: BaseException | None) -> None:
        if isinstance(error, Unavailable) and not self.closed.done():
            self._report = report.then(self._report) if self._report else report
            asyncio.get_running_loop().call_later(_RETRY_S, self._report_again)
            return
        if error:
            self.refuse(
                error if isinstance(error, OrlopError) else OrlopError(f"its report failed: {error!r}")
            )
        self._is_reporting = False
        self._start_reporting()

    def _report_again(self) -> None:
        # After the close it could be stored later than what the agent says on its next stream.
        if not self.closed.done():
            self._is_reporting = False
            self._start_reporting()
