"""Hooks as an admin states them, what each call is told, and how they are shown. All of this is public."""

from typing import Literal

import msgspec

from orlop.model.views import Address, View

HookEvent = Literal["create", "start", "destroy"]

MAX_HOOKS = 32
MAX_HOOK_BYTES = 64 * 1024


class HookSpec(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """It has exactly one of `command`, `url` and `python`. An empty filter takes in every task."""

    command: tuple[str, ...] = ()
    url: str = ""
    python: str = ""  # An entry point in the group `orlop.hooks`, or MODULE:FUNCTION.
    order: int = 100
    timeout_s: float = 10
    after_start: bool = False
    apps: tuple[str, ...] = ()
    pools: tuple[str, ...] = ()
    drivers: tuple[str, ...] = ()
    # The values of these two are stored sealed, and never shown.
    settings: dict[str, str] = {}
    headers: dict[str, str] = {}


class HookTask(View, frozen=True):
    """A task, as it was when last seen."""

    id: str
    app: str
    service: str
    slot: int
    driver: str
    image: str
    owner: str
    labels: dict[str, str]
    pool: str
    node: str
    node_ip: str
    ip: str  # Its own, on the cluster's network.
    ports: tuple[Address, ...]


class HookCall(View, frozen=True):
    event: HookEvent
    hook: str
    key: str  # The same each time that this call is repeated.
    run: str  # The same in every call about one task, even across a guest's suspension.
    task: HookTask
    settings: dict[str, str]


class HookFailure(View, frozen=True):
    task: str
    app: str
    service: str
    event: HookEvent
    failures: int
    error: str


class HookView(View, frozen=True):
    name: str
    command: list[str]
    url: str
    python: str
    order: int
    timeout_s: float
    after_start: bool
    apps: list[str]
    pools: list[str]
    drivers: list[str]
    settings: list[str]
    headers: list[str]
    removing: bool
    tasks: int  # Those that are owed a destroy call.
    failing: list[HookFailure]
