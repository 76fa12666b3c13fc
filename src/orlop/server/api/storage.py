"""Blobs and volumes."""

from contextlib import suppress
from typing import Annotated

import msgspec
from aiohttp import web

from orlop.control import nodes, views, volumes
from orlop.control.state import State
from orlop.model.errors import Conflict, Invalid, NotFound, Unavailable
from orlop.model.limits import MAX_BLOB_BYTES
from orlop.model.records import Volume
from orlop.model.validation import check_name
from orlop.model.views import VolumeView
from orlop.model.volumes import is_folder
from orlop.model.wire import ExportVolume, Frame, ImportVolume, RemoveVolume
from orlop.server import copies, trials
from orlop.server.channels import Channel
from orlop.server.groups import request_group
from orlop.server.load import parts
from orlop.server.routing import Call, Routes, Streams

routes = Routes()


@routes.add("GET", "/blobs/{digest}", role="deployer")
async def has_blob(call: Call) -> dict[str, bool]:
    """Ask whether a blob has been uploaded."""
    return {"present": call.server.blobs.touch(call.path("digest"))}


@routes.add("PUT", "/blobs/{digest}", role="deployer")
async def put_blob(
    call: Call,
) -> Annotated[dict[str, bool], Streams(takes="application/octet-stream", item=dict[str, bool])]:
    """Upload a blob."""
    size = call.request.content_length
    if size is None or size > MAX_BLOB_BYTES:
        raise Invalid(f"a blob needs a Content-Length, of at most {MAX_BLOB_BYTES >> 30} GiB")
    await copies.receive(call.server.blobs, call.path("digest"), parts(call.request))
    return {"present": True}


@routes.add("GET", "/volumes", role="viewer")
async def list_volumes(call: Call) -> list[VolumeView]:
    """List volumes."""
    await trials.refresh_volumes(call.server)
    found = await call.read(lambda state: list(state.volumes.values()))
    return [
        views.volume_view(volume) for volume in sorted(found, key=lambda volume: (volume.name, volume.node))
    ]


async def _find(call: Call) -> Volume:
    await trials.refresh_volumes(call.server)
    return await call.read(lambda state: volumes.find(state, call.path("volume"), call.text("node")))


@routes.add("GET", "/volumes/{volume}/data")
async def export_volume(call: Call) -> Annotated[web.StreamResponse, Streams("application/x-tar")]:
    """Download a volume's data."""
    volume = await _find(call)
    async with call.server.channels.open(volume.node, ExportVolume(volume.name)) as channel:
        kind, data = await channel.receive()
        response = await call.stream("application/x-tar")
        while kind == Frame.DATA:
            await response.write(data)
            kind, data = await channel.receive()
    return response


@routes.add("PUT", "/volumes/{volume}/data")
async def import_volume(
    call: Call,
) -> Annotated[msgspec.Raw, Streams(takes="application/x-tar", item=dict[str, str])]:
    """Make a volume from a tar archive."""
    name, node = call.path("volume"), call.text("node")
    if not is_folder(name):
        check_name("a volume", name)
    await call.read(lambda state: _check_import(state, name, node))
    errand = ImportVolume(name, call.text("driver"))
    async with call.server.channels.open(node, errand) as channel, request_group() as group:
        sender = group.create_task(_send_body(call, channel))
        await channel.receive()
        sender.cancel()
    await trials.refresh_volumes(call.server)
    return await call.write(lambda state: _note_import(state, name, node))


def _check_import(state: State, name: str, node: str) -> None:
    nodes.find_node(state, node)
    with suppress(NotFound):
        volumes.check_unused(state, volumes.find(state, name, node))


def _note_import(state: State, name: str, node: str) -> dict[str, str]:
    """Data that is imported is wanted, even if an earlier copy there was given up."""
    if (volume := state.volumes.get(f"{node}/{name}")) and volume.forgotten:
        state.put(msgspec.structs.replace(volume, forgotten=False))
    state.record("volume", f"volume {name} was imported", node=node)
    return {"pinned_to": next((copy.node for copy in state.copies_of[name] if copy.pinned), "")}


async def _send_body(call: Call, channel: Channel) -> None:
    with suppress(Unavailable):  # The channel's reader learns why.
        async for chunk in parts(call.request):
            await channel.send(Frame.INPUT, chunk)
        await channel.send(Frame.INPUT)


@routes.add("POST", "/volumes/{volume}/forget")
async def forget_volume(call: Call) -> msgspec.Raw:
    """Give up a volume's data, so that its tasks may run elsewhere."""
    return await call.write(lambda state: volumes.forget(state, call.path("volume"), call.text("node")))


@routes.add("DELETE", "/volumes/{volume}")
async def remove_volume(call: Call) -> msgspec.Raw:
    """Remove a volume."""
    volume = await _find(call)
    await call.read(lambda state: volumes.check_unused(state, volume))
    if volume.used_by:
        raise Conflict(f"the container {volume.used_by} is using volume {volume.name}", "Stop it first.")
    with suppress(NotFound):
        await call.server.channels.ask(volume.node, RemoveVolume(volume.name))

    def drop_record(state: State) -> None:
        if volume.id in state.volumes:
            volumes.forget(state, volume.name, volume.node, removed=True)

    return await call.write(drop_record)
