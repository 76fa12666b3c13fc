"""The callbacks. A driver runs them one at a time on its own thread, and passes arguments by position.

One that raises is logged, and the driver carries on.
"""

import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orlop.mesos.executor import MesosExecutorDriver as ExecutorDriver
    from orlop.mesos.scheduler import MesosSchedulerDriver as SchedulerDriver

log = logging.getLogger("orlop.mesos")

# Messages are typed Any, so that an override may say dict or addict.Dict, whichever it has asked for.


class Scheduler:
    def registered(self, driver: "SchedulerDriver", frameworkId: Any, masterInfo: Any, /) -> None:
        """The master gave the framework its id. Store it, to resume after a restart."""

    def reregistered(self, driver: "SchedulerDriver", masterInfo: Any, /) -> None:
        """A framework that had an id is subscribed again. Earlier offers are void; reconcile now."""

    def disconnected(self, driver: "SchedulerDriver", /) -> None:
        """The subscription has ended. Unless the driver is stopping, it subscribes again."""

    def processHeartBeat(self, driver: "SchedulerDriver", /) -> None:
        """The master showed that it is still there."""

    def resourceOffers(self, driver: "SchedulerDriver", offers: list[Any], /) -> None:
        """Each offer keeps its room from other frameworks until it is accepted or declined."""

    def offerRescinded(self, driver: "SchedulerDriver", offerId: Any, /) -> None:
        """Tasks launched on this offer will be reported lost."""

    def inverseOffers(self, driver: "SchedulerDriver", offers: list[Any], /) -> None:
        """The master asks to have room back, for maintenance."""

    def inverseOfferRescinded(self, driver: "SchedulerDriver", offerId: Any, /) -> None:
        """That request no longer stands."""

    def statusUpdate(self, driver: "SchedulerDriver", status: Any, /) -> None:
        """An update may come more than once. It is acknowledged if this returns, and not if it raises."""

    def operationStatusUpdate(self, driver: "SchedulerDriver", status: Any, /) -> None:
        """As `statusUpdate`, for an operation that was given an id."""

    def frameworkMessage(
        self, driver: "SchedulerDriver", executorId: Any, slaveId: Any, message: str, /
    ) -> None:
        """An executor sent this, still in base64."""

    def slaveLost(self, driver: "SchedulerDriver", slaveId: Any, /) -> None:
        """An agent is gone. Its tasks get updates of their own, before or after this."""

    def executorLost(
        self, driver: "SchedulerDriver", executorId: Any, slaveId: Any, status: int | None, /
    ) -> None:
        """An executor ended, with this wait status if the master knows it."""

    def error(self, driver: "SchedulerDriver", message: str, /) -> None:
        """The master refused or ended the subscription."""
        log.error("the master says: %s", message)


class Executor:
    def registered(
        self, driver: "ExecutorDriver", executorInfo: Any, frameworkInfo: Any, slaveInfo: Any, /
    ) -> None:
        """The agent took the first subscription."""

    def reregistered(self, driver: "ExecutorDriver", slaveInfo: Any, /) -> None:
        """A restarted agent took a new one."""

    def disconnected(self, driver: "ExecutorDriver", /) -> None:
        """The subscription has ended. Without checkpointing, `shutdown` follows."""

    def launchTask(self, driver: "ExecutorDriver", task: Any, /) -> None:
        """Start it on another thread: no other callback runs until this one returns."""

    def launchTaskGroup(self, driver: "ExecutorDriver", task_infos: list[Any], /) -> None:
        """As `launchTask`, for tasks that start together."""

    def killTask(self, driver: "ExecutorDriver", taskId: Any, /) -> None:
        """End the task, and send TASK_KILLED for it."""

    def frameworkMessage(self, driver: "ExecutorDriver", message: str, /) -> None:
        """The scheduler sent this, still in base64."""

    def shutdown(self, driver: "ExecutorDriver", /) -> None:
        """End every task. The process group is killed once the grace period is over."""

    def error(self, driver: "ExecutorDriver", message: str, /) -> None:
        """The agent refused or ended the subscription."""
        log.error("the agent says: %s", message)
