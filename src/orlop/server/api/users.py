"""Users, their tokens, and whose app is whose."""

import msgspec

from orlop.control import users
from orlop.model.errors import Invalid
from orlop.model.records import Token
from orlop.model.users import OwnerChange, TokenRequest, TokenView, UserChange, UserView
from orlop.model.views import NewToken
from orlop.server import tokens
from orlop.server.routing import Call, Routes

routes = Routes()

_LONGEST_NOTE = 200


@routes.add("GET", "/me", role="viewer")
async def me(call: Call) -> UserView:
    """Get the token's own user."""
    return await call.read(lambda state: users.user_view(state, state.users[call.token.name]))


@routes.add("GET", "/users")
async def list_users(call: Call) -> list[UserView]:
    """List users."""
    return await call.read(
        lambda state: [users.user_view(state, state.users[name]) for name in sorted(state.users)]
    )


@routes.add("POST", "/users/{user}")
async def create_user(call: Call) -> msgspec.Raw:
    """Add a user."""
    change = await call.body(UserChange)
    return await call.write(lambda state: users.set_user(state, call.path("user"), change, create=True))


@routes.add("PATCH", "/users/{user}")
async def change_user(call: Call) -> msgspec.Raw:
    """Change a user's role, pools or quota."""
    change = await call.body(UserChange)
    return await call.write(lambda state: users.set_user(state, call.path("user"), change, create=False))


@routes.add("DELETE", "/users/{user}")
async def remove_user(call: Call) -> msgspec.Raw:
    """Remove a user."""
    return await call.write(lambda state: users.remove_user(state, call.path("user")))


@routes.add("POST", "/users/{user}/tokens")
async def make_token(call: Call) -> NewToken:
    """Make a token for a user."""
    body = await call.body(TokenRequest)
    if len(body.note) > _LONGEST_NOTE:
        raise Invalid(f"a token's note may have up to {_LONGEST_NOTE} characters")
    token = Token("", "user", call.path("user"), tokens.expiry(body.ttl_s), note=body.note)
    return await tokens.issue_once(call, token)


@routes.add("GET", "/tokens", role="viewer")
async def list_tokens(call: Call) -> list[TokenView]:
    """List tokens.

    An admin gets everyone's, and others their own.
    """
    return await call.read(lambda state: users.token_views(state, state.users[call.token.name]))


@routes.add("DELETE", "/tokens/{token}", role="viewer")
async def revoke_token(call: Call) -> msgspec.Raw:
    """Revoke a token."""
    return await call.write(
        lambda state: users.revoke(state, state.users[call.token.name], call.path("token"))
    )


@routes.add("PUT", "/apps/{app}/owner")
async def give_app(call: Call) -> msgspec.Raw:
    """Give an app to another user."""
    body = await call.body(OwnerChange)
    return await call.write(lambda state: users.give(state, call.path("app"), body.owner))
