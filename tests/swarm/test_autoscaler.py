import dataclasses

import pytest
from msgspec.structs import replace

from orlop.model.errors import Conflict, Unavailable
from orlop.model.scaling import Group, MachineSpec, Scaling
from orlop.providers import Refused, SoldOut
from orlop.swarm.settings import Settings
from tests.providers.contract import ProviderContract
from tests.swarm.harness import Cloud, World

SMALL = MachineSpec("small", {"cpu": 2, "memory": 2**33}, {"disk": "ssd"})
LARGE = MachineSpec("large", {"cpu": 4, "memory": 2**33}, price=3)
ONCE = {"RestartPolicy": {"Condition": "none"}}


@pytest.fixture
def world_with(tmp_path, monkeypatch):
    def world_with(types=(SMALL, LARGE), settings=None, **scaling):
        scaling = {"idle_time_s": 20, "boot_timeout_s": 30, "consolidate": False} | scaling
        return World(
            Settings(Scaling("cloud", types=types, **scaling), **settings or {}), tmp_path, monkeypatch
        )

    return world_with


async def with_a_node(world, **template):
    world.deploy("web", **template)
    [name] = await world.grow()
    world.put("web.0", name)
    await world.run()
    return name


class TestTheFakeCloud(ProviderContract):
    @pytest.fixture
    def connect(self):
        pools = {}
        return lambda pool: Cloud({}, None, pools.setdefault(pool, {}))


async def test_the_cheapest_machines_are_bought_once_and_labelled_and_go_when_idle(world_with):
    world = world_with()
    world.deploy("web", 3)
    await world.run(5)
    assert not world.cloud.orders
    names = await world.grow()
    assert [order.type.name for order in world.cloud.orders] == ["small", "small"]
    assert all(world.nodes[name]["Spec"]["Labels"]["disk"] == "ssd" for name in names)
    world.undeploy("web")
    await world.run(15)
    assert {world.availability(name) for name in names} == {"active"}
    assert not world.autoscaler.is_idle
    await world.run(15)
    assert (world.nodes, world.cloud.held, world.autoscaler.books.machines) == ({}, {}, {})
    assert world.autoscaler.is_idle


async def test_a_global_service_decides_the_type_and_keeps_no_node(world_with):
    world = world_with()
    world.deploy("logs", cpus=0.75, mode={"Global": {}})
    world.put("logs.0", "elsewhere", "pending")
    world.deploy("encode", cpus=1.5)
    [name] = await world.grow(4)
    assert world.cloud.orders[0].type == LARGE
    world.put("logs.0", name)
    world.undeploy("encode")
    await world.run(30)
    assert world.availability(name) == "drain" and world.cloud.held
    world.put("logs.0", name, "shutdown")
    await world.run(3)
    assert not world.cloud.held


@pytest.mark.parametrize(
    "template",
    [
        {"constraints": ["node.role==manager"]},
        {"constraints": ["node.id==abc"]},
        {"constraints": ["nonsense"]},
        {"cpus": 5},
        {"Placement": {"Platforms": [{"OS": "windows", "Architecture": "amd64"}]}},
        {
            "Resources": {
                "Reservations": {"GenericResources": [{"DiscreteResourceSpec": {"Kind": "GPU", "Value": 1}}]}
            }
        },
    ],
)
async def test_nothing_is_bought_for_what_no_new_node_would_take(world_with, template):
    world = world_with()
    world.deploy("web", **template)
    await world.run(8)
    assert not world.cloud.orders
    assert world.autoscaler.decision.waiting["web"].startswith("no node is added")


async def test_host_ports_and_limits_per_node_need_a_node_each(world_with):
    world = world_with()
    world.deploy("a", 2, cpus=0)
    world.services["a"]["Spec"]["EndpointSpec"] = {"Ports": [{"PublishMode": "host", "PublishedPort": 80}]}
    world.deploy("b", 3, cpus=0, Placement={"MaxReplicas": 1})
    assert len(await world.grow()) == 3


async def test_a_crash_during_a_purchase_repeats_the_same_order(world_with):
    world = world_with()
    world.cloud.is_slow = True
    world.deploy("web")
    await world.run(8)
    await world.crash()
    world.cloud.is_slow = False
    await world.run(8)
    first, again = world.cloud.orders
    assert first == again and list(world.autoscaler.books.machines) == [first.name]


async def test_nothing_is_ordered_that_could_not_be_written_down(world_with, tmp_path):
    world = world_with()
    world.deploy("web")
    await world.run(5)
    (tmp_path / "state.json").unlink()
    (tmp_path / "state.json").mkdir()
    with pytest.raises(Unavailable, match="cannot write"):
        await world.run(3)
    assert not world.cloud.orders


async def test_a_machine_that_never_joins_is_reported_and_released_across_a_restart(world_with):
    world = world_with()
    world.deploy("web")
    await world.run(8)
    [name] = world.cloud.held
    await world.crash()
    await world.run(30)
    assert world.cloud.missing == [name] and name not in world.cloud.held
    assert world.cloud.orders[-1].type == LARGE


