"""The background work of a leader.

Each duty is started when this server begins to lead, and cancelled when it stops. Every term has a context
and a writer of its own, so a duty keeps nothing from one term to the next but what it has committed.
A duty runs up to its first wait before any request is answered. One that raises ends the server, so it
must catch `Unavailable`, which any write may meet.
"""

from collections.abc import Callable, Coroutine
from typing import Any

from orlop.server.autoscaling import autoscale
from orlop.server.context import Context
from orlop.server.costs import track_costs
from orlop.server.hooks import call_hooks
from orlop.server.mesos.endpoint import serve_frameworks
from orlop.server.monitoring import keep_watch

Duty = Callable[[Context], Coroutine[Any, Any, None]]

DUTIES: list[Duty] = [autoscale, track_costs, keep_watch, serve_frameworks, call_hooks]
