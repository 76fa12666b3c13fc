"""The scheduler's side of the v1 HTTP API."""

import atexit
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from orlop.mesos.address import parse_address
from orlop.mesos.driver import Driver
from orlop.mesos.errors import MesosError
from orlop.mesos.interface import Scheduler, log
from orlop.mesos.utils import DAY, Message, encode_data

if TYPE_CHECKING:
    from orlop.mesos.detector import MasterDetector

_CALL_TIMEOUT_S = 10
_FAILOVER_TIMEOUT_S = 100
_HEARTBEAT_S = 15
_MISSED_HEARTBEATS = 5
_ABOUT_OFFERS = ("DECLINE", "ACCEPT_INVERSE_OFFERS", "DECLINE_INVERSE_OFFERS")

Ids = Message | Iterable[Message]


class MesosSchedulerDriver(Driver):
    """Keeps a framework subscribed, and turns events into callbacks on `sched`.

    `master_uri` is HOST[:PORT] or a URL, several of those with commas between, or zk://HOSTS/PATH. The
    framework's id is written into `framework`. The driver gives up after `timeout` seconds without a
    subscription. `failover` changes nothing, since only `stop` ever tears the framework down.

    Calls may be made from any thread. One that the master refuses raises MesosError. One that is made
    between subscriptions, or does not get through, is made good on the next.
    """

    _path = "/api/v1/scheduler"
    _asks_version = True

    def __init__(
        self,
        sched: Scheduler,
        framework: Message,
        master_uri: str,
        use_addict: bool = False,
        implicit_acknowledgements: bool = True,
        principal: str | None = None,
        secret: str | None = None,
        failover: bool = False,
        timeout: float = DAY,
    ) -> None:
        headers = {}
        if principal is not None and secret is not None:
            headers["Authorization"] = f"Basic {encode_data(f'{principal}:{secret}'.encode())}"
        super().__init__(headers, use_addict, timeout, _CALL_TIMEOUT_S)
        self.sched = sched
        self.master_uri = master_uri
        self.implicit_acknowledgements = implicit_acknowledgements
        self._framework = framework
        self._detector: MasterDetector | None = None
        self._tears_down = False

    @property
    def framework(self) -> Message:
        return {"failover_timeout": _FAILOVER_TIMEOUT_S, **self._framework}

    @property
    def framework_id(self) -> str | None:
        return (self._framework.get("id") or {}).get("value")

    @framework_id.setter
    def framework_id(self, value: str | None) -> None:
        if value is None:
            self._framework.pop("id", None)
        else:
            self._framework["id"] = {"value": value}

    @property
    def version(self) -> str | None:
        """The master's."""
        return self._stream.version if self._stream else None

    def stop(self, failover: bool = False) -> None:
        """Without `failover`, the master is told to kill every task and forget the framework."""
        if self._is_running and not failover:
            self._tears_down = True
            atexit.register(self._await_teardown)
        self.abort()

    def change_master(self, master: str | None) -> None:
        """For a program that finds the leader itself. None disconnects until the next."""
        self._follow([parse_address(address) for address in master.split(",")] if master is not None else [])

    def launchTasks(self, offer_ids: Ids, tasks: Iterable[Message], filters: Message | None = None) -> None:
        launch = {"task_infos": list(tasks or ())}
        self.acceptOffers(
            offer_ids, [{"type": "LAUNCH", "launch": launch}] if launch["task_infos"] else [], filters
        )

    def acceptOffers(
        self, offer_ids: Ids, operations: Iterable[Message], filters: Message | None = None
    ) -> None:
        if operations := list(operations or ()):
            self._call("ACCEPT", offer_ids=_listed(offer_ids), operations=operations, filters=filters)
        else:
            self.declineOffer(offer_ids, filters)

    def declineOffer(self, offer_ids: Ids, filters: Message | None = None) -> None:
        self._call("DECLINE", offer_ids=_listed(offer_ids), filters=filters)

    def acceptInverseOffers(self, offer_ids: Ids, filters: Message | None = None) -> None:
        self._call("ACCEPT_INVERSE_OFFERS", inverse_offer_ids=_listed(offer_ids), filters=filters)

    def declineInverseOffer(self, offer_ids: Ids, filters: Message | None = None) -> None:
        self._call("DECLINE_INVERSE_OFFERS", inverse_offer_ids=_listed(offer_ids), filters=filters)

    def reviveOffers(self, roles: Iterable[str] = ()) -> None:
        self._call("REVIVE", roles=list(roles or ()) or None)

    def suppressOffers(self, roles: Iterable[str] = ()) -> None:
        self._call("SUPPRESS", roles=list(roles or ()) or None)

    def killTask(self, task_id: Message) -> None:
        self._call("KILL", task_id=task_id)

    def requestResources(self, requests: Iterable[Message]) -> None:
        self._call("REQUEST", requests=list(requests))

    def acknowledgeStatusUpdate(self, status: Message) -> None:
        if status.get("uuid"):
            self._call("ACKNOWLEDGE", **_pick(status, "uuid", "task_id", "agent_id"))

    def acknowledgeOperationStatusUpdate(self, status: Message) -> None:
        if status.get("uuid") and status.get("operation_id"):
            self._send({"type": "ACKNOWLEDGE_OPERATION_STATUS", "acknowledge_operation_status": status})

    def reconcileTasks(self, tasks: Iterable[Message]) -> None:
        """With no tasks, the master reports all that it has."""
        self._call("RECONCILE", tasks=[_pick(task, "task_id", "agent_id") for task in tasks])

    def reconcileOperations(self, operations_: Iterable[Message]) -> None:
        fields = ("operation_id", "agent_id", "resource_provider_id")
        self._call("RECONCILE_OPERATIONS", operations=[_pick(each, *fields) for each in operations_])

    def sendFrameworkMessage(self, executor_id: Message, agent_id: Message, data: str) -> None:
        self._call("MESSAGE", agent_id=agent_id, executor_id=executor_id, data=data)

    def _call(self, kind: str, **fields: Any) -> None:
        self._send(_call(kind, **fields))

    def _prepare(self) -> None:
        self._tears_down = False
        if self.master_uri.startswith(("zk://", "zoo://")):
            from orlop.mesos.detector import MasterDetector

            self._follow([])
            self._detector = MasterDetector(self.master_uri, self._follow)
        else:
            self.change_master(self.master_uri)

    def _finish(self) -> None:
        try:
            if self._tears_down and self.framework_id:
                self._tear_down()
        finally:
            if self._detector:
                self._detector.stop()
                self._detector = None

    def _tear_down(self) -> None:
        try:
            stream = self._subscribed or self._doubted
            if stream is None or self._post(stream, {"type": "TEARDOWN"}, retried_on=()):
                raise MesosError("no master could be reached")
        except MesosError as error:
            log.error("the framework was not torn down, so it lasts until its failover time-out: %s", error)
        else:
            self.framework_id = None

    def _await_teardown(self) -> None:
        """For a program that stops the driver and ends without joining it."""
        if self._thread:
            self._thread.join(_CALL_TIMEOUT_S)

    def _work(self) -> None:
        try:
            super()._work()
        finally:
            atexit.unregister(self._await_teardown)

    def _lost(self) -> None:
        """The tasks run on, so there is nothing to do but try again."""

    def _listener(self) -> object:
        return self.sched

    def _subscription(self) -> Message:
        info = self.framework
        if not self.framework_id:
            info.pop("id", None)
        return self._addressed(_call("SUBSCRIBE", framework_info=info))

    def _addressed(self, call: Message) -> Message:
        return call | {"framework_id": {"value": self.framework_id}} if self.framework_id else call

    def _for_later(self, call: Message, may_have_arrived: bool) -> list[Message]:
        if call["type"] in _ABOUT_OFFERS or (call["type"] == "MESSAGE" and may_have_arrived):
            return []  # Offers end with their subscription, and a message must not come twice.
        if call["type"] != "ACCEPT":
            return [call]
        # To send it again would get tasks reported lost that may be running. Asking gets the truth.
        operations = call["accept"]["operations"]
        tasks = [_pick(task, "task_id", "agent_id") for each in operations for task in _launched_by(each)]
        named = [{"operation_id": each["id"]} for each in operations if each.get("id")]
        return [
            *([_call("RECONCILE", tasks=tasks)] if tasks else []),
            *([_call("RECONCILE_OPERATIONS", operations=named)] if named else []),
        ]

    def _handlers(self) -> Mapping[str, Callable[[Any], object]]:
        back, shown = self._call_back, self._shown
        return {
            "SUBSCRIBED": self._on_subscribed,
            "HEARTBEAT": lambda _: back("processHeartBeat"),
            "OFFERS": self._on_offers,
            "INVERSE_OFFERS": self._on_offers,
            "RESCIND": lambda event: back("offerRescinded", shown(event["offer_id"])),
            "RESCIND_INVERSE_OFFER": lambda event: back(
                "inverseOfferRescinded", shown(event["inverse_offer_id"])
            ),
            "UPDATE": lambda event: self._on_status(
                "statusUpdate", self.acknowledgeStatusUpdate, event["status"]
            ),
            "UPDATE_OPERATION_STATUS": lambda event: self._on_status(
                "operationStatusUpdate", self.acknowledgeOperationStatusUpdate, event["status"]
            ),
            "MESSAGE": lambda event: back(
                "frameworkMessage", shown(event["executor_id"]), shown(event["agent_id"]), event["data"]
            ),
            "FAILURE": self._on_failure,
            "ERROR": lambda event: self._on_error(str(event["message"])),
        }

    def _on_subscribed(self, event: Message) -> None:
        assert self._stream
        given = event["framework_id"]["value"]
        if not (given and isinstance(given, str)):
            raise ValueError("it has no framework id")
        address = self._stream.address
        master: Message = {"hostname": address.host, "port": address.port}
        if version := self.version or (event.get("master_info") or {}).get("version"):
            master["version"] = version
        interval_s = event.get("heartbeat_interval_seconds")
        if not (isinstance(interval_s, int | float) and 0 < interval_s < DAY):
            interval_s = _HEARTBEAT_S
        self._silence_s = _MISSED_HEARTBEATS * interval_s
        was_known, self.framework_id = bool(self.framework_id), given
        self._begin_calls()
        if was_known:
            self._call_back("reregistered", self._shown(master))
        else:
            self._call_back("registered", self._shown({"value": given}), self._shown(master))

    def _on_offers(self, event: Message) -> None:
        """Before Mesos 1.0, inverse offers came in the same event as offers."""
        for field, callback in (("offers", "resourceOffers"), ("inverse_offers", "inverseOffers")):
            if offers := [self._shown(offer) for offer in event.get(field) or ()]:
                self._call_back(callback, offers)

    def _on_status(self, callback: str, acknowledge: Callable[[Message], None], status: Message) -> None:
        if self._call_back(callback, self._shown(status)) and self.implicit_acknowledgements:
            try:
                acknowledge(status)
            except MesosError as error:
                log.error("%s", error)  # The update comes again.

    def _on_failure(self, event: Message) -> None:
        agent_id = self._shown(event.get("agent_id", {}))
        if "executor_id" in event:
            self._call_back("executorLost", self._shown(event["executor_id"]), agent_id, event.get("status"))
        elif agent_id:
            self._call_back("slaveLost", agent_id)

    def _on_error(self, message: str) -> None:
        known = self.framework_id
        if message.startswith("Framework failed over"):
            self._subscribed = None  # Nothing that this copy says may count now, least of all TEARDOWN.
            self._call_back("error", message)
            self._call_back("disconnected")
            if self._is_running:
                raise MesosError("another scheduler has taken over the framework")
            return
        self._call_back("error", message)
        if message.startswith("Framework has been removed") and self.framework_id == known:
            self.framework_id = None
            self._kept.clear()  # They are about tasks that went with it.


def _call(kind: str, **fields: Any) -> Message:
    payload = {name: value for name, value in fields.items() if value is not None}
    return {"type": kind, kind.lower(): payload} if payload else {"type": kind}


def _listed(ids: Ids) -> list[Message]:
    return [ids] if isinstance(ids, dict) else list(ids)


def _pick(message: Message, *fields: str) -> Message:
    return {field: message[field] for field in fields if message.get(field)}


def _launched_by(operation: Message) -> list[Message]:
    group = operation.get("launch_group", {}).get("task_group", {})
    return [*operation.get("launch", {}).get("task_infos", ()), *group.get("tasks", ())]
