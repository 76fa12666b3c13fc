"""Machines from Amazon EC2. Tags are the only record, so any server finds what another has bought."""

import asyncio
import hashlib
import re
import shlex
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import boto3
import structlog
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from orlop.model.errors import Invalid, Unavailable
from orlop.model.machines import Machine, Order, SoldOut
from orlop.model.scaling import ZONE, MachineSpec
from orlop.model.spec import Spec
from orlop.providers.base import Account, Provider
from orlop.providers.joining import agent_flags

if TYPE_CHECKING:
    from mypy_boto3_ec2 import EC2Client
    from mypy_boto3_ec2.type_defs import FilterTypeDef, InstanceTypeDef

_OWNER, _POOL, _KEY, _NODE = (f"orlop:{name}" for name in ("cluster", "pool", "key", "node"))
_NOT_GONE = ["pending", "running", "stopping", "stopped", "shutting-down"]
_SOLD_OUT = {
    "InstanceLimitExceeded",
    "InsufficientCapacity",
    "InsufficientFreeAddressesInSubnet",
    "InsufficientHostCapacity",
    "InsufficientInstanceCapacity",
    "InsufficientReservedInstanceCapacity",
    "InsufficientVolumeCapacity",
    "MaxSpotInstanceCountExceeded",
    "SpotMaxPriceTooLow",
    "UnfulfillableCapacity",
    "Unsupported",  # This type, in this zone.
    "VcpuLimitExceeded",
}
_FOR_THE_POOL = {"region", "profile", "endpoint_url"}
_MOST_SETUP_BYTES = 12 * 1024  # User data may have 16 KiB, and joining takes some.
_PAGE = 500
_TERMINATE_S = 300.0
_POLL_S = 5.0

log = structlog.get_logger()


class _Connection(Spec, frozen=True):
    region: str
    profile: str | None = None
    endpoint_url: str | None = None


class _Settings(_Connection, frozen=True):
    launch_template: str = ""
    launch_template_version: str = "$Default"
    instance_type: str = ""
    spot: bool = False
    max_price: float | None = None
    subnets: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it)
    tags: dict[str, str] = {}  # noqa: RUF012
    setup: str = ""


