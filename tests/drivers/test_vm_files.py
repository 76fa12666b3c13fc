"""What the vm driver writes and reads, where no daemon is needed to tell."""

import gzip
import io
import json
import os
import subprocess
from dataclasses import replace

import pycdlib
import pytest

from orlop.agent.drivers.base import GuestLink, Launch
from orlop.agent.drivers.process.logs import LogReader
from orlop.agent.drivers.vm import seed
from orlop.agent.drivers.vm.console import Console
from orlop.model.guest import USER_DATA, Asset, Guest
from orlop.model.spec import File, TaskSpec

LINK = GuestLink("tap", "02:00:00:00:00:01", "10.62.0.7", 16, "10.62.0.1", 1450, ("shop.orlop",))


def launch_of(files=(), contents=None, **fields):
    spec = TaskSpec("vm", guest=Guest(kernel=Asset("kernel"), cmdline="quiet"), files=files, **fields)
    return Launch("task", "c", "i", "shop", "web_app", 2, spec, contents=contents or {})


def on_disk(launch, name):
    image, file = pycdlib.PyCdlib(), io.BytesIO()
    image.open_fp(io.BytesIO(seed.build(launch, "id")))
    assert image.pvd.volume_identifier.strip() == b"cidata"
    image.get_file_from_iso_fp(file, rr_path=f"/{name}")
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_user_data_reads_the_same_however_it_was_saved(encoding, ending):
    text = "#cloud-config\nruncmd: [echo grüß]\n"
    launch = launch_of((File("c", USER_DATA, "c"),), {"c": text.replace("\n", ending).encode(encoding)})
    assert on_disk(launch, "user-data") == text.encode()


def test_compressed_user_data_is_left_as_it_is():
    data = gzip.compress(b"#cloud-config\r\n", compresslevel=0)
    assert on_disk(launch_of((File("c", USER_DATA, "c"),), {"c": data}), "user-data") == data


def test_the_address_is_on_the_disk_and_on_the_kernels_command_line():
    launch = replace(launch_of(), guest=LINK)
    assert (
        seed.cmdline_of(launch)
        == "console=ttyS0 ip=10.62.0.7::10.62.0.1:255.255.0.0:web-app-2::off:10.62.0.1 quiet"
    )
    (device,) = json.loads(on_disk(launch, "network-config"))["config"]
    assert (device["mac_address"], device["mtu"]) == (LINK.mac, 1450)
    assert device["subnets"][0]["address"] == "10.62.0.7/16"
    assert json.loads(on_disk(launch, "meta-data")) == {"instance-id": "id", "local-hostname": "web-app-2"}


@pytest.mark.skipif(os.geteuid() != 0, reason="the script gives files to root")
def test_variables_and_files_arrive_as_they_were_given(tmp_path, monkeypatch):
    monkeypatch.setattr(seed, "ENVIRONMENT", str(tmp_path / "environment"))
    value, data, target = "it's $(not) `run`\n.\n\\", bytes(range(256)) * 9, tmp_path / "a b'$c" / "key"
    launch = launch_of((File("k", str(target), "k", mode=0o440),), {"k": data}, environment={"A": value})
    script = on_disk(launch, "vendor-data") + b'. ./environment; printf %s "$A"'
    assert (
        subprocess.run(["sh", "-e"], input=script, cwd=tmp_path, capture_output=True).stdout == value.encode()
    )
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (data, 0o440)


def append(path, data):
    with path.open("ab") as file:
        file.write(data)


def logged(folder):
    reader, data = LogReader(folder), b""
    while (lines := reader.read(0)) is not None:
        data += b"".join(line.data for line in lines)
    return data


def test_no_line_of_the_console_is_lost_or_repeated_by_a_restart_or_a_rotation(tmp_path):
    console = Console(tmp_path)
    append(console.path, b"one\r\ntw")
    console.collect()
    assert logged(tmp_path) == b"one\n"
    append(console.path, b"o\r\n")
    console.path.rename(tmp_path / "console.1")
    append(tmp_path / "console.0", b"three\r\n")
    append(console.path, b"four\r\nlogin: ")
    for _ in range(2):
        Console(tmp_path).collect(to_the_end=True)
    assert logged(tmp_path) == b"one\ntwo\nthree\nfour\nlogin: "


@pytest.mark.slow
def test_a_talkative_guest_takes_bounded_room(tmp_path):
    console = Console(tmp_path)
    for _ in range(20):
        append(console.path, (b"x" * 1023 + b"\n") * 1024)
        console.collect()
    append(console.path, b"last\n")
    console.collect()
    assert sum(path.stat().st_blocks * 512 for path in tmp_path.iterdir()) < 14 * 2**20
    assert logged(tmp_path).endswith(b"x\nlast\n")
