"""The agent's line to its keeper, which it starts whenever there is none."""

import asyncio
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from orlop.agent.drivers.process.keeper import PROTOCOL, SOCKET, View, cgroups
from orlop.agent.drivers.process.keeper.loop import Message
from orlop.model.errors import OrlopError, Unavailable, error_from_code

_PYTHON = (sys.executable, "-I", "-S", "-X", "utf8")
_BOOTSTRAP = "import sys; sys.path.append(sys.argv[1]); from keeper.main import main; main()  # orlop keeper"
_LAUNCH_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS")
_KEEPER_LOG = "keeper.log"
_PATIENCE_S = 30
_ATTEMPTS = 8


def encode(message: Message) -> bytes:
    return json.dumps(message).encode() + b"\n"


def error_in(reply: Message) -> OrlopError | None:
    return error_from_code(**reply["error"]) if "error" in reply else None


def dial(directory: Path) -> socket.socket:
    # A socket's path has at most 107 bytes, so we go by way of a descriptor.
    folder = os.open(directory, os.O_PATH)
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        peer.connect(f"/proc/self/fd/{folder}/{SOCKET}")
    except OSError:
        peer.close()
        raise
    finally:
        os.close(folder)
    return peer


class Link:
    def __init__(self, directory: Path, warn: Callable[[str], None]) -> None:
        self.views: dict[str, View] = {}  # Up to date while connected.
        self._directory = directory
        self._warn = warn
        self._connecting = asyncio.Lock()
        self._closed = True
        self._writer: asyncio.StreamWriter | None = None
        self._listener: asyncio.Task[None] | None = None
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[Message | None]] = {}
        self._changes: dict[str, asyncio.Event] = {}

    async def open(self) -> None:
        self._closed = False
        await self.connect()

    async def close(self) -> None:
        self._closed = True
        async with self._connecting:
            self._hang_up()
            if self._listener:
                self._listener.cancel()
                await asyncio.wait([self._listener])

    async def connect(self) -> None:
        async with self._connecting:
            if self._closed:
                raise Unavailable("the process driver is closed")
            if self._writer:
                return
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    await self._find_keeper()
            except TimeoutError:
                raise Unavailable(
                    f"the keeper in {self._directory} does not answer", "Kill it; its tasks will be adopted."
                ) from None
            except OSError as error:
                raise Unavailable(f"cannot start a keeper in {self._directory}: {error.strerror}") from error

    async def ask(self, op: str, **arguments: Any) -> Message:
        """Returns the reply, which may hold an error. A keeper's successor is asked again, which is safe."""
        for _ in range(3):
            await self.connect()
            writer = self._writer
            assert writer
            number = next(self._ids)
            answered: asyncio.Future[Message | None] = asyncio.get_running_loop().create_future()
            self._replies[number] = answered
            writer.write(encode({"op": op, "id": number, **arguments}))
            try:
                async with asyncio.timeout(_PATIENCE_S):
                    if (reply := await answered) is not None:
                        return reply
            except TimeoutError:
                # It may yet do as asked, so the views cannot be trusted until it has said hello again.
                if self._listener and self._writer is writer:
                    self._listener.cancel()
                    self._hang_up()
            finally:
                del self._replies[number]
        raise Unavailable("the keeper ends again and again", f"See {self._directory / _KEEPER_LOG}.")

    async def tell(self, op: str, **arguments: Any) -> None:
        if error := error_in(await self.ask(op, **arguments)):
            raise error

    async def until_over(self, task_id: str, run_id: str) -> View | None:
        """Waits for the end of that run, and returns the last that was seen of the task."""
        while True:
            await self.connect()
            view = self.views.get(task_id)
            if view is None or view["ending"] or view["run_id"] != run_id:
                return view
            await self._changes.setdefault(task_id, asyncio.Event()).wait()

    async def _find_keeper(self) -> None:
        for attempt in range(_ATTEMPTS):
            try:
                peer = dial(self._directory)
            except (FileNotFoundError, ConnectionRefusedError):
                peer = await _launch(self._directory)
            if await self._greet(peer):
                return
            await asyncio.sleep(0.02 * 2**attempt)  # Another keeper is just coming or going.
        raise Unavailable("the keeper does not start", f"See {self._directory / _KEEPER_LOG}.")

    async def _greet(self, peer: socket.socket) -> bool:
        reader, writer = await asyncio.open_unix_connection(sock=peer, limit=2**28)
        try:
            writer.write(encode({"op": "hello", "id": next(self._ids)}))
            if (hello := await receive(reader)) is None:
                return False
            if hello["protocol"] != PROTOCOL:
                raise Unavailable(
                    f"the keeper speaks protocol {hello['protocol']}, and this agent only {PROTOCOL}",
                    f"Upgrade the agent, or kill process {hello['pid']}; its tasks will be adopted.",
                )
            self.views, self._writer = hello["tasks"], writer
            self._listener = asyncio.create_task(self._listen(reader))
            return True
        finally:
            if self._writer is not writer:
                writer.close()

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        while (message := await receive(reader)) is not None:
            if "changed" in message:
                self._note_change(message["changed"], message["view"])
            elif (answered := self._replies.get(message["id"])) and not answered.done():
                answered.set_result(message)
        self._hang_up()
        if not self._closed:
            self._warn(
                "the keeper of process tasks ended; the exit codes of those now running will be unknown"
            )
            with suppress(Unavailable):  # At once, since tasks block when nobody reads their output.
                await self.connect()

    def _note_change(self, task_id: str, view: View | None) -> None:
        if view:
            self.views[task_id] = view
        else:
            self.views.pop(task_id, None)
        if change := self._changes.pop(task_id, None):
            change.set()

    def _hang_up(self) -> None:
        if self._writer:
            self._writer.close()
            self._writer = None
        for answered in self._replies.values():
            if not answered.done():
                answered.set_result(None)
        while self._changes:
            self._changes.popitem()[1].set()


