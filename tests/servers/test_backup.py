"""`orlop backup` and `orlop restore`, as an operator uses them."""

import pytest

from orlop.client import Client
from tests.local.harness import is_alive, shell
from tests.servers.conftest import new_store
from tests.support import until


def deploy(site, app):
    site.write(f"{app}/password", f"secret of {app}")
    site.write(f"{app}/site/page", f"page of {app}")
    service = shell("exec sleep 600", secrets=["password"], volumes=["./site:/site:ro"])
    site.up(app, top={"secrets": {"password": {"file": "password"}}}, web=service)
    return site.pids(app)


@pytest.mark.zookeeper
def test_from_sqlite_to_zookeeper_and_back_by_an_old_backup_with_no_task_stopped(site, ensemble):
    first = site.server("first").start()
    client = site.select(first.token())
    agent = site.agent("node", first.token("join")).start()
    shop = deploy(site, "shop")
    said = site.orlop("backup", "old.tar").stderr
    assert "1 app, 1 task, 1 node, 1 blob" in said
    assert "the CA and the secrets key, unencrypted" in said and "Volumes are not in it" in said
    assert (site.folder / "old.tar").stat().st_mode & 0o077 == 0
    later = deploy(site, "later")
    assert "Keep a copy of ca.key and secrets.key" in site.orlop("backup", "--no-keys", "new.tar").stderr
    assert b"PRIVATE KEY" not in (site.folder / "new.tar").read_bytes()
    first.stop()

    store = new_store(ensemble)
    assert "holds a cluster in store.db" in site.orlop(*first.flags, "--store", store, check=1).stderr
    assert (
        "without the keys"
        in site.orlop("restore", "new.tar", "--dir", "bare", "--store", store, check=2).stderr
    )
    site.orlop("restore", "new.tar", "--dir", first.directory, "--store", store)
    assert (
        "already holds" in site.orlop("restore", "old.tar", "--dir", "bare", "--store", store, check=1).stderr
    )
    first.start("--store", store)
    until(lambda: agent.log.read_text().count("] connected") == 2)
    assert (site.pids("shop"), site.pids("later")) == (shop, later)
    first.stop()

    # The machine has gone, and only the old backup is left.
    second = site.server("second", address=first.address)
    site.orlop("restore", "old.tar", "--dir", second.directory)
    second.start()
    (stranger,) = until(lambda: client.nodes()[0].strangers, "the task of `later` to be reported")
    assert stranger.id in later and "1 task unknown to this store" in site.orlop("node", "ls").stderr
    assert site.pids("shop") == shop and all(map(is_alive, later.values()))

    # A new node gets the shipped folder and the secret from the restored server.
    site.agent("fresh", Client(token=second.token()).join_token()).start()
    client.scale("shop", {"web": 2})
    task = until(lambda: [t for t in client.tasks("shop") if (t.node, t.state) == ("fresh", "running")])[0]
    kept = [path.read_bytes() for path in (site.folder / task.node).rglob("*") if path.is_file()]
    assert b"page of shop" in kept and any(b"secret of shop" in content for content in kept)
    client.remove_strangers("node")
    until(lambda: not any(map(is_alive, later.values())), "the stranger to be removed, now that it is asked")
