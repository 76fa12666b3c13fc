import hashlib
from pathlib import Path

import pytest
from msgspec.structs import replace

from orlop.cli.guests import with_uploaded_assets
from orlop.model.errors import Invalid
from orlop.model.guest import USER_DATA, Asset, Guest
from orlop.model.spec import AppSpec, Limits
from orlop.model.validation import check_deployment
from tests.compose.support import problems, specs, translated, warnings
from tests.conftest import ROOT

FILES = {"disk.img": "a disk", "cloud.yaml": "#cloud-config\n"}
DIGEST = hashlib.sha256(b"a disk").hexdigest()


def guest(vm="image: disk.img", *keys, rest=""):
    """`vm` is on line 3, and each of the service's other keys has a line after that."""
    lines = [f"x-orlop: {{driver: vm, vm: {{{vm}}}}}", *keys]
    return "services:\n  vm:\n" + "".join(f"    {line}\n" for line in lines) + rest


def uploaded(text):
    deployment = translated(text, FILES).deployment
    return replace(
        deployment, app=AppSpec("app", with_uploaded_assets(None, deployment.app.services, Path()))
    )


def test_a_guest_reserves_all_that_it_has_unless_told_otherwise():
    task = specs(guest(), FILES)["vm"].task
    assert (task.limits, task.reservations) == (Limits(1, 2**29), {"cpu": 1, "memory": 2**29})
    resources = "deploy: {resources: {limits: {cpus: 4, memory: 2G}, reservations: {cpus: 0.5}}}"
    task = specs(guest("image: disk.img", resources), FILES)["vm"].task
    assert (task.limits, task.reservations) == (Limits(4, 2**31), {"cpu": 0.5, "memory": 2**31})


def test_every_key_reaches_the_spec_and_the_server_takes_it():
    kernel = f"{{source: 'https://me:sesame@example.test/k?sig=1', checksum: 'SHA256:{DIGEST.upper()}'}}"
    vm = f"image: disk.img, kernel: {kernel}, initrd: ./disk.img, cmdline: quiet, disk_size: 1G"
    vm += ", user_data: cloud"
    rest = "volumes: {data: {x-orlop: {size: 2G}}}\nconfigs: {cloud: {file: cloud.yaml}}\n"
    deployment = uploaded(guest(vm, "volumes: ['data:/data']", rest=rest))
    check_deployment(deployment)
    task, local = deployment.app.services[0].task, Asset("disk.img", f"sha256:{DIGEST}")
    remote = Asset("https://me:sesame@example.test/k?sig=1", f"sha256:{DIGEST}")
    assert task.guest == Guest(local, remote, local, "quiet", 2**30)
    assert (task.blobs, remote.shown) == ([DIGEST, DIGEST], "https://example.test/k")
    assert task.mounts[0].disk_bytes == 2**31
    assert [(file.target, deployment.contents[file.content]) for file in task.files] == [
        (USER_DATA, b"#cloud-config\n")
    ]


def test_the_example_is_read_without_a_warning():
    files = {path.name: path.read_bytes() for path in (ROOT / "examples/vm").glob("*.yaml")}
    assert warnings(files.pop("compose.yaml"), files | {"debian.qcow2": "a disk"}) == []


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\xef\xbb\xbf#cloud-config\r\nruncmd: [a]\r\n", None),
        (b"#!/bin/sh\n\t: [", None),
        (b"---\n#cloud-config\nruncmd: [a]\n", "cloud-init will ignore it"),
        (b"#cloud-config\nruncmd:\n\t- a\n", "not valid YAML, near its line 3"),
        (b"#cloud-config\nhostname: caf\xe9\n", "not valid YAML"),
        pytest.param(b"#cloud-config\n" + b"[" * 10**6, "not valid YAML", id="deep"),
    ],
)
def test_user_data_that_cloud_init_would_pass_over_is_warned_of(data, expected):
    text = guest("image: disk.img, user_data: cloud", rest="configs: {cloud: {file: cloud.yaml}}")
    found = warnings(text, FILES | {"cloud.yaml": data})
    assert [expected in warning for warning in found] == [True] * bool(expected)


