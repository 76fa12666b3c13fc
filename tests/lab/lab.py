"""The hub, its registry, and the hosts around it."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.lab.host import Host
from tests.lab.images import Image
from tests.lab.machine import Machine
from tests.support import missing, until

LOGIN = ("tester", "open sesame")  # Of the private registry.
_HTPASSWD = "tester:$2b$04$ye7hTfMi9J4nc.5BBqHNg.GoeZuEjDv2dwGLOuet39z8cZ.wR6C.S\n"


class Lab:
    """Hosts h1, h2 and so on, on a bridge with no route out.

    `hosts` is a number of Docker hosts, or a list with `docker` or `podman` for each. `settings` go in each
    Docker engine's daemon.json. With `registry=False` nothing can be pulled: use `Host.load`.
    """

    def __init__(self, hosts=1, *, registry=True, settings=None):
        self.hosts = []
        self.registry = "10.77.0.1:5000"
        self.private_registry = "10.77.0.1:5001"
        self.image = f"{self.registry}/busybox:1"  # Its /www/index.html says hello.
        self._engines = ["docker"] * hosts if isinstance(hosts, int) else list(hosts)
        self._with_registry = registry
        self._settings = settings or {}

    def __enter__(self):
        _require_packages()
        with contextlib.ExitStack() as undo:
            # Not pytest's folder, whose path is too long for a socket.
            self.directory = Path(tempfile.mkdtemp(prefix="orlop-lab-"))
            undo.callback(shutil.rmtree, self.directory)
            self.directory.chmod(0o755)
            self.hub = Machine("hub", "10.77.0.1", self.directory / "hub")
            undo.callback(self.hub.power_off)
            self._boot_hub()
            for number, engine in enumerate(self._engines, 1):
                self.hosts.append(self._host(number, engine))
                undo.callback(self.hosts[-1].power_off)
            steps = [host.boot for host in self.hosts] + [self._start_registry] * self._with_registry
            with ThreadPoolExecutor(len(steps) + 1) as threads:
                list(threads.map(lambda step: step(), steps))
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *failure):
        self._undo.close()

    def push(self, name, files=None, **config):
        """Puts an image such as `web:2` in the registry, and returns its full name. See `Image`."""
        image = Image(f"{self.registry}/{name}", files, **config)
        self.hub.call(image.push)
        return image.name

    def start_private_registry(self):
        """Serves the same images at `private_registry`, to those who have `LOGIN`."""
        passwords = self.hub.directory / "htpasswd"
        passwords.write_text(_HTPASSWD)
        self._serve(self.private_registry, auth={"htpasswd": {"realm": "lab", "path": str(passwords)}})

    def _boot_hub(self):
        self.hub.boot()
        # Left to itself, a bridge changes its hardware address as cables come and go.
        self.hub.shell(
            "ip link add br0 address 02:00:0a:4d:00:01 type bridge;"
            'ip address add "$1/24" dev br0; ip link set br0 up',
            self.hub.address,
        )

    def _host(self, number, engine):
        return Host(
            f"h{number}",
            f"10.77.0.{10 + number}",
            self.directory / f"h{number}",
            hub=self.hub,
            engine=engine,
            registries=[self.registry, self.private_registry],
            settings=self._settings,
        )

    def _start_registry(self):
        self._serve(self.registry)
        self.push("busybox:1")

    def _serve(self, address, **settings):
        file = self.hub.directory / f"registry-{address.rpartition(':')[2]}.json"
        storage = {"filesystem": {"rootdirectory": str(self.hub.directory / "images")}}
        file.write_text(
            json.dumps({"version": "0.1", "http": {"addr": address}, "storage": storage, **settings})
        )
        with file.with_suffix(".log").open("ab") as log:
            self.hub.popen(["docker-registry", "serve", file], stdout=log, stderr=log)
        until(lambda: self.hub.get(f"http://{address}/") is not None, f"the registry at {address}")


def _require_packages():
    if os.geteuid() != 0:
        missing("root, to make network namespaces")
    wanted = Path(__file__).with_name("packages.txt").read_text().split()
    installed = []
    with contextlib.suppress(FileNotFoundError):
        query = ["dpkg-query", "--show", "--showformat=${Package}=${db:Status-Status}\n", *wanted]
        installed = subprocess.run(query, capture_output=True, text=True).stdout.split()
    if absent := [name for name in wanted if f"{name}=installed" not in installed]:
        missing(f"the Debian packages {', '.join(absent)}")
