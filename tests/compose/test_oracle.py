"""Docker Compose and Orlop read the same files, and must print the same or both refuse."""

import re
from pathlib import Path

import pytest

from orlop.compose import ComposeError, load_project, translate
from tests.compose.support import ENVIRON, EVERY_KEY, one_service, oracle, problems, write

pytestmark = pytest.mark.slow

DEFINITIONS = "secrets: {s: {file: s}}\nconfigs: {s: {file: s}}\nvolumes: {vv: }\n"

FORMS = r"""
ports: ["98-101:98-101", "7-8", ":80", "081:081", "82/", "90-90:91-91", "::1:7:8", "0:9", 22:22]
ports: ["80:80/tcp", "0.0.0.0:80:80", "80:80/udp", 90, "90"]
ports: [{target: 80, protocol: TCP, mode: any, published: abc}, {target: 81, published: 0}]
mem_limit: 1 g
mem_limit: 1.5
mem_limit: "-1"
shm_size: 2GiB
cpu_shares: 1.5
cpus: 0.123456789
tty: "yes"
init: false
restart: no
stop_grace_period: 1w2d
stop_grace_period: 100us
stop_grace_period: "0"
command: ""
command: a '' "" b'' #c
command: a $$(x; "y z") `b; c` "d\ne" f\tg && h
command: a 2>b
command: a 1a>b
entrypoint: []
environment: ["A", "B=", "C=a=b", "D=1", "D=2", HOME]
environment: {A: ~, B: !!str 1.10, C: !!int "3", D: 0x1F, E: 1_0.0, F: 1000000.0, G: 0.00001, H: 0440, I: 089}
environment: {A: yes, B: on, C: 2024-1-1, D: 2024-01-01T10:00:00.50+02:00, E: 2024-13-01, F$G: 1e400}
labels: {a: null, b: 1.10}
logging: {driver: none, options: {a: null}}
ulimits: {a: -1, b: {soft: 0, hard: "2"}, c: 0}
extra_hosts: ["a:b:c", "d:[::1]", "e=1,2", "f:host-gateway"]
extra_hosts: {a: [1.1.1.1, "::1"]}
dns: ["", a, a]
tmpfs: ["/a:size=1", "/a:size=2"]
links: [db, "db:x"]
volumes_from: [db]
ipc: "service:db"
networks: []
networks: {default: {aliases: []}}
depends_on: {db: {condition: service_healthy, required: "false", restart: "true"}}
volumes: [".:/a", "..:/b", "~:/c", "./:/d//e/../f", "/x/../y/://y", "v:/d", a, "/a:ro", "vv:/v:z,odd"]
volumes: ['C:\a:/b', {type: bind, source: "", target: /a, bind: {create_host_path: false}}]
devices: ["/a:/b", "/c:/b", "/d::r", vendor.com/gpu=all]
healthcheck: {test: NONE, retries: 0, interval: 0s}
deploy:
deploy: {replicas: 0, mode: odd, update_config: {parallelism: 0, delay: 0s}, restart_policy: {delay: 0s}}
deploy: {resources: {reservations: {devices: [{capabilities: [gpu]}, {capabilities: [a], count: all}]}}}
gpus: all
build: {}
build: https://example.test/a.git#x
build: git@example.test:a/b
build: {context: ~/x, ssh: {default: }, additional_contexts: {a: "oci-layout://x"}}
pre_start: [{command: a b}, {image: y}]
profiles: [""]
profiles: [other]
pull_policy: if_not_present
dns: [a, !reset b]
<<: [{user: a}, {user: b, tty: true}]
hostname: "${A:-{}}"
hostname: "${A:-{{.Task.Slot}}}-${HOME:-${A:?}}-${A-a:-b}${A+a}${HOME:+$$}$1$"
""".strip().split("\n")

# A value in the base, and what is laid over it.
LAYERS = [
    ('ports: ["80:80", 90]', 'ports: ["80:80", "81:80", {target: 90}]'),
    ('ports: ["80:80"]', 'ports: !override ["81:80"]'),
    ('ports: ["80:80"]', "ports: !reset []"),
    ('ports: ["80:80"]', "ports:"),
    ("user: a", "user:"),
    ("user: a", "user: !reset b"),
    ("command: a", "command:"),
    ("entrypoint: [a]", "entrypoint: b c"),
    ("healthcheck: {test: a, retries: 1}", "healthcheck: {test: [CMD, b]}"),
    ("environment: {A: 1, B: 2}", "environment: [A, C=3]"),
    ("environment: {A: 1, B: 2}", "environment: {A: !reset }"),
    ("environment: [A=1, B=2]", "environment: !override {C: 1}"),
    ("dns: a", "dns: [b, a]"),
    ('extra_hosts: ["a:1"]', 'extra_hosts: {a: "2"}'),
    ("security_opt: [a]", "security_opt: [a, b]"),
    ("logging: {driver: a, options: {x: y}}", "logging: {driver: b}"),
    ("logging: {options: {x: y}}", "logging: {driver: b}"),
    ("ulimits: {a: 1, b: {soft: 1, hard: 2}}", "ulimits: {a: {soft: 3, hard: 4}, b: {soft: 2}}"),
    ("build: ./a", "build: {target: x}"),
    ("build: {target: x, args: [A=1]}", "build: {dockerfile_inline: y, args: {B: 2}}"),
    ("depends_on: {db: {condition: service_healthy, restart: true}}", "depends_on: [db]"),
    ("depends_on: [db]", "depends_on: {db: {required: false}}"),
    ("networks: {default: {aliases: [a]}}", "networks: [default]"),
    ('volumes: ["./a:/a", "./b:/b"]', 'volumes: ["./c:/a:ro"]'),
    ("deploy: {placement: {constraints: [a]}}", "deploy: {placement: {constraints: [b, a]}}"),
    ("deploy: {replicas: 2, mode: a}", "deploy: {replicas: !reset }"),
    ("post_start: [{command: a}]", "post_start: [{command: a}, {command: b}]"),
    ("secrets: [s]", "secrets: [{source: s, mode: 0400}, {source: s, target: s}]"),
    ("configs: [s]", "configs: [{source: s, target: /s}]"),
]

