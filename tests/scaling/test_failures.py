"""Providers that fail, servers that crash, and nodes that die."""

from random import Random

import pytest

from orlop.control import apps
from orlop.model.machines import Order
from orlop.model.spec import Mode, Mount
from orlop.simulation.agents import Behaviour
from orlop.simulation.provider import FakeProvider
from tests.control.harness import Cluster, service
from tests.providers.contract import ProviderContract
from tests.scaling.support import LARGE, SMALL, Elastic


@pytest.mark.parametrize("commits", range(1, 14))
def test_a_crash_after_any_commit_neither_leaks_nor_doubles_a_machine(commits):
    cluster = Elastic(SMALL, boot_s=2)
    cluster.submit(service("web", cpu=1))
    seen = cluster.track(lambda: None)
    cluster.advance(30, lambda: len(seen) >= commits)
    cluster.restart_server()
    cluster.advance(1000)
    assert (cluster.provider.bought, cluster.ready("web")) == (1, 1)


def test_an_order_whose_answer_is_lost_is_repeated_under_its_key():
    cluster = Elastic(SMALL)
    cluster.fail("buy", "lost-answer", "error")
    cluster.up(service("web", cpu=1))
    assert cluster.provider.bought == 1


def test_a_machine_whose_order_was_given_up_is_found_and_released_across_a_crash():
    cluster = Elastic(SMALL)
    cluster.provider.script = lambda call, order: "lost-answer"
    cluster.submit(service("web", cpu=1))
    cluster.until(lambda: cluster.events("not-bought"))
    (orphan,) = cluster.provider.machines
    cluster.restart_server()
    cluster.provider.script = lambda call, order: ""
    cluster.advance(200)
    assert orphan not in cluster.provider.machines
    assert (cluster.fleet(), cluster.ready("web")) == ({"small": 1}, 1)


def test_a_machine_that_never_joins_is_released_and_replaced():
    cluster = Elastic(SMALL, boot_timeout_s=200)
    cluster.fail("buy", "never-joins")
    cluster.submit(service("web", cpu=1))
    cluster.advance(195)
    assert cluster.provider.bought == 1
    cluster.restart_server()
    cluster.advance(200)
    assert (cluster.provider.bought, cluster.fleet(), cluster.ready("web")) == (2, {"small": 1}, 1)


def test_a_machine_that_this_store_never_ordered_is_reported_and_left():
    cluster = Elastic(SMALL)
    cluster.provider.buy("default", Order("other-key", "stray", type=SMALL), cluster.now)
    cluster.advance(2000)
    assert "does not know: stray" in cluster.why_pool()
    assert cluster.fleet() == {"small": 1}


def test_a_failed_release_is_repeated_and_counts_towards_the_maximum_meanwhile():
    cluster = Elastic(SMALL, max_nodes=1)
    cluster.up(service("web", cpu=1))
    cluster.fail("release", *["error"] * 4)
    cluster.do(apps.remove, "app")
    cluster.until(lambda: cluster.events("warning"))
    assert "it is tried again, after: the provider failed" in cluster.why_pool()
    machines = cluster.track(lambda: len(cluster.provider.machines))
    cluster.up(service("web", cpu=1))
    assert (cluster.provider.bought, max(machines)) == (2, 1)


def test_a_dead_node_is_replaced_before_it_is_destroyed():
    cluster = Elastic(SMALL, min_nodes=1)
    cluster.advance(300)
    (dead,) = cluster.state.nodes
    cluster.power_off(dead)
    cluster.advance(100)
    assert (cluster.provider.bought, "the healer waits 2m" in cluster.why_node(dead)) == (1, True)
    cluster.advance(60)
    assert cluster.fleet() == {"small": 2}
    cluster.advance(60)
    assert dead not in {*cluster.state.nodes, *cluster.provider.machines}
    assert cluster.fleet() == {"small": 1}


def test_a_job_on_a_dead_node_runs_again_only_once_that_machine_is_destroyed():
    cluster = Elastic(SMALL, max_nodes=1)
    cluster.submit(service("job", cpu=1, mode=Mode.REPLICATED_JOB))
    cluster.advance(300)
    (dead,) = cluster.state.nodes
    cluster.provider.script = lambda call, order: "error" if call == "release" else ""
    cluster.cut_off(dead)
    cluster.advance(1000)
    assert [task.node for task in cluster.tasks("job")] == [dead]
    cluster.provider.script = lambda call, order: ""
    cluster.advance(500)
    assert list(cluster.spread("job")) == list(cluster.state.nodes) != [dead]


