"""The endpoint over real HTTP, in this process, with nodes that join and run nothing."""

import asyncio
import json
import ssl
from contextlib import asynccontextmanager

import aiohttp
import pytest

from orlop.client import Client, Forbidden, Invalid, NotFound
from orlop.control import nodes
from orlop.mesos import encode_data
from orlop.mesos.recordio import Decoder
from orlop.model.records import Token
from orlop.model.views import JoinRequest
from orlop.server.config import MesosConfig
from orlop.server.main import Config, running
from orlop.server.mesos import stream
from orlop.store.base import NotCommitted, OutcomeUnknown
from tests.mesos.harness import task
from tests.mesos.recorder import named
from tests.server.conftest import FACTS, FaultyStore
from tests.support import until

INFO = {"user": "", "name": "f", "failover_timeout": 600}
SUBSCRIBE = {"type": "SUBSCRIBE", "subscribe": {"framework_info": INFO}}
JSON = {"Content-Type": "application/json"}


def basic(name, secret):
    return f"Basic {encode_data(f'{name}:{secret}'.encode())}"


class Endpoint:
    def __init__(self, directory, context, store, session):
        self.context, self.store, self.session = context, store, session
        self.admin_token = (directory / "admin.token").read_text().strip()
        self.client = Client(token=self.admin_token)
        self.url = f"http://{context.mesos_door.address}/api/v1/scheduler"

    async def admin(self, method, *arguments, **options):
        return await asyncio.to_thread(getattr(self.client, method), *arguments, **options)

    async def post(self, body, headers=JSON, login=..., method="POST"):
        login = ("admin", self.token) if login is ... else login
        headers = headers | ({"Authorization": basic(*login)} if login else {})
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        return await self.session.request(
            method, self.url, data=data, headers=headers, skip_auto_headers=["Content-Type"]
        )

    async def status(self, *arguments, **options):
        async with await self.post(*arguments, **options) as response:
            return response.status, await response.text()

    async def subscribe(self, **info):
        call = {
            "type": "SUBSCRIBE",
            "framework_id": info.get("id"),
            "subscribe": {"framework_info": INFO | info},
        }
        return Subscription(self, await self.post(call))


class Subscription:
    def __init__(self, endpoint, response):
        self.endpoint, self.response = endpoint, response
        self.headers = JSON | {"Mesos-Stream-Id": response.headers["Mesos-Stream-Id"]}
        self._decoder, self._events = Decoder(), []

    async def next(self, kind=None):
        """The next event, or the payload of the next of that type. None at the stream's end."""
        while True:
            while not self._events:
                if not (data := await self.response.content.readany()):
                    return None
                self._events += map(json.loads, self._decoder.feed(data))
            event = self._events.pop(0)
            if event["type"] == "SUBSCRIBED":
                self.id = event["subscribed"]["framework_id"]
            if kind in (None, event["type"]):
                return event.get(kind.lower(), {}) if kind else event

    async def call(self, kind, **payload):
        call = {"type": kind, "framework_id": self.id, kind.lower(): payload}
        return (await self.endpoint.status(call, self.headers))[0]

    async def launch(self, name):
        offer = (await self.next("OFFERS"))["offers"][0]
        info = task(
            name, mem=0, agent_id=offer["agent_id"], container={"type": "DOCKER", "docker": {"image": "i"}}
        )
        operations = [{"type": "LAUNCH", "launch": {"task_infos": [info]}}]
        return await self.call("ACCEPT", offer_ids=[offer["id"]], operations=operations)


@asynccontextmanager
async def serving(directory, tls=False):
    store = FaultyStore(directory / "store.db")
    config = Config(directory, "127.0.0.1:0", tls=tls, mesos=MesosConfig("127.0.0.1:0"))
    async with aiohttp.ClientSession() as session, running(config, store) as context:
        found = Endpoint(directory, context, store, session)
        found.token = await found.admin("framework_token", "admin")
        join = JoinRequest("a", "0" * 64, FACTS)
        await context.writer.write(
            lambda state: nodes.join(state, join, Token("", "join"), beside_server=False)
        )
        yield found


@pytest.fixture
async def endpoint(tmp_path):
    async with serving(tmp_path) as found:
        yield found


async def test_a_subscription_is_greeted_and_then_gets_heartbeats(endpoint, monkeypatch):
    monkeypatch.setattr(stream, "HEARTBEAT_S", 0.01)
    subscription = await endpoint.subscribe()
    assert subscription.response.headers["Transfer-Encoding"] == "chunked"
    greeting = (await subscription.next())["subscribed"]
    assert greeting["master_info"]["address"]["port"] == endpoint.context.mesos_door.port
    assert await subscription.next() == {"type": "HEARTBEAT"}
    assert [await subscription.next("HEARTBEAT") for _ in range(3)] == [{}] * 3


