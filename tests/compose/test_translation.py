"""What each key becomes in a spec."""

import pytest

from orlop.compose import Build, BuildSecret, load_project, translate
from orlop.model.container import BlockIo, ContainerOptions, Device, DeviceRequest
from orlop.model.spec import (
    Dependency,
    File,
    HealthCheck,
    Hook,
    Limits,
    Mode,
    Mount,
    Network,
    PlacementSpec,
    Port,
    RestartPolicy,
    Schedule,
    ServiceSpec,
    TaskSpec,
    UpdatePolicy,
)
from tests.compose.support import ENVIRON, EVERY_KEY, one_service, specs, translated, warnings, web


@pytest.fixture(scope="module")
def every_key():
    return translate(load_project(directory=EVERY_KEY, environ=ENVIRON), local=False)


def service(translation, name):
    return next(spec for spec in translation.deployment.app.services if spec.name == name)


def test_the_least_service():
    translation = translated("services: {My_web.1: {image: nginx}}")
    task = TaskSpec(image="nginx", networks=(Network("shop_default"),))
    assert translation.deployment.app.services == (ServiceSpec("My_web.1", task),)
    assert (translation.deployment.app.name, translation.builds, translation.warnings) == ("shop", {}, ())


def test_unquoted_low_ports_are_pairs_and_not_base_60():
    ports = web("ports:\n  - 2200:22\n  - 5353:53/udp").task.ports
    assert ports == (Port(22, 2200), Port(53, 5353, protocol="udp"))
    assert ports == web('ports: ["2200:22", "5353:53/udp"]').task.ports


def test_ports():
    assert web(
        "ports: [80, 9000-9010:90, '127.0.0.1::70', {target: 1, published: 2, mode: host}]"
    ).task.ports == (
        Port(80),
        Port(90, 9000, 9010),
        Port(70, host_ip="127.0.0.1"),
        Port(1, 2, mode="host"),
    )


def test_a_task(every_key):
    task = service(every_key, "web").task
    assert (task.command, task.entrypoint) == (("serve", "--title", "My shop", "a b"), ("/init",))
    assert task.environment == {
        "VERSION": "1.1",
        "DEBUG": "true",
        "HOME": "/home/someone",
        "PRICE": "$5",
        "SLOT": "{{.Task.Slot}}",
        "FROM_FILE": "1",
        "RAW": '"$quoted"',
    }
    assert task.labels == {"tier": "front", "bare": "", "from.file": "1"}
    assert (task.limits, task.reservations) == (Limits(0.1, 3 * 2**29, 100), {"memory": 2**29})
    assert task.pre_stop == (Hook(("drain",), "root", "/tmp", {"A": "1"}, privileged=True),)
    assert (task.pull, task.stop_grace_s) == ("always", 90)


def test_what_only_an_engine_understands(every_key):
    options = service(every_key, "web").task.container
    disk = "/dev/sda"
    assert options.blkio_config == BlockIo(
        300, {disk: 400}, {disk: 12 * 2**20}, {disk: 2**20}, {disk: 120}, {disk: 30}
    )
    assert options.devices[:2] == (Device("/dev/fuse", "/dev/fuse"), Device(disk, "/dev/xvda", "r"))
    assert options.expose == ("80/tcp", "90/udp", "91/udp")
    assert options.extra_hosts == ("b:10.0.0.1", "a:::1", "c:::2")
    assert options.security_opt == ("no-new-privileges:true", 'seccomp={"defaultAction":"SCMP_ACT_ALLOW"}')
    assert options.tmpfs == {"/run": "", "/tmp": "size=1m"}
    assert options.ulimits == {"nproc": (65535, 65535), "core": (0, 0), "nofile": (1024, 2048)}
    assert (options.log_driver, options.log_options) == ("json-file", {"max-size": "10m", "max-file": "3"})


def test_deploy(every_key):
    spec = service(every_key, "db")
    assert (spec.mode, spec.replicas, spec.max_concurrent) == (Mode.REPLICATED_JOB, 3, 2)
    assert spec.restart == RestartPolicy("no", 5, 2, 120)
    assert spec.update == UpdatePolicy(2, 10, 60, "rollback", 0.3, "start-first")
    assert spec.rollback == UpdatePolicy(0, 1, 5, "continue", 0.1, "stop-first")
    assert spec.placement == PlacementSpec(
        constraints=("node.role == worker",), spread=("zone",), max_per_node=1
    )
    assert spec.task.reservations == {"cpu": 0.5, "memory": 2**28, "ssd": 2, "gpu": 2}


