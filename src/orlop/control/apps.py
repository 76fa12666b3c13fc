"""What users ask of apps and their services."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from orlop.control.admission import admit
from orlop.control.entitlement import check_name_is_free, confined, entitled
from orlop.control.pruning import prune_contents
from orlop.control.replica_scaling import within_bounds
from orlop.control.rollouts import add_revision, roll_back, roll_to
from orlop.control.state import State
from orlop.control.tasks import dismiss, label, replace_at_once
from orlop.model.errors import Conflict, Invalid, NotFound
from orlop.model.records import App, Content, Intent, Progress, Rollout, Service
from orlop.model.spec import AppSpec, ServiceSpec
from orlop.model.status import Desired, TaskState
from orlop.model.validation import check_replicas, suggestion
from orlop.model.views import Changes


class Sealed(NamedTuple):
    """A deployment whose secrets have been encrypted, and whose files name them by their ids."""

    app: AppSpec
    contents: tuple[Content, ...] = ()
    logins: tuple[tuple[str, str], ...] = ()  # An image, and a content's id.
    keep: tuple[str, ...] = ()


def is_visible(service: Service) -> bool:
    """A removed service lingers, unseen, for as long as a lost node has one of its tasks."""
    return service.intent is not Intent.REMOVED or service.progress.leaving > 0


def find_services(state: State, app: str, names: Iterable[str] = ()) -> list[Service]:
    """The named services, or else all of the app's."""
    services = {service.name: service for service in state.services_of[app] if is_visible(service)}
    if not services:
        raise NotFound(f"there is no app {app}", suggestion(app, state.apps) or "See `orlop ls`.")
    for name in (names := list(names)):
        if name not in services:
            hint = suggestion(name, services) or f"It has {', '.join(sorted(services)[:20])}."
            raise NotFound(f"app {app} has no service {name}", hint)
    return [services[name] for name in names or services]


def deploy(state: State, sealed: Sealed, remove_orphans: bool = False) -> Changes:
    app = sealed.app.name
    _store_app(state, sealed)
    replaced = _replaced(state, sealed.app)
    notes = []
    with entitled(state, app):
        outcomes = {
            spec.name: _deploy_service(state, app, confined(state, spec), replaced.get(spec.name, False))
            for spec in sealed.app.services
        }
        for service in _orphans(state, sealed):
            if remove_orphans:
                _remove(state, service)
                outcomes[service.name] = "removed"
            else:
                notes.append(f"service {service.name} is no longer in the file; --remove-orphans removes it")
    services = [state.services[f"{app}/{spec.name}"] for spec in sealed.app.services]
    notes += admit(state, services)
    prune_contents(state, app)
    return _changes(state, app, outcomes, notes)


def _orphans(state: State, sealed: Sealed) -> list[Service]:
    named = {*(spec.name for spec in sealed.app.services), *sealed.keep}
    return [
        service
        for service in state.services_of[sealed.app.name]
        if not (service.name in named or service.one_off or service.intent is Intent.REMOVED)
    ]


def _changes(state: State, app: str, outcomes: dict[str, str], notes: list[str]) -> Changes:
    numbers = {name: state.revisions[state.services[f"{app}/{name}"].revision].number for name in outcomes}
    return Changes(app, outcomes, numbers, notes)


def _store_app(state: State, sealed: Sealed) -> None:
    name = sealed.app.name
    check_name_is_free(state, name)
    app = state.apps.get(name) or App(name, state.author)
    app = replace(app, logins=app.logins | dict(sealed.logins))
    if app != state.apps.get(name):
        state.put(app)
    for content in sealed.contents:
        if content.id not in state.contents:
            state.put(content)


def _replaced(state: State, app: AppSpec) -> dict[str, bool]:
    """Services whose tasks this deploy replaces, and whether that is only because a dependency's are."""
    replaced = {}
    for spec in app.services:
        service = state.services.get(f"{app.name}/{spec.name}")
        if service and state.spec(service).task != spec.task:
            replaced[spec.name] = False
    while following := [
        spec.name
        for spec in app.services
        if spec.name not in replaced and any(d.restart and d.service in replaced for d in spec.depends_on)
    ]:
        replaced.update(dict.fromkeys(following, True))
    return replaced


