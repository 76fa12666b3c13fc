from contextlib import suppress
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orlop.control import apps, nodes
from orlop.control.frameworks import registry
from orlop.control.frameworks.calls import Unsupported
from orlop.model.errors import Conflict, Forbidden, Invalid, Unavailable
from orlop.model.records import Pool
from orlop.model.spec import Limits, Mount, Port
from tests.control.harness import service
from tests.mesos.harness import MesosCluster, ports, scalars, started, task

APP = "mesos-f"


def docker(image="v1", **fields):
    return {"type": "DOCKER", "docker": {"image": image, **fields}}


def launched(*tasks, **options):
    cluster, framework = started(**options)
    framework.launch(*tasks)
    cluster.run(2)
    return cluster, framework


@pytest.mark.parametrize(
    ("info", "states", "reason"),
    [
        (task("t", "brief"), ["RUNNING", "FINISHED"], None),
        (task("t", "crash"), ["RUNNING", "FAILED"], None),
        (task("t", "absent"), ["FAILED"], "REASON_CONTAINER_LAUNCH_FAILED"),
        (
            task("t", max_completion_time={"nanoseconds": "3000000000"}),
            ["RUNNING", "FAILED"],
            "REASON_MAX_COMPLETION_TIME_REACHED",
        ),
        (
            task("t", "sick", health_check={"tcp": {"port": 1}}),
            ["RUNNING", "KILLED"],
            "REASON_TASK_HEALTH_CHECK_STATUS_UPDATED",
        ),
    ],
)
def test_a_task_runs_once_and_is_forgotten_when_its_end_is_acknowledged(info, states, reason):
    cluster, framework = launched(info)
    cluster.run(100)
    assert list(dict.fromkeys(framework.states("t"))) == states
    assert framework.statuses[-1].get("reason") == reason
    assert (cluster.state.framework_tasks, len(cluster.tasks("t", APP))) == ({}, 1)


def test_a_task_that_becomes_healthy_says_so():
    cluster, framework = launched(task("t", health_check={"command": {"value": "true"}}))
    cluster.run(5)
    assert [status.get("healthy") for status in framework.statuses] == [None, True]


def test_an_update_is_repeated_until_it_is_acknowledged_and_holds_back_the_next():
    cluster, framework = started()
    framework.acknowledges = False
    framework.launch(task("t", "brief"))
    counts = []
    for seconds in (9, 3, 17, 3, 37, 3):  # It is repeated after 10 s, 20 s and 40 s.
        cluster.run(seconds)
        counts.append(len(framework.statuses))
    assert (counts, set(framework.states("t"))) == ([1, 2, 2, 3, 3, 4], {"RUNNING"})
    framework.acknowledge(framework.statuses[0] | {"uuid": "A" * 22 + "=="})
    framework.call("RECONCILE", tasks=[])
    cluster.run()
    assert framework.statuses[-1]["state"] == "TASK_RUNNING" and "uuid" not in framework.statuses[-1]
    for _ in range(2):
        framework.acknowledge(framework.statuses[0])
    cluster.run()
    assert framework.states("t")[-2:] == ["RUNNING", "FINISHED"] and cluster.state.framework_tasks


@pytest.mark.parametrize(
    ("capabilities", "states"), [([], ["KILLED"]), (["TASK_KILLING_STATE"], ["KILLING", "KILLED"])]
)
def test_a_kill(capabilities, states):
    cluster, framework = launched(task("t"), capabilities=capabilities)
    framework.call("KILL", task_id={"value": "t"}, kill_policy={"grace_period": {"nanoseconds": 10**9}})
    framework.call("KILL", task_id={"value": "never"})
    cluster.run(5)
    assert (framework.states("t"), framework.states("never")) == (["RUNNING", *states], ["LOST"])
    (kept,) = cluster.tasks("t", APP)
    assert (kept.status.state, cluster.state.spec(kept).task.stop_grace_s) == ("stopped", 1)


@pytest.mark.parametrize("command", [apps.stop, apps.remove])
def test_an_operator_may_end_a_task_and_its_framework_is_told(command):
    cluster, framework = launched(task("t"))
    cluster.do(command, APP, ["t"])
    cluster.run(15)
    assert framework.states("t") == ["RUNNING", "KILLED"]


def test_an_operator_cannot_run_a_frameworks_task_again():
    cluster, _ = launched(task("t", "crash"))
    for attempt in (
        lambda: cluster.do(apps.restart, APP, ["t"]),
        lambda: cluster.do(apps.start, APP, ["t"]),
        lambda: cluster.do(apps.scale, APP, {"t": 2}),
        lambda: cluster.submit(service("t"), app=APP),
    ):
        with pytest.raises(Conflict, match="a Mesos framework's task"):
            attempt()


