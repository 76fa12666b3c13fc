"""Runs schemathesis against a real local cluster: `python -m fuzz.api [OPTIONS OF schemathesis run]`.

It fails on any 5xx, and on any answer whose status, type or body the OpenAPI document does not allow.
"""

import json
import os
import subprocess
import sys
import urllib.request

from orlop.client import Client
from tests.conftest import ROOT
from tests.local.harness import Local, sleeper

CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
)


def fuzz(*options: str) -> int:
    with Local() as cluster:
        cluster.orlop("local", "start", "--nodes", "2", "--cpus", "2")
        cluster.up("shop", web=sleeper(2, cpus=0.1))
        token = (cluster.home / "local/server/admin.token").read_text().strip()
        url = Client(token=token).url
        request = urllib.request.Request(
            f"{url}/v1/openapi.json", headers={"Authorization": f"Bearer {token}"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            document = cluster.write("openapi.json", json.dumps(json.load(answer)))
        settings = {"SCHEMATHESIS_HOOKS": "fuzz.api_hooks", "PYTHONPATH": str(ROOT), "NO_PROXY": "*"}
        command = [sys.executable, "-m", "schemathesis.cli", "run", str(document), "--url", url]
        command += ["--checks", ",".join(CHECKS), "--suppress-health-check", "all", *options]
        environment = os.environ | settings | {"ORLOP_TOKEN": token}
        return subprocess.run(command, cwd=cluster.folder, env=environment).returncode


if __name__ == "__main__":
    sys.exit(fuzz(*sys.argv[1:]))
