"""A real Swarm in namespaces. Its cloud is a spare engine, which the commands join to it and take out."""

import json
import signal
import subprocess
import sys
import time

import psutil
import pytest

from orlop.model.scaling import Scaling
from orlop.swarm.books import Books
from orlop.swarm.manager import Manager
from orlop.swarm.picture import Painter
from orlop.swarm.requests import lasting_volume, why_it_stays
from orlop.swarm.settings import Settings
from tests.lab import Lab
from tests.support import until

pytestmark = pytest.mark.docker

GALAXY = """
containers:
  _default_:
    type: docker_swarm
    host: {manager}
    cpus: 1
    manager_conf:
      service_wait_time_limit: 0
      node_idle_limit: 2
      spawn_wait_time: 120
      pid_file: {folder}/pid
      log_file: {folder}/log
      log_format: "%(levelname)s: %(message)s"
      log_environment_variables: [USER_EMAIL]
      spawn_command: >-
        echo {{slots}} {{image}} {{service_count}} >> {folder}/spawned &&
        until [ -f {folder}/booted ]; do sleep 0.1; done &&
        docker -H {spare} swarm join --token {{join_token}} {{swarm_manager}} >&2 && echo h2
      destroy_command: docker -H {spare} swarm leave >&2 && echo {{nodes}}
"""


@pytest.fixture(scope="module")
def lab():
    with Lab(hosts=2) as lab:
        manager = lab.hosts[0]
        manager.docker("swarm", "init", "--advertise-addr", manager.address)
        manager.docker("network", "rm", "ingress", input=b"y\n")  # It needs IPVS, which a kernel may lack.
        yield lab


def command(tmp_path, *flags):
    files = ["-f", tmp_path / "containers_conf.yml", "--dir", tmp_path / "state"]
    return [sys.executable, "-m", "orlop", "swarm", "autoscale", *files, "--interval", "0.25", *flags]


def test_a_swarm_gains_a_worker_for_a_pending_service_and_loses_it_when_idle(lab, tmp_path):
    manager, spare = lab.hosts
    settings = GALAXY.format(manager=manager.docker_host, spare=spare.docker_host, folder=tmp_path)
    (tmp_path / "containers_conf.yml").write_text(settings)
    flags = (
        "--detach --name galaxy_job --restart-condition none --reserve-cpu 0.5 --env USER_EMAIL=a@example.org"
    )
    script = "trap 'exit 0' TERM; sleep 600 & wait"
    constraint = ["--constraint", "node.labels.kind==big"]
    manager.docker("service", "create", *flags.split(), *constraint, lab.image, "sh", "-c", script)

    def tasks():
        return manager.docker("service", "ps", "galaxy_job", "--format", "{{.Node}} {{.CurrentState}}")

    def nodes():
        return sorted(manager.docker("node", "ls", "--format", "{{.Hostname}}").split())

    until(lambda: "Pending" in tasks())
    report = json.loads(manager.run(command(tmp_path, "--dry-run", "--json")).stdout)
    assert report["buy"] == [{"name": "1 slot with kind=big", "reason": "for 1 waiting task of galaxy_job"}]
    assert not (tmp_path / "state").exists()

    # It is killed while its command is still running, and the next one must not run that again.
    first = manager.popen(command(tmp_path), stderr=subprocess.PIPE, text=True)
    until((tmp_path / "spawned").exists)
    assert "another autoscaler" in manager.run(command(tmp_path), check=False).stderr
    first.send_signal(signal.SIGKILL)
    assert "pending [USER_EMAIL=a@example.org]" in first.communicate()[1]
    assert "Running as process" in manager.run(command(tmp_path, "--detach")).stderr
    second = psutil.Process(int((tmp_path / "pid").read_text()))
    (tmp_path / "booted").touch()
    until(lambda: tasks().startswith("h2 Running"), "the task to run on the new worker", 120)
    assert manager.inspect("h2", "node")["Spec"]["Labels"]["kind"] == "big"
    [spawned] = (tmp_path / "spawned").read_text().splitlines()
    assert spawned.startswith(f"1 {lab.image}") and spawned.endswith(" 1")
    assert (
        "node h2: stays, because it runs the job galaxy_job"
        in manager.run(command(tmp_path, "--dry-run")).stdout
    )

    spare.docker("stop", spare.docker("ps", "-q"))
    until(lambda: nodes() == ["h1"], "the worker to go", 120)
    assert spare.docker("info", "--format", "{{.Swarm.LocalNodeState}}") == "inactive"
    assert manager.docker("service", "ls", "-q") == ""
    until(
        lambda: not second.is_running() or second.status() == "zombie", "the autoscaler to find nothing to do"
    )
    log = (tmp_path / "log").read_text()
    assert "INFO: h2 is gone" in log and "ERROR" not in log and "WARNING" not in log

    refused = manager.run(command(tmp_path, "--engine", spare.docker_host), check=False)
    assert refused.returncode == 1 and "not a swarm manager" in refused.stderr


async def test_what_the_engine_says_of_services_is_understood(lab):
    manager = lab.hosts[0]
    services = {
        "ports": "--publish mode=host,published=8080,target=80 --replicas 2 --replicas-max-per-node 3",
        "gpu": "--generic-resource gpu=2 --reserve-memory 64M --placement-pref spread=node.labels.zone",
        "job": "--mode replicated-job",
        "db": "--mount type=volume,source=data,target=/d",
        "nfs": "--mount type=volume,source=far,target=/d,volume-opt=type=nfs,volume-opt=device=:/x",
        "logs": "--mode global --reserve-cpu 0.25",
    }
    for name, flags in services.items():
        nowhere = ["--constraint", "node.labels.nowhere==true"]
        manager.docker("service", "create", "--detach", "--name", name, *nowhere, *flags.split(), lab.image)
    client = Manager([manager.docker_host])
    try:
        until(lambda: manager.docker("service", "ps", *services).count("Pending") == 6)
        snapshot = await client.snapshot()
    finally:
        await client.close()
        manager.docker("service", "rm", *services)
    picture = Painter(Settings(Scaling("none")), Books(), snapshot, time.time()).picture()
    waiting = {each.request.name: each.request for each in picture.waiting}
    assert sorted(waiting) == ["db", "gpu", "job", "nfs", "ports"]
    ports, gpu = waiting["ports"], waiting["gpu"]
    assert (ports.count, ports.ports, ports.max_per_node) == (2, (("", 8080, "tcp"),), 3)
    assert (gpu.resources, gpu.spread) == ({"gpu": 2, "memory": 2**26}, ("zone",))
    assert [(each.name, each.resources) for each in picture.overhead] == [("logs", {"cpu": 0.25})]
    found = snapshot.services.values()
    assert sorted(s.name for s in found if why_it_stays(s.name, s.template, s)) == ["db", "job"]
    assert [volume for s in found if (volume := lasting_volume(s.template))] == ["data"]
