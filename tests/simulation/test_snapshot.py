import msgspec
import pytest

from orlop.control import nodes
from orlop.model.container import ContainerOptions
from orlop.model.snapshot import Snapshot
from orlop.model.spec import File, HealthCheck, Hook, Mode, Mount, Network
from orlop.model.views import PoolChange
from orlop.server.api.snapshot import take_snapshot
from orlop.simulation.fleets import Fleet
from tests.control.harness import Cluster, service
from tests.simulation.support import simulate

WEB = service("web", 4, cpu=1, environment={"MODE": "live"})


def encoded_snapshot(cluster):
    return msgspec.json.encode(take_snapshot(cluster.state), enc_hook=list)


def simulate_copy(cluster, *work, strategy="current", **options):
    snapshot = msgspec.json.decode(encoded_snapshot(cluster), type=Snapshot)
    fleet = Fleet()
    fleet.add_snapshot(snapshot)
    return simulate(fleet, *work, snapshot=snapshot, strategy=strategy, **options)


@pytest.fixture
def cluster():
    cluster = Cluster(4)
    cluster.up(WEB)
    return cluster


def test_a_snapshot_holds_no_secret():
    cluster, word = Cluster(1), "hunter2"
    spec = service(
        "web",
        command=(word,),
        entrypoint=(word,),
        environment={"KEY": word},
        labels={"auth": word},
        files=(File("key", "/key", word, secret=True),),
        health=HealthCheck("command", (word,), path=word),
        post_start=(Hook((word,)),),
        mounts=(Mount("volume", "/data", "data", driver_options={"o": word}),),
        networks=(Network("net", driver_options={"key": word}),),
        container=ContainerOptions(sysctls={"key": word}),
    )
    cluster.up(msgspec.structs.replace(spec, labels={"auth": word}))
    text = encoded_snapshot(cluster).decode()
    assert '"web"' in text and word not in text and cluster.state.nodes["a"].token not in text


def test_work_stays_where_it_was_under_any_strategy(cluster):
    cluster.up(service("logs", cpu=1, mode=Mode.GLOBAL))
    outcome = simulate_copy(cluster, strategy="pack")
    assert (outcome.placed, outcome.moves, outcome.nodes_in_use_peak) == (0, 0, 4)
    assert outcome.reserved["cpu"].mean == 8 / 32


def test_deploying_the_same_file_changes_nothing_and_a_new_image_replaces_every_task(cluster):
    assert simulate_copy(cluster, WEB).moves == 0
    assert simulate_copy(cluster, service("web", 4, cpu=1, image="v2")).moves == 4


def test_pools_cordons_and_lost_nodes_are_carried_over(cluster):
    cluster.do(nodes.set_pool, "default", PoolChange(overcommit={"cpu": 2}), create=False)
    cluster.change_node("a", availability="cordoned")
    cluster.power_off("b")
    cluster.advance(60)
    free = 2 * 16 - sum(count for name, count in cluster.spread("web").items() if name in "cd")
    assert simulate_copy(cluster, service("more", 40, cpu=1)).placed == free


def test_data_still_pins_its_task(cluster):
    cluster.up(service("db", mounts=(Mount("volume", "/data", "data"),)))
    (home,) = cluster.spread("db")
    (found,) = simulate_copy(cluster, faults=[f"0 drain {home}"]).faults
    assert (found.hit, found.not_recovered) == (2, 1)


def test_a_job_that_has_finished_does_not_run_again(cluster):
    cluster.up(service("once", 2, cpu=4, image="brief", mode=Mode.REPLICATED_JOB))
    cluster.advance(30)
    outcome = simulate_copy(cluster)
    assert (outcome.placed, outcome.reserved["cpu"].peak) == (0, 4 / 32)
