"""A bad file gets all its problems at once, each with file, line and key."""

import pytest

from orlop.compose import ComposeError
from tests.compose.support import load, one_service, problems, translated, warnings

SECRET = "hunter2"


def test_problems_come_together_in_the_order_of_their_lines():
    text = """
        services:
          web:
            imgae: nginx
            replicas: 2
            depends_on: [databse]
            ports:
              - 80:80
              - 80:http
          database:
            image: postgres
            volumes: [dat:/data]
        volumes:
          data:
    """
    with pytest.raises(ComposeError) as caught:
        load(text, {"compose.override.yaml": "services:\n  web:\n    tty: ture"})
    assert str(caught.value).split("\n  ") == [
        "the Compose project has 6 problems:",
        "compose.override.yaml:3: services.web.tty: 'ture' is not one of true, false. Did you mean 'true'?",
        "compose.yaml:3: services.web.imgae: unknown key. Did you mean 'image'?",
        "compose.yaml:4: services.web.replicas: unknown key. Does it belong under 'deploy'?",
        "compose.yaml:5: services.web.depends_on.databse: there is no service 'databse'. "
        "Did you mean 'database'?",
        "compose.yaml:8: services.web.ports[1]: 'http' is not a port up to 65535, or a range of them",
        "compose.yaml:11: services.database.volumes[0]: the volume 'dat' is not defined. "
        "Did you mean 'data'?",
    ]


def test_a_fault_in_an_anchor_is_reported_once_where_it_was_written():
    text = "x-a: &a\n  image: x\n  tty: 5\nservices:\n  one: *a\n  two: {<<: *a}"
    assert problems(load, text) == ["compose.yaml:3: services.one.tty: must be true or false, not a number"]


