import pytest
from msgspec.structs import replace

from orlop.control import apps, volumes
from orlop.control.reports import apply_report
from orlop.model.errors import Conflict
from orlop.model.node import VolumeReport
from orlop.model.spec import Mode, Mount
from orlop.model.wire import Report
from tests.control.harness import Cluster, service, with_image


def using(*names, **options):
    return tuple(Mount("volume", f"/{number}", name, **options) for number, name in enumerate(names))


def report(cluster, node, name, used_by=""):
    cluster.do(volumes.note_reported, node, [VolumeReport(name, used_by)])


def test_data_pins_its_slot_across_updates_down_and_up():
    cluster = Cluster(3)
    db = service("db", mounts=using("data"))
    assert cluster.submit(db).notes == ["volume data is new, and starts empty"]
    cluster.up(db)
    (home,) = cluster.spread("db")
    report(cluster, home, "data")
    cluster.up(service("crowd", 5, target=home), app="crowd")
    counts = cluster.track(lambda: len(cluster.running("db")))
    cluster.up(with_image(db, "v2"))
    cluster.do(apps.remove, "app")
    cluster.advance(5)
    assert cluster.submit(db).notes == []
    cluster.advance(5)
    assert cluster.spread("db") == {home: 1} and max(counts) == 1


def test_slots_that_share_data_run_together_however_long_the_chain():
    cluster = Cluster(4)
    cluster.up(
        service("left", 2, mounts=using("one")),
        service("right", mounts=using("two")),
        service("middle", mounts=using("one", "two", read_only=True), constraints=("node.hostname == c",)),
    )
    assert [cluster.spread(name) for name in ("left", "right", "middle")] == [{"c": 2}, {"c": 1}, {"c": 1}]


@pytest.mark.parametrize("source", ["", "data-{{.Task.Slot}}"])
def test_each_slot_may_have_data_of_its_own(source):
    cluster = Cluster(3)
    db = service("db", 3, mounts=using(source))
    cluster.up(db)
    homes = {task.slot: task.node for task in cluster.tasks("db")}
    assert len(set(homes.values())) == 3
    cluster.up(replace(db, replicas=1))
    cluster.up(service("crowd", 5, target=homes[2]), app="crowd")
    cluster.up(with_image(db, "v2"))
    assert {task.slot: task.node for task in cluster.tasks("db")} == homes


@pytest.mark.parametrize(
    "mount",
    [
        Mount("volume", "/data", "nfs", shared=True),
        Mount("bind", "/var/run/docker.sock", "/var/run/docker.sock"),
        Mount("bind", "/data", "/srv/data", read_only=True),
        Mount("project", "/conf", "conf", read_only=True, blob="0" * 64),
        Mount("tmpfs", "/tmp"),
    ],
)
def test_mounts_that_pin_nothing(mount):
    cluster = Cluster(2)
    cluster.up(service("web", 2, mounts=(mount,)))
    cluster.power_off("b")
    cluster.until(lambda: cluster.spread("web") == {"a": 2}, limit_s=20)


def test_a_global_service_has_its_own_data_on_each_node():
    cluster = Cluster(2)
    cluster.up(service("logs", mode=Mode.GLOBAL, mounts=using("spool")))
    assert cluster.spread("logs") == {"a": 1, "b": 1}
    assert sorted(cluster.state.volumes) == ["a/spool", "b/spool"]


def test_a_volume_that_the_image_declares_pins_too():
    cluster = Cluster(2)
    cluster.up(service("db"))
    (task,) = cluster.tasks("db")
    status = replace(task.status, serial=task.status.serial + 1, image_volumes=("app_db_1_x",))
    cluster.do(apply_report, task.node, Report({task.id: status}))
    cluster.power_off(task.node)
    cluster.advance(100)
    assert not cluster.running("db")


def test_a_task_waits_for_its_lost_data_until_that_is_given_up():
    cluster = Cluster(2)
    cluster.up(service("db", mounts=using("data")))
    (home,) = cluster.spread("db")
    report(cluster, home, "data")
    with pytest.raises(Conflict, match="app/db is using"):
        cluster.do(volumes.forget, "data")
    cluster.power_off(home)
    cluster.advance(600)
    assert not cluster.running("db")
    assert home in cluster.why("db") and "orlop volume forget data" in cluster.why("db")
    cluster.do(volumes.forget, "data")
    cluster.advance(5)
    cluster.restart_agent(home)
    cluster.advance(5)
    assert len(cluster.running("db")) == 1 and home not in cluster.spread("db")


def test_an_app_taken_over_finds_its_data():
    cluster = Cluster(3)
    db = service("db", mounts=using("data"))
    report(cluster, "c", "data", used_by="app-db-1")
    with pytest.raises(Conflict, match="in use by the container app-db-1"):
        cluster.submit(db)
    report(cluster, "c", "data")
    cluster.up(db)
    assert cluster.spread("db") == {"c": 1}


@pytest.mark.parametrize("choice", ["target", "forget"])
def test_a_volume_on_several_nodes_needs_a_choice(choice):
    cluster = Cluster(3)
    for node in "bc":
        report(cluster, node, "data")
    with pytest.raises(Conflict, match="several nodes: b, c"):
        cluster.submit(service("db", mounts=using("data")))
    if choice == "forget":
        cluster.do(volumes.forget, "data", "b")
    cluster.up(service("db", mounts=using("data"), target="c" if choice == "target" else ""))
    assert cluster.spread("db") == {"c": 1}


def test_an_external_volume_must_exist():
    with pytest.raises(Conflict, match="external volume data, which no node has"):
        Cluster(1).submit(service("db", mounts=using("data", external=True)))


def test_a_renamed_service_lets_go_of_its_data_before_the_new_one_starts():
    cluster = Cluster(2)
    cluster.up(service("db", mounts=using("data")))
    both = cluster.track(
        lambda: any(t.node for t in cluster.tasks("postgres")) and bool(cluster.running("db"))
    )
    cluster.up(service("postgres", mounts=using("data")), remove_orphans=True)
    assert not any(both)
