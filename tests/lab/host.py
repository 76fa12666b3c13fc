"""A machine with a container engine, plugged into the hub's bridge."""

import contextlib
import json
import os
import socket
import subprocess
from pathlib import Path

from tests.lab.machine import SYSTEM_PATH, Machine
from tests.support import until

_CGROUPS = Path("/sys/fs/cgroup")

# Podman has no setting for the parent of its cgroups, so it is shown ours in place of the root.
_NEST_CGROUPS = """
    name=$1; shift
    mkdir /run/cgroup
    for root; do
        mkdir -p "$root/$name"
        for file in cpuset.cpus cpuset.mems; do
            if [ -f "$root/$file" ]; then cat "$root/$file" > "$root/$name/$file"; fi
        done
        mount --bind "$root/$name" /run/cgroup
        umount "$root"
        mount --move /run/cgroup "$root"
    done
"""

# Podman's default limits are above what a process without CAP_SYS_RESOURCE may set, and crun refuses
# hybrid cgroups.
_CONTAINERS_CONF = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
"""


class Host(Machine):
    def __init__(self, name, address, directory, *, hub, engine, registries, settings):
        super().__init__(name, address, directory)
        self.engine = engine  # docker or podman
        self.socket = directory / "engine.sock"
        self.docker_host = f"unix://{self.socket}"
        self.environment["DOCKER_HOST"] = self.docker_host
        self._hub = hub
        self._registries = registries
        self._settings = settings
        self._cgroup = f"{directory.parent.name}-{name}"
        self._daemon = None

    def boot(self):
        super().boot()
        self._hub.shell(
            'ip link add "$1" type veth peer name eth0 netns "$2"; ip link set "$1" master br0 up',
            self.name,
            self.namespace("net"),
        )
        # The same hardware address at each boot, or neighbours would call the old one for half a minute.
        self.shell(
            'ip address add "$1/24" dev eth0; ip link set eth0 address "$2" up',
            self.address,
            f"02:00:{socket.inet_aton(self.address).hex(':')}",
        )
        if self.engine == "podman":
            self.shell(_NEST_CGROUPS, self._cgroup, *_cgroup_roots())
        self.start_engine()

    def power_off(self):
        super().power_off()
        self._daemon = None
        until(self._remove_cgroups, f"the cgroups of {self.name} to empty")

    def power_cycle(self):
        """Kills all that runs here, containers included, and boots again. Only files survive."""
        self.power_off()
        # The kernel may be slow to dismantle the old network, and the new cable needs the name.
        self._hub.run(["ip", "link", "delete", self.name], check=False)
        self.boot()

    def cut_off(self):
        """Pulls the cable. The engine's socket stays in reach of the test."""
        self._hub.run(["ip", "link", "set", self.name, "nomaster"])

    def heal(self):
        self._hub.run(["ip", "link", "set", self.name, "master", "br0"])

    def start_engine(self):
        argv, variables = self._podman() if self.engine == "podman" else self._dockerd()
        # ORLOP_LAB_PATH holds other builds of the engines, to try in place of Debian's.
        path = ":".join(filter(None, [os.environ.get("ORLOP_LAB_PATH"), SYSTEM_PATH]))
        log = self.directory / "engine.log"
        self.socket.unlink(missing_ok=True)
        with log.open("ab") as output:
            self._daemon = self.popen(
                argv,
                env={"PATH": path, "HOME": str(self.directory), **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        until(lambda: self._answers() or self._daemon.poll() is not None, f"the engine of {self.name}")
        assert self._daemon.poll() is None, f"the engine of {self.name} quit:\n{log.read_text()[-3000:]}"

    def stop_engine(self):
        """Stops it cleanly. Docker stops its containers as it goes, and Podman leaves them running."""
        self._daemon.terminate()
        self._daemon.wait(60)

    def docker(self, *arguments, check=True, input=None):
        """Runs the docker command against this engine, and returns its stripped output."""
        argv = ["docker", "--config", self.directory / "client", *arguments]
        result = self.run(argv, check=check, input=input, text=False, env={"PATH": SYSTEM_PATH})
        return result.stdout.decode().strip()

    def inspect(self, name, kind="container"):
        return json.loads(self.docker(kind, "inspect", name))[0]

    def load(self, image):
        """Gives the engine an `Image` that is in no registry."""
        self.docker("load", input=image.archive())

    def pids(self):
        """Containers have networks of their own, so they are found by their cgroups."""
        found = super().pids()
        for cgroup in self._cgroups():
            with contextlib.suppress(OSError):
                found.update(map(int, Path(cgroup, "cgroup.procs").read_text().split()))
        return found

    def _dockerd(self):
        settings = {
            "hosts": [self.docker_host],
            "data-root": str(self.directory / "data"),
            "storage-driver": "overlay2",
            "cgroup-parent": f"/{self._cgroup}",
            "exec-opts": ["native.cgroupdriver=cgroupfs"],
            "insecure-registries": self._registries,
            "dns": [self._hub.address],  # Nothing listens there, so an unknown name fails at once.
            "shutdown-timeout": 1,
            **self._settings,
        }
        # Docker 20.10 takes its id from a key in /etc/docker, so each host needs that folder to itself.
        etc = self.directory / "etc"
        etc.mkdir(exist_ok=True)
        (etc / "daemon.json").write_text(json.dumps(settings))
        script = 'mkdir -p /etc/docker; mount --bind "$1" /etc/docker; exec dockerd'
        return ["sh", "-ec", script, "sh", etc], {}

    def _podman(self):
        registries = self.directory / "registries.conf"
        registries.write_text(
            "".join(f'[[registry]]\nlocation = "{name}"\ninsecure = true\n' for name in self._registries)
        )
        self.run(["mount", "--bind", registries, "/etc/containers/registries.conf"])
        settings = self.directory / "containers.conf"
        settings.write_text(f'{_CONTAINERS_CONF}network_config_dir = "{self.directory / "networks"}"\n')
        argv = ["podman", "--root", self.directory / "data", "system", "service", "--time=0"]
        variables = {"CONTAINERS_CONF": str(settings)}
        # Podman asks dpkg about its helpers at each `info`, which takes far longer than a start.
        variables["DPKG_ADMINDIR"] = str(self.directory / "no-packages")
        return [*argv, self.docker_host], variables

    def _answers(self):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(1)
            connection.connect(str(self.socket))
            connection.sendall(b"GET /_ping HTTP/1.0\r\n\r\n")
            return b" 200 " in connection.recv(100)

    def _cgroups(self):
        """Children come before their parents."""
        return [
            path for root in _cgroup_roots() for path, _, _ in os.walk(root / self._cgroup, topdown=False)
        ]

    def _remove_cgroups(self):
        for cgroup in self._cgroups():
            with contextlib.suppress(OSError):
                os.rmdir(cgroup)
        return not self._cgroups()


def _cgroup_roots():
    if (_CGROUPS / "cgroup.procs").exists():
        return [_CGROUPS]
    return [path.parent for path in _CGROUPS.glob("*/cgroup.procs") if not path.parent.is_symlink()]
