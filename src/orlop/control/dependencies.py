"""`depends_on`. It orders deploys and starts, and never delays the repair of a service that has come up."""

from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.model.records import Intent, Service
from orlop.model.spec import Dependency

_AWAITED = {"started": "to start", "healthy": "to be healthy", "completed": "to complete"}


def unmet_dependency(state: State, roster: Roster) -> str:
    """What the service waits for, or nothing."""
    service = roster.service
    if service.good_revision == service.revision and service.rollout.state != "rolling":
        return ""
    if service.rollout.back:
        return ""
    for dependency in roster.spec.depends_on:
        other = state.services.get(f"{service.app}/{dependency.service}")
        if other is None or other.intent is not Intent.RUNNING:
            problem = f"it depends on {dependency.service}, which is not running"
        elif _has_failed(other) and service.good_revision != service.revision:
            problem = f"it depends on {dependency.service}, which failed"
        elif _is_met(dependency, other):
            continue
        else:
            return f"waiting for {dependency.service} {_AWAITED[dependency.condition]}"
        if dependency.required:
            return problem
    return ""


def _has_failed(service: Service) -> bool:
    # After a rollback it runs, but not as the version that its dependants were deployed with.
    return service.rollout.state == "failed" or bool(service.rollout.back and service.rollout.failure)


def _is_met(dependency: Dependency, other: Service) -> bool:
    progress = other.progress
    done = progress.completed
    if dependency.condition == "started":
        done += progress.running
    elif dependency.condition == "healthy":
        done += progress.ready
    return done >= progress.wanted
