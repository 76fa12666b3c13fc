import json
import sys

import pytest

from tests.lab import Lab
from tests.lab.cluster import Cluster
from tests.mesos.harness import ports
from tests.mesos.real import PROGRAMS, shell_task

pytestmark = pytest.mark.docker


def test_pymesos_runs_containers_over_plain_http_off_loopback(peers):
    with Lab(1) as lab:
        master = f"{lab.hub.address}:5050"
        with Cluster(lab, server_flags=["--mesos-listen", master, "--mesos-plain-http"]) as cluster:
            token = cluster.orlop("mesos", "token", "admin").stdout.strip()

            def contained(name, line, **docker):
                return shell_task(
                    name, line, container={"type": "DOCKER", "docker": {"image": lab.image, **docker}}
                )

            mapping = [{"host_port": 31000, "container_port": 80}]
            mapped = contained("mapped", "hostname", network="BRIDGE", port_mappings=mapping)
            mapped["container"]["hostname"] = "inside"
            mapped["resources"].append(ports(31000, 31001))
            argv = contained("argv", "") | {
                "command": {"shell": False, "value": "echo", "arguments": ["$1 a"]}
            }
            tasks = [
                mapped,
                argv,
                contained("victim", "exec sleep 600", network="NONE"),
                contained("failing", "exit 3"),
                contained("absent", "true", image=f"{lab.image}-absent"),
                shell_task("command", "true"),
            ]
            path = cluster.directory / "tasks.json"
            path.write_text(json.dumps(tasks))
            program = [sys.executable, PROGRAMS / "on_pymesos.py", master, "admin", token, path]
            ended = json.loads(lab.hub.run(program, env={"PYTHONPATH": str(peers)}).stdout)

            assert {name: state.removeprefix("TASK_") for name, (state, _) in ended.items()} == {
                "mapped": "FINISHED",
                "argv": "FINISHED",
                "victim": "KILLED",
                "failing": "FAILED",
                "absent": "FAILED",
                "command": "ERROR",
            }
            assert (
                ended["failing"][1] == "it exited with 3" and "has no process driver" in ended["command"][1]
            )
            logs = cluster.orlop("logs", "-p", "mesos-pymesos", "mapped", "argv").stdout
            assert "inside" in logs and "$1 a" in logs
