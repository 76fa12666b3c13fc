"""Adjusts each of schemathesis's requests, so that it gets past the door and can do no harm outside."""

import hashlib
import json
import os
import random
import zlib
from contextlib import suppress
from functools import cache

import schemathesis

from orlop.client import AppSpec, Client, Deployment, OrlopError, ServiceSpec, TaskSpec
from orlop.client.transport import Transport
from orlop.model.limits import MAX_REPLICAS
from orlop.model.node import NodeFacts
from orlop.model.views import JoinRequest
from orlop.pki.tokens import Ticket, hash_secret, new_secret, parse_token

ADMIN = os.environ["ORLOP_TOKEN"]
CLIENT = Client(token=ADMIN)
OWN_ID = hash_secret(parse_token(ADMIN).secret)[:12]
WEB = ServiceSpec("web", TaskSpec(driver="process", command=("sleep", "600")))
# Whatever would make the cluster run a program, buy a machine or call an address gets a harmless value.
HARMLESS = {
    "address": "127.0.0.1",
    "command": ["true"],
    "driver": "docker",  # The cluster has no engine.
    "provider": "none",
    "python": "",
    "revoke_others": False,  # Which would lock the discovery routes.
    "url": f"{CLIENT.url}/nothing",
}


@schemathesis.hook
def before_call(context, case, kwargs):
    operation = case.operation
    restore(operation.label)
    case.headers["Authorization"] = f"Bearer {token_for(operation.definition.raw.get('x-orlop-role'))}"
    for name, value in case.query.items():
        if (name, value) in (("follow", True), ("follow", "true")) or (name == "wait" and is_number(value)):
            case.query[name] = {"follow": "false", "wait": 0.01}[name]
    if case.path_parameters.get("token") == OWN_ID:  # Schemathesis reuses ids that it has been told.
        case.path_parameters["token"] = "0"
    # Random names find nothing, so most requests are given real ones.
    if zlib.crc32(repr((case.path_parameters, case.query, case.body)).encode()) % 4:
        aim(case)
    case.body = disarmed(case.body)


schemathesis.serializer.alias("application/x-tar", "application/octet-stream")


@schemathesis.deserializer("application/x-ndjson")
def read_lines(context, response):
    return [json.loads(line) for line in response.content.splitlines()]


def disarmed(value):
    if isinstance(value, list):
        return [disarmed(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: HARMLESS[key] if item and type(item) is type(HARMLESS.get(key)) else disarmed(item)
        for key, item in value.items()
    }


def is_number(value):
    with suppress(TypeError, ValueError):
        return float(value) > 0
    return False


def aim(case):
    real = {"app": "shop", "service": "web", "node": "node2", "pool": "spare", "user": "ann", "hook": "note"}
    if "task" in case.path_parameters:
        real["task"] = next((task.id for task in CLIENT.tasks("shop")), "none")
    if (case.method, case.path) == ("DELETE", "/v1/nodes/{node}"):
        return  # Its agent could not come back.
    for place in (case.path_parameters, case.query):
        place.update({name: value for name, value in real.items() if name in place})
    if "digest" in case.path_parameters:
        data = case.body if isinstance(case.body, bytes) else b""
        case.path_parameters["digest"] = hashlib.sha256(data).hexdigest()
    with suppress(AttributeError, KeyError, TypeError):  # It is a body that is meant to be refused.
        make_plausible(case.operation.label, case.body, random.Random(repr(case.body)))


def make_plausible(label, body, chance):
    """With every field random, one is always wrong, and nothing past the first check would be reached."""

    def few(fields):
        return dict(chance.sample(sorted(fields.items()), min(len(fields), 2)))

    if "deployment" in body:
        service = (body["deployment"]["app"].get("services") or [{"task": {}}])[0]
        service = few(service) | {"name": "web", "task": {"image": "web"} | few(service["task"])}
        service |= {"mode": "replicated-job"} if label.endswith("/runs") else {}
        body["deployment"] = {"app": {"name": "shop", "services": [service]}}
    elif label.endswith("/scale"):
        count = next(iter(body["replicas"].values()), 1)
        body["replicas"] = {"web": count % 3 if 0 < count <= MAX_REPLICAS else count}
    elif label == "POST /v1/join":
        body |= {"name": f"n{chance.getrandbits(30)}", "token_hash": chance.randbytes(32).hex()}
    elif label.startswith("PUT /v1/hooks"):
        for kind in ("url", "python") if body.get("command") else ():
            body.pop(kind, None)


@cache
def restore(label):
    """Before each operation, puts back what those before it may have removed or changed."""
    steps = [
        lambda: [CLIENT.remove_hook(hook.name, force=True) for hook in CLIENT.hooks()],
        lambda: CLIENT.create_pool("spare"),
        lambda: CLIENT.create_user("ann", role="deployer"),
        lambda: CLIENT.change_node("node2", availability="active", pool="default", reserved_for=()),
        lambda: CLIENT.give_app("shop", "admin"),
        lambda: CLIENT.deploy(Deployment(AppSpec("shop", (WEB,))), remove_orphans=True),
    ]
    for step in steps:
        with suppress(OrlopError):
            step()


def token_for(role):
    return CLIENT.sign_in_code() if role == "sign-in" else lasting_token(role)


@cache
def lasting_token(role):
    if role == "node":
        secret = new_secret()
        joining = Transport(CLIENT.url, CLIENT.join_token(), 60)
        joining.write("POST", "/v1/join", dict, JoinRequest("spare", hash_secret(secret), NodeFacts()))
        return str(Ticket(secret))
    return {"join": CLIENT.join_token, "discovery": CLIENT.discovery_token}.get(role, lambda: ADMIN)()