def _deploy_service(state: State, app: str, spec: ServiceSpec, restart: bool) -> str:
    key = f"{app}/{spec.name}"
    before = state.services.get(key)
    _check_is_ours(before)
    current = state.revisions[before.revision] if before else None
    service = before or Service(key, app, spec.name, "", spec.replicas, state.author)
    # A deploy leaves an autoscaled service at the size that its load has brought it to.
    replicas = within_bounds(spec, service.replicas) if spec.autoscale else spec.replicas
    service = replace(service, replicas=replicas, intent=Intent.RUNNING)
    if before is None or current is None or before.intent is Intent.REMOVED:
        revision = add_revision(state, key, spec, current.restarts + 1 if current else 0)
        service, outcome = roll_to(state, replace(service, good_revision=""), revision, Rollout()), "created"
    elif restart or replace(current.spec, replicas=spec.replicas) != spec:
        revision = add_revision(state, key, spec, current.restarts + restart)
        service, outcome = roll_to(state, service, revision, Rollout()), "updated"
    else:
        service = _watch_afresh(service, before)
        outcome = "unchanged" if before.replicas == replicas else "scaled"
    state.put(service)
    if outcome == "scaled":
        state.record("scaled", f"scaled to {replicas}", key)
    elif outcome != "unchanged":
        state.record(outcome, f"revision {state.revisions[service.revision].number} was submitted", key)
    _retry_failed(state, service)
    return outcome


def _watch_afresh(service: Service, before: Service) -> Service:
    """Starts a rollout, so that the caller can wait for its outcome. One that is under way carries on."""
    if before.intent is not Intent.RUNNING:
        service = replace(service, progress=Progress(wanted=1))
    elif before.rollout.state == "rolling" and not before.rollout.back and not before.rollout.failed_tasks:
        return service
    return replace(service, rollout=Rollout())


def _retry_failed(state: State, service: Service) -> None:
    """Whoever deploys again has usually mended something, and should not have to sit out a back-off."""
    if state.spec(service).schedule:
        return
    shape = state.revisions[service.revision].shape
    for task in list(state.tasks_of[service.id]):
        if (
            task.desired is Desired.RUN
            and task.run == service.run
            and state.revisions[task.revision].shape == shape
            and (
                task.status.state is TaskState.FAILED
                or (task.status.failures and task.status.state is not TaskState.RUNNING)
            )
        ):
            _retry(state, service, task.id)


def _retry(state: State, service: Service, task_id: str) -> None:
    task = state.tasks[task_id]
    old = state.tasks.get(task.replaces)
    cause = f"{label(task)} had failed, and was deployed again"
    if old and old.desired is Desired.RETIRE:
        dismiss(state, task, cause)  # The move begins again by itself.
    else:
        replace_at_once(state, service, task, service.revision, cause)


def _remove(state: State, service: Service) -> None:
    state.put(replace(service, intent=Intent.REMOVED, leased=False))
    state.record("removed", "the service was removed", service.id)


def remove(state: State, app: str, names: Iterable[str] = ()) -> Changes:
    services = find_services(state, app, names)
    changes = _changes(state, app, dict.fromkeys((service.name for service in services), "removed"), [])
    for service in services:
        if service.intent is not Intent.REMOVED:
            _remove(state, service)
        for node in dict.fromkeys(
            task.node for task in state.tasks_of[service.id] if task.node in state.nodes
        ):
            if state.nodes[node].condition == "lost":
                changes.notes.append(
                    f"node {node} is lost, and stops its tasks of {service.name} when it returns"
                )
    return changes


def _existing(state: State, app: str, names: Iterable[str], *, to_stop: bool = False) -> list[Service]:
    named = list(names)
    services = find_services(state, app, named)
    for service in services if named else ():
        if service.intent is Intent.REMOVED:
            raise Conflict(f"service {service.name} is being removed")
        if not to_stop:
            _check_is_ours(service)
    return [s for s in services if s.intent is not Intent.REMOVED and (named or not s.one_off)]


def _check_is_ours(service: Service | None) -> None:
    if service and service.framework_task:
        raise Conflict(f"{service.name} is a Mesos framework's task", "It can only be stopped or removed.")