def test_our_own_keys(every_key):
    spec = service(every_key, "report")
    assert spec.placement == PlacementSpec(
        strategy="pack",
        constraints=("node.labels.cores >= 8",),
        spread=("zone", "rack"),
        pools=("batch",),
        nodes=("a", "b"),
        target="a",
        target_fallback=True,
        affinity=("db",),
        anti_affinity=("web", "other/cache"),
        priority=5,
        preemptible=False,
        gang="report",
    )
    assert (spec.mode, spec.schedule) == (Mode.REPLICATED_JOB, Schedule("0 0 * * *", "Europe/Paris", "queue"))
    assert (spec.never_twice, spec.time_limit_s) == (True, 3600)
    assert spec.task.reservations == {"gpu": 0.25, "memory": 2**30, "slots": 2}


def test_our_keys_on_the_service_win_over_those_under_deploy():
    spec = web("deploy: {x-orlop: {strategy: pack, pools: [a]}}\nx-orlop: {pools: [b], spread: auto}")
    assert spec.placement == PlacementSpec(strategy="pack", pools=("b",), infer_domains=True)


def test_a_rollback_goes_as_the_update_does_unless_it_says_otherwise():
    spec = web("deploy: {update_config: {parallelism: 3, order: stop-first, failure_action: rollback}}")
    assert spec.rollback == UpdatePolicy(parallelism=3, order="stop-first")


AWAITS_WEB = "  next: {image: x, depends_on: {web: {condition: service_completed_successfully}}}"


@pytest.mark.parametrize(
    ("keys", "rest", "policy"),
    [
        ("tty: true", "", RestartPolicy("any")),
        ("restart: no", "", RestartPolicy("no")),
        ("restart: unless-stopped", "", RestartPolicy("any")),
        ("restart: on-failure:2", "", RestartPolicy("on-failure", max_attempts=2)),
        ("restart: always\ndeploy: {restart_policy: {condition: none}}", "", RestartPolicy("no")),
        ("restart: on-failure\ndeploy: {restart_policy: {delay: 2s}}", "", RestartPolicy("on-failure", 2)),
        ("deploy: {restart_policy: {max_attempts: 0}}", "", RestartPolicy("any")),
        ("deploy: {mode: global-job}", "", RestartPolicy("on-failure", max_attempts=3)),
        ("tty: true", AWAITS_WEB, RestartPolicy("no")),
        ("restart: always", AWAITS_WEB, RestartPolicy("on-failure")),
    ],
)
def test_restarts(keys, rest, policy):
    assert specs(one_service(keys) + rest)["web"].restart == policy


@pytest.mark.parametrize(
    ("keys", "health"),
    [
        ("healthcheck: {interval: 5s, retries: 0}", HealthCheck("image", interval_s=5)),
        ("healthcheck: {test: a b}", HealthCheck("command", ("/bin/sh", "-c", "a b"))),
        ("healthcheck: {test: [CMD, a, b], retries: 2}", HealthCheck("command", ("a", "b"), retries=2)),
        ("healthcheck: {test: [NONE]}", HealthCheck("none")),
        ("healthcheck: {test: a, disable: true}", HealthCheck("none")),
        ("ports: [80]\nx-orlop: {healthcheck: {tcp: true}}", HealthCheck("tcp")),
        ("x-orlop: {healthcheck: {tcp: 1}}", HealthCheck("tcp", port=1)),
        (
            "healthcheck: {interval: 5s, timeout: 4s}\n"
            "x-orlop: {healthcheck: {http: /ok, port: 81, timeout: 1s}}",
            HealthCheck("http", port=81, path="/ok", interval_s=5, timeout_s=1),
        ),
    ],
)
def test_health(keys, health):
    assert web(keys).task.health == health


