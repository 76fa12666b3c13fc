"""What the engine says of one of our containers, in the agent's terms."""

from datetime import datetime

import msgspec
import psutil

from orlop.agent.drivers.base import Exit, Found, Started
from orlop.agent.drivers.docker import marks, ports
from orlop.agent.drivers.docker.api import Api, Json, route
from orlop.model.node import Endpoint
from orlop.model.spec import HealthCheck, Port


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the engine cannot tell us later. It is kept in a label, so it lasts as long as the container."""

    ports: tuple[Port, ...] = ()
    networks: tuple[str, ...] = ()
    ties: tuple[str, ...] = ()  # The ids of the networks and containers that it is bound to for life.
    image_health: HealthCheck | None = None
    image_volumes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


class Container:
    def __init__(self, api: Api, details: Json) -> None:
        self._api = api
        self._details = details
        self._state: Json = details["State"]
        self._labels: dict[str, str] = details["Config"]["Labels"]
        self.id: str = details["Id"]
        self.pid = int(self._state.get("Pid") or 0)
        self.tty = bool(details["Config"].get("Tty"))
        self.stop_signal = str(details["Config"].get("StopSignal") or "SIGTERM")
        self.record = msgspec.json.decode(self._labels.get(marks.RECORD, "{}"), type=Record)

    @classmethod
    async def inspect(cls, api: Api, container_id: str) -> "Container | None":
        details = await api.find(route("containers", container_id, "json"))
        return cls(api, details) if details else None

    @property
    def running(self) -> bool:
        # Podman's `Running` is false while a container is paused or is being stopped.
        return bool(self._state["Running"]) or self._state["Status"] in ("paused", "stopping")

    @property
    def paused(self) -> bool:
        return bool(self._state["Status"] == "paused")

    @property
    def has_run(self) -> bool:
        return self.running or time_ns(self._state["StartedAt"]) > 0

    @property
    def doomed(self) -> bool:
        return self._state["Status"] in ("removing", "dead")

    def exit(self) -> Exit:
        """How it ended, given that it is not running."""
        if self.doomed or not self.has_run or self._state["ExitCode"] < 0 or self._lost_in_reboot():
            return Exit(None)
        # Docker also sets the flag when the kernel killed only a child, and the task then ended well.
        code = self._state["ExitCode"]
        return Exit(code, out_of_memory=bool(code and self._state.get("OOMKilled")))

    def started(self, engine_warnings: tuple[str, ...] = ()) -> Started:
        endpoints = self._endpoints()
        warnings = [*self.record.warnings, *engine_warnings]
        if self.running and len(endpoints) < len(self.record.ports):
            warnings.append("the engine published no ports, as it does where all networks are internal")
        return Started(
            run_id=f"{self.id[:12]}-{time_ns(self._state['StartedAt'])}",
            endpoints=endpoints,
            ip=self._ip(),
            image_health=self.record.image_health,
            image_volumes=self.record.image_volumes,
            warning="; ".join(warnings),
            paused=self.paused,
        )

    def found(self) -> Found:
        return Found(
            task_id=self._labels[marks.TASK],
            cluster_id=self._labels[marks.CLUSTER],
            incarnation=self._labels[marks.INCARNATION],
            app=self._labels[marks.APP],
            service=self._labels[marks.SERVICE],
            started=self.started() if self.has_run else None,
            exit=self.exit() if self.has_run and not self.running else None,
        )

    def _lost_in_reboot(self) -> bool:
        """Podman then reports code 0, which would pass for success, and no new time of death."""
        began_ns, ended_ns = time_ns(self._state["StartedAt"]), time_ns(self._state["FinishedAt"])
        # The times alone do not settle it: a very short run can be stamped as ending before it began.
        return ended_ns < 0 or ended_ns < began_ns < psutil.boot_time() * 1e9

    def _endpoints(self) -> tuple[Endpoint, ...]:
        if self._details["HostConfig"]["NetworkMode"] == "host":
            return tuple(Endpoint(port.target, port.protocol, port.target) for port in self.record.ports)
        return ports.endpoints(self.record.ports, self._details["NetworkSettings"].get("Ports") or {})

    def _ip(self) -> str:
        if not self._api.is_native:
            return ""  # The engine's bridges are not in the agent's network.
        joined = self._details["NetworkSettings"].get("Networks") or {}
        addresses = (joined.get(name, {}).get("IPAddress") for name in self.record.networks or joined)
        return next(filter(None, addresses), "")


def time_ns(stamp: str) -> int:
    """Reads RFC 3339 to the nanosecond. The engines' `never`, in the year 1, comes out negative."""
    zone = "Z" if stamp.endswith("Z") else stamp[-6:]
    seconds, _, fraction = stamp.removesuffix(zone).partition(".")
    return int(datetime.fromisoformat(seconds + zone).timestamp()) * 10**9 + int(fraction.ljust(9, "0")[:9])
