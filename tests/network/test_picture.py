"""What a node makes of the directory: where connections go, and what names lead to."""

import dns.message
import dns.rcode
import pytest

from orlop.agent.memory import LocalTask
from orlop.agent.network import joining, rules
from orlop.agent.network.naming import build_zone
from orlop.agent.network.picture import Picture, Resident, View, free_address
from orlop.agent.network.ruleset import script
from orlop.agent.network.tunnel import cpu_mask
from orlop.agent.network.zone import answer
from orlop.model.errors import CouldNotStart
from orlop.model.network import Backend, Listing, Member, NetworkSettings, Peer, Published, Site
from orlop.model.status import TaskState, TaskStatus
from orlop.model.wire import Fence, Orders

SITE = Site(NetworkSettings(), "10.32.1.0/24")
HERE, VIRTUAL, PORT = "10.32.1.2", "10.63.200.1", Published("", 8080, "tcp")
BASE = {
    "10.32.2.0/24": Peer("b", "192.168.1.2", "", 1500),
    "10.32.3.0/24": Peer("c", "192.168.1.3", "", 1500),
    "shop/db": Listing(VIRTUAL, {"shop": ("db", "store")}, ((5432, "tcp"), (53, "udp")), (PORT,)),
    "blog/db": Listing("10.63.200.2", {"blog": ("db",)}),
}


def db(number, rotation="ready"):
    address = f"10.32.2.{number}"
    return Member("shop/db", "b", address, ("shop",), rotation, (Backend(PORT, (address, 80), None),))


def view(inherited=None, networks=("shop",), is_internal=False, **members):
    residents = {"me": Resident(HERE, networks, is_internal, ())}
    return View("a", SITE, BASE | members, inherited or {}, residents, frozenset())


def look_up(seen, name, kind="A", source=HERE):
    response = answer(build_zone(seen, ()), source, dns.message.make_query(name, kind))
    if response is None or response.rcode():
        return response and dns.rcode.to_text(response.rcode())
    return sorted(str(record) for records in response.answer for record in records)


@pytest.mark.parametrize(
    ("rotations", "named", "published"),
    [
        (["ready", "new", "starting", "doubted", ""], [2], [2]),
        (["new", "starting", "doubted"], [2, 3], [2]),
        (["starting", "doubted"], [2], [3]),
        (["doubted", ""], [2], [2]),
        ([""], [], []),
    ],
)
def test_connections_go_to_the_fittest_tasks(rotations, named, published):
    seen = view(**{f"t{n}": db(n, rotation) for n, rotation in enumerate(rotations, 2)})
    assert seen.virtual == {VIRTUAL: [f"10.32.2.{n}" for n in named]}
    assert seen.ports == {PORT: [(f"10.32.2.{n}", 80) for n in published]}


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("DB", "A", [VIRTUAL]),
        ("store", "A", [VIRTUAL]),
        ("db.shop.internal", "A", [VIRTUAL]),
        ("db", "AAAA", []),
        ("tasks.db.shop.internal", "A", ["10.32.2.2", "10.32.2.3"]),
        ("t1.db", "A", ["10.32.2.2"]),
        ("_53._udp.db", "SRV", ["0 1 53 t1.db.shop.internal.", "0 1 53 t2.db.shop.internal."]),
        ("_9._tcp.db", "SRV", []),
        ("2.2.32.10.in-addr.arpa", "PTR", ["t1.db.shop.internal."]),
        ("9.9.32.10.in-addr.arpa", "PTR", "NXDOMAIN"),
        ("web.shop.internal", "A", "NXDOMAIN"),
        ("db.blog.internal", "A", None),
        ("vm1.cloud.internal", "A", None),
        ("example.org", "MX", None),
    ],
)
def test_answers(name, kind, expected):
    assert look_up(view(t1=db(2), t2=db(3, "starting")), name, kind) == expected


