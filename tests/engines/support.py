"""An app under test, and what the engines say of it."""

import json

from tests.support import until

# As process 1, busybox ignores SIGTERM, and each stop would sit out its grace period.
WEB = {"Cmd": ["httpd", "-f", "-h", "/www"], "StopSignal": "SIGKILL"}


class App:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name
        self.hosts = {host.name: host for host in cluster.lab.hosts}

    def folder(self, services, files=None, **sections):
        return self.cluster.project(self.name, json.dumps({"services": services, **sections}), files)

    def up(self, services, files=None, *, on=None, env=None, check=True, **sections):
        """`sections` are the file's other top-level keys, such as `volumes`."""
        self.folder(services, files, **sections)
        return self.cluster.up(None, app=self.name, on=on, env=env, check=check)

    def orlop(self, command, *arguments, **options):
        return self.cluster.orlop(command, "-p", self.name, *arguments, **options)

    def popen(self, command, *arguments, **options):
        return self.cluster.popen(command, "-p", self.name, *arguments, **options)

    def shell(self, service, script):
        return self.orlop("exec", service, "sh", "-ec", script, input="").stdout

    def tasks(self, *services):
        return self.cluster.ps(self.name, *services)

    def task(self, service):
        (task,) = self.tasks(service)
        return task

    def get(self, task, path=""):
        return self.cluster.lab.hub.get(f"http://{task['address']}/{path}")

    def serving(self, count):
        """Waits until it has just so many tasks and all answer, and returns them."""

        def answering():
            tasks = self.tasks()
            is_up = all(task["state"] == "running" and self.get(task) for task in tasks)
            return is_up and len(tasks) == count and tasks

        return until(answering, f"{count} tasks that answer")

    def containers(self, *nodes, stopped_too=False):
        flags = ["-aq" if stopped_too else "-q", "--filter", f"label=orlop.app={self.name}"]
        return [
            (name, container)
            for name in nodes or self.hosts
            for container in self.hosts[name].docker("ps", *flags).split()
        ]

    def container(self, task):
        return self.hosts[task["node"]].docker("ps", "-q", "--filter", f"label=orlop.task={task['id']}")

    def runs(self, *nodes):
        """When each running container began, by the engines' own word. Any restart changes it."""
        found = {}
        for name in nodes or self.hosts:
            if ids := [container for _, container in self.containers(name)]:
                lines = self.hosts[name].docker("inspect", "-f", "{{.Id}} {{.State.StartedAt}}", *ids)
                found |= dict(line.split(None, 1) for line in lines.splitlines())
        return found


def refusal(result, code=1):
    """The one message of a command that failed."""
    assert (result.returncode, result.stdout) == (code, ""), result.stderr
    assert result.stderr.count("error: ") == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.partition("error: ")[2]


def on_node(node):
    return {"x-orlop": {"target": node}}
