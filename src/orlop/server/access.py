"""Who a request comes from, and whether they may make it."""

from aiohttp import web

from orlop.control.entitlement import owner_of
from orlop.control.state import State
from orlop.model.errors import Forbidden, Invalid, Unauthorized
from orlop.model.records import Token
from orlop.model.users import ROLES
from orlop.pki.tokens import hash_secret, parse_token

_KINDS = {"user": "a user's token", "join": "a join token", "node": "a node's own token"}
_REMEDIES = {
    "user": "An admin makes one with `orlop token create`, and the server keeps one in admin.token.",
    "join": "Make a join token with `orlop node token`.",
    "node": "Make a join token with `orlop node token`.",
    "sign-in": "A link from `orlop ui` works once, within two minutes.",
    "discovery": "Make one with `orlop network token`.",
}


def token_id_of(request: web.Request) -> str:
    scheme, _, text = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        raise Unauthorized("the request has no token", "Run `orlop login`, or set ORLOP_TOKEN.")
    try:
        return hash_secret(parse_token(text).secret)
    except Invalid as error:
        raise Unauthorized(error.message, error.hint) from None


def authorize(state: State, token_id: str, role: str, app: str = "") -> Token:
    """`role` is a user's least role, or else a kind of token. A deployer changes only its own `app`."""
    kind = "user" if role in ROLES else role
    remedy = _REMEDIES.get(kind, "")
    token = state.tokens.get(token_id)
    if token is None:
        raise Unauthorized("the server does not know this token", remedy)
    if 0 < token.expires_at < state.now:
        raise Unauthorized("the token has expired", remedy)
    if token.role != kind:
        raise Forbidden(f"this needs {_kind_name(kind)}, and was given {_kind_name(token.role)}", remedy)
    if role in ROLES:
        user = state.users[token.name]
        if ROLES.index(user.role) < ROLES.index(role):
            raise Forbidden(f"this needs the role {role}, and {user.id} is a {user.role}", "Ask an admin.")
        if role == user.role == "deployer" and (owner := owner_of(state, app)) not in ("", user.id):
            raise Forbidden(f"the app {app} belongs to {owner}", "For an app of your own, use -p.")
    return token


def app_of(state: State, request: web.Request) -> str:
    """The app that a request's path is about, if any."""
    task = state.tasks.get(request.match_info.get("task", ""))
    return request.match_info.get("app") or (task.service.partition("/")[0] if task else "")


def _kind_name(kind: str) -> str:
    return _KINDS.get(kind, f"a {kind} token")
