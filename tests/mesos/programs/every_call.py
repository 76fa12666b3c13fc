"""A pymesos program that makes every call and prints every callback. It is a scheduler or an executor."""

import json
import sys

from addict import Dict
from pymesos import Executor, MesosExecutorDriver, MesosSchedulerDriver, Scheduler, decode_data, encode_data


def noting(base):
    """Makes each of the base's callbacks print its arguments and their types first."""

    def wrap(name, callback):
        def noted(self, driver, *arguments):
            kinds = [type(each[0] if isinstance(each, list) else each).__name__ for each in arguments]
            print(json.dumps([name, arguments, kinds]), flush=True)
            callback(self, driver, *arguments)

        return noted

    def decorate(cls):
        for name in [name for name in vars(base) if not name.startswith("_")]:
            setattr(cls, name, wrap(name, vars(cls).get(name, lambda *_: None)))
        return cls

    return decorate


@noting(Scheduler)
class Framework(Scheduler):
    def registered(self, driver, frameworkId, masterInfo):
        print(
            json.dumps(["properties", driver.framework_id, driver.master, driver.connected, driver.aborted])
        )
        driver.requestResources([{"resources": []}])
        driver.suppressOffers()
        driver.suppressOffers(roles=["a"])
        driver.reviveOffers()
        driver.reviveOffers(roles=("a", "b"))
        driver.reconcileTasks([])

    def resourceOffers(self, driver, offers):
        task = Dict(name="one", agent_id=offers[0]["agent_id"], data=encode_data(b"\x00\xff"))
        task.task_id.value = "t1"
        driver.launchTasks(offers[0]["id"], [task], {"refuse_seconds": 1})
        driver.launchTasks(offer_ids=[offers[1]["id"]], tasks=[])
        driver.acceptOffers([offers[2]["id"]], operations=[{"type": "RESERVE"}], filters={})
        driver.acceptOffers(offers[3]["id"], [], {"refuse_seconds": 2})
        driver.declineOffer(offers[4]["id"], filters={"refuse_seconds": 3})

    def inverseOffers(self, driver, offers):
        driver.acceptInverseOffers(offers[0]["id"])
        driver.declineInverseOffer([offers[1]["id"]], {"refuse_seconds": 4})

    def statusUpdate(self, driver, status):
        if not driver.implicit_acknowledgements:
            driver.acknowledgeStatusUpdate(status)
        if status["state"] == "TASK_RUNNING":
            driver.killTask(task_id=status["task_id"])
        if status["state"] == "TASK_KILLED":
            driver.stop()

    def operationStatusUpdate(self, driver, status):
        if not driver.implicit_acknowledgements:
            driver.acknowledgeOperationStatusUpdate(status)
        driver.reconcileOperations(operations_=[status])

    def frameworkMessage(self, driver, executorId, slaveId, message):
        driver.sendFrameworkMessage(executorId, slaveId, data=encode_data(decode_data(message).upper()))

    def reregistered(self, driver, masterInfo):
        driver.reconcileTasks([{"task_id": {"value": "t1"}, "agent_id": {"value": "a"}, "name": "one"}])


@noting(Executor)
class Worker(Executor):
    def launchTask(self, driver, task):
        driver.sendStatusUpdate({"task_id": task.task_id, "state": "TASK_RUNNING"})

    def killTask(self, driver, taskId):
        status = {"task_id": taskId, "state": "TASK_KILLED", "uuid": encode_data(b"k" * 16), "timestamp": 1}
        driver.sendStatusUpdate(status)

    def frameworkMessage(self, driver, message):
        driver.sendFrameworkMessage(message)


if sys.argv[1] == "executor":
    MesosExecutorDriver(Worker(), use_addict=True, timeout=60, http_timeout=60).run()
else:
    framework = Dict(user="u", name="every call", capabilities=[{"type": "PARTITION_AWARE"}])
    plain = sys.argv[3] == "plain"
    MesosSchedulerDriver(Framework(), framework, sys.argv[2], not plain, plain, "ann", "pw", False, 60).run()
    print(json.dumps(["left", framework]))