async def receive(reader: asyncio.StreamReader) -> Message | None:
    """None once the keeper has gone."""
    try:
        message: Message = json.loads(await reader.readuntil())
    except (asyncio.IncompleteReadError, ConnectionError):
        return None
    return message


async def _launch(directory: Path) -> socket.socket:
    # The folder is named only for the sake of people who read `ps`.
    command = [*_PYTHON, "-c", _BOOTSTRAP, str(Path(__file__).parent), str(directory)]
    ours, theirs = socket.socketpair()
    try:
        with theirs:
            scope = _scope_command()
            # systemd may refuse us a scope, and a keeper that sets no limits is better than none.
            if not scope or await _run([*scope, *command], directory, theirs):
                await _run(command, directory, theirs)
    except BaseException:
        ours.close()
        raise
    return ours


async def _run(command: list[str], directory: Path, connection: socket.socket) -> int:
    with open(directory / _KEEPER_LOG, "ab") as log:
        launcher = subprocess.Popen(
            command,
            stdin=connection.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=log,
            cwd=directory,
            env={name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ},
            start_new_session=True,
        )
    return await asyncio.to_thread(launcher.wait)


def _scope_command() -> list[str]:
    """What runs a command in a cgroup that systemd delegates to it, where that is needed for limits."""
    if not (os.path.isdir("/run/systemd/system") and shutil.which("systemd-run") and cgroups.wants_scope()):
        return []
    return [
        "systemd-run",
        "--user" if os.geteuid() else "--system",
        "--scope",
        "--quiet",
        "--collect",
        "--no-ask-password",
        f"--unit={cgroups.SCOPE_PREFIX}{os.urandom(6).hex()}",
        "--description=Orlop process tasks",
        "--property=Delegate=yes",
        "--property=TasksMax=infinity",
    ]
