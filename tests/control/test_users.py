"""Whose app is whose, and what its owner may have."""

import pytest
from msgspec.structs import replace

from orlop.control import apps, nodes, quotas, users, views, volumes
from orlop.control.apps import Sealed
from orlop.model.container import ContainerOptions, Device
from orlop.model.errors import Conflict, Forbidden, Invalid, NotFound
from orlop.model.guest import Asset, Guest
from orlop.model.node import VolumeReport
from orlop.model.spec import AppSpec, Autoscale, Hook, Mode, Mount, Network, Schedule
from orlop.model.users import UserChange
from orlop.model.views import PoolChange
from tests.control.harness import Cluster, service


class Shared(Cluster):
    """Nodes a and b in the default pool, and c in `lab`, which is exclusive."""

    def __init__(self):
        super().__init__(3)
        self.do(nodes.set_pool, "lab", PoolChange(exclusive=True), create=True)
        self.change_node("c", pool="lab")
        for name, role in {"admin": "admin", "ann": "deployer", "bob": "deployer"}.items():
            self.do(users.set_user, name, UserChange(role), create=True)

    def change(self, name, **change):
        return self.do(users.set_user, name, UserChange(**change), create=False).notes

    def allow(self, pool, allowed=True):
        self.do(nodes.set_pool, pool, PoolChange(allow_privileged=allowed), create=False)

    def as_user(self, name, command, *arguments, **options):
        found = self.write(lambda state: command(state, *arguments, **options), name)
        self.advance(10)
        return found

    def deploy_as(self, name, *specs, app="app"):
        return self.as_user(name, apps.deploy, Sealed(AppSpec(app, specs)))


@pytest.fixture
def cluster():
    return Shared()


def volume(name, **fields):
    return (Mount("volume", "/data", name, **fields),)


@pytest.mark.parametrize("other", ["bob", "admin"])
def test_two_peoples_projects_of_one_name_never_overwrite_each_other(cluster, other):
    cluster.deploy_as("ann", service("web"))
    with pytest.raises(Forbidden, match="the app app belongs to ann"):
        cluster.deploy_as(other, service("web", image="v2"))
    assert cluster.images("web") == ["v1"]


def test_a_removed_apps_name_stays_taken_for_as_long_as_it_has_data(cluster):
    cluster.deploy_as("ann", service("db", mounts=volume("app_data")))
    cluster.as_user("ann", apps.remove, "app")
    assert not cluster.state.apps
    with pytest.raises(Forbidden, match="the data of the app app belongs to ann"):
        cluster.deploy_as("bob", service("db"))
    with pytest.raises(Conflict, match="ann owns these apps, or their data: app"):
        cluster.do(users.remove_user, "ann")

    cluster.do(users.give, "app", "bob")
    cluster.do(users.remove_user, "ann")
    cluster.deploy_as("bob", service("db", mounts=volume("app_data")))
    assert cluster.ready("db") == 1


def test_an_app_that_is_given_away_can_use_its_new_owners_nodes(cluster):
    for node in "ab":
        cluster.change_node(node, reserved_for=("bob",))
    cluster.deploy_as("ann", service("web", 2))
    assert cluster.spread("web") == {}
    cluster.as_user("admin", users.give, "app", "bob")
    assert cluster.spread("web") == {"a": 1, "b": 1} and cluster.view("web").owner == "bob"
    with pytest.raises(NotFound):
        cluster.do(users.give, "nothing", "bob")


def test_each_change_is_recorded_with_its_author(cluster):
    cluster.deploy_as("ann", service("web"))
    cluster.as_user("admin", apps.scale, "app", {"web": 2})
    authors = {event.kind: event.author for event in cluster.state.events.values()}
    assert (authors["created"], authors["scaled"]) == ("ann", "admin")
    assert views.service_detail(cluster.state, "app", "web").revisions[0].author == "ann"


def test_others_see_only_the_outline_of_a_spec(cluster):
    cluster.deploy_as("ann", service("web", environment={"PASSWORD": "s3cret"}, command=("--key=s3cret",)))
    for name, sees in {"ann": True, "admin": True, "bob": False}.items():
        assert ("s3cret" in str(cluster.as_user(name, views.service_detail, "app", "web"))) is sees


