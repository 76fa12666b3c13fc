"""Reads a service's `traefik.*` labels into the shape of Traefik's dynamic configuration.

Traefik rejects a whole document for one field that it does not know, and then follows no task of any app.
So every label is held against the fields of Traefik 3 here, and a mistake costs only its own service.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from orlop.model.errors import Invalid
from orlop.model.network import first_port
from orlop.model.spec import ServiceSpec

Tree = dict[str, Any]

_PREFIX = "traefik."
_PROTOCOLS = ("http", "tcp", "udp")
_SWITCH = "?"  # In a table of fields, it means that `true` stands for the table with nothing in it.
_BOOLEANS = dict.fromkeys(("true", "t", "1"), True) | dict.fromkeys(("false", "f", "0"), False)
_DURATION = re.compile(r"\d{1,9}|(\d{1,5}(\.\d{1,9})?(ns|us|ms|s|m|h)){1,4}", re.ASCII)
_INTEGER = re.compile(r"-?\d{1,18}", re.ASCII)
_INDEXED = re.compile(r"(\w+)\[(\d{1,3})\]", re.ASCII)
_DEEPEST = 12


def _fields(
    text: str = "", flag: str = "", number: str = "", time: str = "", many: str = "", **others: Any
) -> Tree:
    kinds = {"text": text, "flag": flag, "number": number, "time": time, "many": many}
    return {name: kind for kind, names in kinds.items() for name in names.split()} | others


def _switch(**fields: Any) -> Tree:
    return _fields(**fields) | {_SWITCH: True}


def _named(kind: Any) -> Tree:
    return {"*": kind}


_HEADERS = _named("text")
_DOMAIN = _fields(text="main", many="sans")
_IP_STRATEGY = _fields(number="depth ipv6subnet", many="excludedips")
_SOURCE = _fields(text="requestheadername", flag="requesthost", ipstrategy=_IP_STRATEGY)
_LOGINS = _fields(text="usersfile realm headerfield", flag="removeheader", many="users")
_CERTIFICATE_PARTS = "country province locality organization commonname serialnumber domaincomponent"
_HTTP_MIDDLEWARE = {
    "addprefix": _fields(text="prefix"),
    "basicauth": _LOGINS,
    "buffering": _fields(
        text="retryexpression",
        number="maxrequestbodybytes memrequestbodybytes maxresponsebodybytes memresponsebodybytes",
    ),
    "chain": _fields(many="middlewares"),
    "circuitbreaker": _fields(
        text="expression", number="responsecode", time="checkperiod fallbackduration recoveryduration"
    ),
    "compress": _switch(
        text="defaultencoding",
        number="minresponsebodybytes",
        many="excludedcontenttypes includedcontenttypes encodings",
    ),
    "contenttype": _switch(flag="autodetect"),
    "digestauth": _LOGINS,
    "errors": _fields(text="service query", many="status", statusrewrites=_named("number")),
    "forwardauth": _fields(
        text="address authresponseheadersregex headerfield",
        flag="trustforwardheader forwardbody preservelocationheader preserverequestmethod",
        number="maxbodysize maxresponsebodysize",
        many="authresponseheaders authrequestheaders addauthcookiestoresponse",
        tls=_fields(text="ca cert key", flag="insecureskipverify"),
    ),
    "grpcweb": _fields(many="alloworigins"),
    "headers": _fields(
        text="""customframeoptionsvalue custombrowserxssvalue contentsecuritypolicy publickey referrerpolicy
            contentsecuritypolicyreportonly permissionspolicy featurepolicy sslhost""",
        flag="""accesscontrolallowcredentials addvaryheader stsincludesubdomains stspreload forcestsheader
            framedeny contenttypenosniff browserxssfilter isdevelopment sslredirect ssltemporaryredirect
            sslforcehost""",
        number="accesscontrolmaxage stsseconds",
        many="""accesscontrolallowheaders accesscontrolallowmethods accesscontrolalloworiginlist allowedhosts
            accesscontrolalloworiginlistregex accesscontrolexposeheaders hostsproxyheaders""",
        customrequestheaders=_HEADERS,
        customresponseheaders=_HEADERS,
        sslproxyheaders=_HEADERS,
    ),
    "inflightreq": _fields(number="amount", sourcecriterion=_SOURCE),
    "ipallowlist": _fields(number="rejectstatuscode", many="sourcerange", ipstrategy=_IP_STRATEGY),
    "ipwhitelist": _fields(many="sourcerange", ipstrategy=_IP_STRATEGY),
    "passtlsclientcert": _fields(
        flag="pem",
        info=_fields(
            flag="notafter notbefore sans serialnumber",
            subject=_fields(flag=f"{_CERTIFICATE_PARTS} organizationalunit"),
            issuer=_fields(flag=_CERTIFICATE_PARTS),
        ),
    ),
    "plugin": _named(_named("free")),
    "ratelimit": _fields(number="average burst", time="period", sourcecriterion=_SOURCE),
    "redirectregex": _fields(text="regex replacement", flag="permanent"),
    "redirectscheme": _fields(text="scheme port", flag="permanent"),
    "replacepath": _fields(text="path"),
    "replacepathregex": _fields(text="regex replacement"),
    "retry": _fields(number="attempts", time="initialinterval"),
    "stripprefix": _fields(flag="forceslash", many="prefixes"),
    "stripprefixregex": _fields(many="regex"),
}
_ROUTER = _fields(text="rule rulesyntax service", number="priority", many="entrypoints middlewares")
_TLS = _switch(text="options certresolver", domains=[_DOMAIN])
_HTTP_BALANCER = _fields(
    text="serverstransport strategy",
    flag="passhostheader",
    server=_fields(text="scheme url", flag="preservepath", number="port weight"),
    sticky=_switch(cookie=_switch(text="name samesite path domain", flag="secure httponly", number="maxage")),
    responseforwarding=_fields(time="flushinterval"),
    healthcheck=_fields(
        text="scheme mode path method hostname",
        flag="followredirects",
        number="status port",
        time="interval unhealthyinterval timeout",
        headers=_HEADERS,
    ),
)
_TCP_BALANCER = _fields(
    text="serverstransport",
    server=_fields(flag="tls", number="port"),
    proxyprotocol=_switch(number="version"),
)
_TCP_MIDDLEWARE = {
    "inflightconn": _fields(number="amount"),
    "ipallowlist": _fields(many="sourcerange"),
    "ipwhitelist": _fields(many="sourcerange"),
}
# A task has one address, whichever its networks, so these two have nothing to choose.
_PROVIDER = _fields(text="network", flag="lbswarm allownonrunning")
FIELDS: Tree = {
    "enable": "flag",
    "docker": _PROVIDER,
    "swarm": _PROVIDER,
    "http": {
        "routers": _named(
            _ROUTER | {"tls": _TLS, "observability": _fields(flag="accesslogs metrics tracing")}
        ),
        "services": _named({"loadbalancer": _HTTP_BALANCER}),
        "middlewares": _named(_HTTP_MIDDLEWARE),
    },
    "tcp": {
        "routers": _named(_ROUTER | {"tls": _TLS | {"passthrough": "flag"}}),
        "services": _named({"loadbalancer": _TCP_BALANCER}),
        "middlewares": _named(_TCP_MIDDLEWARE),
    },
    "udp": {
        "routers": _named(_fields(text="service", many="entrypoints")),
        "services": _named({"loadbalancer": {"server": _fields(number="port")}}),
    },
}


def labels_of(spec: ServiceSpec) -> dict[str, str]:
    """Empty for a service that Traefik is not to hear of. Compose and Swarm keep them in different places."""
    labels = {k: v for k, v in (spec.task.labels | spec.labels).items() if k.lower().startswith(_PREFIX)}
    is_off = any(
        k.lower() == "traefik.enable" and _BOOLEANS.get(v.lower()) is False for k, v in labels.items()
    )
    return {} if is_off else labels


def routes_of(spec: ServiceSpec) -> Tree:
    """With the defaults of Traefik's own Docker provider. It is shared, so copy it before changing it."""
    labels = labels_of(spec)
    if not labels:
        return {}
    return _complete(
        spec.name, tuple(labels.items()), first_port(spec.task, "tcp"), first_port(spec.task, "udp")
    )


