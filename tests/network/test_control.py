"""Leases, placement and the directory, on a simulated cluster."""

from ipaddress import IPv4Address, IPv4Network
from random import Random

import pytest
from msgspec.structs import replace

from orlop.control import apps, doctor, network, nodes, views
from orlop.control.directory import Directory
from orlop.model.errors import Conflict, Invalid
from orlop.model.network import Member, NetworkFacts
from orlop.model.node import NodeFacts
from orlop.model.spec import Network, Port
from orlop.model.views import NetworkChange
from tests.control.harness import service, with_image
from tests.network.simulated import Networked, on


def change(cluster, **settings):
    cluster.do(network.change_network, NetworkChange(**settings))


def test_subnets_and_addresses_are_distinct_and_last():
    cluster = Networked(3)
    cluster.up(service("web", 2, networks=on("app")), service("db", networks=on("app")))
    before = network.network_view(cluster.state)
    subnets, settings = (
        [IPv4Network(text) for text in before.subnets.values()],
        cluster.state.addresses.settings,
    )
    assert len(set(subnets)) == 3 and not any(each.overlaps(settings.virtual_range) for each in subnets)
    assert {IPv4Address(text) in settings.virtual_range for text in before.addresses.values()} == {True}

    cluster.up(service("web", 3, image="v2", networks=on("app")), service("db", networks=on("app")))
    assert network.network_view(cluster.state) == before and len(set(before.addresses.values())) == 2

    cluster.do(apps.remove, "app")
    cluster.until(lambda: not cluster.state.services)
    assert network.network_view(cluster.state).addresses == {}


def test_a_node_waits_for_a_subnet_and_takes_one_that_comes_free():
    cluster = Networked()
    change(cluster, range="10.9.0.0/22")
    for name in "abcd":
        cluster.join(name)
    shown = {name: views.node_view(cluster.state, node).network for name, node in cluster.state.nodes.items()}
    assert [each.state for each in shown.values()] == ["joined"] * 3 + ["off"]
    assert (
        "no subnet left" in shown["d"].problem and "for d" in doctor.check_cluster(cluster.state)[0].message
    )

    cluster.do(nodes.remove_node, "b")
    assert cluster.state.addresses.of("d") == shown["b"].subnet


def test_a_node_that_cannot_join_gets_only_tasks_that_need_no_network():
    cluster = Networked(1)
    cluster.add_node(
        "b", facts=NodeFacts("10.0.0.9", **cluster.BASICS, network=NetworkFacts("it lacks `nft`"))
    )
    cluster.up(service("web", 4, networks=on("app")), service("plain", 4, network_mode="host"))
    assert cluster.spread("web") == {"a": 4} and "b" in cluster.spread("plain")

    cluster.submit(service("there", networks=on("app"), target="b"), app="other")
    cluster.advance(1)
    assert "off the cluster's network: it lacks `nft`" in cluster.why("there", "other")


def test_a_second_node_does_not_stop_what_a_lone_one_runs_without_the_network():
    cluster, unable = Networked(), NetworkFacts("its address is public")
    cluster.add_node("a", facts=NodeFacts("10.0.0.1", **cluster.BASICS, engine_id="a", network=unable))
    cluster.up(service("db", networks=on("app"), target="a", never_twice=True))
    before = cluster.running("db")

    cluster.add_node("b", facts=NodeFacts("10.0.0.2", **cluster.BASICS, engine_id="b", network=unable))
    cluster.up(service("db", networks=on("app"), target="a", never_twice=True))
    cluster.advance(120)
    assert cluster.running("db") == before != {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"range": "10.0.0.1/8"}, "host bits"),
        ({"range": "8.0.0.0/8"}, "not for private"),
        ({"range": "10.0.0.0/24"}, "cannot be cut"),
        ({"range": "fd00::/8"}, "IPv4"),
        ({"node_prefix": 31}, "/31"),
        ({"port": 70000}, "not a port"),
        ({"mtu": 100}, "MTU"),
        ({"publish_on": ("eth0",)}, "publish on"),
    ],
)
def test_wrong_settings_are_refused(settings, words):
    with pytest.raises(Invalid, match=words):
        change(Networked(), **settings)


