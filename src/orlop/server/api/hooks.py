"""Hooks run with the server's own rights, so all of this is for admins."""

from typing import Annotated

import msgspec

from orlop.control import hooks
from orlop.model.hook_rules import check_hook
from orlop.model.hooks import HookSpec, HookView
from orlop.server.hook_calls import check_callable
from orlop.server.hooks import seal_hook
from orlop.server.routing import Call, Routes

routes = Routes()


@routes.add("GET", "/hooks")
async def list_hooks(call: Call) -> list[HookView]:
    """List hooks."""
    return await call.read(hooks.hook_views)


@routes.add("PUT", "/hooks/{hook}")
async def set_hook(call: Call) -> msgspec.Raw:
    """Add or replace a hook."""
    name, spec = call.path("hook"), await call.body(HookSpec)
    check_hook(name, spec)
    await check_callable(spec)
    hook = seal_hook(call.server.sealer, name, spec)
    return await call.write(lambda state: hooks.set_hook(state, hook))


@routes.add("DELETE", "/hooks/{hook}")
async def remove_hook(call: Call) -> Annotated[msgspec.Raw, dict[str, int]]:
    """Remove a hook."""
    force = call.flag("force")
    return await call.write(lambda state: {"tasks": hooks.remove_hook(state, call.path("hook"), force=force)})


@routes.add("POST", "/tasks/{task}/skip-hook")
async def skip_call(call: Call) -> msgspec.Raw:
    """Skip the hook call that a task waits for."""
    return await call.write(lambda state: hooks.skip_call(state, call.path("task")))
