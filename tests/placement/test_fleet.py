import itertools
import math
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

from benchmarks.fleet import lp_bound, mixed
from orlop.placement import Cluster, MachineType, Request, cheapest_fleet
from orlop.placement.fleet import budget
from tests.placement.scenes import NAMES, random_node, random_request

pytestmark = pytest.mark.filterwarnings("error")

SMALL = MachineType("small", {"cpu": 2}, price=1)
LARGE = MachineType("large", {"cpu": 4}, price=3)


def types_of(fleet):
    return Counter(node.type for node in fleet.nodes)


def audit(fleet, requests, types, overhead=()):
    """Places each machine's load with the engine itself, which must accept all of it."""
    by_name, kinds = {r.name: r for r in requests}, {kind.name: kind for kind in types}
    counted = Counter(name for node in fleet.nodes for name in node.requests)
    for unfit in fleet.unfit:
        counted[unfit.request] += unfit.count
    assert counted == Counter({request.name: request.count for request in requests})
    assert fleet.price == pytest.approx(sum(kinds[node.type].price for node in fleet.nodes))
    for name, count in types_of(fleet).items():
        assert kinds[name].limit is None or count <= kinds[name].limit
    for node in fleet.nodes:
        assert node.requests
        kind = kinds[node.type]
        cluster, shares = Cluster([kind]), Counter()
        present = set(node.requests)
        for each in overhead:
            if cluster.allows(each, kind.name):
                assert not cluster.place(replace(each, count=1)).unplaced
                present.add(each.name)
        for name, devices in zip(node.requests, node.devices, strict=True):
            request = by_name[name]
            gpu = request.amounts.get("gpu", 0)
            assert len(set(devices)) == math.ceil(gpu / 1000)
            shares.update(dict.fromkeys(devices, min(gpu, 1000)))
            assert present >= set(request.affinity)
            others = {key: amount for key, amount in request.resources.items() if key != "gpu"}
            alone = replace(request, count=1, affinity=(), waive=(), resources=others)
            placement = cluster.place(alone)
            assert not placement.unplaced, placement.explanation
        assert all(used <= kind.device_limits[device] for device, used in shares.items())


def random_types(random):
    names = [f"n{index}" for index in range(random.randint(1, 5))]
    return [
        MachineType(
            **{k: v for k, v in vars(random_node(random, name)).items() if "limits" not in k},
            price=random.choice((0, 1, 1, 1.7, 4)),
            limit=random.choice((None, None, None, 0, 1, 3)),
        )
        for name in names
    ]


@pytest.mark.parametrize("seed", range(12))
def test_any_fleet_holds_each_replica_once_and_keeps_every_rule(seed):
    random = Random(seed)
    for _ in range(12):
        types = random_types(random)
        drawn = [random_request(random, [kind.name for kind in types]) for _ in range(8)]
        requests = list({request.name: request for request in drawn}.values())
        overhead = [Request("logs", {"cpu": 0.5}, anti_affinity=NAMES[: random.randrange(2)])] * (seed % 2)
        fleet = cheapest_fleet(requests, types, effort=0.01, overhead=overhead)
        audit(fleet, requests, types, overhead)


def least_price(sizes, types):
    """By trying every way to divide the replicas."""
    if not sizes:
        return 0
    first, rest, best = sizes[0], sizes[1:], math.inf
    for chosen in itertools.product((False, True), repeat=len(rest)):
        load = [first, *itertools.compress(rest, chosen)]
        prices = [
            kind.price
            for kind in types
            if all(sum(size[name] for size in load) <= kind.resources[name] for name in first)
        ]
        if prices:
            left = [size for size, taken in zip(rest, chosen, strict=True) if not taken]
            best = min(best, min(prices) + least_price(left, types))
    return best


@pytest.mark.parametrize("seed", range(20))
def test_a_few_replicas_get_the_very_cheapest_fleet(seed):
    random = Random(seed)
    types = [
        MachineType(f"t{size}", {"cpu": size, "memory": random.randint(6, 20)}, price=random.randint(3, 20))
        for size in (6, 9, 14)
    ]
    requests = [
        Request(f"r{n}", {"cpu": random.randint(1, 6), "memory": random.randint(1, 6)}, random.randint(1, 2))
        for n in range(4)
    ]
    fleet = cheapest_fleet(requests, types)
    audit(fleet, requests, types)
    assert fleet.price == least_price([r.resources for r in requests for _ in range(r.count)], types)