def test_why_names_the_framework():
    cluster, _ = launched(task("t"))
    assert cluster.tasks("t", APP)[0].reason == "the framework f launched it on an offer of this node"


def test_ids_need_not_be_names_and_may_be_used_again():
    cluster, framework = launched(task("é: 1", "crash"), task("1"))
    cluster.run(5)
    framework.launch(task("é: 1"))
    cluster.run(2)
    assert framework.states("é: 1") == ["RUNNING", "FAILED", "RUNNING"]
    assert len(cluster.state.services_of[APP]) == 3


def test_ended_tasks_are_cleared_away_in_time():
    cluster, framework = launched(task("done", "brief"), task("killed"))
    framework.call("KILL", task_id={"value": "killed"})
    framework.call("SUPPRESS")
    cluster.run(86_500)
    assert not cluster.state.services and not cluster.state.apps


def test_a_lost_nodes_task_is_lost_and_is_stopped_if_the_node_returns():
    cluster, framework = launched(task("t"))
    cluster.cut_off("a")
    cluster.run(20)
    assert (framework.states("t"), len(framework.of_type("FAILURE"))) == (["RUNNING", "LOST"], 1)
    cluster.connect("a")
    cluster.run(15)
    assert (framework.states("t"), cluster.running("t", APP)) == (["RUNNING", "LOST"], {})


def test_a_partition_aware_framework_gets_its_task_back_or_hears_that_it_is_gone():
    cluster, framework = launched(task("t"), capabilities=["PARTITION_AWARE"])
    for step in (cluster.cut_off, cluster.connect, cluster.cut_off):
        step("a")
        cluster.run(20)
    framework.call(
        "RECONCILE",
        tasks=[{"task_id": {"value": "x"}, "agent_id": {"value": "a"}}, {"task_id": {"value": "y"}}],
    )
    cluster.do(nodes.remove_node, "a")
    cluster.add_node("a", {"cpu": 4})
    cluster.run(5)
    assert framework.states("t") == ["RUNNING", "UNREACHABLE", "RUNNING", "UNREACHABLE", "GONE_BY_OPERATOR"]
    assert (framework.states("x"), framework.states("y"), cluster.state.tasks) == (
        ["UNREACHABLE"],
        ["UNKNOWN"],
        {},
    )


def test_tasks_outlast_a_broken_stream_for_the_failover_time_out():
    cluster, framework = launched(task("t"), failover_timeout=100)
    framework.hang_up()
    cluster.run(99)
    with pytest.raises(Forbidden, match="not subscribed"):
        framework.call("REVIVE")
    framework.subscribe()
    cluster.run(200)
    framework.hang_up()
    cluster.run(99)
    assert cluster.running("t", APP)
    cluster.run(5)
    assert (cluster.running("t", APP), registry.framework_views(cluster.state)) == ({}, [])


def test_a_second_subscription_wins_and_voids_the_offers_of_the_first():
    cluster, framework = started()
    (stale,) = framework.offers.values()
    framework.subscribe()
    cluster.run()
    framework.launch(task("t"), offer=stale)
    cluster.run()
    assert framework.of_type("ERROR") == [{"message": "Framework failed over"}]
    assert (framework.states("t"), framework.offered()) == (["LOST"], {"a": 4})


def test_a_restart_keeps_tasks_and_unacknowledged_updates_and_spares_a_framework_with_no_time_out():
    cluster, framework = started()
    framework.acknowledges = False
    framework.launch(task("brief", "brief"), task("lasting"))
    cluster.run(2)
    before = {status["uuid"] for status in framework.statuses}
    cluster.restart_server()
    cluster.run(50)
    framework.acknowledges, framework.statuses = True, []
    framework.subscribe()
    cluster.run(100)
    assert (framework.states("brief"), framework.states("lasting")) == (["RUNNING", "FINISHED"], ["RUNNING"])
    assert before < {status["uuid"] for status in framework.statuses}


def test_a_restart_neither_forgets_nor_renews_a_failover_time_out():
    cluster, framework = launched(task("t"), failover_timeout=500)
    framework.hang_up()
    cluster.run(300)
    cluster.restart_server()
    cluster.run(195)
    assert cluster.running("t", APP)
    cluster.run(10)
    assert not cluster.running("t", APP)


