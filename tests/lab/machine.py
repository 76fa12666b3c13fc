"""A set of namespaces that behaves like a machine of its own.

The namespaces have no names: open descriptors keep them alive. So no two labs can clash, and every
interface, firewall rule and mount goes away with the last process. Files are shared with the test,
except for /run and /dev/shm. Process ids are shared too.
"""

import contextlib
import ctypes
import os
import subprocess
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.support import until

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_NSENTER_FLAGS = {"net": "--net", "uts": "--uts", "mnt": "--mount"}
_BOOT = """
    hostname "$1"
    ip link set lo up
    mount -t tmpfs -o mode=755 tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    cat /proc/sys/kernel/random/uuid > /run/boot_id
    mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
    echo "$2" > /run/machine-id
    if [ -f /etc/machine-id ]; then mount --bind /run/machine-id /etc/machine-id; fi
"""


class Machine:
    def __init__(self, name, address, directory):
        self.name = name
        self.address = address
        self.directory = directory
        self.environment = {}  # Added to that of every command.
        self._machine_id = uuid.uuid4().hex
        self._namespaces = {}
        self._children = []
        directory.mkdir()

    def boot(self):
        argv = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; read _"]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
            assert first.stdout.readline(), "could not make namespaces"
            for kind in _NSENTER_FLAGS:
                self._namespaces[kind] = os.open(f"/proc/{first.pid}/ns/{kind}", os.O_RDONLY)
        self.shell(_BOOT, self.name, self._machine_id)

    def power_off(self):
        """Kills every process here and lets the namespaces go."""
        if not self._namespaces:
            return
        until(lambda: not self._kill_all(), f"the processes of {self.name} to die")
        self._children.clear()
        while self._namespaces:
            os.close(self._namespaces.popitem()[1])

    def namespace(self, kind):
        """A path to the `net`, `uts` or `mnt` namespace."""
        return f"/proc/{os.getpid()}/fd/{self._namespaces[kind]}"

    def popen(self, argv, *, env=None, cwd=None, **options):
        """Starts a command here. The pid is the command's own."""
        process = subprocess.Popen(self._enter(argv, cwd), env=self._environment(env), **options)
        self._children.append(process)
        return process

    def run(self, argv, *, check=True, env=None, cwd=None, text=True, timeout=120, **options):
        """Runs a command here and captures its output."""
        result = subprocess.run(
            self._enter(argv, cwd),
            env=self._environment(env),
            capture_output=True,
            text=text,
            timeout=timeout,
            **options,
        )
        if check and result.returncode:
            raise AssertionError(
                f"on {self.name}, {argv} exited {result.returncode}:\n{result.stdout}{result.stderr}"
            )
        return result

    def shell(self, script, *arguments):
        return self.run(["sh", "-ec", script, "sh", *arguments]).stdout

    def call(self, function, *arguments):
        """Calls `function` on a thread in this machine's network. Sockets that it opens stay there."""

        def inside():
            if ctypes.CDLL(None, use_errno=True).setns(self._namespaces["net"], 0):
                raise OSError(ctypes.get_errno(), f"could not enter the network of {self.name}")
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def get(self, url, timeout_s=3):
        """The body as text, or None if there was no successful answer. Suits `until`."""

        def fetch():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with contextlib.suppress(OSError), opener.open(url, timeout=timeout_s) as response:
                return response.read().decode()

        return self.call(fetch)

    def pids(self):
        """The living processes here."""
        ours = os.readlink(self.namespace("net"))
        # One that was only just started may not have entered yet.
        found = {child.pid for child in self._children if child.poll() is None}
        for pid in psutil.pids():
            with contextlib.suppress(OSError):
                if os.readlink(Path("/proc", str(pid), "ns/net")) == ours:
                    found.add(pid)
        return found

    def _kill_all(self):
        # All are stopped first, so that none gets to see another die, just as in a power cut.
        pids = self.pids()
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for pid in pids:
                with contextlib.suppress(psutil.NoSuchProcess):
                    act(psutil.Process(pid))
        return pids

    def _enter(self, argv, cwd):
        flags = [f"{flag}={self.namespace(kind)}" for kind, flag in _NSENTER_FLAGS.items()]
        # Entering a mount namespace moves to its root folder.
        return ["/usr/bin/nsenter", *flags, "/usr/bin/env", "-C", str(cwd or os.getcwd()), *map(str, argv)]

    def _environment(self, given):
        """`given` replaces the test's own environment, as in `subprocess`."""
        base = os.environ if given is None else given
        kept = {key: value for key, value in base.items() if not key.lower().endswith("_proxy")}
        return {**kept, "PATH": f"{kept.get('PATH', os.defpath)}:{SYSTEM_PATH}", **self.environment}
