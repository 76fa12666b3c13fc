"""Users and their tokens, as `/v1` and `--json` show them. All of this is public: add, never change."""

from typing import Literal

from orlop.model.views import Body, View

Role = Literal["viewer", "deployer", "admin"]

ROLES: tuple[Role, ...] = ("viewer", "deployer", "admin")  # Each may do all that those before it may.
FIRST_ADMIN = "admin"  # Whoever can read a server's folder.


class UserView(View, frozen=True):
    name: str
    role: Role
    pools: list[str]
    quota: dict[str, float]
    used: dict[str, float]
    apps: list[str]


class TokenView(View, frozen=True):
    id: str  # Names the token, and is of no use in its place.
    kind: str
    user: str  # Of a join token, its maker.
    note: str
    created_at: float
    expires_at: float  # 0 is never.


class Notes(View, frozen=True):
    notes: list[str]


class UserChange(Body, frozen=True):
    role: Role | None = None
    pools: tuple[str, ...] | None = None  # Empty lifts the confinement.
    quota: dict[str, float] | None = None


class TokenRequest(Body, frozen=True):
    ttl_s: float = 90 * 86400  # 0 never expires.
    note: str = ""


class OwnerChange(Body, frozen=True):
    owner: str
