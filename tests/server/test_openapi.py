import json
from typing import Any

import msgspec
import pytest
from openapi_spec_validator import validate

from fuzz.api import fuzz
from orlop.server.api import ROUTES
from orlop.server.openapi import build_document
from orlop.server.openapi.handlers import signature_of
from orlop.server.term import leaders_app
from tests.control.harness import service


@pytest.fixture(scope="module")
def document():
    return build_document(ROUTES)


def test_every_route_is_described(document):
    faults = []
    for route in ROUTES:
        answer, name = signature_of(route.handler).answer, f"{route.method} {route.path}"
        summary = (route.handler.__doc__ or "").partition("\n")[0]
        if not summary.endswith(".") or len(summary) > 80:
            faults.append(f"{name}: its docstring must begin with a summary of up to 80 characters")
        if answer in (msgspec.Raw, object, Any) or "aiohttp" in str(answer):
            faults.append(f"{name}: its answer cannot be told; see orlop.server.openapi.handlers")
    for operation in (one for methods in document["paths"].values() for one in methods.values()):
        unknown = [one["name"] for one in operation.get("parameters", ()) if not one["description"]]
        faults += [f"the parameter {name} is not in orlop.server.openapi.words" for name in unknown]
    assert not faults, "\n".join(faults)


async def test_it_is_valid_and_has_every_route_that_is_served(server):
    served = json.loads((await server.request("GET", "/v1/openapi.json", server.token))[1])
    validate(served)
    routes = leaders_app(server.context).router.routes()
    answered = {(r.method.lower(), r.resource.canonical) for r in routes if r.method != "HEAD"}
    described = {(method, path) for path, methods in served["paths"].items() for method in methods}
    assert answered ^ described == {("get", "/"), ("get", "/ui/{file}")}


def test_bodies_answers_and_queries_are_read_from_the_handlers(document):
    scale = document["paths"]["/v1/apps/{app}/scale"]["post"]
    assert scale["requestBody"]["content"]["application/json"]["schema"]["$ref"].endswith("/ScaleRequest")
    assert scale["responses"]["200"]["content"]["application/json"]["schema"]["$ref"].endswith("/Changes")
    assert [one["name"] for one in scale["parameters"]] == ["app", "Idempotency-Key"]
    # These are asked for by a class that the handler makes.
    logs = document["paths"]["/v1/apps/{app}/logs"]["get"]["parameters"]
    assert {one["name"]: one["schema"]["type"] for one in logs if one["in"] == "query"} == {
        "follow": "boolean",
        "service": "array",
        "since": "number",
        "tail": "number",
        "task": "string",
    }


async def test_an_integer_that_the_store_cannot_hold_is_refused(server):
    body = {"deployment": {"app": {"name": "shop", "services": [msgspec.to_builtins(service("web"))]}}}
    body["deployment"]["app"]["services"][0]["placement"] = {"priority": -(2**70)}
    status, problem = await server.request("PUT", "/v1/apps/shop", server.token, json=body)
    assert status == 400 and b"64 bits" in problem


@pytest.mark.slow
def test_schemathesis_finds_no_fault_and_no_answer_outside_the_document():
    assert fuzz("--phases", "fuzzing", "--max-examples", "4", "--seed", "1", "--no-shrink") == 0
