"""How much a user's services reserve together, held against the user's quota.

What is asked for counts, whether it runs or waits. So a deploy that is accepted never stalls on the quota,
and the extra task of a start-first move is free.
"""

from collections import Counter
from collections.abc import Mapping

from orlop.control.requests import open_pools
from orlop.control.state import State
from orlop.model.errors import Forbidden
from orlop.model.records import Intent, Service, User
from orlop.model.spec import ServiceSpec
from orlop.model.units import format_amount

TASKS = "tasks"
_ALWAYS_USED = ("cpu", "memory")  # A task takes some of these whether it reserves any or not.


def used_by(state: State, user: str) -> dict[str, float]:
    used = Counter[str]()
    for app in state.apps_of[user]:
        for service in state.services_of[app.id]:
            spec = state.spec(service)
            count = _task_count(state, service, spec)
            for name, amount in (_reservation(state, spec) | {TASKS: 1}).items():
                used[name] += round(amount * 1000) * count
    return {name: thousandths / 1000 for name, thousandths in sorted(used.items()) if thousandths}


def check_growth(state: State, user: User, before: Mapping[str, float]) -> None:
    """A user whose quota was lowered can still update, and scale down."""
    used = used_by(state, user.id)
    for name, allowed in user.quota.items():
        if used.get(name, 0) > max(allowed, before.get(name, 0)):
            raise Forbidden(
                f"that would bring {user.id}'s {name} to {format_amount(name, used[name])}, "
                f"and the quota is {format_amount(name, allowed)}",
                "Ask for less, stop something else, or have an admin raise the quota.",
            )


def check_countable(state: State, user: User, spec: ServiceSpec) -> None:
    if spec.schedule and spec.schedule.overlap == "allow":
        raise Forbidden(
            f"runs of {spec.name} may overlap without bound, and {user.id} has a quota",
            "Choose another overlap policy.",
        )
    for name in _ALWAYS_USED:
        if name in user.quota and not all(each.get(name) for each in _reservations(state, spec)):
            raise Forbidden(
                f"{spec.name} reserves no {name}, and {user.id} has a quota of it",
                "Set deploy.resources.reservations.",
            )


def _task_count(state: State, service: Service, spec: ServiceSpec) -> int:
    if service.intent is not Intent.RUNNING:
        return 0
    if spec.mode.is_global:
        pools = {pool.id for pool in open_pools(state.pools, spec)}
        count = sum(node.pool in pools for node in state.nodes.values())
    else:
        count = spec.autoscale.max_replicas if spec.autoscale else service.replicas
    if not spec.mode.is_job:
        return count  # Whatever its max_concurrent, which holds back only a job's tasks.
    if not spec.schedule:
        count -= sum(task.finished and task.run == service.run for task in state.tasks_of[service.id])
    return max(0, min(count, spec.max_concurrent or count))


def _reservations(state: State, spec: ServiceSpec) -> list[dict[str, float]]:
    """One for each way in which its tasks may be counted."""
    if spec.task.reservations:
        return [spec.task.reservations]
    return [pool.default_reservation for pool in open_pools(state.pools, spec)]


def _reservation(state: State, spec: ServiceSpec) -> dict[str, float]:
    choices = _reservations(state, spec)
    return {name: max(each.get(name, 0) for each in choices) for choice in choices for name in choice}
