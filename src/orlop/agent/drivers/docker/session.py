"""A command that runs inside a container."""

import asyncio
from contextlib import suppress
from typing import Self

from aiodocker.stream import Stream

from orlop.agent.drivers.base import Command
from orlop.agent.drivers.docker.api import Api, Refused, end_with_output, half_close, route
from orlop.model.errors import Unavailable


class ExecSession:
    def __init__(self, api: Api, exec_id: str, stream: Stream) -> None:
        self._api = api
        self._id = exec_id
        self._stream = stream
        self._takes_input = True
        end_with_output(stream)

    @classmethod
    async def begin(cls, api: Api, container_id: str, command: Command) -> Self:
        body = {
            "Cmd": command.argv,
            "Env": [f"{name}={value}" for name, value in command.environment.items()],
            "User": command.user,
            "WorkingDir": command.working_dir,
            "Privileged": command.privileged,
            "Tty": command.tty,
            "AttachStdin": command.stdin,
            "AttachStdout": True,
            "AttachStderr": True,
        }
        exec_id = (await api.call("POST", route("containers", container_id, "exec"), body))["Id"]
        return cls(api, exec_id, await api.attach(exec_id, tty=command.tty))

    async def read(self) -> tuple[int, bytes] | None:
        with self._api.translating():
            message = await self._stream.read_out()
        return None if message is None else (message.stream, message.data)

    async def write(self, data: bytes) -> None:
        if self._takes_input:
            try:
                await self._stream.write_in(data)
            except (ConnectionError, AssertionError):  # aiodocker asserts that it is still connected.
                self._takes_input = False  # The command has ended, which `read` goes on to report.

    async def close_input(self) -> None:
        self._takes_input = False
        with suppress(OSError):
            half_close(self._stream)

    async def resize(self, rows: int, columns: int) -> None:
        with suppress(Refused):  # It has ended, or has no terminal.
            await self._api.call("POST", route("exec", self._id, "resize"), h=rows, w=columns)

    async def wait(self) -> int:
        # The output can end before the command does, and no engine has a call that waits for one.
        pause_s = 0.005
        while state := await self._api.find(route("exec", self._id, "json")):
            if not state["Running"] and state["ExitCode"] is not None:
                return int(state["ExitCode"])
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 2, 0.5)
        raise Unavailable("the task went away before the command's exit code was known")

    async def close(self) -> None:
        self._takes_input = False
        with suppress(OSError, AssertionError):
            await self._stream.close()
