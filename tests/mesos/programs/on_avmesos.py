"""Runs the tasks in a JSON file, kills the one named `victim`, and prints how each ended."""

import json
import sys

from avmesos.client import MesosClient

master, user, token, path = sys.argv[1:]
with open(path) as file:
    waiting = json.load(file)
count, ended = len(waiting), {}


def on_offers(offers):
    for offer in offers:
        free = {
            each["name"]: each["scalar"]["value"]
            for each in offer.get_offer()["resources"]
            if "scalar" in each
        }
        fitting = int(min(free.get("cpus", 0) / 0.25, free.get("mem", 0) / 32))
        tasks, waiting[:] = waiting[:fitting], waiting[fitting:]
        offer.accept(tasks) if tasks else offer.decline()


def on_update(update):
    status = update["status"]
    name = status["task_id"]["value"]
    if status["state"] != "TASK_RUNNING":
        ended[name] = [status["state"], status.get("message")]
    elif name == "victim":
        client.get_driver().kill(status["agent_id"]["value"], name)
    if len(ended) == count:
        client.get_driver().tearDown()
        client.disconnect_framework()


client = MesosClient(
    [master if "://" in master else f"http://{master}"],
    frameworkName="avmesos",
    frameworkUser="",
    max_reconnect=1,
)
client.set_credentials(user, token)
client.requests_auth = (user, token)
client.on(MesosClient.OFFERS, on_offers)
client.on(MesosClient.UPDATE, on_update)
client.register()
print(json.dumps(ended))