REFUSED = r"""
restart: false
user: 1000
cpus: 500m
mem_limit: 1Gi
deploy: {resources: {limits: {memory: 100}}}
stop_grace_period: "10"
environment:
environment: ["A =b"]
environment: {1: a}
ports: ["8000-8002:80-81"]
ports: ["localhost:80:80"]
volumes: [":/b"]
volumes: ["undeclared:/b"]
command: a "b
command: [a, 1]
healthcheck: {test: [curl, x]}
hostname: ${A/b/c}
hostname: ${A:?}
depends_on: [web]
extends: web
env_file: absent
image: again
""".strip().split("\n")

INCLUDED = {
    ".env": "W=top",
    "alt.env": "V=alt",
    "e": "E=1",
    "sub/.env": "V=sub\nW=sub",
    "sub/e": "E=$V$W",
    "sub/o.yml": "services: {s: {user: o, ports: !override [81]}}",
    "sub/c.yml": """
        name: other
        x-lost: 1
        services:
          s:
            build: {target: t}
            image: i$V$W
            env_file: e
            environment: [V, W]
            hostname: $COMPOSE_PROJECT_NAME
            ports: [80]
            secrets: [k]
            volumes: [./d:/d, vv:/v]
        volumes: {vv: }
        secrets: {k: {file: k}}
    """,
}

PROJECTS = {
    "include": {**INCLUDED, "compose.yaml": "include: [sub/c.yml, sub/c.yml]"},
    "include-with-override": {
        **INCLUDED,
        "compose.yaml": "include: [{path: [sub/c.yml, sub/o.yml], env_file: alt.env}]",
    },
    "include-here": {**INCLUDED, "compose.yaml": "include: [{path: sub/c.yml, project_directory: .}]"},
    "include-amended": {
        **INCLUDED,
        "compose.yaml": "include: [sub/c.yml]\nservices: {s: {ports: [82], build: !reset }, t: {extends: s}}",
    },
    "include-nested": {
        **INCLUDED,
        "compose.yaml": "include: [m/m.yml]",
        "m/.env": "V=m",
        "m/m.yml": "include: [../sub/c.yml]\nservices: {m: {extends: {file: b.yml, service: b}}}",
        "m/b.yml": "services: {b: {build: .}}",
    },
    "extends-across-folders": {
        "compose.yaml": "services: {a: {extends: {file: sub/b.yml, service: b}}}",
        "sub/b.yml": """
            services:
              b: {build: {target: t}, env_file: e, extends: {file: ../o/c.yml, service: c}}
              unused: {unknown: 1}
        """,
        "sub/e": "A=1",
        "o/c.yml": "services: {c: {extends: d}, d: {volumes: [./d:/d]}}",
    },
    "whole-services": {
        "compose.yaml": "services: {a: {image: x}, b: {image: x, user: a}}\nx-a: {a: [1], b: 1}",
        "compose.override.yaml": "services: {a: !reset , b: !override {image: y}}\nx-a: {a: [2, 1]}",
    },
    "subnet-replaced": {
        "compose.yaml": "services: {a: {image: x}}\nnetworks: {default: {ipam: {config: [{subnet: a}]}}}",
        "compose.override.yaml": "networks: {default: {ipam: {config: [{subnet: b}]}}}",
    },
    "definitions": {
        "compose.yaml": """
            name: My.${A:-Shop}
            services: {a: {image: x, networks: [n], volumes: ["vv:/v"]}}
            networks: {n: {external: {name: old}}}
            volumes: {vv: {driver: local, driver_opts: {o: bind, type: none, device: ./data}}}
        """
    },
    "yaml": {
        "compose.yaml": "x-a: &a.b {image: x}\nservices: {a: *a.b}\n---\nservices: {a: {labels: {b:, c:}}}"
    },
    "preferred-names": {
        "compose.yml": "services: {a: {image: x}}",
        "docker-compose.yaml": "services: {b: {image: x}}",
        "docker-compose.override.yml": "services: {c: {image: x}}",
        "compose.override.yaml": "services: {d: {image: x}}",
    },
    "chosen-by-variables": {
        ".env": "COMPOSE_FILE=s/a.yml:b.yml\nA=1\nCOMPOSE_PROFILES=p, q",
        "s/.env": "A=2\nB=2\nCOMPOSE_PROJECT_NAME=other",
        "s/a.yml": "services: {a: {image: $A$B, profiles: [q]}}",
        "b.yml": "services: {b: {build: .}}",
    },
    "env-files": {
        "compose.yaml": "services: {a: {image: x, environment: {K: k, N: , L: l}, env_file: [e, f]}}",
        ".env": "DOT=1",
        "e": "A=$K\nN=1\nL=2\nM=$L\nexport P = p #c\nQ: q#r\nR= #c\nHOME\na.b-c[0]=é\n",
        "f": "B=$A$DOT\nS='a\\'b\\n$A'\nT=\"a\\n\\$A\\\"\\q\\0101\nb\" # c\nU=a\\n$$A\n",
    },
}