def test_the_range_is_not_changed_under_tasks_or_onto_a_node():
    cluster = Networked(2)
    with pytest.raises(Conflict, match="the address of a"):
        change(cluster, range="10.0.0.0/16")
    cluster.up(service("web", networks=on("app")))
    for settings in ({"range": "10.99.0.0/16"}, {"mode": "none"}):
        with pytest.raises(Conflict, match="app/web"):
            change(cluster, **settings)


def test_vxlan_between_public_addresses_takes_the_operators_word():
    cluster = Networked()
    change(cluster, mode="wireguard")
    cluster.join("a", address="93.184.216.34")
    with pytest.raises(Conflict, match="not authenticated"):
        change(cluster, mode="vxlan")
    change(cluster, mode="vxlan", allow_public=True)


def test_a_guests_address_is_its_slots():
    cluster = Networked(2)
    cluster.up(service("box", 2, driver="vm", networks=on("app")))

    def addresses():
        return {task.slot: network.address_of(cluster.state, task) for task in cluster.tasks("box")}

    before = addresses()
    cluster.change_node("a", availability="cordoned")
    cluster.up(service("box", 2, image="v2", driver="vm", networks=on("app")))
    assert cluster.spread("box") == {"b": 2} and addresses() == before and before[1] != before[2]
    assert IPv4Address(before[1]) in cluster.state.addresses.settings.guest_range

    cluster.up(service("box", 1, image="v2", driver="vm", networks=on("app")))
    assert sum(holder.startswith("app/box/") for holder in cluster.state.leases) == 1


def test_a_silent_nodes_task_is_passed_over_but_not_given_up():
    cluster = Networked(3)
    cluster.up(service("db", networks=on("app"), never_twice=True, target="a"))
    (task,) = cluster.tasks("db")
    cluster.cut_off("a")
    cluster.advance(100)
    assert Directory(cluster.state).whole("a")[task.id].rotation == "doubted"


def test_a_node_hears_only_of_its_own_networks_and_of_published_ports():
    cluster = Networked(2)
    cluster.up(service("db", networks=on("one"), target="a"), app="one")
    public = service("web", networks=on("two"), target="a", ports=(Port(80, 8080),))
    cluster.up(public, service("db", networks=on("two"), target="a"), app="two")
    heard = Directory(cluster.state).whole("b").values()
    assert [entry.service for entry in heard if isinstance(entry, Member)] == ["two/web"]


@pytest.mark.parametrize("seed", range(6))
def test_following_changes_tells_each_node_what_starting_afresh_would(seed):
    cluster, random = Networked(4), Random(seed)
    directory = Directory(cluster.state)
    known = {name: directory.whole(name) for name in cluster.state.nodes}

    def hear(plan):
        bulletin, afresh = directory.follow(plan.changes), Directory(cluster.state)
        for name, entries in known.items():
            entries |= bulletin.common | bulletin.by_node.get(name, {})
            assert {key: entry for key, entry in entries.items() if entry} == afresh.whole(name)

    cluster.on_commit.append(hear)
    for _ in range(25):
        app, node, number = random.choice("xyz"), random.choice("abcd"), random.randrange(6)
        spec = service("web", random.randrange(4), networks=(Network(random.choice(["x", "y", "joint"])),))
        ports = (Port(80, ord(app)),) * random.randrange(2)
        spec = replace(spec, task=replace(spec.task, ports=ports, driver="vm" if app == "z" else "docker"))
        if number < 3:
            cluster.submit(with_image(spec, random.choice(["v1", "v2", "crash"])), app=app)
        elif number == 3 and any(map(apps.is_visible, cluster.state.services_of[app])):
            cluster.do(apps.remove, app)
        else:
            random.choice([cluster.cut_off, cluster.restart_agent])(node)
        cluster.advance(random.choice([0.1, 2, 20]))


@pytest.mark.parametrize(
    ("times", "words"),
    [((0, 5, 9, 30), "agrees"), ((0, 60, 61, 2), "59 s ahead"), ((100, 40, 41, 102), "60 s behind")],
)
def test_a_slow_answer_is_not_taken_for_a_wrong_clock(times, words):
    assert words in doctor.check_clock(*times).message
