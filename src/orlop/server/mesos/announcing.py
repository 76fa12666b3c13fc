"""The leader's entry in ZooKeeper, by which frameworks with a zk:// address find their master."""

import asyncio
import ipaddress
import json
import threading
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import structlog

from orlop.server.door import Door
from orlop.server.mesos.door import VERSION

_TIMEOUT_S = 10
_LOOK_AGAIN_S = 1

log = structlog.get_logger()


def master_info(door: Door) -> dict[str, Any]:
    """Each client reads another of the fields that say where it is."""
    number = 0
    with suppress(ValueError):
        number = int.from_bytes(ipaddress.IPv4Address(door.host).packed, "little")
    return {
        "id": str(uuid.uuid4()),
        "ip": number,
        "port": door.port,
        "hostname": door.host,
        "pid": f"master@{door.address}",
        "version": VERSION,
        "address": {"hostname": door.host, "ip": door.host, "port": door.port},
    }


@asynccontextmanager
async def announced(uri: str, info: dict[str, Any]) -> AsyncIterator[None]:
    """Keeps the entry there for as long as the block lasts, through ZooKeeper's outages."""
    if not uri:
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_announce, args=(uri, info, done), name="mesos-announcer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        await asyncio.to_thread(thread.join, 1)  # If it takes longer, the entry goes with its session.


def _announce(uri: str, info: dict[str, Any], done: threading.Event) -> None:
    from kazoo.exceptions import KazooException
    from kazoo.handlers.threading import KazooTimeoutError

    from orlop.mesos.detector import CHILD, open_zookeeper

    client, path = open_zookeeper(uri)
    client.start_async()
    entry = last_trouble = ""
    try:
        while not done.is_set():
            try:
                if client.connected and not (entry and client.exists_async(entry).get(timeout=_TIMEOUT_S)):
                    entry = client.create_async(
                        f"{path.rstrip('/')}/{CHILD}",
                        json.dumps(info).encode(),
                        ephemeral=True,
                        sequence=True,
                        makepath=True,
                    ).get(timeout=_TIMEOUT_S)
            except (KazooException, KazooTimeoutError) as error:
                if repr(error) != last_trouble:
                    last_trouble = repr(error)
                    log.warning(
                        "the Mesos endpoint is not announced in ZooKeeper", path=path, cause=last_trouble
                    )
            done.wait(_LOOK_AGAIN_S if entry else _LOOK_AGAIN_S / 10)
    finally:
        client.stop()
        client.close()