def test_the_healer_never_destroys_data_but_restores_the_minimum():
    cluster = Elastic(SMALL, min_nodes=1)
    cluster.up(service("db", cpu=1, mounts=(Mount("volume", "/data", "app_data"),)))
    (dead,) = cluster.state.nodes
    cluster.power_off(dead)
    cluster.advance(5000)
    assert (dead in cluster.provider.machines, cluster.provider.bought) == (True, 2)
    assert "it holds the data app_data" in cluster.why_node(dead)


def test_the_healer_gives_up_on_three_nodes_in_five_minutes_and_waits_longer_if_most_are_lost():
    cluster = Elastic(SMALL, min_nodes=10)
    cluster.advance(300)
    names = list(cluster.state.nodes)
    for name in names[:5]:
        cluster.power_off(name)
    cluster.advance(400)
    assert len(cluster.events("healing")) == 3
    cluster.advance(200)
    assert (len(cluster.events("healing")), cluster.fleet()) == (5, {"small": 10})
    for name in list(cluster.state.nodes):
        cluster.cut_off(name)
    cluster.advance(1500)
    assert len(cluster.events("healing")) == 5


def test_a_node_that_returns_in_time_is_kept():
    cluster = Elastic(SMALL, min_nodes=1)
    cluster.advance(300)
    (name,) = cluster.state.nodes
    cluster.provider.script = lambda call, order: "sold-out"
    cluster.cut_off(name)
    cluster.advance(1000)
    assert "what replaces it has not joined yet" in cluster.why_node(name)
    cluster.connect(name)
    cluster.advance(1000)
    assert (list(cluster.provider.machines), cluster.state.nodes[name].condition) == ([name], "ready")


def test_a_node_that_keeps_failing_to_start_tasks_is_avoided_for_a_while():
    cluster = Cluster(2)
    cluster.up(service("web"))
    (good,) = cluster.spread("web")
    (bad,) = set("ab") - {good}

    def script(task, spec):
        is_on_bad = cluster.state.tasks[task.id].node == bad
        return Behaviour(start_error="the engine is broken" * is_on_bad)

    cluster.script = script
    cluster.do(apps.scale, "app", {"web": 2})
    cluster.advance(60)
    assert cluster.spread("web") == {good: 2}
    cluster.script = lambda task, spec: Behaviour()
    cluster.up(service("api"), app="soon")
    cluster.advance(300)
    cluster.up(service("api"), app="later")
    assert (cluster.spread("api", "soon"), cluster.spread("api", "later")) == ({good: 1}, {bad: 1})


def test_a_node_is_not_blamed_for_a_task_that_could_start_nowhere():
    cluster = Cluster(2)
    cluster.submit(service("web", 2, image="absent"))
    cluster.advance(200)
    assert cluster.events("avoided") == []


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_once_faults_stop_all_work_runs_and_then_nothing_is_left(seed):
    random = Random(seed)
    cluster = Elastic(SMALL, LARGE, zones=("x", "y"), max_nodes=12, boot_s=30, boot_timeout_s=100)
    faults = ["", "", "", "error", "lost-answer", "sold-out", "never-joins"]
    cluster.provider.script = lambda call, order: random.choice(faults)
    wanted = {}
    for _ in range(20):
        name = random.choice("abc")
        wanted[name] = random.randrange(6)
        cluster.submit(service(name, wanted[name], cpu=ord(name) - 96))
        if random.random() < 0.2:
            cluster.restart_server()
        if cluster.agents and random.random() < 0.2:
            cluster.power_off(random.choice(sorted(cluster.agents)))
        cluster.advance(random.choice([1, 6, 40, 400]))
    cluster.provider.script = lambda call, order: ""
    cluster.advance(6000)
    assert {name: len(cluster.running(name)) for name in wanted} == wanted
    bought = cluster.provider.bought
    cluster.advance(20_000)
    assert cluster.provider.bought == bought, "the pool flaps"
    cluster.do(apps.remove, "app")
    cluster.advance(1000)
    assert (cluster.fleet(), cluster.state.nodes, cluster.state.machines) == ({}, {}, {})


class Awaited:
    """The fake has no event loop, and takes the pool and the time with each call."""

    def __init__(self, fake, pool):
        self.fake, self.pool = fake, pool

    async def buy(self, order):
        return self.fake.buy(self.pool, order, 0)

    async def release(self, names):
        return self.fake.release(self.pool, names, 0)

    async def machines(self):
        return self.fake.listing(self.pool)


class TestTheFakeProvider(ProviderContract):
    @pytest.fixture
    def connect(self):
        fake = FakeProvider()
        return lambda pool: Awaited(fake, pool)