def test_an_override_that_names_another_file_drops_the_checksum():
    base = guest(f"image: {{source: 'https://example.test/a', checksum: 'sha256:{DIGEST}'}}")
    files = FILES | {"compose.override.yaml": guest("image: disk.img")}
    assert specs(base, files)["vm"].task.guest.image == Asset("disk.img")


def test_a_local_file_is_held_to_its_checksum():
    with pytest.raises(Invalid, match=f"disk.img has the checksum sha256:{DIGEST}, and not"):
        uploaded(guest(f"image: {{source: disk.img, checksum: 'sha256:{'0' * 64}'}}"))


@pytest.mark.parametrize(
    ("vm", "key", "line", "cause"),
    [
        ("", "", 3, "needs an image or a kernel"),
        ("image: absent.img", "", 3, "absent.img is not a file"),
        ("image: 'https://example.test/a'", "", 3, "a URL needs a checksum"),
        ("image: 'ftp://example.test/a'", "", 3, "neither a path nor an http"),
        ("image: {source: disk.img, checksum: abc}", "", 3, "is not a checksum"),
        ("image: disk.img, cmdline: quiet", "", 3, "needs a kernel"),
        ('kernel: disk.img, cmdline: "a\\x01b"', "", 3, "one line of text"),
        ("image: disk.img, disk_size: 10", "", 3, "cannot have 10 bytes"),
        ("image: disk.img, user_data: cloud.yaml", "", 3, "there is no config or secret"),
        ("image: disk.img", "command: sleep 1", 4, "runs no commands inside a guest"),
        ("image: disk.img", "healthcheck: {test: 'true'}", 4, "Probe a port"),
        ("image: disk.img", "volumes: ['.:/project']", 4, "is not a plain volume"),
        ("image: disk.img", "network_mode: host", 4, "a network of its own"),
        ("image: disk.img", "ports: ['80']", 4, "published on every node"),
        ("image: disk.img", "deploy: {update_config: {order: start-first}}", 4, "must stop first"),
        ("image: disk.img", "mem_limit: 1M", 2, "needs at least 16"),
    ],
)
def test_what_cannot_be_is_refused_with_its_line(vm, key, line, cause):
    (problem,) = problems(translated, guest(vm, key), FILES)
    assert f"compose.yaml:{line}" in problem and cause in problem


def test_nothing_is_ignored_in_silence():
    found = warnings(guest("image: disk.img", "privileged: true", "image: nginx", "cpus: 1.5"), FILES)
    assert len(found) == 3 and "taken as 2" in found[2]
    container = "services: {web: {image: a, volumes: ['dd:/d']}}\nvolumes: {dd: {x-orlop: {size: 1G}}}"
    assert "Only a guest's disk has a size" in warnings(container)[0]
    assert (
        "only for guests" in problems(translated, "services: {a: {image: a, x-orlop: {vm: {cmdline: b}}}}")[0]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"guest": None}, "needs a guest"),
        ({"guest": Guest(Asset("disk.img"))}, "was not uploaded"),
        ({"guest": Guest(Asset("http://example.test/", "sha256:../../x"))}, "is not a checksum"),
        ({"limits": Limits(0.5, 2**30)}, "cannot have 0.5 cores"),
        ({"command": ("true",)}, "no commands"),
    ],
)
def test_the_server_leaves_no_check_to_the_loader(change, cause):
    deployment = uploaded(guest())
    (spec,) = deployment.app.services
    with pytest.raises(Invalid, match=cause):
        check_deployment(
            replace(deployment, app=AppSpec("a", (replace(spec, task=replace(spec.task, **change)),)))
        )
