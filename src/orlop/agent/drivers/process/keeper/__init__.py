"""The keeper: one small process for each agent, which is the parent of its tasks and outlives it.

Only a parent learns an exit code, and output needs a reader at all times, so neither can be left to an agent
that is restarted and upgraded. The keeper runs without site-packages, under the name `keeper`. This package
therefore imports only the standard library and, relatively, itself. It does so at start-up, because an
upgrade may replace the files later. It has one thread, which makes it safe to fork.

Agents send lines of JSON to a socket in the driver's directory. A request has an `op` and an `id`. Its reply
has that `id`, and an `error` if it failed.

    hello    the protocol, the keeper's pid and a View of each task; from then on each change is sent too
    start    a Start; answered once the program runs
    stop     signals a task, and kills it after the grace; its end comes as a change
    pause    stops or continues all of a task's processes, as `paused` says
    forget   drops a task that has ended
    execute  runs a command on the three descriptors sent along, and later sends its `code`. It has a
             connection to itself, and is killed when that closes.

A keeper may be months older than its agent. Add fields freely; when an old keeper would misread a request,
raise PROTOCOL and let the agent go on speaking the old one too. The same holds for the record on disk.
"""

from typing import Any, TypedDict

PROTOCOL = 1
SOCKET = "keeper.sock"
TASKS = "tasks"
RECORD = "run"
# Every process of a task inherits this variable, unless it goes out of its way not to.
ROOT_VARIABLE = "ORLOP_ROOT"


class Refused(Exception):
    """The task is at fault. The arguments are the cause and, optionally, what to try."""


class User(TypedDict):
    uid: int
    gid: int
    groups: list[int]


class Program(TypedDict):
    argv: list[str]
    environment: dict[str, str]
    folder: str
    user: User | None
    ulimits: dict[str, tuple[int, int]]  # By the name in `resource`, such as RLIMIT_NOFILE.


class PortWish(TypedDict):
    protocol: str
    address: str
    first: int  # 0 for any port.
    last: int
    variables: list[str]  # Those that are to hold the port.


class Start(TypedDict):
    task: str
    run_id: str  # A repeated request with the same one starts nothing.
    program: Program
    ports: list[PortWish]
    limits: dict[str, float]  # By cgroup controller.
    log_bytes: int
    log_files: int
    marks: dict[str, Any]  # The agent's own notes, which the keeper only stores.


class Ending(TypedDict):
    code: int | None
    out_of_memory: bool


class View(TypedDict):
    """A task's latest run, as the agent sees it."""

    run_id: str
    pid: int
    ports: list[int]
    warning: str
    marks: dict[str, Any]
    ending: Ending | None
    paused: bool
