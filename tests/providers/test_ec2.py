"""Against moto on loopback, with dummy keys. Nothing here has run against AWS."""

import base64
import io
import logging
import os
import socket
import subprocess
import sys
import threading
import uuid

import pytest
from msgspec.structs import replace

from orlop.model.errors import Invalid, Unavailable
from orlop.model.scaling import Scaling
from orlop.providers import Account, SoldOut
from orlop.providers.registry import check_provider, open_provider
from tests.providers.contract import TYPE, ProviderContract, listed, new_order

boto3 = pytest.importorskip("boto3")
pytestmark = pytest.mark.slow
REGION = "eu-west-1"


@pytest.fixture(scope="module")
def endpoint():
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "dummy")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = make_server(
            "127.0.0.1", 0, honouring_client_tokens(create_backend_app("ec2")), threaded=True
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.port}"
        server.shutdown()
        server.server_close()


def honouring_client_tokens(moto):
    """EC2 answers a repeated ClientToken as it did the first, unless the request differs. moto ignores it."""
    from werkzeug.wrappers import Request, Response

    answers, lock = {}, threading.Lock()

    @Request.application
    def app(request):
        body = request.get_data()
        token = request.form.get("ClientToken") if request.form.get("Action") == "RunInstances" else None
        with lock:
            if token not in answers:
                environment = request.environ | {"wsgi.input": io.BytesIO(body)}
                environment.pop("werkzeug.request", None)
                answers[token] = body, Response.from_app(moto, environment, buffered=True)
            first, answer = answers[token] if token else answers.pop(token)
        if first != body:
            error = "<Error><Code>IdempotentParameterMismatch</Code><Message>differs</Message></Error>"
            return Response(f"<Response><Errors>{error}</Errors></Response>", 400)
        return answer

    return app


@pytest.fixture(scope="module")
def ec2(endpoint):
    client = boto3.Session(region_name=REGION).client("ec2", endpoint_url=endpoint)
    image = client.register_image(Name="debian")["ImageId"]
    client.create_launch_template(LaunchTemplateName="nodes", LaunchTemplateData={"ImageId": image})
    return client


@pytest.fixture
def connect(endpoint, ec2, tmp_path):
    owner = uuid.uuid4().hex

    def connect(pool, **settings):
        settings = {"region": REGION, "endpoint_url": endpoint, "launch_template": "nodes"} | settings
        return open_provider(Scaling("ec2", settings, (TYPE,)), Account(owner, pool, tmp_path))

    return connect


def instance_of(ec2, order):
    found = ec2.describe_instances(Filters=[{"Name": "tag:orlop:key", "Values": [order.key]}])
    [instance] = [each for group in found["Reservations"] for each in group["Instances"]]
    return instance


def failing(provider, operation, code):
    """moto is never short of anything, so the answer is put in on the client's side."""
    from botocore.awsrequest import AWSResponse

    answer = AWSResponse("", 400, {}, None), {"Error": {"Code": code, "Message": "No."}}
    provider._client().meta.events.register(f"before-call.ec2.{operation}", lambda **_: answer)


class TestContract(ProviderContract):
    pass


async def test_the_machine_is_as_the_settings_and_the_order_say(connect, ec2):
    [subnet] = ec2.describe_subnets(Filters=[{"Name": "availability-zone", "Values": ["eu-west-1b"]}])[
        "Subnets"
    ]
    provider = connect("a", subnets={"b": subnet["SubnetId"]}, tags={"team": "<a> & b"})
    kind = replace(
        TYPE, name="cheap", settings={"instance_type": "m5.large", "spot": "true", "max_price": "0.04"}
    )
    order = new_order("the-token", type=kind, labels={"zone": "b"})
    await provider.buy(order)
    instance = instance_of(ec2, order)
    assert (instance["InstanceType"], instance["InstanceLifecycle"]) == ("m5.large", "spot")
    assert instance["SubnetId"] == subnet["SubnetId"]
    assert instance["ImageId"] == ec2.describe_images(Owners=["self"])["Images"][0]["ImageId"]
    assert {"Key": "team", "Value": "<a> & b"} in instance["Tags"]
    data = ec2.describe_instance_attribute(InstanceId=instance["InstanceId"], Attribute="userData")
    assert b"the-token" in base64.b64decode(data["UserData"]["Value"])