@lru_cache(maxsize=4096)
def _complete(name: str, labels: tuple[tuple[str, str], ...], tcp_port: int, udp_port: int) -> Tree:
    read = _read_labels(dict(labels))
    tree = {protocol: read[protocol] for protocol in _PROTOCOLS if protocol in read}
    if not tree and read.get("enable"):
        tree = {"http": {"routers": {name: {}}}}
    for protocol, section in tree.items():
        routers = section.get("routers", {})
        if any("service" not in router for router in routers.values()) and "services" not in section:
            section["services"] = {name: {"loadbalancer": {}}}
        for key, router in routers.items():
            if "service" not in router and len(section["services"]) > 1:
                raise Invalid(f"the router {key} must name one of its services")
            router.setdefault("service", next(iter(section.get("services", ())), ""))
            if protocol == "http":
                router.setdefault("rule", f"Host(`{name}`)")
        for key, each in section.get("services", {}).items():
            server = each["loadbalancer"].setdefault("server", {})
            port = server.setdefault("port", udp_port if protocol == "udp" else tcp_port)
            if not (0 < port < 65536 or "url" in server):
                raise Invalid(
                    f"it needs a port in traefik.{protocol}.services.{key}.loadbalancer.server.port"
                )
    return tree


def _read_labels(labels: Mapping[str, str]) -> Tree:
    tree: Tree = {}
    # In order, so that `tls=false` comes before what it turns off.
    for label, value in sorted(labels.items(), key=lambda item: item[0].lower()):
        try:
            _put(tree, FIELDS, label.split(".")[1:], value)
        except Invalid as error:
            raise Invalid(f"the label {label} {error.message}") from None
    tidied: Tree = _tidy(tree)
    return tidied


