"""What every driver must do. A driver's tests subclass the parts that apply to it.

                  docker   process   vm   the simulator's
    Lifecycle       x         x      x          x
    Output          x         x      x                      (the simulator's tasks say nothing)
    Suspending                       x          x
    Commands        x         x                             (a guest is no command, and has disks,
    Folders         x         x                              not folders)

They supply `make_driver`, a function from a Site to a driver that is not yet open. Those that run commands
also supply `base_spec`, a TaskSpec under which `sh` runs, and the others a `program` of their own.
"""

from tests.drivers.contract.commands import Commands
from tests.drivers.contract.folders import Folders
from tests.drivers.contract.lifecycle import Lifecycle
from tests.drivers.contract.output import Output
from tests.drivers.contract.support import (
    IDLE,
    PATIENCE_S,
    POLITE,
    DriverFixtures,
    Program,
    chunks,
    execute,
    exit_of,
    finish,
    log_of,
    outcome,
    printed,
    run,
    surveyed,
    tar_of,
    text_of,
    unique,
)
from tests.drivers.contract.suspending import Suspending, successor_of

__all__ = [
    "IDLE",
    "PATIENCE_S",
    "POLITE",
    "Commands",
    "DriverFixtures",
    "Folders",
    "Lifecycle",
    "Output",
    "Program",
    "Suspending",
    "chunks",
    "execute",
    "exit_of",
    "finish",
    "log_of",
    "outcome",
    "printed",
    "run",
    "successor_of",
    "surveyed",
    "tar_of",
    "text_of",
    "unique",
]