async def test_an_order_repeated_with_a_new_token_before_it_is_listed_buys_nothing_more(connect, monkeypatch):
    provider, order = connect("a"), new_order()
    first = await provider.buy(order)
    monkeypatch.setattr(provider, "_instances", lambda *_: [])
    assert await provider.buy(replace(order, join_token="another")) == first
    assert await listed(connect("a")) == [(order.name, order.key)]


async def test_listing_reads_every_page(connect, monkeypatch):
    monkeypatch.setattr("orlop.providers.ec2._PAGE", 5)
    provider, orders = connect("a"), [new_order() for _ in range(7)]
    for order in orders:
        await provider.buy(order)
    assert await listed(provider) == sorted((order.name, order.key) for order in orders)


async def test_a_protected_machine_is_not_called_gone_and_spares_no_other(connect, ec2):
    provider, kept, other = connect("a"), new_order(), new_order()
    for order in (kept, other):
        await provider.buy(order)
    ec2.modify_instance_attribute(
        InstanceId=instance_of(ec2, kept)["InstanceId"], DisableApiTermination={"Value": True}
    )
    assert await provider.release([kept.name, other.name]) == [other.name]
    with pytest.raises(Unavailable, match="OperationNotPermitted"):
        await provider.release([kept.name])


@pytest.mark.parametrize(
    ("code", "error"), [("InsufficientInstanceCapacity", SoldOut), ("UnauthorizedOperation", Unavailable)]
)
async def test_being_sold_out_is_told_from_failing(connect, code, error):
    failing(provider := connect("a"), "RunInstances", code)
    with pytest.raises(error, match=code):
        await provider.buy(new_order())


async def test_a_listing_that_fails_is_not_an_empty_one(connect, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(Unavailable, match="cannot ask EC2 to list"):
            await connect("a", endpoint_url=f"http://127.0.0.1:{closed.getsockname()[1]}").machines()


def boot(tmp_path, order, setup):
    """Runs the user data with /etc moved, and with stand-ins for the system's tools that note their calls."""
    from orlop.providers.ec2 import user_data

    (tmp_path / "systemd" / "system").mkdir(parents=True)
    tools = dict.fromkeys(("systemctl", "hostnamectl", "docker"), 'echo "${0##*/} $*" >> calls')
    for name, script in (tools | {"orlop": f'exec {sys.executable} -m orlop "$@"'}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    script = user_data(order, setup).replace("/etc/", f"{tmp_path}/")
    subprocess.run(["/bin/sh"], input=script, text=True, cwd=tmp_path, env={"PATH": tmp_path}, check=True)
    return (tmp_path / "calls").read_text().splitlines()


def test_the_user_data_sets_up_an_agent_and_keeps_labels_as_text(tmp_path):
    order = new_order("a'token", labels={"odd": "$(echo > ran); 'x'"})
    calls = boot(tmp_path, order, "echo setup >> calls; cd /; exit 0")
    assert calls == ["setup", "systemctl daemon-reload", "systemctl enable --now --no-block orlop-agent"]
    unit, token = (tmp_path / "systemd/system/orlop-agent.service").read_text(), tmp_path / "orlop.join"
    for flag in (f"--name={order.name}", "--cpus=2 ", "--memory=2147483648 ", "odd=$$(echo > ran); 'x'"):
        assert flag in unit
    assert (token.read_text(), token.stat().st_mode & 0o777) == ("a'token", 0o600)
    assert not (tmp_path / "ran").exists()


def test_the_user_data_joins_a_swarm_under_the_ordered_name(tmp_path):
    order = new_order("SWMTKN-1", swarm_manager="manager:2377")
    assert boot(tmp_path, order, "") == [
        f"hostnamectl set-hostname {order.name}",
        "docker swarm join --token SWMTKN-1 manager:2377",
    ]


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"region": None}, "region is missing"),
        ({"region": "EU West"}, "is not a region"),
        ({"launch_template": None}, "launch_template is missing"),
        ({"max_price": "0.1"}, "spot is not"),
        ({"spot": "maybe"}, "neither true nor false"),
        ({"subnet": "x"}, "Did you mean subnets"),
        ({"tags": {"orlop:pool": "x"}}, "reserved"),
        ({"setup": "x" * 13_000}, "12 KiB"),
        ({"endpoint_url": "127.0.0.1"}, "must begin with"),
    ],
)
def test_bad_settings_are_refused_on_loading(settings, named):
    with pytest.raises(Invalid, match=named):
        check_provider(Scaling("ec2", {"region": REGION, "launch_template": "nodes"} | settings, (TYPE,)))
