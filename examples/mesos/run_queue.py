"""Runs a queue of shell commands, one to a line, on any Mesos master.

    MESOS_PRINCIPAL=ann MESOS_SECRET=... python run_queue.py 127.0.0.1:5050 commands.txt --cpus 0.5

A command that fails is reported. One that is lost, with its offer or its agent, is run again.
"""

import argparse
import getpass
import itertools
import logging
import os
import sys
import uuid
from collections import Counter, deque

from orlop.mesos import MesosError, MesosSchedulerDriver, Scheduler
from orlop.placement import Cluster, Node, Request

LOST = {"TASK_LOST", "TASK_DROPPED", "TASK_GONE", "TASK_GONE_BY_OPERATOR", "TASK_UNKNOWN"}
ENDED = {"TASK_FINISHED", "TASK_FAILED", "TASK_KILLED", "TASK_ERROR"}
HEARTBEATS_TO_A_RECONCILE = 4


class Queue(Scheduler):
    def __init__(self, commands, needs):
        self.waiting = deque(commands)
        self.needs = needs
        self.launched = {}  # By task id, its command and its agent.
        self.failures = 0
        self.heartbeats = itertools.count(1)

    def registered(self, driver, framework_id, master_info):
        self.reregistered(driver, master_info)

    def reregistered(self, driver, master_info):
        """Anything may have happened meanwhile, and a new subscription starts out unsuppressed."""
        self.reconcile(driver, self.launched)
        if not self.waiting:
            driver.suppressOffers()

    def processHeartBeat(self, driver):
        """The answers to a reconciliation are sent only once, so it is repeated now and then."""
        if next(self.heartbeats) % HEARTBEATS_TO_A_RECONCILE == 0:
            self.reconcile(driver, self.launched)

    def resourceOffers(self, driver, offers):
        by_agent = {}
        for offer in offers:
            by_agent.setdefault(offer["agent_id"]["value"], []).append(offer)
        cluster = Cluster(as_node(agent, held) for agent, held in by_agent.items())
        wanted = Request("command", self.needs, len(self.waiting), strategy="pack", driver="process")
        placed = Counter(cluster.place(wanted).nodes)
        for agent, held in by_agent.items():
            tasks = [self.new_task(agent) for _ in range(placed[agent])]
            # With no tasks this declines. So no offer is ever held, and a rescinded one needs no handling
            # but that of the lost tasks that it may bring.
            driver.launchTasks([offer["id"] for offer in held], tasks)
        if not self.waiting:
            driver.suppressOffers()

    def statusUpdate(self, driver, status):
        task_id, state = status["task_id"]["value"], status["state"]
        if task_id not in self.launched or state not in LOST | ENDED:
            return  # It still runs, or this is a repeat.
        command, _ = self.launched.pop(task_id)
        if state in LOST:
            logging.warning("%s is run again: %s", command, status.get("message", state))
            self.waiting.appendleft(command)
            driver.reviveOffers()
            return
        if not (self.waiting or self.launched):
            driver.stop()
        if state != "TASK_FINISHED":
            self.failures += 1
            logging.error("%s: %s", command, status.get("message", state))
        print(state, command, sep="\t", flush=True)

    def slaveLost(self, driver, agent_id):
        """Only the master can say which of that agent's tasks had already finished."""
        there = [key for key, (_, agent) in self.launched.items() if agent == agent_id["value"]]
        self.reconcile(driver, there)

    def reconcile(self, driver, task_ids):
        if task_ids:
            driver.reconcileTasks(
                {"task_id": {"value": key}, "agent_id": {"value": self.launched[key][1]}} for key in task_ids
            )

    def new_task(self, agent):
        task_id, command = uuid.uuid4().hex[:12], self.waiting.popleft()
        self.launched[task_id] = command, agent
        return {
            "name": command[:100],
            "task_id": {"value": task_id},
            "agent_id": {"value": agent},
            "command": {"value": command},
            "resources": [
                {"name": name, "type": "SCALAR", "scalar": {"value": amount}}
                for name, amount in self.needs.items()
            ],
        }


def as_node(agent, offers):
    free = Counter()
    for resource in (resource for offer in offers for resource in offer.get("resources", ())):
        if resource["type"] == "SCALAR" and resource.get("role", "*") == "*":
            free[resource["name"]] += resource["scalar"]["value"]
    # Orlop says whether a node may run plain commands. Any other master's agents all may.
    said = [
        each["text"]["value"] for each in offers[0].get("attributes", ()) if each["name"] == "orlop.drivers"
    ]
    return Node(agent, free, drivers=said[0].split(",") if said else None)


def read_commands(path):
    with open(path, "rb") as file:
        data = file.read()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    lines = (line.strip() for line in text.replace("\r", "\n").split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("master", help="HOST:PORT, or zk://HOST:PORT/PATH")
    parser.add_argument("file")
    parser.add_argument("--cpus", type=float, default=1, help="for each command")
    parser.add_argument("--mem", type=float, default=128, help="for each command, in MiB")
    parser.add_argument("--name", default="queue")
    parser.add_argument("--user", default=getpass.getuser(), help="who the commands run as")
    options = parser.parse_args()
    if not (0.01 <= options.cpus < 1e6 and 1 <= options.mem < 1e9):
        parser.error("a command needs at least 0.01 CPUs and 1 MiB")
    try:
        queue = Queue(read_commands(options.file), {"cpus": options.cpus, "mem": options.mem})
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {options.file}: {error}")
    if not queue.waiting:
        return 0
    framework = {"name": options.name, "user": options.user, "failover_timeout": 300, "checkpoint": True}
    login = {"principal": os.environ.get("MESOS_PRINCIPAL"), "secret": os.environ.get("MESOS_SECRET")}
    driver = MesosSchedulerDriver(queue, framework, options.master, **login)
    try:
        driver.run()
    except KeyboardInterrupt:
        driver.stop()
        return 130
    except (MesosError, ValueError) as error:
        return f"error: {error}"
    return 1 if queue.failures else 0


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")
    logging.basicConfig(format="%(message)s")
    sys.exit(main())