class Ec2Provider(Provider):
    def __init__(self, settings: Mapping[str, Any], account: Account) -> None:
        super().__init__(settings, account)
        self._connecting = threading.Lock()
        self._connected: EC2Client | None = None

    def check(self, kind: MachineSpec | None) -> None:
        if kind is None:
            raise Invalid("there are no machine types", "List them under types, named as EC2 names them.")
        if misplaced := _FOR_THE_POOL & set(kind.settings):
            raise Invalid(f"{min(misplaced)} cannot be set for one type", "Use a pool for each.")
        settings = self._read(_Settings, kind)
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", settings.region):
            raise Invalid(f"{settings.region!r} is not a region", "Write it like eu-west-1.")
        if not re.fullmatch(r"https?://\S+", settings.endpoint_url or "https://aws"):
            raise Invalid(f"endpoint_url, {settings.endpoint_url!r}, must begin with https:// or http://")
        if not settings.launch_template:
            raise Invalid("launch_template is missing", "Give the name or the id of one.")
        if settings.max_price is not None and not settings.spot:
            raise Invalid("max_price is set, but spot is not")
        if len(settings.setup.encode()) > _MOST_SETUP_BYTES:
            raise Invalid("setup is longer than 12 KiB", "Have it fetch a script, or put that in the image.")
        if ours := [key for key in settings.tags if key.startswith(("orlop:", "aws:"))]:
            raise Invalid(f"the tag {ours[0]} has a prefix that is reserved")

    async def buy(self, order: Order) -> list[Machine]:
        self.check(order.type)
        return await asyncio.to_thread(self._buy, order)

    async def release(self, names: Sequence[str]) -> list[str]:
        """One that is shutting down may still be running tasks, so this waits until it has terminated."""
        spared = await asyncio.to_thread(self._terminate, set(names))
        deadline = time.monotonic() + _TERMINATE_S
        while True:
            left = {machine.name for machine in await self.machines()} & set(names)
            if left <= spared or time.monotonic() > deadline:
                return [name for name in names if name not in left]
            await asyncio.sleep(_POLL_S)

    async def machines(self) -> list[Machine]:
        return [_machine(instance) for instance in await asyncio.to_thread(self._instances)]

    def _buy(self, order: Order) -> list[Machine]:
        # The client token would do, but that a repeated order's user data may have another join token.
        if found := self._instances({"Name": f"tag:{_KEY}", "Values": [order.key]}):
            return [_machine(instance) for instance in found]
        with _translated(f"start {order.name}"):
            try:
                self._client().run_instances(**self._request(order))
            except ClientError as error:
                code, message = _cause(error)
                if code in _SOLD_OUT:
                    raise SoldOut(f"EC2 has no such machine to give: {code}: {message}") from error
                # The first request did start it, and listings have yet to catch up.
                if code != "IdempotentParameterMismatch":
                    raise
        return [Machine(order.name, order.key)]

    def _request(self, order: Order) -> dict[str, Any]:
        assert order.type
        settings, account = self._read(_Settings, order.type), self.account
        tags = {"Name": order.name} | settings.tags
        tags |= {_OWNER: account.owner, _POOL: account.pool, _KEY: order.key, _NODE: order.name}
        is_id = re.fullmatch(r"lt-[0-9a-f]+", settings.launch_template)
        request: dict[str, Any] = {
            "ClientToken": hashlib.sha256(f"{account.owner}/{account.pool}/{order.key}".encode()).hexdigest(),
            "MinCount": 1,
            "MaxCount": 1,
            "InstanceType": settings.instance_type or order.type.name,
            "LaunchTemplate": {
                "LaunchTemplateId" if is_id else "LaunchTemplateName": settings.launch_template,
                "Version": settings.launch_template_version,
            },
            "UserData": user_data(order, settings.setup),
            # In the same request, so that no machine ever exists without them.
            "TagSpecifications": [
                {"ResourceType": "instance", "Tags": [{"Key": k, "Value": v} for k, v in tags.items()]}
            ],
        }
        if settings.spot:
            options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
            options |= {} if settings.max_price is None else {"MaxPrice": f"{settings.max_price:f}"}
            request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
        zone = order.all_labels.get(ZONE, "")
        if zone in settings.subnets:
            request["SubnetId"] = settings.subnets[zone]
        elif settings.subnets:
            raise SoldOut(f"subnets has none for the zone {zone!r}", "Give each of the pool's zones one.")
        elif zone:
            request["Placement"] = {"AvailabilityZone": zone}
        return request

    def _terminate(self, names: set[str]) -> set[str]:
        """Returns those that EC2 would not end. Each has its own request, lest one such spare the rest."""
        failures: dict[str, Unavailable] = {}
        for instance in self._instances():
            if (name := _machine(instance).name) in names:
                try:
                    with _translated(f"terminate {name}"):
                        self._client().terminate_instances(InstanceIds=[instance["InstanceId"]])
                except Unavailable as error:
                    log.warning("a machine was not released", cause=str(error))
                    failures[name] = error
        if failures and len(failures) == len(names):
            raise next(iter(failures.values()))
        return set(failures)

    def _instances(self, *more: "FilterTypeDef") -> "list[InstanceTypeDef]":
        filters: list[FilterTypeDef] = [
            {"Name": f"tag:{_OWNER}", "Values": [self.account.owner]},
            {"Name": f"tag:{_POOL}", "Values": [self.account.pool]},
            {"Name": "instance-state-name", "Values": _NOT_GONE},
            *more,
        ]
        with _translated("list machines"):
            paginator = self._client().get_paginator("describe_instances")
            pages = paginator.paginate(Filters=filters, PaginationConfig={"PageSize": _PAGE})
            return [each for page in pages for group in page["Reservations"] for each in group["Instances"]]

    def _client(self) -> "EC2Client":
        with self._connecting:
            if self._connected is None:
                settings = self._read(_Settings)
                session = boto3.Session(profile_name=settings.profile, region_name=settings.region)
                retries: Any = {"mode": "standard", "total_max_attempts": 3}
                config = Config(connect_timeout=10, read_timeout=60, retries=retries)
                self._connected = session.client("ec2", endpoint_url=settings.endpoint_url, config=config)
            return self._connected


def user_data(order: Order, setup: str) -> str:
    """A script for cloud-init. `setup` has a shell of its own, so its `exit` or `cd` cannot upset joining."""
    lines = ["#!/bin/sh", "set -eu"]
    if order.swarm_manager:
        lines.append(shlex.join(["hostnamectl", "set-hostname", order.name]))
    if setup:
        lines.append(shlex.join(["/bin/sh", "-ec", setup]))
    if order.swarm_manager:
        lines.append(
            shlex.join(["docker", "swarm", "join", "--token", order.join_token, order.swarm_manager])
        )
    else:
        unit = shlex.join(["orlop", "systemd", "agent", "--join-file=/etc/orlop.join", *agent_flags(order)])
        lines += [
            f"(umask 077; printf %s {shlex.quote(order.join_token)} > /etc/orlop.join)",
            f"{unit} > /etc/systemd/system/orlop-agent.service",
            "systemctl daemon-reload",
            "systemctl enable --now --no-block orlop-agent",
        ]
    return "\n".join(lines) + "\n"


def _machine(instance: "InstanceTypeDef") -> Machine:
    tags = {tag["Key"]: tag["Value"] for tag in instance.get("Tags", [])}
    return Machine(tags.get(_NODE, instance["InstanceId"]), tags.get(_KEY, ""))


def _cause(error: ClientError) -> tuple[str, str]:
    details = error.response.get("Error", {})
    return details.get("Code", ""), details.get("Message", "").rstrip(".")


@contextmanager
def _translated(action: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        raise Unavailable(f"EC2 would not {action}: {': '.join(_cause(error))}") from error
    except BotoCoreError as error:
        raise Unavailable(f"cannot ask EC2 to {action}: {error}") from error
