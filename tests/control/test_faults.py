"""Seeded mixes of commands and faults. The harness checks its invariants after every commit."""

from contextlib import suppress
from random import Random

import pytest

from orlop.control import apps
from orlop.control.core import Control
from orlop.model.errors import OrlopError
from orlop.model.spec import Dependency, Mode, Mount, Port, RestartPolicy, UpdatePolicy
from orlop.simulation.agents import Behaviour
from tests.control.harness import CHECKED, Cluster, service

NODES = "abcde"


def specs(random, image):
    update = UpdatePolicy(
        random.choice([0, 1, 2]), failure_action=random.choice(["pause", "continue", "rollback"])
    )
    return (
        service(
            "web",
            random.randint(0, 6),
            image=image,
            cpu=1,
            health=CHECKED,
            update=update,
            depends_on=(Dependency("db"),),
        ),
        service("db", image=image, cpu=1, mounts=(Mount("volume", "/data", "data"),), priority=5),
        service("solo", 2, image=image, cpu=1, never_twice=True, preemptible=True),
        service("edge", 2, image=image, ports=(Port(80, 80, mode="host"),), update=update),
        service("logs", image=image, cpu=0.5, mode=Mode.GLOBAL, priority=9),
        service("pair", 2, image=image, cpu=1, gang="pair", priority=random.choice([0, 1])),
        service(
            "job", 3, image=image, cpu=0.5, mode=Mode.REPLICATED_JOB, restart=RestartPolicy("on-failure")
        ),
    )


def disturb(cluster, random):
    node = random.choice(NODES)
    running = [key for key in cluster.agents[node].running(cluster.now) if key in cluster.state.tasks]
    random.choice(
        [
            lambda: cluster.submit(*specs(random, random.choice(["v1", "v2", "v3", "sick", "crash"]))),
            lambda: cluster.submit(*specs(random, "v1")),
            lambda: cluster.do(apps.scale, "app", {"web": random.randint(0, 12)}),
            lambda: cluster.do(random.choice([apps.restart, apps.stop, apps.start, apps.remove]), "app"),
            lambda: cluster.do(apps.rollback, "app", "web"),
            lambda: cluster.change_node(node, availability=random.choice(["active", "cordoned", "draining"])),
            lambda: cluster.change_node(node, availability="active"),
            lambda: cluster.cut_off(node),
            lambda: cluster.power_off(node),
            lambda: cluster.restart_agent(node),
            lambda: cluster.restart_agent(node),
            lambda: running and cluster.kill_task(random.choice(running)),
            lambda: cluster.commits_fail or cluster.restart_server(),
            lambda: setattr(cluster, "commits_fail", random.random() < 0.3),
        ]
    )()


def play(seed):
    random = Random(seed)
    cluster = Cluster(5, cpu=8, seed=seed)

    def script(task, spec):
        is_brief = spec.mode.is_job or spec.task.image == "crash"
        return Behaviour(
            start_s=random.uniform(0, 3),
            health_s=random.uniform(0, 5),
            healthy=spec.task.image != "sick",
            run_s=random.uniform(0, 10) if is_brief else None,
            exit_code=int(spec.task.image == "crash"),
            stop_s=random.uniform(0, 4),
        )

    def really_twice():
        for name in ("db", "solo", "job"):
            tasks = [
                cluster.agents[node].supervisor.tasks[key] for key, node in cluster.running(name).items()
            ]
            assert len({task.slot for task in tasks}) == len(tasks), f"{name} runs twice"

    cluster.script = script
    cluster.track(really_twice)
    for _ in range(60):
        with suppress(OrlopError):
            disturb(cluster, random)
        cluster.advance(random.choice([0.1, 1, 5, 25]))
    return cluster, random


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 25))]
)
def test_it_stays_safe_under_faults_and_converges_once_they_stop(seed):
    cluster, random = play(seed)
    cluster.commits_fail = False
    for node in NODES:
        cluster.restart_agent(node)
        cluster.change_node(node, availability="active")
    wanted = specs(random, "final")
    cluster.up(*wanted)
    cluster.advance(60)
    for spec in wanted:
        count = 0 if spec.mode.is_job else len(NODES) if spec.mode.is_global else spec.replicas
        assert cluster.images(spec.name) == ["final"] * count
        assert cluster.view(spec.name).state == ("completed" if spec.mode.is_job else "ready")

    # What is in memory is what loading the store would give.
    records = [record for table in cluster.store.values() for record in table.values()]
    loaded = Control(records, 1, 1, cluster.state.settings, Random(), cluster.now).state
    assert (loaded.tasks, loaded.services) == (cluster.state.tasks, cluster.state.services)
    assert loaded.occupancy.claims == cluster.state.occupancy.claims


def test_a_seed_replays_exactly():
    assert play(3)[0].store == play(3)[0].store
