import json

import pytest
from click.testing import CliRunner

from orlop.cli.size import size

TYPES = """
types:
  - {name: small, resources: {cpu: 2, memory: 4G}, price: 1}
  - {name: large, resources: {cpu: 4, memory: 8G}, price: 3, labels: {disk: ssd}}
"""


def service(cpus, replicas=1, deploy=None, **keys):
    reserving = {"resources": {"reservations": {"cpus": str(cpus)}}}
    return {"image": "x", "deploy": reserving | (deploy or {"replicas": replicas}), **keys}


@pytest.fixture
def run(tmp_path):
    def run(services, *flags, types=TYPES):
        (tmp_path / "compose.yaml").write_text(json.dumps({"services": services, "volumes": {"data": None}}))
        (tmp_path / "types.yaml").write_text(types)
        given = ["--types", str(tmp_path / "types.yaml")] if types else []
        return CliRunner().invoke(size, ["-f", str(tmp_path / "compose.yaml"), "-p", "shop", *given, *flags])

    return run


def nodes(result):
    return [(node["type"], node["services"]) for node in json.loads(result.stdout)["nodes"]]


def test_it_prints_the_cheapest_fleet(run):
    db = service(1, deploy={"placement": {"constraints": ["node.labels.disk == ssd"]}})
    result = run({"web": service(1, 7), "db": db})
    assert result.exit_code == 0
    assert result.stdout == (
        "NODES  TYPE   EACH HAS             PRICE  EACH RUNS\n"
        "1      large  cpu=4, memory=8 GiB  3      1 db, 3 web\n"
        "2      small  cpu=2, memory=4 GiB  2      2 web\n"
        "\n3 nodes for 5, with 100% of cpu reserved\n"
    )


def test_a_global_service_is_on_every_node(run):
    logs = service(0.75, deploy={"mode": "global"})
    assert nodes(run({"logs": logs, "encode": service(1.5)}, "--json")) == [
        ("large", {"encode": 1, "logs": 1})
    ]
    assert nodes(run({"logs": logs}, "--json")) == [("small", {"logs": 1})]


def test_services_that_share_a_volume_share_a_node(run):
    mounts = {"volumes": ["data:/data"]}
    assert nodes(run({"a": service(2, **mounts), "b": service(1, 2, **mounts)}, "--json")) == [
        ("large", {"a": 1, "b": 2})
    ]
    result = run({"a": service(0.001, 20_000, **mounts)})
    assert result.exit_code == 1
    assert (
        "16,000 replicas of a left out: it must share a node with all else that uses shop_data"
        in result.stderr
    )


def test_what_fits_nowhere_fails_it_with_the_reason(run):
    result = run({"huge": service(5), "web": service(1)}, "--json")
    assert (result.exit_code, nodes(result)) == (1, [("small", {"web": 1})])
    assert "1 replica of huge left out: it fits no machine type: large is short of cpu" in result.stderr


def test_without_types_it_uses_generic_ones_and_says_what_reserves_nothing(run):
    result = run({"web": service(3, 2), "idle": {"image": "x"}}, "--json", types="")
    assert nodes(result) and "generic" in result.stderr and "take no room: idle" in result.stderr