def _put(tree: Tree, fields: Tree, path: list[str], value: str) -> None:
    if len(path) > _DEEPEST:
        raise Invalid("has too many parts")
    key, kind, index = _look_up(fields, path[0])
    if index is not None:
        tree, key = tree.setdefault(key, _List()), f"{index:03}"
    if kind == "free":
        kind = _named("free") if path[1:] else "many" if "," in value else "text"
    if path[1:] and isinstance(kind, dict):
        if isinstance(inner := tree.setdefault(key, {}), dict):
            _put(inner, kind, path[1:], value)
    elif path[1:]:
        raise Invalid(f"goes on past {path[0]}, which takes a value")
    elif not isinstance(kind, dict):
        tree[key] = _convert(kind, value)
    elif _SWITCH in kind:
        tree[key] = {} if _convert("flag", value) else None
    else:
        raise Invalid(f"ends at {path[0]}, which has fields")


def _look_up(fields: Tree, word: str) -> tuple[str, Any, int | None]:
    """The key to store it under, its kind, and its place if it is an item of a list."""
    if "*" in fields and word.isprintable() and word and not set(word) & set("@:[]"):
        return word, fields["*"], None
    indexed = _INDEXED.fullmatch(word)
    key = (indexed[1] if indexed else word).lower()
    kind = None if key in (_SWITCH, "*") else fields.get(key)
    if indexed and (kind == "many" or isinstance(kind, list)):
        return key, "text" if kind == "many" else kind[0], int(indexed[2])
    if kind is None or indexed or isinstance(kind, list):
        raise Invalid(f"has {word!r} where Traefik 3 has no such field")
    return key, kind, None


def _convert(kind: str, value: str) -> object:
    if kind == "many":
        return _List({f"{n:03}": item.strip() for n, item in enumerate(value.split(",")) if item.strip()})
    if kind == "flag" and value.lower() not in _BOOLEANS:
        raise Invalid(f"takes true or false, not {value!r}")
    if kind == "number" and not _INTEGER.fullmatch(value):
        raise Invalid(f"takes a whole number, not {value!r}")
    if kind == "time" and not _DURATION.fullmatch(value):
        raise Invalid(f"takes a time such as 10s, not {value!r}")
    return _BOOLEANS[value.lower()] if kind == "flag" else int(value) if kind == "number" else value


class _List(dict[str, Any]):
    """Its items may come in any order, each in a label of its own."""


def _tidy(tree: Any, fields: Any = FIELDS) -> Any:
    """Traefik takes an empty table only where that is a switch, and nowhere an empty list."""
    if isinstance(tree, _List):
        items = (_tidy(tree[key], fields[0] if isinstance(fields, list) else None) for key in sorted(tree))
        return list(filter(None, items))
    if not isinstance(tree, dict):
        return tree
    kept = {}
    for key, value in tree.items():
        kind = fields.get("*", fields.get(key)) if isinstance(fields, dict) else None
        value = _tidy(value, kind)
        may_be_empty = isinstance(kind, dict) and (_SWITCH in kind or "entrypoints" in kind)  # Or a router.
        if value is not None and (may_be_empty or value not in ({}, [])):
            kept[key] = value
    return kept
