"""A real Knot DNS server with one zone, which takes updates that are signed with its key."""

import base64
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import dns.exception
import dns.message
import dns.query
import dns.tsig
import dns.zone

from tests.lab.machine import SYSTEM_PATH
from tests.support import missing, until

EXAMPLE = Path(__file__).parents[2] / "examples/dns-hook"
HANDLER = "orlop_dns_hook:handle"  # For a server that has EXAMPLE on its PYTHONPATH.
ZONE = "tasks.test"

_CONFIG = """
server:
  listen: 127.0.0.1@{port}
  rundir: {folder}
  udp-workers: 1
  tcp-workers: 1
  background-workers: 1
log:
  - target: stderr
    any: error
database:
  storage: {folder}
key:
  - id: orlop
    algorithm: hmac-sha256
    secret: {key}
acl:
  - id: signed
    key: orlop
    action: [update, transfer]
zone:
  - domain: {zone}
    file: {folder}/zone
    acl: signed
"""
_RECORDS = "$TTL 60\n@ SOA ns admin 1 60 60 60 60\n@ NS ns\nns A 192.0.2.53\n"


class NameServer:
    """It listens on loopback: that of a lab's machine, if it is given one."""

    def __init__(self, machine=None):
        self.key = base64.b64encode(os.urandom(32)).decode()
        self._popen = machine.popen if machine else subprocess.Popen
        self._call = machine.call if machine else lambda function: function()
        self._process = None

    def __enter__(self):
        self._program = shutil.which("knotd", path=SYSTEM_PATH) or missing("Knot DNS")
        self._folder = Path(tempfile.mkdtemp(prefix="orlop-dns-"))
        self.port = self._call(_free_port)
        config = _CONFIG.format(port=self.port, folder=self._folder, key=self.key, zone=ZONE)
        (self._folder / "knot.conf").write_text(config)
        (self._folder / "zone").write_text(_RECORDS)
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *failure):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        self._process = self._popen([self._program, "-c", self._folder / "knot.conf"])
        until(self._is_up, "the DNS server to answer")

    def stop(self):
        if self._process:
            self._process.terminate()
            self._process.wait()

    @property
    def settings(self):
        """For the example hook."""
        return {
            "server": "127.0.0.1",
            "port": str(self.port),
            "zone": ZONE,
            "key_name": "orlop",
            "key": self.key,
        }

    @property
    def flags(self):
        """What follows `orlop hook set NAME`."""
        settings = (f"--setting={key}={value}" for key, value in self.settings.items())
        return ["--python", HANDLER, "--after-start", *settings]

    def addresses(self, name):
        """What a client that asks for NAME.ZONE is told."""
        query = dns.message.make_query(f"{name}.{ZONE}", "A")
        answer = self._call(lambda: dns.query.tcp(query, "127.0.0.1", 10, self.port))
        return sorted(record.address for records in answer.answer for record in records)

    def names(self):
        """Every name that has been added to the zone, whatever its records."""
        key = dns.tsig.Key("orlop", self.key)
        transfer = dns.query.xfr("127.0.0.1", ZONE, port=self.port, keyring=key, timeout=10)
        return sorted({str(name) for name in self._call(lambda: dns.zone.from_xfr(transfer))} - {"@", "ns"})

    def _is_up(self):
        assert self._process.poll() is None, "the DNS server has ended"
        with suppress(OSError, EOFError, dns.exception.DNSException):
            return self.addresses("ns")
        return False


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
