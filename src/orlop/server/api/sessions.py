"""`orlop exec`. Output and input are separate requests, so a plain HTTP client can do both at once."""

import asyncio
import secrets
from typing import Annotated

import msgspec
from aiohttp import web

from orlop.control import views
from orlop.control.state import State
from orlop.control.tasks import label
from orlop.model.errors import Conflict, Invalid, NotFound, OrlopError
from orlop.model.records import Task
from orlop.model.status import TaskState
from orlop.model.views import ExecRequest, Problem
from orlop.model.wire import FRAME_HEAD, MAX_FRAME_BYTES, Execute, Frame, pack_frame
from orlop.server.routing import Call, Routes, Streams

routes = Routes()


@routes.add("POST", "/tasks/{task}/exec", role="deployer")
async def execute(call: Call) -> Annotated[web.StreamResponse, Streams("application/octet-stream")]:
    """Run a command inside a task."""
    body = await call.body(ExecRequest)
    if not body.command:
        raise Invalid("there is no command")

    def note(state: State) -> Task:
        call.authorize(state)
        task = views.find_task(state, call.path("task"))
        if task.status.state is not TaskState.RUNNING:
            raise Conflict(f"{label(task)} is {task.status.state}, not running")
        state.record(
            "exec", f"{body.command[0][:200]} was run in {label(task)}", task.service, task.id, task.node
        )
        return task

    task = await call.server.writer.write(note, call.token.name)
    session_id = secrets.token_hex(16)
    async with call.server.channels.open(task.node, Execute(task.id, body)) as channel:
        call.server.sessions[session_id] = call.token.id, channel
        try:
            response = await call.stream("application/octet-stream", {"Orlop-Session": session_id})
            kind = None
            while kind not in (Frame.DONE, Frame.ERROR):
                try:
                    kind, data = await channel.receive()
                except OrlopError as error:
                    kind, data = (
                        Frame.ERROR,
                        msgspec.json.encode(Problem(error.code, error.message, error.hint)),
                    )
                await response.write(pack_frame(kind, data))
        finally:
            del call.server.sessions[session_id]
    return response


@routes.add("POST", "/sessions/{session}/input", role="deployer")
async def send_input(call: Call) -> Annotated[dict[str, str], Streams(takes="application/octet-stream")]:
    """Send a running command its input."""
    owner, channel = call.server.sessions.get(call.path("session"), ("", None))
    if channel is None or owner != call.token.id:
        raise NotFound("that command has ended")
    try:
        while True:
            kind, length = FRAME_HEAD.unpack(await call.request.content.readexactly(FRAME_HEAD.size))
            if kind not in (Frame.INPUT, Frame.RESIZE) or length > MAX_FRAME_BYTES:
                raise Invalid("the input is not made of input and resize frames of up to 1 MiB")
            await channel.send(kind, await call.request.content.readexactly(length))
    except asyncio.IncompleteReadError:
        return {}
