"""The OpenAPI document, made from the route table. A handler's docstring is its summary and description."""

import inspect
import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from orlop import __version__
from orlop.model.overview import Health
from orlop.model.users import ROLES
from orlop.model.views import Problem
from orlop.server.openapi.handlers import Signature, signature_of
from orlop.server.openapi.words import FAILURES, INTRODUCTION, PARAMETERS
from orlop.server.routing import Route

Json = dict[str, Any]

_PLACEHOLDER = re.compile(r"\{(\w+)(?::([^}]*))?\}")
_JSON = "application/json"
_BYTES = {"schema": {"type": "string", "format": "binary"}}
_NOTHING = {"type": "object", "maxProperties": 0}
_QUERY_SCHEMAS: dict[str, Json] = {
    "string": {"type": "string"},
    "boolean": {"type": "boolean"},
    "number": {"type": "number", "minimum": 0, "exclusiveMaximum": 2**53},
    "array": {"type": "array", "items": {"type": "string"}},
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A write that is repeated with the same key gets the first answer, and changes nothing.",
    "schema": {"type": "string", "maxLength": 128},
}


def build_document(routes: Sequence[Route]) -> Json:
    signatures = [signature_of(route.handler) for route in routes]
    schemas = _Schemas([Problem, Health, *(kind for s in signatures for kind in (s.body, s.answer))])
    paths: Json = {}
    for route, signature in zip(routes, signatures, strict=True):
        path = _PLACEHOLDER.sub(r"{\1}", route.path)
        paths.setdefault(path, {})[route.method.lower()] = _operation(route, signature, schemas)
    problem = {_JSON: {"schema": schemas.of(Problem)}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Orlop", "version": __version__, "description": INTRODUCTION},
        "security": [{"token": []}],
        "paths": paths | dict(_monitoring(schemas)),
        "components": {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
            "responses": {
                name: {"description": text, "content": problem} for name, text in FAILURES.values()
            },
            "schemas": schemas.components,
        },
    }


class _Schemas:
    """Made all at once, so that types of the same name in different modules are told apart."""

    def __init__(self, kinds: list[Any]) -> None:
        kinds = [kind for kind in dict.fromkeys(kinds) if kind is not None]
        found, self.components = msgspec.json.schema_components(
            kinds, ref_template="#/components/schemas/{name}"
        )
        self._by_kind = dict(zip(kinds, found, strict=True))

    def of(self, kind: Any) -> Json:
        return _NOTHING if kind is None else self._by_kind[kind]


def _operation(route: Route, signature: Signature, schemas: _Schemas) -> Json:
    summary, _, more = (inspect.getdoc(route.handler) or "").partition("\n")
    needs = f"the role `{route.role}`" if route.role in ROLES else f"a {route.role} token"
    module = route.handler.__module__.rpartition(".")[2]
    operation = {
        "operationId": f"{module}_{route.handler.__name__}",
        "tags": [module],
        "summary": summary.removesuffix("."),
        "description": f"{more.strip()}\n\nIt needs {needs}.".lstrip(),
        "x-orlop-role": route.role,
        "parameters": list(_parameters(route, signature)),
        "responses": _success(signature, schemas) | _failures(*FAILURES),
    }
    if signature.body:
        operation["requestBody"] = {"content": {_JSON: {"schema": schemas.of(signature.body)}}}
    elif signature.streams.takes:
        operation["requestBody"] = {"required": True, "content": {signature.streams.takes: _BYTES}}
    return operation


def _parameters(route: Route, signature: Signature) -> Iterator[Json]:
    for name, pattern in _PLACEHOLDER.findall(route.path):
        choices = {"enum": pattern.split("|")} if re.fullmatch(r"[\w|-]+", pattern) else {"minLength": 1}
        yield _parameter(name, "path", {"type": "string", **choices}) | {"required": True}
    for name, kind in signature.query.items():
        yield _parameter(name, "query", _QUERY_SCHEMAS[kind])
    if signature.is_idempotent:
        yield _IDEMPOTENCY_KEY


def _parameter(name: str, place: str, schema: Json) -> Json:
    return {"name": name, "in": place, "description": PARAMETERS.get(name, ""), "schema": schema}


def _success(signature: Signature, schemas: _Schemas) -> Json:
    gives = signature.streams.gives
    if gives == "websocket":
        return {"101": {"description": "A WebSocket, whose messages are internal."}}
    if gives and signature.answer is None:
        return {"200": {"description": "A stream.", "content": {gives: _BYTES}}}
    schema = schemas.of(signature.answer)
    if gives:
        lines = {gives: {"schema": {"type": "array", "items": schema}}}
        return {"200": {"description": "A stream, with one item on each line.", "content": lines}}
    return {"200": {"description": "Done.", "content": {_JSON: {"schema": schema}}}}


def _failures(*statuses: int) -> Json:
    return {str(status): {"$ref": f"#/components/responses/{FAILURES[status][0]}"} for status in statuses}


def _monitoring(schemas: _Schemas) -> Iterator[tuple[str, Json]]:
    """These are outside the route table, since a standby answers them too."""
    health = {"200": {"description": "It is.", "content": {_JSON: {"schema": schemas.of(Health)}}}}
    metrics = {"200": {"description": "Prometheus's text format.", "content": {"text/plain": {}}}}
    for name, summary, rest in (
        ("healthz", "Ask whether this server is alive", {"responses": health, "security": []}),
        (
            "readyz",
            "Ask whether this server can serve",
            {"responses": health | _failures(503), "security": []},
        ),
        ("metrics", "Get this server's metrics", {"responses": metrics | _failures(401, 403, 503)}),
    ):
        yield f"/{name}", {"get": {"operationId": name, "tags": ["monitoring"], "summary": summary, **rest}}