async def test_what_a_failed_order_bought_is_found_and_used(world_with):
    world = world_with()
    world.cloud.after = Unavailable("the answer was lost")
    world.deploy("web")
    [name] = await world.grow()
    assert len(world.cloud.orders) == 1 and world.autoscaler.books.machines[name].joined_at


@pytest.mark.parametrize(
    ("error", "tries"), [(Refused("no"), 1), (SoldOut("later"), 4), (KeyError("bug"), 4)]
)
async def test_a_refusal_is_final_and_all_else_is_tried_again_ever_more_slowly(world_with, error, tries):
    world = world_with(types=())
    world.cloud.before = error
    world.deploy("web")
    await world.run(60)
    assert len(world.cloud.orders) == tries


async def test_galaxys_groups_are_asked_for_by_slots_once_and_get_their_labels(world_with):
    gpu = Group(("node.labels._galaxy_image==cuda:1",), min_slots=2)
    world = world_with(types=(), groups=(gpu,), label_on_demand=True, settings={"counted": ""})
    world.join("boss", 8, "manager")
    world.deploy("logs", cpus=0.25, mode={"Global": {}})
    world.put("logs.0", "boss")
    world.deploy("job", constraints=["node.labels.kind==big"])
    await world.run(20)
    told = [(o.slots, o.image, o.service_ids, o.labels) for o in world.cloud.orders]
    assert told == [(2, "cuda:1", (), {"_galaxy_image": "cuda:1"}), (1, "job:1", ("job",), {"kind": "big"})]


async def test_a_task_that_lands_as_its_node_is_dismissed_is_not_killed(world_with):
    world = world_with()
    name = await with_a_node(world)
    world.undeploy("web")
    while world.availability(name) == "active":
        await world.run()
    assert world.availability(name) == "pause"
    world.deploy("job", **ONCE)
    world.put("job.0", name)
    await world.crash()
    await world.run()
    assert world.availability(name) == "active"
    await world.run(40, step=4)
    assert name in world.cloud.held


async def test_idle_time_outlasts_a_restart_but_not_work_that_came_and_went_or_a_long_absence(world_with):
    world = world_with()
    name = await with_a_node(world)
    world.put("web.0", name, "complete")
    await world.run(15)
    world.add_task("web", "web.1")
    world.put("web.1", name, "complete")
    await world.run(15)
    await world.crash(for_s=3600)
    await world.run(15)
    assert world.availability(name) == "active"
    await world.crash()
    await world.run(12)
    assert not world.cloud.held


async def test_a_failed_release_is_tried_again(world_with):
    world = world_with()
    name = await with_a_node(world)
    world.undeploy("web")
    world.cloud.on_release = Unavailable("no")
    await world.run(30)
    assert world.availability(name) == "drain"
    world.cloud.on_release = None
    await world.crash()
    await world.run(20)
    assert (world.nodes, world.cloud.held) == ({}, {})


async def test_a_node_with_a_volume_stays_dead_or_alive_until_its_label_is_taken_off(world_with):
    world = world_with()
    name = await with_a_node(
        world, ContainerSpec={"Mounts": [{"Type": "volume", "Source": "db", "Target": "/d"}]}
    )
    world.undeploy("web")
    await world.run(60, step=10)
    world.nodes[name]["Status"]["State"] = "down"
    await world.run(300, step=30)
    assert world.nodes[name]["Spec"]["Labels"].pop("orlop.keep") == "it holds the volume db"
    assert name in world.cloud.held
    await world.run(6)
    assert not world.cloud.held


async def test_other_peoples_nodes_and_managers_are_never_released(world_with):
    world = world_with(settings={"adopt": "old"})
    promoted = await with_a_node(world)
    world.nodes[promoted]["Spec"]["Role"] = "manager"
    world.undeploy("web")
    for name, role in (("theirs", "worker"), ("old-boss", "manager"), ("old-1", "worker")):
        world.join(name, role=role)
    await world.run(40, step=2)
    assert {name: world.availability(name) for name in world.nodes} == dict.fromkeys(
        (promoted, "theirs", "old-boss"), "active"
    )


async def test_nodes_are_known_again_by_their_labels_once_the_books_are_lost(world_with, tmp_path):
    world = world_with()
    await with_a_node(world)
    world.undeploy("web")
    (tmp_path / "state.json").unlink()
    await world.crash()
    await world.run(40, step=2)
    assert (world.nodes, world.cloud.held) == ({}, {})


async def test_dead_nodes_are_replaced_first_and_released_one_at_a_time(world_with):
    world = world_with(min_nodes=2, heal_after_s=10)
    dead = await world.grow()
    for name in dead:
        world.nodes[name]["Status"]["State"] = "down"
    await world.run(15)
    assert len(world.cloud.held) == 4
    new = await world.grow()
    await world.run(10)
    assert len(world.cloud.held) == 3
    await world.run(70, step=5)
    assert sorted(world.nodes) == sorted(world.cloud.held) == sorted(new)