def assert_agrees(files=()):
    expected = oracle([word for file in files for word in ("-f", file)])
    assert expected is not None, "Docker Compose refuses these files"
    assert load_project([Path(file) for file in files], environ=ENVIRON).config() == expected


def services(bodies):
    lines = (f"  s{index}:\n    {body}\n" for index, body in enumerate(bodies))
    return "services:\n  db: {image: x}\n" + "".join(lines)


def test_every_key(monkeypatch):
    monkeypatch.chdir(EVERY_KEY)
    assert_agrees()


def test_short_long_and_odd_forms(folder):
    write(folder, {"compose.yaml": services(f"image: x\n    {form}" for form in FORMS) + DEFINITIONS})
    assert_agrees()


def test_override_files(folder):
    base = services(f"image: x\n    {base}" for base, _ in LAYERS) + DEFINITIONS
    write(folder, {"compose.yaml": base, "compose.override.yaml": services(over for _, over in LAYERS)})
    assert_agrees()


def test_extends(folder):
    base = services(f"image: x\n    {base}" for base, _ in LAYERS)
    heirs = (f"extends: {{file: base.yaml, service: s{n}}}\n    {over}" for n, (_, over) in enumerate(LAYERS))
    write(folder, {"base.yaml": base, "compose.yaml": services(heirs) + DEFINITIONS})
    assert_agrees()


@pytest.mark.parametrize("name", PROJECTS)
def test_projects(folder, name):
    write(folder, PROJECTS[name])
    assert_agrees()


@pytest.mark.parametrize("keys", REFUSED)
def test_both_refuse(folder, keys):
    write(folder, {"compose.yaml": one_service(keys)})
    assert oracle() is None
    [problem] = problems(load_project, environ=ENVIRON)
    assert problem.startswith("compose.yaml:4: ")


def test_compose_reads_our_yaml_as_it_reads_the_original(folder, monkeypatch):
    write(folder, {"compose.yaml": load_project(directory=EVERY_KEY, environ=ENVIRON).to_yaml()})
    printed = oracle()
    monkeypatch.chdir(EVERY_KEY)
    assert printed == oracle()


@pytest.fixture
def corpus(shared_data):
    """Each public project's folder, with the files that its index lists."""
    index = shared_data / "compose/README.md"
    if not index.exists():
        pytest.skip(
            "needs the Compose corpus under $ORLOP_DATA/compose; its files are published on GitHub, in "
            "docker/awesome-compose, docker/cli, frappe/frappe_docker and others"
        )
    rows = re.findall(r"^\| ([\w-]+) \| (`[^|]*\.ya?ml`) \|", index.read_text(), re.M)
    assert rows
    return {index.parent / name: re.findall("`(.*?)`", files) for name, files in rows}


def test_public_projects(corpus, monkeypatch):
    refusals = {}
    for path, files in corpus.items():
        monkeypatch.chdir(path)
        if oracle([word for file in files for word in ("-f", file)]) is None:
            refusals[path.name] = problems(load_project, [Path(file) for file in files], environ=ENVIRON)
        else:
            assert_agrees(files)
    assert refusals.keys() == {"frappe", "swarm-full-example"}
    assert "DB_PASSWORD_SECRETS_FILE has no value" in refusals["frappe"][0]
    assert sum("has no source" in problem for problem in refusals["swarm-full-example"]) == 2


def test_public_projects_deploy_unless_a_config_or_secret_is_out_of_reach(corpus):
    for path, files in corpus.items():
        if path.name != "swarm-full-example":
            environ = ENVIRON | {"DB_PASSWORD_SECRETS_FILE": ".env"}
            project = load_project([path / file for file in files], environ=environ)
            try:
                translation = translate(project, local=False)
            except ComposeError as error:
                assert {problem.place.key.partition(".")[0] for problem in error.problems} <= {
                    "configs",
                    "secrets",
                }
            else:
                assert [spec.name for spec in translation.deployment.app.services] == sorted(
                    project.config()["services"]
                )
