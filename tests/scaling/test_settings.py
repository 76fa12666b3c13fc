"""The scaling file, and `x-orlop.autoscale`."""

import re

import pytest

from orlop.model.errors import Invalid
from orlop.model.scaling import Group, MachineSpec, Scaling
from orlop.model.settings_file import as_yaml, read_scaling
from orlop.model.spec import Autoscale
from tests.compose.support import problems, web
from tests.conftest import ROOT

TYPES = "provider: local\ntypes: [{name: m, resources: {cpu: 4, memory: 8G}, labels: {disk: ssd}}]\n"


def read(tmp_path, text):
    path = tmp_path / "pool.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_scaling(path)


def test_units_and_text_are_read_by_their_field_and_written_back(tmp_path):
    text = """
        provider: command
        settings: {spawn_command: [run, "{slots}"], memory: 2048, flag: no}
        types: [{name: m, resources: {cpus: 4, memory: 1.5Gi}, labels: {ssd: no, os: 22.10}, price: 0.19}]
        idle_time: 1m30s
        groups: [{constraints: [node.labels.ssd == no], max_slots: 8, wait_time: 0}]
    """
    expected = Scaling(
        "command",
        {"spawn_command": ["run", "{slots}"], "memory": "2048", "flag": "no"},
        (MachineSpec("m", {"cpu": 4, "memory": 1.5 * 2**30}, {"ssd": "no", "os": "22.10"}, 0.19),),
        idle_time_s=90,
        groups=(Group(("node.labels.ssd == no",), max_slots=8, wait_time_s=0),),
    )
    assert read(tmp_path, text) == expected
    assert read(tmp_path, as_yaml(expected)) == expected
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(tmp_path, text.replace("\n", "\r\n").encode(encoding)) == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("min_slots: 9\nmax_slots: 8", "min_slots, 9, is above its max_slots, 8"),
        ("spare_slots: 9\nmax_slots: 8", "spare_slots, 9, is above its max_slots, 8"),
        ("max_slots: 2", "less than any machine type has"),
        ("min_slots: 9\nmax_nodes: 2", "more than max_nodes can hold"),
        ("min_nodes: 3\nmax_slots: 8", "would have more than max_slots"),
        ("groups: [{constraints: [node.labels.disk == hdd]}]", "no machine type has the labels"),
        ("max_slots: 8\ngroups: [{constraints: [node.labels.disk == ssd], min_slots: 12}]", "is above its"),
        ("groups: [{constraints: []}]", "a group has no constraints"),
        ("by_count: {max_tasks: 5}\nby_memory: {}", "both set"),
        ("by_memory: {largest_task: 9G}", "no machine type has the memory"),
        ("scale_down_ratio: 1", "must be above 1"),
        ("waive: [gpu]", "cannot be waived"),
        ("waive: [memroy]", "no machine type has"),
        ("boot_timeout: 0", "no machine could join"),
        ("max_node: 3", "pool.yaml:3: max_node: unknown key. Did you mean max_nodes"),
        ("max_nodes: -1", "not a number of 0 or more"),
        ("max_nodes: 1\nmax_nodes: 2", "pool.yaml:4: max_nodes: this key is repeated"),
        ("max_nodes:\xa03\nheal: no", "It has no-break spaces"),
        ("slot: {memory: 512}", "Give its unit"),
        ("slot: {cpu: 1e-300}", "Give at least 0.001"),
        ("slot: {gpu: 1.5}", "neither a share of one nor whole ones"),
        ("slot: {'': 1}", "a resource with no name"),
        ("by_count: {max_tasks: 1e30}", "max_tasks of by_count"),
        (r'zones: ["\UFFFFFFFF"]', "is not a character"),
        (r'zones: ["\ud800"]', "pool.yaml:3: zones[0]: an escape"),
        (r'settings: {"a\0": b}', "pool.yaml:3: settings: an escape"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(Invalid, match=re.escape(cause)):
        read(tmp_path, TYPES + text)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("resources: {cpu: 1, '': 1}", "with no name"),
        ("resources: {cpu: 1}, labels: {'': x}", "with no name"),
        ("resources: {cpu: 1}, drivers: [dokcer]", "the unknown driver 'dokcer'"),
    ],
)
def test_a_type_that_no_node_could_be_is_refused(tmp_path, keys, cause):
    with pytest.raises(Invalid, match=cause):
        read(tmp_path, f"provider: local\ntypes: [{{name: m, {keys}}}]")


def test_types_have_a_price_all_or_none(tmp_path):
    with pytest.raises(Invalid, match=re.escape("types[1]: this type has no price")):
        read(
            tmp_path,
            "provider: a\ntypes: [{name: m, resources: {cpu: 4}, price: 9}, {name: n, resources: {cpu: 8}}]",
        )


def test_the_manual_names_every_setting_and_its_first_example_loads(tmp_path):
    manual = (ROOT / "docs/autoscaling.md").read_text()
    for field in Scaling.__struct_fields__:
        assert f"`{field.removesuffix('_s')}`" in manual
    assert read(tmp_path, re.search("```yaml\n(.*?)```", manual, re.S)[1]).max_nodes == 4


def test_autoscale_in_a_compose_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spec = web(
        "cpus: 2\nmem_limit: 1g\nx-orlop: {autoscale: {min: 2, max: 9, cpu: 70%, memory: 80 %, window: 1m}}"
    )
    assert spec.autoscale == Autoscale(9, 2, {"cpu": 0.7, "memory": 0.8}, 60)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("x-orlop: {autoscale: {max: 9, cpu: 70}}", "a percentage such as 70%"),
        ("x-orlop: {autoscale: {cpu: 70%}}", "max"),
        ("x-orlop: {autoscale: {max: 9}}", "needs a target"),
        ("x-orlop: {autoscale: {min: 3, max: 2, cpu: 70%}}", "must be from 1 to its max"),
        ("x-orlop: {autoscale: {max: 9, memory: 70%}}", "a reservation or limit"),
        ("x-orlop: {autoscale: {max: 9, cpu: 0%}}", "must be from 1%"),
        ("x-orlop: {autoscale: {max: 9, cpu: 70%}}\ndeploy: {mode: global}", "only a replicated service"),
    ],
)
def test_a_bad_autoscale_is_refused(tmp_path, monkeypatch, keys, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in "\n".join(problems(web, f"cpus: 2\n{keys}"))
