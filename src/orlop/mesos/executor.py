"""The executor's side of the v1 HTTP API."""

import os
import signal
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from orlop.mesos.address import parse_address
from orlop.mesos.driver import Driver
from orlop.mesos.errors import MesosError
from orlop.mesos.interface import Executor
from orlop.mesos.utils import DAY, Message, encode_data, parse_duration


class MesosExecutorDriver(Driver):
    """Subscribes to the agent that the MESOS_* variables name, and turns events into callbacks."""

    _path = "/api/v1/executor"

    def __init__(
        self, executor: Executor, use_addict: bool = False, timeout: float = DAY, http_timeout: float = 10
    ) -> None:
        self.executor = executor
        self.framework_id = {"value": _required("MESOS_FRAMEWORK_ID")}
        self.executor_id = {"value": _required("MESOS_EXECUTOR_ID")}
        self.checkpoint = _flag("MESOS_CHECKPOINT")
        self.local = _flag("MESOS_LOCAL")
        self.grace_shutdown_period = _duration("MESOS_EXECUTOR_SHUTDOWN_GRACE_PERIOD", 0)
        self.framework_info: Message | None = None
        self.executor_info: Message | None = None
        # What the agent has not acknowledged, and is told again on each subscription.
        self.tasks: dict[str, Message] = {}
        self.updates: dict[str, Message] = {}
        self._agent = parse_address(_required("MESOS_AGENT_ENDPOINT"))
        self._is_shut_down = False
        token = os.environ.get("MESOS_EXECUTOR_AUTHENTICATION_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        timeout = min(timeout, _duration("MESOS_RECOVERY_TIMEOUT", timeout))
        super().__init__(headers, use_addict, timeout, http_timeout)

    def stop(self) -> None:
        self.abort()

    def sendStatusUpdate(self, status: Message) -> None:
        """Fills in `uuid`, `timestamp` and `source`, and keeps the update until the agent acknowledges it."""
        filled = {
            "timestamp": time.time(),
            "uuid": encode_data(uuid.uuid4().bytes),
            "source": "SOURCE_EXECUTOR",
        }
        # A copy, or a caller that sends one dict twice would send one uuid twice, and lose the second update.
        update: Message = {"status": filled | deepcopy(dict(status))}
        key = update["status"]["uuid"]
        self.updates[key] = update
        try:
            self._send({"type": "UPDATE", "update": update})
        except (MesosError, TypeError, ValueError):
            self.updates.pop(key, None)  # It would spoil every subscription from now on.
            raise

    def sendFrameworkMessage(self, data: str) -> None:
        self._send({"type": "MESSAGE", "message": {"data": data}})

    def _prepare(self) -> None:
        self._is_shut_down = False
        self._follow([self._agent])

    def _lost(self) -> None:
        if not self.checkpoint:
            self._shut_down()  # A restarted agent would not know this executor.

    def _finish(self) -> None:
        if isinstance(self._failure, MesosError):
            self._shut_down()

    def _listener(self) -> object:
        return self.executor

    def _subscription(self) -> Message:
        updates = list(self.updates.values())
        with self._lock:
            carried = [call for call in self._kept if call["type"] == "UPDATE" and call["update"] in updates]
            for call in carried:
                self._kept.remove(call)
        subscribe = {"unacknowledged_tasks": list(self.tasks.values()), "unacknowledged_updates": updates}
        return self._addressed({"type": "SUBSCRIBE", "subscribe": subscribe})

    def _addressed(self, call: Message) -> Message:
        return call | {"framework_id": self.framework_id, "executor_id": self.executor_id}

    def _for_later(self, call: Message, may_have_arrived: bool) -> list[Message]:
        return [] if call["type"] == "MESSAGE" and may_have_arrived else [call]

    def _handlers(self) -> Mapping[str, Callable[[Any], object]]:
        back = self._call_back
        return {
            "SUBSCRIBED": self._on_subscribed,
            "HEARTBEAT": lambda _: None,
            "LAUNCH": lambda event: back("launchTask", self._noted(event["task"])),
            "LAUNCH_GROUP": lambda event: back(
                "launchTaskGroup", [self._noted(task) for task in event["task_group"]["tasks"]]
            ),
            "KILL": lambda event: back("killTask", self._shown(event["task_id"])),
            "ACKNOWLEDGED": self._on_acknowledged,
            "MESSAGE": lambda event: back("frameworkMessage", event["data"]),
            "ERROR": lambda event: back("error", event["message"]),
            "SHUTDOWN": lambda _: self._shut_down(),
        }

    def _on_subscribed(self, event: Message) -> None:
        infos = [self._shown(event[name]) for name in ("executor_info", "framework_info", "agent_info")]
        is_first = self.executor_info is None
        self.executor_info, self.framework_info = event["executor_info"], event["framework_info"]
        self._begin_calls()
        if is_first:
            self._call_back("registered", *infos)
        else:
            self._call_back("reregistered", infos[2])

    def _noted(self, task: Message) -> Any:
        self.tasks[task["task_id"]["value"]] = task
        return self._shown(task)

    def _on_acknowledged(self, event: Message) -> None:
        self.updates.pop(event["uuid"], None)
        self.tasks.pop(event["task_id"]["value"], None)

    def _shut_down(self) -> None:
        if self._is_shut_down:
            return
        self._is_shut_down = True
        if not self.local:
            killer = threading.Timer(self.grace_shutdown_period, os.killpg, (0, signal.SIGKILL))
            killer.daemon = True
            killer.start()
        self._call_back("shutdown")
        self.abort()


def _required(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise MesosError(f"{name} is not set: an executor is started by a Mesos agent, which sets it")
    return value


def _flag(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false")


def _duration(name: str, default_s: float) -> float:
    return parse_duration(text) if (text := os.environ.get(name)) else default_s