class TestPools:
    def test_a_confined_user_runs_only_there(self, cluster):
        cluster.change("ann", pools=("lab",))
        specs = service("web", 3), service("agent", mode=Mode.GLOBAL)
        cluster.deploy_as("ann", *specs)
        assert (cluster.spread("web"), cluster.spread("agent")) == ({"c": 3}, {"c": 1})
        assert set(cluster.deploy_as("ann", *specs).services.values()) == {"unchanged"}

    def test_naming_another_pool_or_one_of_its_nodes_does_not_get_out(self, cluster):
        cluster.change("ann", pools=("lab",))
        with pytest.raises(Forbidden, match="ann is confined to: lab"):
            cluster.deploy_as("ann", service("web", pools=("lab", "default")))
        cluster.deploy_as("ann", service("web", target="a"), service("api", nodes=("a",)))
        assert cluster.spread("web") == cluster.spread("api") == {}

    def test_a_run_is_confined_too(self, cluster):
        cluster.change("ann", pools=("lab",))
        job = Sealed(AppSpec("app", (service("job", image="long", mode=Mode.REPLICATED_JOB),)))
        (name,) = cluster.as_user("ann", apps.begin_run, job, leased=False).services
        assert cluster.spread(name) == {"c": 1}

    def test_what_ran_before_carries_on_but_cannot_grow_or_come_back(self, cluster):
        cluster.deploy_as("ann", service("web", 2))
        (note,) = cluster.change("ann", pools=("lab",))
        assert note.startswith("app/web keeps running")
        with pytest.raises(Forbidden):
            cluster.as_user("ann", apps.scale, "app", {"web": 3})
        cluster.as_user("ann", apps.scale, "app", {"web": 1})

        cluster.deploy_as("ann", service("web"))
        cluster.until(lambda: cluster.spread("web") == {"c": 1})
        with pytest.raises(Forbidden):
            cluster.as_user("ann", apps.rollback, "app", "web", 1)

    def test_a_pool_that_confines_somebody_cannot_be_removed(self, cluster):
        cluster.do(nodes.set_pool, "empty", PoolChange(), create=True)
        cluster.change("ann", pools=("empty",))
        with pytest.raises(Conflict, match="ann is confined"):
            cluster.do(nodes.remove_pool, "empty")


def options(**fields):
    return {"container": ContainerOptions(**fields)}


POWERS = {
    "privileged": options(privileged=True),
    "cap_add": options(cap_add=("SYS_ADMIN",)),
    "devices": options(devices=(Device("/dev/sda"),)),
    "pid": options(pid="host"),
    "ipc": options(ipc="container:other"),
    "uts": options(uts="host"),
    "userns_mode": options(userns_mode="host"),
    "security_opt": options(security_opt=("no-new-privileges", "seccomp=unconfined")),
    "volumes_from": options(volumes_from=("service:db", "container:other")),
    "oom_score_adj": options(oom_score_adj=-1000),
    "network_mode host": {"network_mode": "host"},
    "settings of network app_lan": {"networks": (Network("app_lan", driver="macvlan"),)},
    "node's network host": {"networks": (Network("host", external=True),)},
    "node's network 00-orlop": {"networks": (Network("00-orlop", external=True),)},
    "image from a URL": {"driver": "vm", "guest": Guest(Asset("http://images.invalid/disk"))},
    "bind mount of /etc": {"mounts": (Mount("bind", "/x", "/etc", read_only=True),)},
    "bind mount of /root": {"mounts": (Mount("project", "/x", ".", local_path="/root"),)},
    "settings of volume app_x": {"mounts": volume("app_x", driver_options={"o": "bind", "device": "/"})},
    "process driver": {"driver": "process", "command": ("id",)},
    "privileged post_start": {"post_start": (Hook(("id",), privileged=True),)},
    "priority above 0": {"priority": 1},
}


