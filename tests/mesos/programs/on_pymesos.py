"""Runs the tasks in a JSON file, kills the one named `victim`, and prints how each ended."""

import json
import sys

from pymesos import MesosSchedulerDriver, Scheduler

master, user, token, path = sys.argv[1:]
with open(path) as file:
    waiting = json.load(file)
count, ended = len(waiting), {}


class Framework(Scheduler):
    def resourceOffers(self, driver, offers):
        for offer in offers:
            free = {each.name: each.scalar.value for each in offer.resources if each.type == "SCALAR"}
            fitting = int(min(free.get("cpus", 0) / 0.25, free.get("mem", 0) / 32))
            tasks, waiting[:] = waiting[:fitting], waiting[fitting:]
            driver.launchTasks(offer.id, [task | {"agent_id": offer.agent_id} for task in tasks])

    def statusUpdate(self, driver, status):
        if status.state != "TASK_RUNNING":
            ended[status.task_id.value] = [status.state, status.message]
        elif status.task_id.value == "victim":
            driver.killTask(status.task_id)
        if len(ended) == count:
            driver.stop()


framework = {"user": "", "name": "pymesos"}
MesosSchedulerDriver(Framework(), framework, master, use_addict=True, principal=user, secret=token).run()
print(json.dumps(ended))