@pytest.mark.parametrize(
    ("keys", "reserved", "handed_over"),
    [
        ("gpus: [{count: 2}]", {"gpu": 2}, ()),
        ("gpus: all", {}, (DeviceRequest(count=-1, capabilities=("gpu",)),)),
        ("gpus: [{device_ids: ['1']}]", {}, (DeviceRequest(device_ids=("1",), capabilities=("gpu",)),)),
        ("deploy: {resources: {reservations: {devices: [{capabilities: [gpu], count: 1}]}}}", {"gpu": 1}, ()),
        (
            "deploy: {resources: {reservations: {devices: [{capabilities: [tpu], count: 1}]}}}",
            {},
            (DeviceRequest(count=1, capabilities=("tpu",)),),
        ),
    ],
)
def test_gpus(keys, reserved, handed_over):
    task = web(keys).task
    assert (task.reservations, task.container.device_requests) == (reserved, handed_over)


def test_networks(every_key):
    front, back = service(every_key, "web").task.networks
    assert (front.name, front.aliases, front.ipv4_address) == ("public", ("www", "front"), "10.9.0.5")
    assert front.subnets == ({"subnet": "10.9.0.0/24", "gateway": "10.9.0.1", "ip_range": "10.9.0.0/25"},)
    assert back == Network("every-key_back", ("front",), internal=True)
    assert service(every_key, "db").task.networks[1] == Network("outside", ("database",), external=True)


def test_a_stack_reaches_the_nodes_own_network_as_an_external_one():
    task = web("networks: [outside]", "networks: {outside: {external: true, name: host}}").task
    assert (task.network_mode, task.networks) == ("host", ())


def test_sharing_a_namespace_or_volumes_keeps_services_together(every_key):
    spec = service(every_key, "migrate")
    assert (spec.task.network_mode, spec.task.networks) == ("service:db", ())
    assert spec.task.container.volumes_from == ("service:db:ro", "container:legacy")
    assert (spec.placement.affinity, spec.depends_on) == (("db",), (Dependency("db", restart=True),))


def test_mounts(every_key):
    nfs = {"type": "nfs", "o": "addr=10.0.0.2", "device": ":/media"}
    labels = {"a": "b"}
    assert service(every_key, "web").task.mounts == (
        Mount("volume", "/anonymous"),
        Mount(
            "volume",
            "/data",
            "every-key_data",
            True,
            shared=True,
            driver="local",
            labels=labels,
            no_copy=True,
        ),
        Mount("project", "/site", "site", propagation="rshared", selinux="z"),
        Mount("bind", "/notes", "/home/someone/notes"),
        Mount("bind", "/srv", "/srv", read_only=True, shared=True),
        Mount("bind", "/mnt", "/mnt", propagation="slave", selinux="Z"),
        Mount(
            "volume",
            "/media",
            "media",
            shared=True,
            driver_options=nfs,
            labels=labels,
            no_copy=True,
            subpath="web",
        ),
        Mount("volume", "/old", "old", external=True),
        Mount("tmpfs", "/scratch", tmpfs_bytes=2**20, tmpfs_mode=0o1777),
    )


@pytest.mark.parametrize(
    ("definition", "shared"),
    [
        ("{}", False),
        ("{driver_opts: {type: none, o: bind, device: /srv}}", False),
        ("{driver_opts: {type: cifs}}", True),
        ("{driver: rexray}", True),
        ("{driver: local-persist, x-orlop: {shared: false}}", False),
    ],
)
def test_which_volumes_are_shared(definition, shared):
    assert web("volumes: [data:/data]", f"volumes: {{data: {definition}}}").task.mounts[0].shared is shared


def test_project_folders_are_plain_mounts_on_the_local_cluster(folder):
    mounts = web(f"volumes: [.:/a, ../near:/b, {folder}/src:/c]", local=True).task.mounts
    assert mounts == (
        Mount("project", "/a", ".", local_path=str(folder)),
        Mount("project", "/b", "../near", local_path=str(folder.parent / "near")),
        Mount("project", "/c", "src", local_path=str(folder / "src")),
    )