def test_a_fault_in_a_base_or_included_file_names_that_file():
    files = {
        "a/base.yaml": "services:\n  b: {image: x, restart: often}",
        "i.yaml": one_service("restart: never"),
    }
    found = problems(
        translated, "include: [i.yaml]\nservices: {a: {extends: {file: a/base.yaml, service: b}}}", files
    )
    assert [problem.partition(": ")[0] for problem in found] == ["a/base.yaml:2", "i.yaml:4"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "compose.yaml: the file is empty"),
        ("- a", "compose.yaml:1: a Compose file must be a mapping"),
        ("web:\n  image: x", "compose.yaml:1: web: a service cannot be at the top"),
        ("services:\n\tweb: {}", "Indent with spaces"),
        ("```yaml\nservices: {}\n```", "Remove the Markdown fence"),
        ("name:\xa0shop\nservices: {}", "Line 1 has a no-break space"),
        ("services: {}\n\xa0\xa0web:", "It has a no-break space"),
        ("name: 商店", "compose.yaml:1: name: '商店' has no a-z or 0-9"),
        ("services:\n  a: 'open\n", "quoted scalar that starts on line 2"),
        ("services:\n  a: \x01", "compose.yaml:2: YAML allows no control characters"),
        ("x-a: &a [*a]", "compose.yaml:1: this alias names no anchor"),
        ('x-a: &a.b "\\ud800"', "is not a character"),
        ("x-a: {<<: {}, <<: {}}", "Merge several anchors"),
        ("x-a: {<<: 1}", "'<<' takes a mapping"),
        ("version: 3.8", "must be text, not a number. Put it in quotes."),
        ("services: {web: {user: a}}", "has neither 'image' nor 'build'"),
        ("services: {a b: {image: x}}", "a name may hold only"),
        ("services: {a: {extends: b}, b: {extends: a}}", "extend each other in a circle"),
        ("services: {a: {extends: {file: gone.yaml, service: b}}}", "extends.file: gone.yaml does not exist"),
        ("services: {a: {image: x, links: [b]}, b: {image: x, pid: 'service:a'}}", "a -> b -> a"),
        ("include: [compose.yaml]", "compose.yaml -> compose.yaml"),
        ("include: ['oci://example.test/app']", "a remote file cannot be read"),
        ("include: [.]", "Is a directory"),
        ("secrets: {a: {name: b}}", "secrets.a: has no source"),
        ("configs: {a: {file: b, content: c}}", "cannot be combined with 'file'"),
        ("volumes: {a: {external: true, driver: b}}", "an external volume is not created here"),
        (one_service("network_mode: host\nnetworks: [default]"), "cannot be combined with 'networks'"),
        (one_service("container_name: ab\nscale: 2"), "several replicas cannot share one name"),
        (one_service("scale: 2\ndeploy: {replicas: 3}"), "differs from deploy.replicas"),
        (one_service("cpus: 1\ndeploy: {resources: {limits: {cpus: 2}}}"), "differs from deploy.resources"),
        (one_service("cpus: .nan"), "is not a finite number"),
        (one_service("volumes: [/a]\ntmpfs: /a"), "something else is mounted at '/a'"),
        (one_service("gpus: [{count: 1, device_ids: [a]}]"), "cannot be combined with 'device_ids'"),
        (one_service("x-orlop: {stratgy: pack}"), "unknown key. Did you mean 'strategy'?"),
        (one_service("x-orlop: {resources: {cpu: 500m}}"), "'500m' is not a number"),
    ],
)
def test_what_cannot_be_read(text, expected):
    [problem] = problems(load, text)
    assert expected in problem


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("restart: allways", "Did you mean 'always'?"),
        ("deploy: {restart_policy: {condition: on_failure}}", "Did you mean 'on-failure'?"),
        ("deploy: {restart_policy: {delay: -1s}}", "is negative"),
        ("deploy: {mode: globl}", "Did you mean 'global'?"),
        ("deploy: {mode: global, replicas: 2}", "one task on each node"),
        ("deploy: {endpoint_mode: rr}", "not one of vip, dnsrr"),
        ("deploy: {update_config: {failure_action: stop}}", "not one of pause, continue, rollback"),
        ("deploy: {update_config: {max_failure_ratio: 30}}", "is not from 0 to 1"),
        ("deploy: {placement: {constraints: [node.role = manager]}}", "'node.role = manager'"),
        ("deploy: {resources: {reservations: {cpus: -1}}}", "-1 is negative"),
        ("deploy: {resources: {reservations: {generic_resources: [{}]}}}", "with a 'kind'"),
        ("cpus: -0.5", "-0.5 is negative"),
        ("ports: [{target: 80, mode: hots}]", "Did you mean 'host'?"),
        ("ports: [{target: 70000}]", "not a port"),
        ("ports: [{target: 80, published: http}]", "not a port"),
        ("expose: ['80:80']", "not a port"),
        ("volumes: ['v:/data']", "Windows drive"),
        ("volumes: ['C:\\data:/data']", "is a Windows path"),
        ("volumes: [{type: npipe, source: a, target: /a}]", "npipe are not supported"),
        (
            "volumes: [{type: bind, source: ./a, target: /a, bind: {create_host_path: false}}]",
            "a does not exist",
        ),
        ("security_opt: ['seccomp:compose.yaml']", "compose.yaml is not JSON"),
        ("healthcheck: {test: [CMD]}", "has no command"),
        ("provider: {type: model}", "runs no providers"),
        ("x-orlop: {driver: proces}", "Did you mean 'process'?"),
        ("x-orlop: {strategy: packed}", "Did you mean 'pack'?"),
        ("x-orlop: {affinity: webb}", "Did you mean 'web'?"),
        ("x-orlop: {target_fallback: true}", "needs a 'target'"),
        ("x-orlop: {resources: {gpu: 1.5}}", "neither a share of one GPU nor a whole number"),
        ("x-orlop: {resources: {memory: 1G}}\nmem_reservation: 2G", "memory is reserved twice"),
        ("x-orlop: {max_concurrent: 2}", "is only for jobs"),
        ("x-orlop: {healthcheck: {http: /}}", "needs a 'port'"),
        ("x-orlop: {healthcheck: {http: ok, port: 80}}", "starts with /"),
        ("x-orlop: {healthcheck: {port: 80}}", "needs either 'http' or 'tcp'"),
        ("x-orlop: {schedule: 61 * * * *}", "bad minute"),
        ("x-orlop: {schedule: 0 0 30 2 *}", "'0 0 30 2 *'"),
        ("x-orlop: {schedule: {cron: '@daily', time_zone: Europe/Pariss}}", "Did you mean 'Europe/Paris'?"),
    ],
)
def test_what_reads_but_cannot_be_scheduled(keys, expected):
    load(one_service(keys))
    [problem] = problems(translated, one_service(keys))
    assert problem.startswith("compose.yaml:4: services.web.") and expected in problem


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("services: {web: {image: x, profiles: [a]}}", "there is no service to deploy. Choose a profile"),
        ("services: {web: {x-orlop: {driver: process}}}", "a process needs a 'command'"),
        (
            one_service("secrets: [s]") + "secrets: {s: {file: gone}}",
            "5: secrets.s.file: gone does not exist",
        ),
        (one_service("secrets: [s]") + "secrets: {s: {environment: GONE}}", "is not set"),
        (one_service("configs: [s]") + "configs: {s: {external: true}}", "Give it a `file`"),
        (one_service("configs: [{source: s, uid: root}]") + "configs: {s: {content: a}}", "not a number"),
        (
            one_service("depends_on: {db: {condition: service_healthy}}")
            + "  db: {image: x, healthcheck: {disable: true}}",
            "'db' has no health check to wait for",
        ),
    ],
)
def test_projects_that_cannot_be_deployed(text, expected):
    [problem] = problems(translated, text)
    assert expected in problem