async def test_a_machine_that_joins_again_is_not_taken_for_its_dead_self(world_with):
    world = world_with(heal_after_s=10)
    name = await with_a_node(world)
    world.nodes[name]["Status"]["State"] = "down"
    world.join(name, id="again")
    world.put("web.0", "again")
    await world.run(40, step=2)
    assert list(world.cloud.held) == [name] and world.nodes["again"]["Spec"]["Labels"]["disk"] == "ssd"


@pytest.mark.parametrize("finds_room", [True, False])
async def test_a_consolidated_node_goes_only_once_swarm_has_placed_its_work(world_with, finds_room):
    world = world_with(types=(SMALL,), consolidate=True, settle_time_s=10, max_nodes=2)
    world.deploy("web", 3)
    names = await world.grow()
    del world.tasks["web.2"]
    for number, name in enumerate(names):
        world.put(f"web.{number}", name)
    await world.run(26)
    [leaving] = [name for name in names if world.availability(name) == "drain"]
    world.put(f"web.{names.index(leaving)}", leaving, "shutdown")
    world.add_task("web", "web.new")
    await world.run(5)
    assert len(world.cloud.held) == 2
    if finds_room:
        world.put("web.new", next(name for name in names if name != leaving))
    await world.run(30)
    assert len(world.cloud.held) == len(world.nodes) == (1 if finds_room else 2)
    assert {world.availability(name) for name in world.nodes} == {"active"}


async def test_only_galaxys_own_finished_services_are_removed(world_with):
    world = world_with(settings={"remove_finished": "galaxy_"})
    for name, template in (("galaxy_done", ONCE), ("galaxy_busy", ONCE), ("galaxy_web", {}), ("other", ONCE)):
        world.deploy(name, **template)
        world.put(f"{name}.0", "n", "running" if "busy" in name else "complete")
    await world.run()
    assert sorted(world.services) == ["galaxy_busy", "galaxy_web", "other"]


async def test_another_swarm_is_not_taken_for_ours_with_its_nodes_gone(world_with):
    world = world_with()
    await with_a_node(world)
    world.id, world.nodes = "swarm2", {}
    with pytest.raises(Conflict, match="another Swarm"):
        await world.run()
    with pytest.raises(Conflict, match="another Swarm"):
        await world.crash()
    assert world.cloud.held


async def test_without_a_way_to_release_no_node_is_drained(world_with):
    world = world_with()
    world.settings = dataclasses.replace(world.settings, cannot_release="destroy_command is not set")
    await world.crash()
    name = await with_a_node(world)
    world.undeploy("web")
    await world.run(40, step=4)
    assert world.availability(name) == "active"


async def test_a_provider_may_use_the_name_of_a_machine_that_it_has_just_destroyed(world_with):
    world = world_with(types=())
    buy, remove = world.cloud.buy, world.remove_node
    world.cloud.buy = lambda order: buy(replace(order, name="only"))
    await with_a_node(world)
    world.undeploy("web")

    async def refuse(node):
        raise Conflict("not now")

    world.remove_node = refuse
    await world.run(30)
    assert not world.cloud.held
    world.deploy("next")
    await world.run(8)
    world.remove_node = remove
    world.join("only", id="second")
    await world.run(3)
    assert list(world.nodes) == ["second"] and list(world.autoscaler.books.machines) == ["only"]
    assert len(world.cloud.orders) == 2


async def test_a_new_node_that_joins_before_its_order_is_answered_is_not_removed_for_its_name(world_with):
    world = world_with(types=())
    buy, remove = world.cloud.buy, world.remove_node
    world.cloud.buy = lambda order: buy(replace(order, name="only"))
    await with_a_node(world)
    world.undeploy("web")

    async def refuse(node):
        raise Conflict("not now")

    world.remove_node = refuse
    await world.run(30)
    world.nodes["only"]["Status"]["State"] = "down"
    world.cloud.is_slow = True
    world.deploy("next")
    await world.run(8)
    world.join("only", id="second")
    world.remove_node, world.cloud.is_slow = remove, False
    await world.crash()
    await world.run(4)
    assert list(world.nodes) == ["second"] and list(world.autoscaler.books.machines) == ["only"]


async def test_a_machine_too_small_for_its_task_is_not_ordered_again_at_every_turn(world_with):
    world = world_with(types=(), slot={"cpu": 1})
    name = await with_a_node(world)
    world.deploy("big", cpus=2)
    buy = world.cloud.buy

    async def one_slot(order):
        return [replace(machine, slots=1) for machine in await buy(order)]

    world.cloud.buy = one_slot
    await world.run(20)
    assert name in world.cloud.held and len(world.cloud.orders) <= 3