def test_many_unlike_replicas_are_packed_tighter_than_by_the_first_pass():
    """They are cut from 20 machines that are 95% full."""
    random, requests = Random(1), []
    for _ in range(20):
        cuts = [[0, *sorted(random.sample(range(1, 950), 3)), 950] for _ in range(2)]
        for part in range(4):
            cpu, disk = (each[part + 1] - each[part] for each in cuts)
            requests.append(Request(f"r{len(requests)}", {"cpu": cpu, "disk": disk}))
    types = [MachineType("m", {"cpu": 1000, "disk": 1000})]
    fleet = cheapest_fleet(requests, types, effort=0.2)
    audit(fleet, requests, types)
    assert len(fleet.nodes) <= 20 < len(cheapest_fleet(requests, types, effort=0).nodes)


def test_the_overhead_decides_the_type():
    logs, encode = Request("logs", {"cpu": 0.75}), Request("encode", {"cpu": 1.5})
    assert types_of(cheapest_fleet([encode], [SMALL, LARGE])) == {"small": 1}
    assert types_of(cheapest_fleet([encode], [SMALL, LARGE], overhead=[logs])) == {"large": 1}
    fleet = cheapest_fleet([encode], [SMALL], overhead=[logs])
    assert (fleet.nodes, fleet.unplaced) == ([], 1)
    assert "small would have 1.25 cpu left after the global service logs" in str(fleet.unfit[0])


def test_a_type_at_its_limit_gives_way_to_the_next_and_then_work_is_left_out():
    types = [replace(SMALL, limit=2), replace(LARGE, limit=1)]
    assert types_of(cheapest_fleet([Request("web", {"cpu": 2}, 4)], types)) == {"small": 2, "large": 1}
    fleet = cheapest_fleet([Request("web", {"cpu": 2}, 5)], types)
    assert [str(each) for each in fleet.unfit] == [
        "web: the types that take it are at their limits: small, large"
    ]


def test_shares_of_a_gpu_do_not_straddle_devices():
    types = [MachineType("g", {"gpu": 2})]
    assert len(cheapest_fleet([Request("infer", {"gpu": 0.6}, 3)], types).nodes) == 2


def test_amounts_are_exact():
    assert len(cheapest_fleet([Request("a", {"cpu": 0.1}, 20)], [SMALL]).nodes) == 1
    assert (
        len(cheapest_fleet([Request("a", {"cpu": 0.1}, 20), Request("b", {"cpu": 0.001})], [SMALL]).nodes)
        == 2
    )


def test_work_that_reserves_nothing_needs_one_cheap_machine_and_no_work_needs_none():
    assert types_of(cheapest_fleet([Request("a", count=500)], [LARGE, SMALL])) == {"small": 1}
    assert cheapest_fleet([Request("a", count=0)], [SMALL]).nodes == []
    assert str(cheapest_fleet([Request("a")], []).unfit[0]) == "a: there are no machine types"


def test_a_time_limit_ends_the_search_and_an_effort_reads_no_clock(monkeypatch):
    random, readings = Random(0), []
    requests = [Request(f"r{n}", {"cpu": random.randint(250, 500) / 250}) for n in range(60)]
    monkeypatch.setattr(budget, "_clock", lambda: readings.append(len(readings) / 100) or readings[-1])
    first = cheapest_fleet(requests, [SMALL, LARGE], effort=0.02)
    assert first == cheapest_fleet(requests, [SMALL, LARGE], effort=0.02)
    assert not readings
    audit(cheapest_fleet(requests, [SMALL, LARGE], time_limit_s=0.5), requests, [SMALL, LARGE])
    assert 0 < readings[-1] < 2


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: MachineType("m", price=-1), "price"),
        (lambda: MachineType("m", price=math.nan), "price"),
        (lambda: MachineType("m", limit=1.5), "limit"),
        (lambda: cheapest_fleet([], [SMALL, SMALL]), "two machine types are named 'small'"),
        (lambda: cheapest_fleet(["web"], [SMALL]), "must be a Request"),
        (lambda: cheapest_fleet([], SMALL), "must be a list"),
        (lambda: cheapest_fleet([], [], -1), "time_limit_s"),
        (lambda: cheapest_fleet([], [], 1, effort=1), "both"),
    ],
)
def test_bad_input_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call()


def test_large_replicas_come_close_to_the_linear_bound():
    """Few fit on a machine, so the program's cost stands still for many rounds before it falls."""
    random, (_, types) = Random(1), mixed(1)
    requests = [
        Request(f"s{n}", {"cpu": random.randint(16, 100) / 4, "memory": random.randint(16, 400) * 2**28}, 33)
        for n in range(30)
    ]
    types = [*types[:9], MachineType("x", {"cpu": 32, "memory": 2**37}, price=1.7)]
    fleet = cheapest_fleet(requests, types, effort=0.2)
    assert not fleet.unfit and 1 <= fleet.price / lp_bound(requests, types, fleet) < 1.02