def test_a_launch_that_is_not_committed_leaves_nothing_and_its_room_is_offered_again():
    cluster, framework = started()
    cluster.commits_fail = True
    with pytest.raises(Unavailable):
        framework.launch(task("t"))
    cluster.commits_fail = False
    cluster.run(6)
    assert (cluster.state.services, cluster.state.framework_tasks, framework.offered()) == ({}, {}, {"a": 4})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"task_id": {"value": "first"}}, "already has a task with this id"),
        ({"task_id": {"value": "a/b"}}, "cannot be the id of a task"),
        ({"agent_id": {"value": "b"}}, "names the agent 'b'"),
        ({"resources": []}, "no resources"),
        ({"resources": scalars(cpus=3.001)}, "cpus 0.001 too much"),
        ({"resources": scalars(cpus=-1)}, "-1.0 of cpus"),
        ({"resources": scalars(cpus="nan")}, "nan of cpus"),
        ({"resources": scalars(cpu=1)}, "cpu 1 too much"),
        ({"resources": scalars(gpus=0.5)}, "part of a GPU"),
        ({"resources": [ports(1, 2**60)]}, "were not offered"),
        ({"resources": [scalars(cpus=1)[0] | {"role": "mine"}]}, "no reservations"),
        ({"executor": {"executor_id": {"value": "e"}}}, "no custom executors"),
        ({"command": None}, "neither a command nor an executor"),
        ({"command": {}}, "no value"),
        ({"command": {"value": "a\0b"}}, "NUL"),
        ({"command": {"value": "x", "uris": [{"value": "a.tgz"}]}}, "fetches no uris"),
        ({"command": {"value": "x", "environment": {"variables": [{"name": "A=B"}]}}}, "name of a variable"),
        ({"container": docker(network="USER")}, "USER network"),
        ({"container": docker(parameters=[{"key": "cap-add", "value": "ALL"}])}, "parameter cap-add"),
        (
            {"container": docker(network="BRIDGE", port_mappings=[{"host_port": 22, "container_port": 1}])},
            "port 22",
        ),
        ({"container": docker("")}, "no image"),
        ({"container": docker() | {"linux_info": {"share_pid_namespace": True}}}, "linux_info"),
        ({"kill_policy": {"grace_period": {"nanoseconds": -1}}}, "out of range"),
        ({"health_check": {"http": {"port": 1, "scheme": "https"}}}, "health check"),
        ({"limits": {"disk": {"value": 1}}}, "limit of 1.0 on disk"),
    ],
)
def test_an_invalid_task_gets_an_error_that_names_the_cause_and_spoils_no_other(fields, words):
    cluster, framework = launched(task("first"), task("bad") | fields, task("last", cpus=3))
    refusal, *others = framework.statuses
    assert (refusal["state"], refusal["reason"]) == ("TASK_ERROR", "REASON_TASK_INVALID")
    assert words in refusal["message"] and "uuid" not in refusal
    assert [status["state"] for status in others] == ["TASK_RUNNING"] * 2
    assert len(cluster.state.services) == 2


def test_what_is_not_supported_gets_the_protocols_own_error():
    cluster, framework = started()
    (offer,) = framework.offers.values()
    with pytest.raises(Unsupported, match="RESERVE, so the call has had no effect"):
        framework.call("ACCEPT", offer_ids=[offer["id"]], operations=[{"type": "RESERVE"}])
    group = {"type": "LAUNCH_GROUP", "launch_group": {"task_group": {"tasks": [task("t")]}}}
    framework.call(
        "ACCEPT", offer_ids=[offer["id"]], operations=[{"type": "CREATE", "id": {"value": "op"}}, group]
    )
    cluster.run()
    assert [each["status"]["state"] for each in framework.of_type("UPDATE_OPERATION_STATUS")] == [
        "OPERATION_ERROR"
    ]
    assert framework.statuses[0]["reason"] == "REASON_TASK_GROUP_INVALID"


def test_offers_may_be_accepted_together_only_if_they_are_of_one_node():
    cluster, framework = launched(task("short", "brief"))
    cluster.run(4)
    framework.launch(task("second", "brief"), filters={"refuse_seconds": 0})
    cluster.run(7)
    assert len(framework.offers) > 1
    operation = {"type": "LAUNCH", "launch": {"task_infos": [task("all", cpus=4, agent_id={"value": "a"})]}}
    framework.call(
        "ACCEPT", offer_ids=[offer["id"] for offer in framework.offers.values()], operations=[operation]
    )
    cluster.run(2)
    assert framework.states("all") == ["RUNNING"]

    cluster, framework = started(count=2)
    framework.call(
        "ACCEPT", offer_ids=[offer["id"] for offer in framework.offers.values()], operations=[operation]
    )
    cluster.run()
    assert (framework.states("all"), len(framework.of_type("OFFERS"))) == (["LOST"], 2)


