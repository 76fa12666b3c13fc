"""Data stays put, until an operator moves it."""

import io
import tarfile

import pytest

from tests.engines.support import WEB, App, on_node, refusal
from tests.lab.cluster import Cluster
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


def copies(app):
    return [
        (v["node"], v["state"]) for v in app.cluster.json("volume", "ls") if v["name"].startswith(app.name)
    ]


def deploy_db(app, web, mount="data:/data", **settings):
    return app.up({"db": {"image": web, "volumes": [mount], **settings}}, volumes={"data": {}})


@pytest.mark.parametrize("kind", ["anonymous", "declared"])
def test_each_slot_keeps_its_unnamed_volume(app, lab, web, kind):
    def deploy(version):
        image = lab.push(
            f"{kind}:{version}", **WEB, **({"Volumes": {"/data": {}}} if kind == "declared" else {})
        )
        policy = {"replicas": 2, "update_config": {"parallelism": 0, "monitor": "0s"}}
        app.up({"db": {"image": image, "volumes": ["/data"] * (kind == "anonymous"), "deploy": policy}})

    def in_each(script):
        return [app.orlop("exec", "--index", n, "db", "sh", "-c", script, input="").stdout for n in "12"]

    deploy(1)
    written, before = in_each("echo $ORLOP_SLOT $ORLOP_NODE | tee /data/file"), app.runs()
    deploy(2)
    assert not app.runs().keys() & before.keys()
    assert in_each("cat /data/file") == written

    app.orlop("down")
    # So that placement alone would choose otherwise.
    app.up({"filler": {"image": web, "deploy": {"replicas": 2}, **on_node(written[0].split()[1])}})
    deploy(2)
    assert in_each("cat /data/file") == written


def test_moving_a_volume_to_another_node(app, cluster, web, tmp_path):
    name = f"{app.name}_data"
    deploy_db(app, web, **on_node("h1"))
    app.shell(
        "db", "cd /data; head -c 3000000 /dev/urandom > big; ln -s big link; chown 7:8 . big; chmod 640 big"
    )
    survey = "cd /data; stat -c '%n %u:%g %a' . *; sha256sum link"
    contents = app.shell("db", survey)
    assert copies(app) == [("h1", "pinned")]
    for command in ("forget", "rm"):
        assert "is using volume" in refusal(cluster.orlop("volume", command, name, check=False))

    app.orlop("down")
    cluster.orlop("volume", "export", name, "-o", tmp_path / "data.tar")
    imported = cluster.orlop("volume", "import", name, tmp_path / "data.tar", "--node", "h2")
    assert f"orlop volume forget {name} --node h1" in imported.stderr
    again = cluster.orlop("volume", "import", name, tmp_path / "data.tar", "--node", "h2", check=False)
    assert "already holds data" in refusal(again)
    cluster.orlop("volume", "forget", name, "--node", "h1")

    assert "is new" not in deploy_db(app, web).stderr
    assert (app.task("db")["node"], app.shell("db", survey)) == ("h2", contents)
    assert copies(app) == [("h1", "forgotten"), ("h2", "pinned")]

    cluster.orlop("volume", "rm", name, "--node", "h1")
    assert name not in app.hosts["h1"].docker("volume", "ls")
    assert copies(app) == [("h2", "pinned")]


@pytest.mark.parametrize(("mount", "suffix"), [("data:/data", "_data"), ("./state:/data", ":state")])
def test_moving_the_data_of_a_stopped_service(app, cluster, web, mount, suffix):
    name = app.name + suffix
    deploy_db(app, web, mount)
    app.shell("db", "echo kept > /data/file")
    old = app.task("db")["node"]
    new = min(app.hosts.keys() - {old})

    app.orlop("stop")
    tar = cluster.orlop("volume", "export", name, text=False).stdout
    cluster.orlop("volume", "import", name, "--node", new, input=tar, text=False)
    cluster.orlop("volume", "rm", name, "--node", old)
    app.orlop("start")

    assert (app.task("db")["node"], app.shell("db", "cat /data/file")) == (new, "kept\n")
    assert copies(app) == [(new, "pinned")]


def test_a_bad_import_leaves_no_volume(app, cluster):
    name, buffer = f"{app.name}_data", io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        entry = tarfile.TarInfo("file")
        entry.size = 2**20
        tar.addfile(entry, io.BytesIO(b"x" * entry.size))

    for data in (b"not a tar" * 200, buffer.getvalue()[: 2**19], buffer.getvalue()[: 512 + 2**20]):
        result = cluster.orlop("volume", "import", name, "--node", "h1", input=data.decode(), check=False)
        assert "tar" in refusal(result, 2)
        assert copies(app) == []


def test_a_node_with_data_is_not_removed_and_its_task_waits(lab, web):
    flags = ["--suspect-after", "2", "--lost-after", "4"]
    with Cluster(lab, hosts=lab.hosts[:2], port=7420, server_flags=flags, network="none") as cluster:
        app = App(cluster, "pinned")
        deploy_db(app, web)
        old = app.task("db")["node"]
        cluster.agents[old].kill()
        until(lambda: cluster.nodes()[old]["state"] == "lost", "the node to be lost")

        assert "pinned_data" in refusal(cluster.orlop("node", "rm", old, check=False))
        assert old in app.orlop("why", "db").stdout
        assert [node for node, _ in app.containers(stopped_too=True)] == [old]

        app.hosts[old].docker("rm", "-f", app.containers(old)[0][1])
        cluster.orlop("volume", "forget", "pinned_data")
        (new,) = cluster.agents.keys() - {old}
        until(lambda: app.containers(new), "the task to start afresh on the other node")
        cluster.orlop("node", "rm", old)
        assert list(cluster.nodes()) == [new]
        app.orlop("down")