def scale(state: State, app: str, replicas: dict[str, int]) -> Changes:
    if not replicas:
        raise Invalid("no service was named")
    with entitled(state, app):
        for service in _existing(state, app, replicas):
            count = replicas[service.name]
            check_replicas(count)
            if state.spec(service).mode.is_global:
                raise Invalid(
                    f"{service.name} is global, and has one task on each node", "It cannot be scaled."
                )
            if (rule := state.spec(service).autoscale) and within_bounds(state.spec(service), count) != count:
                raise Invalid(
                    f"{service.name} autoscales from {rule.min_replicas} to {rule.max_replicas} replicas",
                    "Change those bounds in its file, or stop it with `orlop stop`.",
                )
            # A failed update stays paused: scaling is no word that it has been mended.
            is_paused = service.rollout.state == "failed" and service.good_revision not in (
                "",
                service.revision,
            )
            keep = is_paused or service.rollout.state == "rolling"
            state.put(replace(service, replicas=count, rollout=service.rollout if keep else Rollout()))
            state.record("scaled", f"scaled to {count}", service.id)
    notes = admit(state, find_services(state, app, replicas))
    return _changes(state, app, dict.fromkeys(replicas, "scaled"), notes)


def stop(state: State, app: str, names: Iterable[str] = ()) -> Changes:
    services = _existing(state, app, names, to_stop=True)
    for service in services:
        state.put(replace(service, intent=Intent.STOPPED))
        state.record("stopped", "the service was stopped", service.id)
    return _changes(state, app, dict.fromkeys((service.name for service in services), "stopped"), [])


def start(state: State, app: str, names: Iterable[str] = ()) -> Changes:
    services = _existing(state, app, names)
    with entitled(state, app):
        for service in services:
            if service.intent is Intent.STOPPED:
                state.put(_watch_afresh(replace(service, intent=Intent.RUNNING), service))
                state.record("started", "the service was started", service.id)
    notes = admit(state, services)
    return _changes(state, app, dict.fromkeys((service.name for service in services), "started"), notes)


def restart(state: State, app: str, names: Iterable[str] = ()) -> Changes:
    """A rolling update to the same spec. A job runs again, and a scheduled one runs now."""
    services = _existing(state, app, names)
    with entitled(state, app):
        for service in services:
            current = state.revisions[service.revision]
            service = replace(service, intent=Intent.RUNNING)
            if current.spec.schedule:
                state.put(replace(service, run_queued=True))
            else:
                revision = add_revision(state, service.id, current.spec, current.restarts + 1, "restart")
                state.put(roll_to(state, service, revision, Rollout()))
            state.record("restarted", "a restart was asked for", service.id)
    return _changes(state, app, dict.fromkeys((service.name for service in services), "updated"), [])


def rollback(state: State, app: str, name: str, number: int | None = None) -> Changes:
    (service,) = _existing(state, app, [name])
    current = state.revisions[service.revision]
    history = sorted(state.revisions_of[service.id], key=lambda revision: -revision.number)
    if number is not None:
        choices = [revision for revision in history if revision.number == number]
    elif service.good_revision not in ("", current.id):
        choices = [state.revisions[service.good_revision]]
    else:
        choices = [
            r
            for r in history
            if r.rolled_out and replace(r.spec, replicas=0) != replace(current.spec, replicas=0)
        ]
    if not choices:
        wanted = "no earlier revision that was rolled out" if number is None else f"no revision {number}"
        raise NotFound(f"{name} has {wanted}", f"`orlop inspect -p {app} {name}` lists those that are kept.")
    with entitled(state, app):
        roll_back(state, service, choices[0], Rollout(back=True))
    return _changes(state, app, {name: "updated"}, admit(state, [state.services[service.id]]))


def begin_run(state: State, sealed: Sealed, *, leased: bool) -> Changes:
    """Makes a service for one task that is run once."""
    if len(sealed.app.services) != 1 or not sealed.app.services[0].mode.is_job:
        raise Invalid("a run is a deployment of exactly one service, which is a job")
    app, spec = sealed.app.name, sealed.app.services[0]
    if spec.schedule or spec.mode.is_global:
        raise Invalid("a run happens once, on one node")
    _store_app(state, sealed)
    spec = replace(confined(state, spec), name=f"{spec.name[:100]}-run-{state.new_id()[-8:]}", replicas=1)
    key = f"{app}/{spec.name}"
    service = Service(key, app, spec.name, "", 1, state.author, one_off=True, leased=leased)
    with entitled(state, app):
        state.put(roll_to(state, service, add_revision(state, key, spec, 0), Rollout()))
    state.record("created", "a one-off task was submitted", key)
    return _changes(state, app, {spec.name: "created"}, admit(state, [state.services[key]]))


def keep_run(state: State, app: str, name: str) -> None:
    (service,) = _existing(state, app, [name])
    state.put(replace(service, leased=False))