def test_the_asker_decides_what_it_hears():
    assert look_up(view(networks=("blog", "shop")), "db") == ["10.63.200.2"]
    assert look_up(view(is_internal=True), "example.org") == "NXDOMAIN"
    assert look_up(view(), "db", source="10.32.1.99") == "REFUSED"


def test_what_a_lost_store_knew_serves_until_it_is_replaced():
    picture = Picture()
    picture.absorb(Orders(Fence("c", "first", 1, 1), True, directory=BASE | {"old": db(2)}))
    picture.absorb(Orders(Fence("c", "second", 1, 1), True, directory={"site": SITE}))

    def backends():
        return View("a", SITE, picture.entries, picture.inherited, {}, frozenset()).ports.get(PORT)

    assert backends() == [("10.32.2.2", 80)]
    picture.absorb(Orders(Fence("c", "second", 1, 2), directory=BASE | {"new": db(3)}))
    assert backends() == [("10.32.2.3", 80)]
    picture.absorb(Orders(Fence("c", "second", 1, 3), directory={"old": None}))
    assert picture.inherited == {}


def test_a_guests_route_leads_to_its_latest_task():
    guest = {"service": "shop/box", "address": "10.63.0.9", "networks": ("shop",)}
    seen = view(t2=Member(node="c", **guest), t1=Member(node="b", **guest), t3=db(2))
    assert seen.far_guests == {"10.63.0.9": "10.32.3.0/24"}


def test_an_address_is_not_used_again_at_once_and_a_full_subnet_says_so():
    def tasks(*numbers):
        status = TaskStatus(TaskState.RUNNING)
        return [LocalTask("", "docker", "", "", "", "", status, address=f"10.0.0.{n}") for n in numbers]

    assert free_address("10.0.0.0/28", tasks(), "") == "10.0.0.2"
    assert free_address("10.0.0.0/28", tasks(6), "10.0.0.5") == "10.0.0.7"
    assert free_address("10.0.0.0/28", tasks(2), "10.0.0.14") == "10.0.0.3"
    with pytest.raises(CouldNotStart, match="no address left"):
        free_address("10.0.0.0/28", tasks(*range(2, 15)), "")


def test_a_new_task_changes_only_the_rules_that_concern_it():
    def table(seen):
        return rules.build(seen, [PORT], rules.ResolverPorts(1, 2))

    before, after = table(view(t1=db(2))), table(view(t1=db(2), t2=db(3)))
    assert script(after, after) == ""
    lines = script(before, after).splitlines()
    assert len(lines) == 5 and sum("10.32.2.3" in line for line in lines) == 3


def test_no_text_of_a_users_gets_into_a_rule():
    odd = 'x"; flush ruleset'
    seen = view(
        networks=(odd,), t1=Member("shop/db", "b", odd, (odd,), "ready", (Backend(PORT, (odd, 80), None),))
    )
    assert "flush ruleset" not in script(None, rules.build(seen, [PORT], rules.ResolverPorts(1, 2)))


@pytest.mark.parametrize(
    ("route", "collides"),
    [
        ({"dst": "10.0.0.0/8", "dev": "tun0"}, True),
        ({"dst": "10.40.0.1", "dev": "eth0"}, True),
        ({"dst": "10.0.0.0/16", "dev": "eth0"}, False),
        ({"dst": "0.0.0.0/1", "dev": "tun0"}, False),
        ({"dst": "default", "dev": "eth0"}, False),
        ({"dst": "10.32.0.0/11", "dev": "orlop1"}, False),
    ],
)
def test_collisions(route, collides):
    assert bool(joining.collision("10.32.0.0/11", [route])) is collides


@pytest.mark.parametrize(
    ("cpus", "mask"),
    [([0, 1], "3"), (range(32), "ffffffff"), ([32], "1,00000000"), ([4, 71], "80,00000000,00000010")],
)
def test_a_set_of_cpus_is_written_as_the_kernel_reads_it(cpus, mask):
    assert cpu_mask(cpus) == mask
