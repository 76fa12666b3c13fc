"""Forgetting what is no longer needed, so that the state stays bounded."""

from itertools import islice

from msgspec.structs import replace

from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import is_lost, is_never_twice
from orlop.model.records import Intent, Service

_RECEIPT_LIFE_S = 900
_EXPIRED_TOKEN_LIFE_S = 30 * 86400  # Its holder is told that it has expired, not that it is unknown.
# Taking from the front of a dict one by one is quadratic, so events go in batches.
_EVENT_BATCHES = 50


def prune_service(state: State, roster: Roster) -> None:
    service = state.services[roster.service.id]
    if roster.leaving:
        prune_abandoned(state, service)
    if service.one_off and roster.slots and all(task.finished for task in roster.slots.values()):
        expiry = max(task.since for task in roster.slots.values()) + state.settings.kept_for_s
        if expiry <= state.now:
            state.put(replace(service, intent=Intent.REMOVED))
        else:
            state.agenda.wake_at(expiry, service.id)
    revisions = state.revisions_of[service.id]
    if len(revisions) > state.settings.kept_revisions:
        needed = {service.revision, service.good_revision, *(t.revision for t in state.tasks_of[service.id])}
        oldest = sorted(revisions, key=lambda revision: revision.number)[: -state.settings.kept_revisions]
        if unused := [revision for revision in oldest if revision.id not in needed]:
            for revision in unused:
                state.delete(revision)
            prune_contents(state, service.app)


def prune_abandoned(state: State, service: Service) -> None:
    """Should their node return, its agent removes these for being absent from its assignment."""
    if is_never_twice(state, service.id, state.spec(service)):
        return
    for task in [task for task in state.tasks_of[service.id] if task.leaving and is_lost(state, task)]:
        if task.since + state.settings.kept_for_s <= state.now:
            state.delete(task)
        else:
            state.agenda.wake_at(task.since + state.settings.kept_for_s, service.id)


def delete_service(state: State, service: Service) -> None:
    state.delete(service)
    state.findings.uses.pop(service.id, None)
    for revision in list(state.revisions_of[service.id]):
        state.delete(revision)
    prune_contents(state, service.app)
    if not state.services_of[service.app]:
        state.delete(state.apps[service.app])


def prune_contents(state: State, app_name: str) -> None:
    if not state.contents_of[app_name]:
        return
    tasks = [
        rev.spec.task for service in state.services_of[app_name] for rev in state.revisions_of[service.id]
    ]
    images = {task.image for task in tasks}
    app = state.apps[app_name]
    logins = {image: content for image, content in app.logins.items() if image in images}
    if logins != app.logins:
        state.put(replace(app, logins=logins))
    needed = {file.content for task in tasks for file in task.files} | set(logins.values())
    for content in [content for content in state.contents_of[app_name] if content.id not in needed]:
        state.delete(content)


def prune_events(state: State) -> None:
    excess = len(state.events) - state.settings.kept_events
    if excess > state.settings.kept_events // _EVENT_BATCHES:
        for event in list(islice(state.events.values(), excess)):
            state.delete(event)


def reorder_events(state: State) -> None:
    """Undoing a pruning puts the oldest events back at the end, where the newest belong."""
    events = sorted(state.events.items())
    state.events.clear()
    state.events.update(events)


def prune_expired(state: State) -> None:
    """For what no service's reconcile comes across. It runs once in a while."""
    for receipt in [r for r in state.receipts.values() if r.time + _RECEIPT_LIFE_S < state.now]:
        state.delete(receipt)
    for token in [t for t in state.tokens.values() if 0 < t.expires_at < state.now - _EXPIRED_TOKEN_LIFE_S]:
        state.delete(token)
    finished = [
        service
        for service in state.services.values()
        if (service.one_off and (service.progress.completed or service.progress.failed))
        or (service.framework_task and service.intent is Intent.STOPPED and not service.progress.leaving)
    ]
    for service in sorted(finished, key=lambda service: service.revision)[: -state.settings.kept_one_offs]:
        state.put(replace(service, intent=Intent.REMOVED))


def needed_blobs(state: State) -> set[str]:
    tasks = [revision.spec.task for revision in state.revisions.values()]
    return {blob for task in tasks for blob in task.blobs}