def test_configs_and_secrets(every_key):
    assert service(every_key, "web").task.files == (
        File("settings", "/settings", "configs/settings"),
        File("greeting", "/etc/greeting", "configs/greeting", uid=1, gid=2, mode=0o440),
        File("page", "/page", "configs/page"),
        File("password", "/run/secrets/password", "secrets/password", secret=True),
        File("home", "/run/secrets/home.txt", "secrets/home", secret=True, uid=1, gid=2, mode=0o400),
    )
    assert every_key.deployment.contents == {
        "configs/settings": b"debug=no",
        "configs/greeting": b"/home/someone",
        "configs/page": b"hello\n",
        "secrets/password": b"not-a-real-password\n",
        "secrets/home": b"/home/someone",
    }
    assert "not-a-real-password" not in repr(every_key)


def test_a_secret_keeps_its_bytes():
    content = b"\xef\xbb\xbf\xff\r\n"
    translation = translated(one_service("secrets: [s]") + "secrets: {s: {file: s}}", {"s": content})
    assert translation.deployment.contents == {"secrets/s": content}


def test_builds(every_key):
    assert every_key.builds["migrate"] == Build(str(EVERY_KEY), dockerfile_inline="FROM scratch")
    build = every_key.builds["web"]
    assert (build.context, build.dockerfile) == (str(EVERY_KEY / "app"), str(EVERY_KEY / "Dockerfile.web"))
    assert (build.image, build.args) == ("shop/web", {"VERSION": "1", "HOME": "/home/someone"})
    assert build.additional_contexts == {"site": str(EVERY_KEY / "site"), "base": "docker-image://alpine"}
    assert build.secrets == (BuildSecret("token", str(EVERY_KEY / "password.txt")),)


def test_a_remote_build_for_the_services_platform():
    builds = translated(one_service("build: https://example.test/a.git\nplatform: linux/arm64")).builds
    assert builds == {
        "web": Build("https://example.test/a.git", "Dockerfile", image="nginx", platforms=("linux/arm64",))
    }


def process(working_dir, local):
    keys = f"command: a\nworking_dir: '{working_dir}'\nx-orlop: {{driver: process}}"
    task = web(keys, files={"app/main.py": ""}, local=local).task
    return task.working_dir, task.mounts


def test_a_local_process_works_in_the_project(folder):
    assert process("", local=True) == (str(folder), ())
    assert process("./app", local=True) == (str(folder / "app"), ())


@pytest.mark.parametrize(
    ("written", "working_dir", "mounts"),
    [
        ("", "", ()),
        ("/srv", "/srv", ()),
        ("./app/", "app", (Mount("project", "/app", "app", read_only=True),)),
        (".", "project", (Mount("project", "/project", ".", read_only=True),)),
    ],
)
def test_a_remote_process_takes_its_folder_along(written, working_dir, mounts):
    assert process(written, local=False) == (working_dir, mounts)


def test_a_process_warns_of_what_only_an_engine_honours():
    text = one_service("""
        command: a
        x-orlop: {driver: process}
        privileged: true
        ulimits: {nofile: 64}
        logging: {options: {max-size: 1m, tag: a}}
        networks: [default]
    """)
    task = specs(text)["web"].task
    assert (task.image, task.networks) == ("", ())
    assert task.container == ContainerOptions(ulimits={"nofile": (64, 64)}, log_options={"max-size": "1m"})
    keys = [warning.split(": ")[1].removeprefix("services.web.") for warning in warnings(text)]
    assert keys == ["image", "privileged", "logging.options.tag", "networks"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("hostname: '{{.Task.Slott}}'", "Did you mean '.Task.Slot'?"),
        ("volumes: ['.:/a:cached']", "the option 'cached' is ignored"),
        ("volumes: ['./data:/a']", "data does not exist"),
        ("pull_policy: daily", "'daily' is taken as 'always'"),
        ("restart: always\ndeploy: {mode: replicated-job}", "is taken as on-failure"),
        ("deploy: {rollback_config: {failure_action: rollback}}", "is paused"),
        ("tty: yes", "'yes' is read as true"),
    ],
)
def test_warnings(keys, expected):
    [warning] = warnings(one_service(keys))
    assert warning.startswith("compose.yaml:4: services.web.") and expected in warning


def test_templates_that_are_known_or_another_programs_draw_no_warning():
    assert (
        warnings(one_service("environment: {A: '{{.Node.Hostname}}-{{ .Task.Slot }}', B: '{{.Name}}'}")) == []
    )
