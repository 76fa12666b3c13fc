"""`python -m tests.formats` writes the fixture of today's format. A released format's is never redone."""

import asyncio
import base64
import hashlib
import io
import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import msgspec

from orlop.agent.uplink import Uplink
from orlop.client import AppSpec, Client, Deployment, File, Port
from orlop.model import wire
from orlop.model.records import KINDS
from orlop.model.status import TaskState, TaskStatus
from orlop.model.views import JoinRequest
from orlop.pki.tokens import hash_secret, parse_token
from orlop.server.main import Config, running
from orlop.store import backup, base
from orlop.store.base import Term
from orlop.store.zookeeper import ZooKeeperStore, parse_location, replica
from tests.control.harness import service
from tests.formats.samples import every_field
from tests.lab.zookeeper import Ensemble
from tests.server.conftest import FACTS, receive, stream
from tests.support import until

FOLDER = Path(__file__).parent
BLOB, SECRET, NODE_SECRET = b"an image", b"a secret", "0" * 40


def deploy(client):
    digest = hashlib.sha256(BLOB).hexdigest()
    client.put_blob(digest, io.BytesIO(BLOB))
    client.create_pool("spare", strategy="pack")
    client.create_user("ann", role="deployer", quota={"cpu": 4})
    files = (File("password", "/run/secrets/password", "password", secret=True),)
    web = service("web", 2, cpu=1, image_blob=digest, files=files, ports=(Port(80, 8080),))
    client.deploy(Deployment(AppSpec("shop", (web, service("large", cpu=100))), {"password": SECRET}))


async def live(directory, fixture):
    """A small cluster with two running tasks and one that waits."""
    async with running(Config(directory, "127.0.0.1:0")):
        client = Client(token=(directory / "admin.token").read_text())
        join = parse_token((directory / "join.token").read_text())
        uplink = Uplink(join._replace(secret=NODE_SECRET))
        await uplink.join(join, JoinRequest("a", hash_secret(NODE_SECRET), FACTS))
        await asyncio.to_thread(deploy, client)
        async with stream(uplink) as socket:
            started = {task.id: TaskStatus(TaskState.RUNNING) for task in (await receive(socket)).tasks}
            await socket.send_bytes(msgspec.msgpack.encode(wire.Report(started)))
            await asyncio.to_thread(until, lambda: client.service("shop", "web").service.running == 2)
            await asyncio.to_thread(backup.save, fixture / "backup.tar", client.backup())
        await uplink.close()


def nodes_of(records, directory):
    """The same records as ZooKeeper holds them: a snapshot, and a commit after it."""
    with (
        Ensemble(directory) as ensemble,
        closing(ZooKeeperStore(parse_location(ensemble.url("/o")), 30)) as store,
    ):
        store.lead()
        client, replica._MOST_LOG_ENTRIES = store.session.client, 1
        store.commit(Term(1, 1), [*records[:2], ("task", "gone", b"")])
        store.commit(Term(1, 2), records[2:-2])
        until(lambda: not client.get_children("/o/log"))
        store.commit(Term(1, 3), [*records[-2:], ("task", "gone", None)])
        paths = ["/o"]
        for path in paths:
            paths += [f"{path}/{name}" for name in sorted(client.get_children(path)) if path != "/o/servers"]
        return {path[2:]: base64.b64encode(client.get(path)[0]).decode() for path in paths}


def main():
    fixture = FOLDER / str(base.FORMAT)
    if fixture.exists():
        raise SystemExit(f"{fixture} exists. If its format has not been released, delete it first.")
    fixture.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        asyncio.run(live(Path(scratch), fixture))
        shutil.copy(Path(scratch, "store.db"), fixture)
        with closing(backup.Backup(fixture / "backup.tar")) as made:
            nodes = nodes_of(made.records, Path(scratch))
    (fixture / "zookeeper.json").write_text(json.dumps(nodes, indent=1) + "\n")
    (fixture / "records.json").write_text(json.dumps(every_field(), indent=1) + "\n")
    print(f"Wrote {fixture}, with {len(KINDS)} kinds of record.")


if __name__ == "__main__":
    main()
