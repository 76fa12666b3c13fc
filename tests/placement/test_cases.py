"""The cases drawn from earlier schedulers, run as a user would run them."""

import json
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "scripts" / "cases"
ALL = json.loads(Path(__file__).with_name("cases.json").read_text())["cases"]
CASES = [case for case in ALL if case["policy"] != "autoscale"]


def run(folder, cases):
    path = folder / "cases.json"
    path.write_text(json.dumps({"version": 1, "cases": cases}))
    return subprocess.run([SCRIPT, path], capture_output=True, text=True)


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    blind = [{key: value for key, value in case.items() if key != "expect"} for case in ALL]
    return run(tmp_path_factory.mktemp("cases"), blind)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, result):
    outcome, expect = json.loads(result.stdout)[case["id"]], case["expect"]
    assert outcome.keys() == expect.keys()
    for key, value in outcome.items():
        assert value in expect[key] if key in ("added", "removed") else value == expect[key], case["why"]


@pytest.mark.parametrize("case", [case for case in ALL if case not in CASES], ids=lambda case: case["id"])
def test_autoscale_case(case, result):
    groups = json.loads(result.stdout)[case["id"]]["groups"]
    for group, expect in zip(groups, case["expect"]["groups"], strict=True):
        assert group["destroy"] in map(sorted, expect["destroy"]), case["why"]
        assert group == expect | {"destroy": group["destroy"]}, case["why"]


def test_each_set_of_labels_and_each_limit_is_sized_on_its_own(tmp_path):
    case = {
        "id": "labelled",
        "policy": "autoscale",
        "options": {"limits": [{"labels": {"disk": "ssd"}, "slots_min_limit": 3}]},
        "nodes": [{"name": "a", "capacity": {"cores": 2}, "labels": {"image": "old"}, "idle_for": 500}],
        "requests": [{"count": 2, "waited": 9, "labels": {"image": "new"}, "resources": {"cores": 1}}],
    }
    assert json.loads(run(tmp_path, [case]).stdout)["labelled"]["groups"] == [
        {"labels": {"disk": "ssd"}, "slots_delta": 3, "destroy": []},
        {"labels": {"image": "old"}, "slots_delta": -2, "destroy": ["a"]},
        {"labels": {"image": "new"}, "slots_delta": 2, "destroy": []},
    ]


def test_outcomes_that_the_file_has_no_case_for(tmp_path):
    too_many = {
        "id": "too-many",
        "policy": "remove",
        "nodes": [{"name": "a"}],
        "instances": [{"node": "a", "count": 1, "app": "shop"}],
        "requests": [{"count": 2, "app": "shop"}],
    }
    bad_hint = {
        "id": "bad-hint",
        "policy": "dense-pack",
        "nodes": [{"name": "a"}],
        "requests": [{"count": 1, "dense_pack": "perhaps"}],
    }
    undeclared = {
        "id": "undeclared",
        "policy": "segregated",
        "options": {"max_memory_ratio": 0.7},
        "nodes": [{"name": "a", "capacity": {"memory": 10}}, {"name": "b"}],
        "requests": [{"count": 4, "app": "shop", "resources": {"memory": 7}}],
    }
    assert json.loads(run(tmp_path, [too_many, bad_hint, undeclared]).stdout) == {
        "too-many": {"refused": True},
        "bad-hint": {"refused": True},
        "undeclared": {"added": {"a": 1, "b": 3}, "unplaced": 0},
    }


def test_a_file_of_another_shape_is_bad_usage(tmp_path):
    result = run(tmp_path, [{"id": "x"}])
    assert (result.returncode, result.stdout) == (2, "")
    assert "is not a file of cases" in result.stderr