class TestPowers:
    @pytest.mark.parametrize("name", POWERS)
    def test_root_on_a_node_is_for_admins_and_for_pools_that_allow_it(self, cluster, name):
        spec = service("web", **POWERS[name])
        with pytest.raises(Forbidden, match=f"only an admin may have: .*{name}"):
            cluster.deploy_as("ann", spec)
        assert not cluster.state.apps
        cluster.deploy_as("admin", spec, app="theirs")
        cluster.allow("default")
        assert cluster.deploy_as("ann", spec).services == {"web": "created"}

    def test_what_hardens_a_container_needs_no_leave(self, cluster):
        hardened = options(cap_drop=("ALL",), security_opt=("no-new-privileges:true",), read_only=True)
        cluster.deploy_as("ann", service("web", priority=-1, mounts=volume("app_data"), **hardened))
        assert cluster.ready("web") == 1

    def test_it_runs_only_where_it_is_allowed(self, cluster):
        cluster.allow("lab")
        cluster.change("ann", pools=("default", "lab"))
        cluster.deploy_as("ann", service("web", 4, **POWERS["privileged"]))
        assert cluster.spread("web") == {"c": 4}
        with pytest.raises(Forbidden):
            cluster.deploy_as("ann", service("web", pools=("lab", "default"), **POWERS["privileged"]))

    def test_leave_that_is_withdrawn_holds_for_the_next_start(self, cluster):
        cluster.allow("default")
        cluster.deploy_as("ann", service("web", **POWERS["privileged"]))
        cluster.allow("default", False)
        cluster.as_user("ann", apps.stop, "app")
        for command in (apps.start, apps.restart):
            with pytest.raises(Forbidden):
                cluster.as_user("ann", command, "app")


class TestNames:
    @pytest.fixture(autouse=True)
    def shop(self, cluster):
        spec = service("db", mounts=volume("my_shop_data"), networks=(Network("my_shop_default"),))
        cluster.deploy_as("ann", spec, app="my_shop")

    @pytest.mark.parametrize(
        "app, fields",
        [
            ("app", {"mounts": volume("my_shop_data", external=True)}),
            ("app", {"mounts": volume('{{index .Service.Labels "x"}}')}),
            ("app", {"mounts": volume('{{index .Service.Labels "x"}}'), "mode": Mode.GLOBAL, "replicas": 0}),
            ("app", {"networks": (Network("my_shop_default", external=True),)}),
            ("my", {"mounts": volume("my_shop_data")}),
            ("my", {"mounts": volume("my_shop_later")}),
            ("my", {"mounts": volume('my_{{index .Service.Labels "y"}}')}),
            ("my", {"mounts": volume('my_{{index .Service.Labels "y"}}', read_only=True, shared=True)}),
            ("my", {"mounts": volume("my_shop_data", shared=True)}),
            ("my", {"networks": (Network("my_shop_default"),)}),
        ],
    )
    def test_another_users_volumes_and_networks_are_out_of_reach(self, cluster, app, fields):
        spec = replace(service("web", **fields), labels={"x": "my_shop_data", "y": "shop_data"})
        with pytest.raises(Forbidden):
            cluster.deploy_as("bob", spec, app=app)

    def test_nor_can_a_service_grow_into_them(self, cluster):
        cluster.deploy_as("ann", service("db"), app="app2")
        rule = Autoscale(2, targets={"cpu": 0.5})
        spec = service("web", cpu=1, mounts=volume("app{{.Task.Slot}}_data"), autoscale=rule)
        with pytest.raises(Forbidden, match="the volume app2_data"):
            cluster.deploy_as("bob", spec, app="app1")

    def test_nor_can_they_be_claimed_ahead(self, cluster):
        cluster.deploy_as("bob", service("web", networks=(Network("new_blog_default"),)), app="new")
        with pytest.raises(Forbidden, match="bob's app new has a volume or network"):
            cluster.deploy_as("ann", service("web"), app="new_blog")

    def test_nor_is_data_that_a_node_already_had(self, cluster):
        cluster.do(volumes.note_reported, "a", [VolumeReport("app_old")])
        with pytest.raises(Forbidden, match="the volume app_old is not bob's"):
            cluster.write(
                lambda state: apps.deploy(
                    state, Sealed(AppSpec("app", (service("x", mounts=volume("app_old")),)))
                ),
                "bob",
            )

    def test_ones_own_and_a_network_with_a_name_of_its_own_can_be_shared(self, cluster):
        networks = Network("my_shop_default", external=True), Network("proxy", external=True)
        cluster.deploy_as("ann", service("backup", mounts=volume("my_shop_data"), networks=networks))
        assert cluster.ready("backup") == 1


