"""Which frameworks there are, and whose."""

import re
from collections import Counter
from hashlib import sha256

from msgspec.structs import replace

from orlop.control.entitlement import owner_of
from orlop.control.frameworks import updates
from orlop.control.state import State
from orlop.model import mesos
from orlop.model.errors import Conflict, Forbidden, Invalid, NotFound, Unauthorized
from orlop.model.frameworks import FrameworkView
from orlop.model.records import Framework, User

REMOVED = "Framework has been removed"  # Clients know this one by its words.

_MOST_FRAMEWORKS = 1_000
_MOST_REMOVED = 1_000
_ROLE_PART = re.compile(r"(?!\.{1,2}$|\*$|-)[^\s\\\x00-\x1f\x7f]+")


def principal_of(state: State, token_id: str) -> User:
    token = state.tokens.get(token_id)
    if token is None or token.role != "framework":
        raise Unauthorized(
            "the secret is not a framework's token", "An admin makes one with `orlop mesos token`."
        )
    if 0 < token.expires_at < state.now:
        raise Unauthorized("the token has expired", "An admin makes one with `orlop mesos token`.")
    return runner(state, token.name)


def runner(state: State, name: str) -> User:
    user = state.users.get(name)
    if user is None or user.role == "viewer":
        raise Unauthorized(f"{name} is not a user who may run anything", "See `orlop user ls`.")
    return user


def find_framework(state: State, framework_id: str) -> Framework:
    framework = state.frameworks.get(framework_id)
    if framework is None or framework.removed_at:
        raise NotFound(f"there is no framework {framework_id[:300]}", "See `orlop mesos ls`.")
    return framework


def register(state: State, call: mesos.Subscribe, owner: User, pool: str) -> Framework:
    """Adds a framework, or changes one. An id that was never seen is taken as it is."""
    info = call.framework_info
    named = info.id.value if info.id else ""
    known = state.frameworks.get(named)
    if known and known.owner != owner.id:
        raise Forbidden(f"the framework {named} belongs to another principal")
    if known and known.removed_at:
        raise Conflict(REMOVED)
    if owner.pools and pool not in owner.pools:
        raise Forbidden(f"frameworks run in the pool {pool}, which {owner.id} may not use")
    if not known and sum(not other.removed_at for other in state.frameworks.values()) >= _MOST_FRAMEWORKS:
        raise Conflict(f"the cluster has {_MOST_FRAMEWORKS:,} frameworks, which is the most it may")
    capabilities = tuple(dict.fromkeys(capability.type for capability in info.capabilities))
    framework = Framework(
        named or f"{state.cluster.id}-{state.new_id()}",
        info.name,
        owner.id,
        known.user if known else info.user,
        _roles(info, "MULTI_ROLE" in capabilities, call.suppressed_roles),
        capabilities,
        max(0.0, info.failover_timeout),
        known.checkpoint if known else info.checkpoint,
    )
    mesos.check_id("a framework", framework.id)
    state.put(framework)
    if known is None:
        state.record("framework", f"the framework {info.name[:100]} has subscribed, as {framework.id}")
    return framework


def _roles(info: mesos.FrameworkInfo, is_multi_role: bool, suppressed: tuple[str, ...]) -> tuple[str, ...]:
    if (info.role != "*" if is_multi_role else info.roles) or len(set(info.roles)) < len(info.roles):
        raise Invalid("give one `role` or, with the capability MULTI_ROLE, `roles` that all differ")
    roles = info.roles if is_multi_role else (info.role,)
    for role in roles:
        if len(role) > 255 or not (role == "*" or all(map(_ROLE_PART.fullmatch, role.split("/")))):
            raise Invalid(f"{role[:300]!r} cannot be the name of a role")
    if strange := set(suppressed) - set(roles):
        raise Invalid(f"the suppressed role {min(strange)[:300]!r} is not one of the framework's")
    return roles


def remove(state: State, framework_id: str, cause: str) -> None:
    """Its tasks are stopped, and their logs stay."""
    framework = find_framework(state, framework_id)
    for record in list(state.launched_by[framework_id]):
        updates.kill(state, record)
        state.delete(record)
    state.put(replace(framework, removed_at=state.now))
    state.record("framework", f"the framework {framework.name[:100]} ({framework_id}) was removed: {cause}")
    removed = sorted(
        (each for each in state.frameworks.values() if each.removed_at), key=lambda f: f.removed_at
    )
    for oldest in removed[:-_MOST_REMOVED]:
        state.delete(oldest)


def plain_name(text: str, kept: str = "A-Za-z0-9_.") -> str:
    """Something like the text that can name an app or a service."""
    return re.sub(f"[^{kept}]+", "-", text).strip("-.")[:100]


def app_of(state: State, framework: Framework) -> str:
    """A user's frameworks of one name share an app. Another user's get a longer name."""
    name = f"mesos-{plain_name(framework.name.lower(), 'a-z0-9')[:50] or 'framework'}"
    longer = f"{name}-{sha256(framework.owner.encode()).hexdigest()[:6]}"
    return name if owner_of(state, name) in ("", framework.owner) and longer not in state.apps else longer


def framework_views(state: State) -> list[FrameworkView]:
    return [_view(state, framework) for framework in state.frameworks.values() if not framework.removed_at]


def _view(state: State, framework: Framework) -> FrameworkView:
    live = [record for record in state.launched_by[framework.id] if updates.is_live(record)]
    reserved = Counter[str]()
    for record in live:
        reserved.update(state.occupancy.request(state.services[record.service].revision).amounts)
    return FrameworkView(
        framework.id,
        framework.name,
        framework.owner,
        app_of(state, framework),
        not framework.away_since,
        framework.failover_timeout_s,
        len(live),
        {name: amount / 1000 for name, amount in reserved.items()},
    )
