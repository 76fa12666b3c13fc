"""Mesos frameworks, as `/v1` and `--json` show them. All of this is public: add, never change."""

from orlop.model.views import Body, View


class FrameworkView(View, frozen=True):
    id: str
    name: str
    owner: str
    app: str
    subscribed: bool
    failover_timeout_s: float
    tasks: int
    reserved: dict[str, float]


class FrameworkTokenRequest(Body, frozen=True):
    user: str
    ttl_s: float = 0
