"""Users, their tokens, and whose app is whose."""

from msgspec.structs import replace

from orlop.control import quotas, sign_ins
from orlop.control.entitlement import check_service, owner_of
from orlop.control.nodes import find_pool
from orlop.control.state import State
from orlop.model.errors import Conflict, Forbidden, Invalid, NotFound
from orlop.model.records import Intent, Token, User
from orlop.model.users import FIRST_ADMIN, Notes, TokenView, UserChange, UserView
from orlop.model.validation import check_amounts, check_name, suggestion

_SHOWN_ID_LENGTH = 12


def find_user(state: State, name: str) -> User:
    if name not in state.users:
        raise NotFound(f"there is no user {name}", suggestion(name, state.users) or "See `orlop user ls`.")
    return state.users[name]


def set_user(state: State, name: str, change: UserChange, *, create: bool) -> Notes:
    """What already runs carries on. The notes name whatever the user could no longer deploy."""
    check_name("a user", name)
    if create and name in state.users:
        raise Conflict(f"the user {name} exists", "Change it with `orlop user update`.")
    user = User(name, "viewer") if create else find_user(state, name)
    user = replace(
        user,
        role=change.role or user.role,
        pools=user.pools if change.pools is None else tuple(dict.fromkeys(change.pools)),
        quota=user.quota if change.quota is None else change.quota,
    )
    if name == FIRST_ADMIN and user.role != "admin":
        raise Conflict(f"the user {name} is always an admin", "It is the way back in when all else is lost.")
    if user.role == "admin" and (user.pools or user.quota):
        raise Invalid("an admin has no quota and is confined to no pools, being able to lift either")
    check_amounts("the quota", user.quota)
    for pool in user.pools:
        find_pool(state, pool)
    state.put(user)
    state.record("user", f"the user {name} was {'added' if create else 'changed'}: {_describe(user)}")
    return Notes(_breaches(state, user))


def remove_user(state: State, name: str) -> None:
    user = find_user(state, name)
    if name == FIRST_ADMIN:
        raise Conflict(f"the user {name} cannot be removed", "Revoke its tokens with `orlop token revoke`.")
    data = (volume.app for volume in state.volumes.values() if volume.owner == name and not volume.forgotten)
    if apps := sorted({*(app.id for app in state.apps_of[name]), *data}):
        raise Conflict(
            f"{name} owns these apps, or their data: {', '.join(apps[:10])}",
            f"Pass each on with `orlop user give`. To shut {name} out now, use `orlop token revoke`.",
        )
    for token in [token for token in _issued(state) if token.name == name]:
        state.delete(token)
    state.delete(user)
    state.record("user", f"the user {name} was removed")


def give(state: State, app: str, name: str) -> Notes:
    user = find_user(state, name)
    if not owner_of(state, app):
        raise NotFound(f"there is no app {app}", suggestion(app, state.apps) or "See `orlop ls`.")
    if app in state.apps:
        state.put(replace(state.apps[app], owner=name))
    for service in list(state.services_of[app]):
        state.put(replace(service, owner=name))
    for volume in list(state.volumes_of[app]):
        state.put(replace(volume, owner=name))
    state.record("owner", f"the app now belongs to {name}", f"{app}/")
    return Notes(_breaches(state, user))


def user_view(state: State, user: User) -> UserView:
    apps = sorted(app.id for app in state.apps_of[user.id])
    return UserView(user.id, user.role, list(user.pools), user.quota, quotas.used_by(state, user.id), apps)


def token_views(state: State, user: User) -> list[TokenView]:
    return [
        TokenView(shown_id(t), t.role, t.name, t.note, t.created_at, t.expires_at)
        for t in sorted(_seen_by(state, user), key=lambda token: (token.name, token.created_at))
    ]


def add_token(state: State, token: Token) -> None:
    if token.role == "user":
        find_user(state, token.name)
    state.put(replace(token, created_at=state.now))
    state.record("token", f"{_name(token)} was made")


def shown_id(token: Token) -> str:
    return token.id[:_SHOWN_ID_LENGTH]


def revoke(state: State, user: User, wanted: str) -> None:
    for token in _seen_by(state, user):
        if shown_id(token) == wanted:
            for ended in (token, *sign_ins.children(state, token)):
                state.delete(ended)
            state.record("token", f"{_name(token)} was revoked")
            return
    raise NotFound(f"there is no token with the id {wanted[:_SHOWN_ID_LENGTH]}", "See `orlop token ls`.")


def _issued(state: State) -> list[Token]:
    """A node's own token is not among them: it goes with `orlop node rm`."""
    return [token for token in state.tokens.values() if token.role != "node"]


def _seen_by(state: State, user: User) -> list[Token]:
    return [token for token in _issued(state) if user.role == "admin" or token.name == user.id]


def _name(token: Token) -> str:
    holder = f" for {token.name}" if token.role == "user" else ""
    return f"the {token.role} token {shown_id(token)}{holder}"


def _describe(user: User) -> str:
    limits = [f"{name}={amount:g}" for name, amount in user.quota.items()]
    return ", ".join([user.role, *(f"pool {pool}" for pool in user.pools), *limits])


def _breaches(state: State, user: User) -> list[str]:
    notes = []
    for app in state.apps_of[user.id] if user.role != "admin" else ():
        for service in state.services_of[app.id]:
            try:
                if service.intent is Intent.RUNNING:
                    check_service(state, user, service)
            except Forbidden as error:
                notes.append(f"{service.id} keeps running, though {error.message}")
    used = quotas.used_by(state, user.id)
    over = [name for name, allowed in user.quota.items() if used.get(name, 0) > allowed]
    return notes + [f"{user.id} is already over the quota of {name}" for name in over]
