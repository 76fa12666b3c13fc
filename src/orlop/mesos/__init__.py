"""Drivers for Mesos schedulers and executors, with the names and arguments of pymesos.

Messages are dicts in the shape of the v1 HTTP API's JSON. Nothing here imports the rest of Orlop.
"""

from orlop.mesos.errors import MesosError
from orlop.mesos.executor import MesosExecutorDriver
from orlop.mesos.interface import Executor, Scheduler
from orlop.mesos.scheduler import MesosSchedulerDriver
from orlop.mesos.utils import decode_data, encode_data

__all__ = [
    "Executor",
    "MesosError",
    "MesosExecutorDriver",
    "MesosSchedulerDriver",
    "Scheduler",
    "decode_data",
    "encode_data",
]