class TestQuota:
    @pytest.fixture(autouse=True)
    def quota(self, cluster):
        cluster.change("ann", quota={"cpu": 3, "tasks": 40})

    def test_it_holds_across_apps_and_commands_and_is_exact(self, cluster):
        cluster.deploy_as("ann", service("web", 20, cpu=0.1))
        cluster.deploy_as("ann", service("web", 10, cpu=0.1), app="other")
        with pytest.raises(Forbidden, match=r"ann's cpu to 3\.1, and the quota is 3"):
            cluster.as_user("admin", apps.scale, "app", {"web": 21})
        cluster.as_user("ann", apps.stop, "other")
        cluster.as_user("ann", apps.scale, "app", {"web": 21})
        for command in (apps.start, apps.restart):
            with pytest.raises(Forbidden, match="quota"):
                cluster.as_user("ann", command, "other")
        assert quotas.used_by(cluster.state, "ann") == {"cpu": 2.1, "tasks": 21}

    def test_reserving_nothing_is_no_way_round_it(self, cluster):
        with pytest.raises(Forbidden, match="web reserves no cpu"):
            cluster.deploy_as("ann", service("web"))
        with pytest.raises(Forbidden, match="tasks to 41"):
            cluster.deploy_as("ann", service("web", 41, cpu=0.001))
        cluster.do(nodes.set_pool, "default", PoolChange(default_reservation={"cpu": 1}), create=False)
        cluster.deploy_as("ann", service("web", 3))
        with pytest.raises(Forbidden, match="cpu to 4"):
            cluster.deploy_as("ann", service("web", 4))

    def test_nor_are_global_services_or_overlapping_runs(self, cluster):
        with pytest.raises(Forbidden, match="cpu to 4"):
            cluster.deploy_as("ann", service("agent", cpu=2, mode=Mode.GLOBAL))
        schedule = Schedule("* * * * *", overlap="allow")
        with pytest.raises(Forbidden, match="overlap"):
            cluster.deploy_as("ann", service("job", cpu=1, mode=Mode.REPLICATED_JOB, schedule=schedule))

    def test_nor_is_max_concurrent_on_what_is_not_a_job(self, cluster):
        with pytest.raises(Forbidden, match="cpu to 4"):
            cluster.deploy_as("ann", service("web", 4, cpu=1, max_concurrent=1))

    def test_a_job_counts_for_what_can_run_at_once_and_until_it_has_finished(self, cluster):
        job = service("job", 6, image="brief", cpu=1, mode=Mode.REPLICATED_JOB, max_concurrent=3)
        cluster.deploy_as("ann", job)
        cluster.until(lambda: cluster.view("job").state == "completed")
        cluster.deploy_as("ann", service("web", 3, cpu=1), app="other")
        with pytest.raises(Forbidden, match="cpu to 6"):
            cluster.as_user("ann", apps.restart, "app")

    def test_a_lowered_quota_still_allows_updates_and_scaling_down(self, cluster):
        cluster.deploy_as("ann", service("web", 3, cpu=1))
        assert cluster.change("ann", quota={"cpu": 1}) == ["ann is already over the quota of cpu"]
        cluster.deploy_as("ann", service("web", 3, cpu=1, image="v2"))
        cluster.as_user("ann", apps.scale, "app", {"web": 2})


@pytest.mark.parametrize(
    "name, change, error",
    [
        ("admin", {"role": "viewer"}, Conflict),
        ("admin", {"quota": {"cpu": 1}}, Invalid),
        ("ann", {"quota": {"cpu": float("nan")}}, Invalid),
        ("ann", {"quota": {"": 1}}, Invalid),
        ("ann", {"pools": ("nowhere",)}, NotFound),
        ("anne", {"role": "admin"}, NotFound),
    ],
)
def test_a_change_that_makes_no_sense_is_refused(cluster, name, change, error):
    with pytest.raises(error):
        cluster.change(name, **change)
