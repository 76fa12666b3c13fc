"""The engine, held against the plain reference on random clusters."""

import json
import re
from collections import Counter
from dataclasses import replace
from itertools import combinations
from random import Random

import pytest

from orlop.placement import Occupant, Request
from tests.placement.reference import Replica, asked
from tests.placement.scenes import Scene


def seeds(quick, thorough):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, thorough))]


def follow(reference, request, placement):
    """Replays a batch one replica at a time, checking each against what the reference would allow."""
    assert len(placement.nodes) + placement.unplaced == request.count
    for node, devices, reason in zip(placement.nodes, placement.devices, placement.reasons, strict=True):
        ranks, waived = reference.ranks(request)
        assert ranks[node] == min(ranks.values())
        check_devices(reference, request, node, devices, waived)
        check_runner_up(ranks, node, reason)
        reference.add(Replica(request, node, devices))
    if placement.unplaced:
        assert not reference.ranks(request)[0]


def check_devices(reference, request, node, devices, waived):
    gpu, free = asked(request, "gpu"), reference.free_devices(reference.nodes[node])
    assert len(set(devices)) == len(devices) == -(-gpu // 1)
    assert all(free[index] >= min(gpu, 1) or "gpu" in waived for index in devices)


def check_runner_up(ranks, winner, reason):
    rivals = {name: rank for name, rank in ranks.items() if name != winner and rank[:2] == ranks[winner][:2]}
    named = re.findall(r"\b(?:n\d+|late)\b", reason.partition("; the target")[0])
    if rivals:
        assert rivals[named[0]] == min(rivals.values()), reason
    else:
        assert not named, reason


@pytest.mark.parametrize("seed", seeds(60, 150))
@pytest.mark.slow
def test_each_replica_of_a_batch_goes_to_a_best_node_and_none_that_fits_is_refused(seed):
    scene = Scene(Random(seed), size=1 + seed % 14)
    for _ in range(25):
        request = scene.request()
        placement = scene.cluster.place(request)
        follow(scene.reference, request, placement)
        if placement.unplaced:
            explanation = json.loads(json.dumps(placement.explanation.to_dict()))
            assert sum(each["nodes"] for each in explanation["rejections"]) == len(scene.reference.nodes)
            assert explanation["fixes"]
        scene.disturb()


@pytest.mark.parametrize("seed", seeds(3, 8))
def test_a_batch_far_smaller_than_the_cluster_misses_no_better_node(seed):
    scene = Scene(Random(seed), size=50)
    scene.fill(60)
    for _ in range(12):
        request = replace(scene.request(), count=scene.random.randrange(2, 7))
        follow(scene.reference, request, scene.cluster.place(request))


def test_a_service_on_many_nodes_is_counted_as_it_grows_and_shrinks():
    scene = Scene(Random(1), size=60)
    request = Request("wide", count=55, max_per_node=2)
    for _ in range(12):
        follow(scene.reference, request, scene.cluster.place(request))
        request = replace(request, count=3)
        scene.disturb()
        scene.disturb()


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.slow
def test_questions_and_undone_changes_leave_later_decisions_alone(seed):
    plain, probed, random = Scene(Random(seed), 9), Scene(Random(seed), 9), Random(-seed)
    prober = Scene(random, 9)
    for _ in range(40):
        probe = prober.request()
        trial = probed.cluster.choose(probe)
        probed.cluster.add(probe, trial.nodes, trial.devices)
        probed.cluster.choose(prober.request())
        probed.cluster.victims(probe, len(trial.nodes))
        probed.cluster.remove(probe, trial.nodes, trial.devices)

        expected = plain.cluster.place(plain.request())
        request = probed.request()
        actual = probed.cluster.choose(request)
        probed.cluster.add(request, actual.nodes, actual.devices)
        assert (actual.nodes, actual.devices) == (expected.nodes, expected.devices)
        assert (actual.reasons, actual.explanation) == (expected.reasons, expected.explanation)


@pytest.mark.parametrize("seed", range(25))
def test_global_services_get_every_eligible_node_with_room(seed):
    scene = Scene(Random(seed), 10)
    scene.fill(12)
    nodes = scene.reference.nodes
    for _ in range(10):
        request = scene.request()
        eligible = {name for name, node in nodes.items() if scene.reference.allows(request, node)}
        assert set(scene.cluster.eligible(request)) == eligible
        assert {name for name in [*scene.names, "late"] if scene.cluster.allows(request, name)} == eligible
        placement = scene.cluster.choose_each(request, scene.names)
        fitting = [
            name for name in scene.names if name in nodes and scene.reference.fits(request, nodes[name])
        ]
        assert (placement.nodes, placement.unplaced) == (fitting, len(scene.names) - len(fitting))
        for node, devices in zip(placement.nodes, placement.devices, strict=True):
            check_devices(scene.reference, request, node, devices, ())


@pytest.mark.parametrize("seed", range(40))
def test_victims_are_the_stranded_and_then_the_highest_ranked(seed):
    scene = Scene(Random(seed), 10)
    scene.fill(6)
    reference = scene.reference
    request = replace(scene.request(), name="shrinking", target="", avoid=(), resources={"cpu": 0.5})
    for _ in range(20):
        scene.add(Replica(request, scene.random.choice(scene.names)))
    for name in scene.cluster.victims(request, 17):
        holders = {replica.node for replica in reference.replicas if replica.request is request}
        sound = {
            name: node
            for name, node in reference.nodes.items()
            if name in holders and node.state == "ready" and reference.allows(request, node)
        }
        if stranded := holders - sound.keys():
            assert name in stranded
        else:
            ranks = {
                name: (
                    *reference.domain_counts(request, n),
                    *reference.score(request, n, request.strategy, 0),
                )
                for name, n in sound.items()
            }
            assert ranks[name] == max(ranks.values())
        reference.remove(Replica(request, name))


def fits_without(reference, request, node, gone):
    for replica in gone:
        reference.remove(replica)
    fits = reference.fits(request, reference.nodes[node])
    for replica in gone:
        reference.add(replica)
    return fits


@pytest.mark.parametrize("seed", seeds(40, 150))
@pytest.mark.slow
def test_an_eviction_costs_as_little_as_any_set_and_has_no_one_to_spare(seed):
    scene = Scene(random := Random(seed), 3)
    scene.fill(14)
    reference, on_node, replicas, occupants = scene.reference, Counter(), {}, []
    for index, replica in enumerate(random.sample(reference.replicas, len(reference.replicas))):
        on_node[replica.node] += 1
        if on_node[replica.node] <= 7:
            replicas[str(index)] = replica
            cost = random.choice((0, 1, 1, 2, 3.5))
            occupants.append(Occupant(str(index), replica.node, replica.request, replica.devices, cost))
    costs = {occupant.id: occupant.cost for occupant in occupants}
    for _ in range(6):
        request = scene.request()
        sufficient = [
            sum(costs[id] for id in ids)
            for node in reference.nodes
            for size in range(8)
            for ids in combinations([id for id in replicas if replicas[id].node == node], size)
            if fits_without(reference, request, node, [replicas[id] for id in ids])
        ]
        eviction = scene.cluster.evict_for(request, occupants)
        if not sufficient:
            assert eviction is None
            continue
        gone = [replicas[id] for id in eviction.occupants]
        assert sum(costs[id] for id in eviction.occupants) == min(sufficient)
        assert fits_without(reference, request, eviction.node, gone)
        for spared in range(len(gone)):
            assert not fits_without(reference, request, eviction.node, gone[:spared] + gone[spared + 1 :])
        for replica in gone:
            reference.remove(replica)
        check_devices(reference, request, eviction.node, eviction.devices, ())
        for replica in gone:
            reference.add(replica)
