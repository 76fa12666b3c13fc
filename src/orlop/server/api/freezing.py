"""Pausing tasks, and suspending guests."""

from typing import Annotated

import msgspec

from orlop.control import freezing, views
from orlop.control.state import State
from orlop.model.views import ServicesRequest, TaskView
from orlop.server.routing import Call, Routes

routes = Routes()

_COMMANDS = {
    "pause": freezing.pause,
    "unpause": freezing.unpause,
    "suspend": freezing.suspend,
    "resume": freezing.resume,
}


@routes.add("POST", "/apps/{app}/{action:pause|unpause|suspend|resume}", role="deployer")
async def freeze(call: Call) -> Annotated[msgspec.Raw, list[TaskView]]:
    """Pause or unpause tasks, or suspend or resume guests.

    `services` may also name slots, such as web.2. The answer has the tasks that are now on their way.
    """
    body, command = await call.body(ServicesRequest), _COMMANDS[call.path("action")]

    def begin(state: State) -> list[TaskView]:
        task_ids = command(state, call.path("app"), body.services)
        return [views.task_view(state, state.tasks[task_id]) for task_id in task_ids]

    return await call.write(begin)
