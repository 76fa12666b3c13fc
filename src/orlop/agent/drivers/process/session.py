"""A command inside a task. The keeper starts it, on pipes or a terminal whose other ends we hold."""

import asyncio
import fcntl
import os
import socket
import struct
import termios
from contextlib import ExitStack, suppress
from pathlib import Path

from orlop.agent.drivers.base import STDERR, STDOUT
from orlop.agent.drivers.process.keeper.loop import Message
from orlop.agent.drivers.process.link import dial, encode, error_in, receive
from orlop.model.errors import Unavailable

_END_OF_INPUT = b"\x04"


class ProcessSession:
    def __init__(self, tty: bool) -> None:
        self._tty = tty
        self._input: int | None = None
        self._outputs: dict[int, int] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._code: int | None = None
        self._over = False
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()

    async def open(self, directory: Path, request: Message, stdin: bool) -> None:
        try:
            with ExitStack() as theirs:
                stdio = self._open_terminal(theirs) if self._tty else self._open_pipes(theirs)
                peer = dial(directory)
                reader, self._writer = await asyncio.open_unix_connection(sock=peer)
                socket.send_fds(peer, [b"\n"], stdio)
            if not stdin and not self._tty:
                await self.close_input()
            self._writer.write(encode({"op": "execute", "id": 0, **request}))
            # The end of a quick command may be reported before its start.
            while (reply := await receive(reader)) is not None and "id" not in reply:
                self._code = reply["code"]
            if reply is None:
                raise Unavailable("the keeper ended before it ran the command", "Try again.")
            if error := error_in(reply):
                raise error
            self._listener = asyncio.create_task(self._listen(reader))
        except OSError as error:
            raise Unavailable(f"cannot ask the keeper to run a command: {error.strerror}") from error
        finally:
            if not self._listener:
                await self.close()

    async def read(self) -> tuple[int, bytes] | None:
        loop = asyncio.get_running_loop()
        await asyncio.sleep(0)  # Endless output must not starve the rest of the agent.
        while True:
            if piece := self._read_now():
                return piece
            # We do not wait for the pipes to close, since something in the background may hold them open.
            if self._over:
                return None
            self._readable.clear()
            for descriptor in self._outputs.values():
                loop.add_reader(descriptor, self._readable.set)
            try:
                await self._readable.wait()
            finally:
                for descriptor in self._outputs.values():
                    loop.remove_reader(descriptor)

    async def write(self, data: bytes) -> None:
        while data and self._input is not None and not self._over:
            try:
                data = data[os.write(self._input, data) :]
            except BlockingIOError:
                await self._until_writable(self._input)
            except OSError:
                return  # It reads no more.

    async def close_input(self) -> None:
        if self._tty:
            await self.write(_END_OF_INPUT)
        else:
            self._drop_input()

    async def resize(self, rows: int, columns: int) -> None:
        if self._tty and self._input is not None:
            with suppress(struct.error):  # No terminal has such a size.
                fcntl.ioctl(self._input, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    async def wait(self) -> int:
        assert self._listener
        await asyncio.wait([self._listener])
        if self._code is None:
            raise Unavailable("the command's exit code is unknown, because the line to the keeper closed")
        return self._code

    async def close(self) -> None:
        if self._writer:
            self._writer.close()  # At which the keeper kills the command.
        self._end()
        self._drop_input()
        while self._outputs:
            descriptor = self._outputs.popitem()[1]
            asyncio.get_running_loop().remove_reader(descriptor)
            os.close(descriptor)
        if self._listener:
            self._listener.cancel()
            await asyncio.wait([self._listener])

    def _open_terminal(self, theirs: ExitStack) -> list[int]:
        self._outputs[STDOUT], terminal = os.openpty()
        theirs.callback(os.close, terminal)
        self._input = os.dup(self._outputs[STDOUT])
        os.set_blocking(self._input, False)
        return [terminal] * 3

    def _open_pipes(self, theirs: ExitStack) -> list[int]:
        their_input, self._input = os.pipe()
        theirs.callback(os.close, their_input)
        stdio = [their_input]
        for stream in (STDOUT, STDERR):
            self._outputs[stream], their_output = os.pipe()
            theirs.callback(os.close, their_output)
            stdio.append(their_output)
        for ours in (self._input, *self._outputs.values()):
            os.set_blocking(ours, False)
        return stdio

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        if self._code is None and (message := await receive(reader)):
            self._code = message["code"]
        self._end()

    def _end(self) -> None:
        self._over = True
        self._readable.set()
        self._writable.set()

    def _read_now(self) -> tuple[int, bytes] | None:
        for stream, descriptor in list(self._outputs.items()):
            data = b""
            with suppress(OSError):  # A terminal's way to report its end.
                try:
                    data = os.read(descriptor, 2**16)
                except BlockingIOError:
                    continue
            del self._outputs[stream]
            if data:
                self._outputs[stream] = descriptor  # Now last, so that the streams take turns.
                return stream, data
            os.close(descriptor)
        return None

    async def _until_writable(self, descriptor: int) -> None:
        loop = asyncio.get_running_loop()
        self._writable.clear()
        loop.add_writer(descriptor, self._writable.set)
        try:
            await self._writable.wait()
        finally:
            if self._input is not None:
                loop.remove_writer(descriptor)

    def _drop_input(self) -> None:
        if self._input is not None:
            asyncio.get_running_loop().remove_writer(self._input)
            os.close(self._input)
            self._input = None
            self._writable.set()
