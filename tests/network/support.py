"""A cluster behind firewalls, and ways to act from inside its containers."""

import contextlib
import ctypes
import http.client
import json
import os
import re
import shutil
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dns.message
import dns.query
import dns.rcode

from orlop.client import Client
from tests.conftest import ROOT
from tests.support import missing, until

# It answers with its task's id.
WEB = {
    "Cmd": ["sh", "-c", "echo $ORLOP_TASK > /www/index.html; exec httpd -f -h /www"],
    "StopSignal": "SIGKILL",
}


def documented(page, language, index=0):
    """A block of the manual, so that what it tells people to do is what is tested."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)[index]


def raise_firewall(host):
    """h1 gets ufw and the others nftables. Each drops whatever the manual does not name."""
    kind = "sh" if host.name == "h1" else "nft"
    rules = documented("networking.md", kind).replace("192.168.1.0/24", "10.77.0.0/24")
    if kind == "nft":
        host.run(["nft", "-f", "-"], input=rules)
        return
    # ufw keeps its state under /etc, which all hosts share with this machine.
    for path in ("/etc/ufw", "/etc/default"):
        copy = shutil.copytree(path, host.directory / path.replace("/", "-"), dirs_exist_ok=True)
        host.run(["mount", "--bind", copy, path])
    host.shell(f"sed -i 's/^IPV6=.*/IPV6=no/' /etc/default/ufw\nufw logging off\n{rules}ufw --force enable")


def tool(name):
    program = shutil.which(name, path=ROOT / ".tools" / name / "bin")
    return program or missing(f"{name} from conda-forge")


def on_node(node):
    return {"x-orlop": {"target": node}}


class App:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.hosts = {host.name: host for host in cluster.lab.hosts}

    def up(self, services, files=None, **sections):
        return self.cluster.up(json.dumps({"services": services, **sections}), app=self.name, files=files)

    def tasks(self, service):
        return [task for task in ask(self.cluster, "tasks", self.name, [service]) if task.state == "running"]

    def ids(self, service):
        return {task.id for task in self.tasks(service)}

    def inside(self, service):
        (task,) = self.tasks(service)
        return Inside(self.hosts[task.node], task.id)

    def down(self):
        ask(self.cluster, "remove", self.name)

    def is_gone(self):
        return not ask(self.cluster, "services", self.name)


def ask(cluster, method, *arguments, **options):
    """Calls the API from this process, which costs far less than the command line."""
    client = Client(token=cluster.environment()["ORLOP_TOKEN"])
    return cluster.lab.hub.call(lambda: getattr(client, method)(*arguments, **options))


class Inside:
    """A running container. Sockets that `call` opens are the container's own."""

    def __init__(self, host, task_id):
        self.host, self.id = host, task_id
        listed = until(lambda: host.docker("ps", "-q", "--filter", f"label=orlop.task={task_id}"), task_id)
        details = host.inspect(listed)
        self.container, self._pid = details["Id"], details["State"]["Pid"]
        self.address = details["NetworkSettings"]["Networks"].get("00-orlop", {}).get("IPAddress")

    def shell(self, script, check=True):
        return self.host.docker("exec", self.container, "sh", "-c", script, check=check)

    def call(self, function, *arguments):
        def inside():
            with open(f"/proc/{self._pid}/ns/net") as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return function(*arguments)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def look_up(self, name, kind="A", tcp=False):
        """The records as sorted text, or else the name of the error."""
        server = re.search(r"nameserver (\S+)", Path(f"/proc/{self._pid}/root/etc/resolv.conf").read_text())[
            1
        ]
        query = dns.message.make_query(name, kind)
        response = self.call(dns.query.tcp if tcp else dns.query.udp, query, server, 10)
        if response.rcode():
            return dns.rcode.to_text(response.rcode())
        return sorted(str(record) for records in response.answer for record in records)

    def get(self, host, port=80, timeout_s=10):
        """By name or by address. None if there is no answer."""
        address = host if host.replace(".", "").isdigit() else self.look_up(host)[0]
        return self.call(get, address, port, None, timeout_s)

    def reached(self, *addresses, port=80):
        """Those that take a connection within a second."""

        def connects(address):
            with contextlib.suppress(OSError), socket.create_connection((address, port), 1):
                return address

        with ThreadPoolExecutor(len(addresses)) as threads:
            return set(threads.map(lambda address: self.call(connects, address), addresses)) - {None}


def fetch(address, port, host=None, timeout_s=10, path="/"):
    with contextlib.closing(http.client.HTTPConnection(address, port, timeout=timeout_s)) as connection:
        connection.request("GET", path, headers={"Host": host} if host else {})
        response = connection.getresponse()
        if response.status != 200:
            raise OSError(f"status {response.status}")
        return response.read().decode().strip()


def get(*arguments, **options):
    with contextlib.suppress(OSError, http.client.HTTPException):
        return fetch(*arguments, **options)


class Load:
    """Requests without a pause worth the name, each on a new connection, to each of these addresses."""

    def __init__(self, machine, addresses, port, host=None):
        self.answers, self.failures = Counter(), []
        self._stop = threading.Event()
        self._threads = [
            threading.Thread(target=machine.call, args=(self._run, address, port, host))
            for address in addresses
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *failure):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for(self, ids):
        """Until each of these tasks has answered once more."""
        before = self.answers.copy()
        until(
            lambda: self.failures or all(self.answers[key] > before[key] for key in ids), f"{ids} to answer"
        )
        assert self.failures == []

    def _run(self, address, port, host):
        while not self._stop.wait(0.03):
            try:
                self.answers[fetch(address, port, host)] += 1
            except (OSError, http.client.HTTPException) as error:
                self.failures.append(f"{address}: {error!r}")
