"""What an app's owner is entitled to: its pools, its powers, its names and its quota.

The owner's rights count, whoever gives the command. An owner who is not a user, as in a simulation, has all.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from orlop.control import quotas
from orlop.control.powers import powers
from orlop.control.requests import open_pools
from orlop.control.state import State
from orlop.model.errors import Forbidden
from orlop.model.records import Intent, Service, User
from orlop.model.spec import ServiceSpec
from orlop.model.templates import expand
from orlop.model.volumes import slot_values


def owner_of(state: State, app: str) -> str:
    """A removed app keeps its owner for as long as it has data, which the next of its name would find."""
    if app in state.apps:
        return state.apps[app].owner
    return next((v.owner for v in state.volumes_of[app] if v.owner and not v.forgotten), "")


def check_name_is_free(state: State, app: str) -> None:
    owner = owner_of(state, app)
    if owner not in ("", state.author):
        what = "the app" if app in state.apps else "the data of the app"
        raise Forbidden(f"{what} {app} belongs to {owner}", "Choose another name with -p.")
    if app in state.apps:
        return
    # The volume `b_data` of the app `a` and the volume `data` of the app `a_b` have one name.
    for other in _prefixes(app):
        for service in state.services_of[other]:
            names = _names(state.spec(service))
            if service.owner != state.author and any(name.startswith(f"{app}_") for name in names):
                raise Forbidden(
                    f"{service.owner}'s app {other} has a volume or network whose name begins with {app}_",
                    "Choose another name with -p.",
                )


def confined(state: State, spec: ServiceSpec) -> ServiceSpec:
    """A spec that names no pools gets those in which its author may run it, unless that is all of them."""
    user = _restricted(state, state.author)
    if user is None or spec.placement.pools or not (user.pools or powers(spec)):
        return spec
    pools = user.pools or tuple(pool.id for pool in open_pools(state.pools, spec))
    if powers(spec):
        pools = tuple(name for name in pools if state.pools[name].allow_privileged) or pools
    return replace(spec, placement=replace(spec.placement, pools=pools))


@contextmanager
def entitled(state: State, app: str) -> Iterator[None]:
    """Judges what the block does to an app's services. Raising undoes it."""
    user = _restricted(state, owner_of(state, app) or state.author)
    if user is None:
        yield
        return
    used, mark = quotas.used_by(state, user.id) if user.quota else {}, state.mark
    yield
    for kind, _, before, after in state.changes(mark):
        if kind is Service and after and _asks_for_more(before, after):
            check_service(state, user, after)
    if user.quota:
        quotas.check_growth(state, user, used)


def check_service(state: State, user: User, service: Service) -> None:
    spec = state.spec(service)
    pools = open_pools(state.pools, spec)
    if user.pools and (not spec.placement.pools or any(pool.id not in user.pools for pool in pools)):
        raise Forbidden(
            f"{spec.name} could run outside the pools that {user.id} is confined to: {', '.join(user.pools)}",
            "Deploy it with those pools, or with none named.",
        )
    _check_networks(state, user, spec)
    if not (spec.placement.pools and all(pool.allow_privileged for pool in pools)):
        if found := powers(spec):
            raise Forbidden(
                f"{spec.name} asks for what only an admin may have: {', '.join(found)}",
                "An admin can allow it to others in a pool, with `orlop pool update --allow-privileged`.",
            )
        _check_volumes(state, user, service, spec)
    if user.quota:
        quotas.check_countable(state, user, spec)


def _restricted(state: State, name: str) -> User | None:
    user = state.users.get(name)
    return user if user and user.role != "admin" else None


def _asks_for_more(before: Service | None, after: Service) -> bool:
    return after.intent is Intent.RUNNING and (
        before is None
        or before.intent is not Intent.RUNNING
        or after.revision != before.revision
        or after.replicas > before.replicas
        or after.run_queued > before.run_queued
    )


def _check_networks(state: State, user: User, spec: ServiceSpec) -> None:
    """A network that was given a name of its own, such as a proxy's, is there to be shared."""
    for network in spec.task.networks:
        if (other := _named_after(state, network.name)) not in ("", user.id):
            raise Forbidden(f"{spec.name} cannot join the network {network.name}, which is {other}'s")


def _check_volumes(state: State, user: User, service: Service, spec: ServiceSpec) -> None:
    # A global service has tasks whatever its replicas, and one that autoscales grows without asking.
    most = max(1, service.replicas, spec.autoscale.max_replicas if spec.autoscale else 0)
    for source in [mount.source for mount in spec.task.mounts if mount.kind == "volume" and mount.source]:
        for slot in range(1, most + 1) if "{{" in source else (1,):
            _check_volume(state, user, expand(source, slot_values(service.app, spec.name, slot), spec.labels))


def _check_volume(state: State, user: User, name: str) -> None:
    if "{{" in name or _named_after(state, name) != user.id:
        raise Forbidden(
            f"the volume {name} is not named after an app of {user.id}'s",
            "Take out its `name`, or begin that with the app's name and an underscore.",
        )
    if (copies := state.copies_of[name]) and all(copy.owner != user.id for copy in copies):
        raise Forbidden(
            f"the volume {name} is not {user.id}'s",
            "Rename it, or have an admin deploy the app and pass it on with `orlop user give`.",
        )


def _named_after(state: State, name: str) -> str:
    """The owner of the app that a volume or network is named after, if there is one."""
    return next(filter(None, (owner_of(state, app) for app in reversed(_prefixes(name)))), "")


def _prefixes(name: str) -> list[str]:
    """The apps that Compose could have made this name for, the shortest first."""
    return [name[:index] for index, letter in enumerate(name[:129]) if letter == "_"]


def _names(spec: ServiceSpec) -> list[str]:
    return [*(mount.source for mount in spec.task.mounts), *(network.name for network in spec.task.networks)]