async def test_a_frameworks_token_opens_this_endpoint_alone_and_no_other_token_does(endpoint):
    await endpoint.admin("create_user", "ann", role="deployer")
    expired = await endpoint.admin("framework_token", "admin", ttl_s=1e-6)
    logins = [
        None,
        ("admin", ""),
        ("admin", endpoint.admin_token),
        ("ann", endpoint.token),
        ("admin", expired),
    ]
    for login in logins:
        async with await endpoint.post(SUBSCRIBE, login=login) as response:
            assert (response.status, response.headers["WWW-Authenticate"]) == (401, 'Basic realm="orlop"')
    for garbled in ("Basic", "Basic !", "Basic /w==", "Basic é", f"Bearer {endpoint.token}"):
        assert (await endpoint.status(SUBSCRIBE, JSON | {"Authorization": garbled}, login=None))[0] == 401
    with pytest.raises(Forbidden, match="was given a framework token"):
        await asyncio.to_thread(Client(token=endpoint.token).frameworks)
    with pytest.raises(Forbidden, match="needs the role admin"):
        ann = Client(token=await endpoint.admin("create_token", "ann"))
        await asyncio.to_thread(ann.framework_token, "ann")
    with pytest.raises(NotFound, match="no user bob"):
        await endpoint.admin("framework_token", "bob")


async def test_revoking_the_token_ends_the_stream_and_leaves_the_framework(endpoint):
    subscription = await endpoint.subscribe()
    (token,) = [token for token in await endpoint.admin("tokens") if token.kind == "framework"]
    await endpoint.admin("revoke_token", token.id)
    assert "not a framework's token" in (await subscription.next("ERROR"))["message"]
    assert await subscription.next() is None
    await asyncio.to_thread(
        until, lambda: [each.subscribed for each in endpoint.client.frameworks()] == [False]
    )


async def test_bad_calls_get_the_protocols_status_and_harm_nothing(endpoint):
    subscription = await endpoint.subscribe()
    await subscription.next()
    good, revive = subscription.headers, {"type": "REVIVE", "framework_id": subscription.id}
    acknowledge = {"agent_id": named("a"), "task_id": named("t"), "uuid": "AA=="}
    many = {"operations": [{"type": "LAUNCH", "launch": {"task_infos": [task("t")] * 1001}}]}
    cases = [
        (400, "no Content-Type", revive, {}),
        (415, "not as protobuf", b"\x10\x01", {"Content-Type": "application/x-protobuf"}),
        (406, "not as protobuf", SUBSCRIBE, JSON | {"Accept": "application/x-protobuf"}),
        *((400, "cannot be read", body, good) for body in (b"", b"{", b"[]", b"\xff", b"{}", b"[" * 99_999)),
        (400, "cannot be read", b'{"type": "\\ud800"}', good),
        (413, "up to 8 MiB", b" " * (8 * 2**20 + 1), good),
        (400, "'NEW' is not a type", revive | {"type": "NEW"}, good),
        (400, "needs the field kill", revive | {"type": "KILL"}, good),
        (400, "task_id", revive | {"type": "KILL", "kill": {}}, good),
        (400, "uuid", revive | {"type": "ACKNOWLEDGE", "acknowledge": acknowledge}, good),
        (400, "1,001 tasks", revive | {"type": "ACCEPT", "accept": many}, good),
        (400, "needs a framework_id", {"type": "REVIVE"}, good),
        (400, "differs", SUBSCRIBE | {"framework_id": named("x")}, JSON),
        (
            400,
            "principal",
            {"type": "SUBSCRIBE", "subscribe": {"framework_info": INFO | {"principal": "x"}}},
            JSON,
        ),
        (400, "cannot have the header", SUBSCRIBE, good),
        (400, "has no framework x", revive | {"framework_id": named("x")}, good),
        (400, "Mesos-Stream-Id", revive, JSON),
        (400, "Mesos-Stream-Id", revive, JSON | {"Mesos-Stream-Id": "old"}),
        (501, "UNKNOWN", revive | {"type": "UNKNOWN"}, good),
        (501, "no custom executors", revive | {"type": "MESSAGE", "message": {}}, good),
        (202, "", revive | {"type": "REQUEST", "request": {}, "unknown": 1, "kill": None}, good),
        (
            200,
            "",
            revive
            | {
                "type": "UPDATE_FRAMEWORK",
                "update_framework": {"framework_info": INFO | {"id": subscription.id}},
            },
            good,
        ),
    ]
    for status, words, body, headers in cases:
        answer = await endpoint.status(body, headers)
        assert answer[0] == status and words in answer[1], (answer, words)
    assert (await endpoint.status(None, method="GET"))[0] == 405
    assert await subscription.launch("t") == 202