def test_a_docker_task_becomes_a_container():
    container = docker(
        network="BRIDGE",
        force_pull_image=True,
        port_mappings=[{"host_port": 31000, "container_port": 53, "protocol": "udp"}],
        parameters=[{"key": "label", "value": "a=b=c"}, {"key": "workdir", "value": "/w"}],
    ) | {"volumes": [{"host_path": "/h", "container_path": "/c", "mode": "RO"}]}
    command = {"shell": False, "value": "x", "arguments": ["y"], "user": "7"}
    resources = [*scalars(cpus=1, mem=64, disk=5), ports(31000, 31001)]
    cluster, _ = launched(task("t", container=container, resources=resources) | {"command": command})
    spec = cluster.state.spec(cluster.tasks("t", APP)[0]).task
    assert (spec.driver, spec.pull, spec.entrypoint, spec.command) == ("docker", "always", None, ("x", "y"))
    assert spec.ports == (Port(53, 31000, protocol="udp", mode="host"), Port(31001, 31001, mode="host"))
    assert (spec.labels, spec.working_dir, spec.user) == ({"a": "b=c"}, "/w", "7")
    assert (spec.reservations, spec.limits) == ({"cpu": 1, "memory": 2**26}, Limits(memory_bytes=2**26))
    assert spec.mounts == (Mount("bind", "/c", "/h", read_only=True),)


@pytest.mark.parametrize(
    ("fields", "power"),
    [
        ({}, "the process driver"),
        ({"container": docker()}, "network_mode host"),
        (
            {"container": {"type": "MESOS", "mesos": {"image": {"docker": {"name": "v1"}}}}},
            "network_mode host",
        ),
        ({"container": docker(network="BRIDGE", privileged=True)}, "privileged"),
        (
            {"container": docker(network="NONE") | {"volumes": [{"host_path": "/", "container_path": "/c"}]}},
            "bind mount",
        ),
    ],
)
def test_what_amounts_to_root_needs_an_admins_leave(fields, power):
    cluster = MesosCluster()
    cluster.add_user("ann")
    framework = cluster.subscribe(owner="ann")
    cluster.run()
    framework.launch(task("t", **fields), task("contained", container=docker(network="BRIDGE")))
    cluster.run(6)
    assert (framework.statuses[0]["reason"], framework.states("contained")) == (
        "REASON_TASK_UNAUTHORIZED",
        ["RUNNING"],
    )
    assert power in framework.statuses[0]["message"]
    cluster.write(lambda state: state.put(Pool("default", allow_privileged=True)))
    framework.launch(task("t", **fields))
    cluster.run(2)
    assert framework.states("t") == ["ERROR", "RUNNING"]


def test_a_pools_ceiling_and_a_quota_of_tasks_hold():
    cluster = MesosCluster()
    cluster.write(lambda state: state.put(Pool("default", allow_privileged=True, ceiling={"cpu": 1})))
    cluster.add_user("ann", quota={"tasks": 1})
    framework = cluster.subscribe(owner="ann")
    cluster.run()
    framework.launch(task("large", cpus=2), task("one"), task("two"))
    cluster.run(30)
    assert [framework.states(name) for name in ("large", "one", "two")] == [["ERROR"], ["RUNNING"], ["LOST"]]
    assert not framework.offers


def test_one_users_framework_can_reach_neither_anothers_framework_nor_their_app():
    cluster, framework = launched(task("t"))
    cluster.add_user("bob", "admin")
    with pytest.raises(Forbidden, match="another principal"):
        cluster.subscribe(owner="bob", id={"value": framework.id})
    cluster.frameworks.pop()
    framework.owner = "bob"
    with pytest.raises(Invalid, match="bob has no framework"):
        framework.call("TEARDOWN")
    other = cluster.subscribe(owner="bob")
    cluster.run()
    other.launch(task("t"))
    assert sorted(app.owner for app in cluster.state.apps.values()) == ["admin", "bob"]


EVERYTHING = task(
    "t",
    agent_id={"value": "a"},
    resources=[*scalars(cpus=1, mem=64), ports(31000, 31000)],
    container=docker(
        network="BRIDGE",
        port_mappings=[{"host_port": 31000, "container_port": 80, "protocol": "tcp"}],
        parameters=[{"key": "env", "value": "A=b"}],
    )
    | {"volumes": [{"host_path": "/a", "container_path": "/b"}], "hostname": "h"},
    health_check={"http": {"port": 80, "path": "/"}, "interval_seconds": 1, "grace_period_seconds": 1},
    kill_policy={"grace_period": {"nanoseconds": 1}},
    max_completion_time={"nanoseconds": 10**12},
    limits={"mem": {"value": 99}},
    labels={"labels": [{"key": "k", "value": "v"}]},
)
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1e-9,
    1e308,
    2**64,
    "",
    "inf",
    "nan",
    "{{.Task.ID}}",
    "\n" * 5000,
    [],
    [[]],
    {},
]


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


@settings(deadline=None)
@given(st.sampled_from(list(places(EVERYTHING))), st.sampled_from(ODD_VALUES))
def test_whatever_a_field_holds_the_task_is_launched_or_refused_and_no_rule_trips(path, value):
    info = parent = deepcopy(EVERYTHING)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    cluster, framework = started()
    with suppress(Invalid):
        framework.launch(info)
        cluster.run(2)
        assert framework.statuses and not cluster.state.agenda.faults