@pytest.mark.parametrize(
    ("keys", "env"),
    [
        (f"environment:\n  - PASSWORD: {SECRET}", ""),
        (f"environment:\n  PASSWORD: [{SECRET}]", ""),
        (f"environment:\n  PASSWORD: {SECRET}${{", ""),
        (f"environment:\n  PASSWORD: *{SECRET}", ""),
        (f"environment:\n  PASSWORD: {SECRET}: a", ""),
        (f"environment:\n  PASSWORD: &a.b {SECRET}: a", ""),
        (f"environment: ['PASSWORD ={SECRET}']", ""),
        (f'command: login "{SECRET}', ""),
        ("user: ${A:?$PASSWORD}", f"PASSWORD={SECRET}"),
        ("tty: true", f'PASSWORD="{SECRET}'),
        ("tty: true", f"PASS WORD={SECRET}"),
        ("secrets: [s]", f"PASSWORD={SECRET}"),
    ],
)
def test_no_message_holds_a_secret(keys, env):
    text = one_service(keys) + "secrets: {s: {environment: '${PASSWORD:-A}'}}"
    with pytest.raises(ComposeError) as caught:
        translated(text, {".env": env})
    assert SECRET not in str(caught.value)


def test_a_misspelt_extension_draws_a_warning():
    assert warnings(one_service("x-orlopp: {strategy: pack}\nx-logging: {}")) == [
        "compose.yaml:4: services.web.x-orlopp: is ignored. Did you mean 'x-orlop'?"
    ]


def test_a_base_image_that_will_not_be_built_is_refused():
    text = """
        services:
          web: {build: {context: ., additional_contexts: {from: "service:base"}}}
          base: {build: ., profiles: [tools]}
    """
    assert problems(translated, text) == [
        "compose.yaml:2: services.web.build.additional_contexts.from: the service 'base' will not be built. "
        "Activate its profile with --profile."
    ]
    assert translated(text, profiles=["tools"]).builds["web"].bases == {"from": "base"}


@pytest.mark.parametrize(
    ("keys", "files", "place"),
    [
        (r'volumes: ["./a\0b:/data"]', {}, "compose.yaml:4"),
        (r'build: {context: ., args: {A: "\0"}}', {}, "compose.yaml:4"),
        (r'environment: {"A\0": b}', {}, "compose.yaml:4"),
        ("working_dir: !!binary YQBi", {}, "compose.yaml:4"),
        (r'command: [echo, "\0"]', {}, "compose.yaml:4"),
        ('volumes: ["./$A:/data"]', {".env": 'B=1\nA="a\\0000b"'}, ".env:2"),
        ("env_file: [{path: e, format: raw}]", {"e": "B=1\nA=a\0b"}, "e:2"),
    ],
)
def test_a_nul_character_is_refused_where_it_was_written(keys, files, place):
    (problem,) = problems(translated, one_service(keys), files)
    assert problem.startswith(place) and "holds a NUL character" in problem