async def test_a_call_that_is_cut_short_is_forgotten(endpoint):
    _, writer = await asyncio.open_connection("127.0.0.1", endpoint.context.mesos_door.port)
    login = basic("admin", endpoint.token)
    head = f"POST /api/v1/scheduler HTTP/1.1\r\nHost: m\r\nAuthorization: {login}\r\nContent-Length: 999\r\n"
    writer.write(f"{head}Content-Type: application/json\r\n\r\n{json.dumps(SUBSCRIBE)}".encode())
    assert await (await endpoint.subscribe()).next("SUBSCRIBED")
    writer.close()
    assert len(await endpoint.admin("frameworks")) == 1


async def test_a_broken_stream_begins_the_failover_time_out(endpoint):
    patient, hasty = await endpoint.subscribe(), await endpoint.subscribe(failover_timeout=None)
    for subscription in (patient, hasty):
        await subscription.next()
        subscription.response.close()
    await asyncio.to_thread(
        until, lambda: [each.subscribed for each in endpoint.client.frameworks()] == [False]
    )
    assert await patient.call("REVIVE") == 403
    again = await endpoint.subscribe(id=hasty.id)
    assert [await again.next(), await again.next()] == [
        {"type": "ERROR", "error": {"message": "Framework has been removed"}},
        None,
    ]


async def test_a_server_that_is_stopped_removes_no_framework(tmp_path):
    async with serving(tmp_path) as endpoint:
        subscription = await endpoint.subscribe(failover_timeout=0)
        await subscription.launch("t")
    async with serving(tmp_path) as endpoint:
        again = await endpoint.subscribe(id=subscription.id)
        await again.next("SUBSCRIBED")
        await again.call("RECONCILE")
        assert (await again.next("UPDATE"))["status"]["state"] == "TASK_STAGING"
        await endpoint.admin("remove_framework", again.id["value"])
        assert await again.next("ERROR") == {"message": "Framework has been removed"}


@pytest.mark.parametrize(("fault", "state"), [("fail_before", "TASK_LOST"), ("fail_after", "TASK_STAGING")])
async def test_after_a_failed_commit_a_reconciliation_tells_the_truth(endpoint, fault, state):
    subscription = await endpoint.subscribe()
    await subscription.next()
    setattr(endpoint.store, fault, NotCommitted("full") if fault == "fail_before" else OutcomeUnknown("torn"))
    assert await subscription.launch("t") == 503
    endpoint.store.fail_before = None
    again = await endpoint.subscribe(id=subscription.id)
    await again.next("SUBSCRIBED")
    await again.call("RECONCILE", tasks=[{"task_id": named("t")}])
    assert (await again.next("UPDATE"))["status"]["state"] == state


async def test_a_framework_that_never_reads_is_cut_off(endpoint, monkeypatch):
    monkeypatch.setattr(stream, "_MOST_WAITING_BYTES", 100_000)
    subscription = await endpoint.subscribe()
    await subscription.next()
    await subscription.call("RECONCILE", tasks=[{"task_id": named(str(number))} for number in range(2000)])
    await asyncio.to_thread(until, lambda: not endpoint.client.frameworks()[0].subscribed)


async def test_with_tls_the_driver_trusts_what_ssl_cert_file_names(tmp_path, start, monkeypatch):
    async with serving(tmp_path, tls=True) as endpoint:
        address = endpoint.context.mesos_door.address
        with pytest.raises(aiohttp.ClientError):
            await endpoint.status(SUBSCRIBE)
        with pytest.raises(ssl.SSLCertVerificationError):
            await asyncio.open_connection(*address.split(":"), ssl=ssl.create_default_context())
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.crt"))
        driver = start(f"https://{address}", principal="admin", secret=endpoint.token)
        await asyncio.to_thread(driver.sched.wait_for, "resourceOffers")
        driver.stop()
        await asyncio.to_thread(driver.join)
        assert await endpoint.admin("frameworks") == []


async def test_off_loopback_it_does_not_listen_without_tls_unless_told_to(tmp_path):
    with pytest.raises(Invalid, match="--mesos-plain-http"):
        async with running(Config(tmp_path, "127.0.0.1:0", mesos=MesosConfig("0.0.0.0:0"))):
            pass


async def test_it_is_off_by_default(tmp_path):
    async with running(Config(tmp_path, "127.0.0.1:0")) as context:
        assert context.mesos_door is None
