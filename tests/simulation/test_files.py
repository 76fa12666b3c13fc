"""Traces, node files and faults, as people write them."""

import pytest

from orlop.model.errors import Invalid
from orlop.simulation.faults import Fault, Targets, read_faults
from orlop.simulation.fleets import Fleet
from orlop.simulation.traces import Arrival, read_trace
from tests.simulation.support import GIB, fleet_of

CLEAN = "name,arrive,lifetime,count,cpus,memory\nweb,0,90,1200,0.5,1.5G\ndb,60,,1,2,4G\n"
READ = [
    Arrival(0, {"cpu": 0.5, "memory": 1.5 * GIB}, 90, 1200, "web"),
    Arrival(60, {"cpu": 2, "memory": 4 * GIB}, None, 1, "db"),
]
SAVED = {
    "clean": CLEAN,
    "Excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Unicode text": CLEAN.replace(",", "\t").encode("utf-16"),
    "German": "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200", '"1,200"'),
    "title, notes and gaps": 'Work plan,,\n\n# a "note\n' + CLEAN.replace("\ndb", '\n,,,\n# so "\ndb'),
    "joined": CLEAN.replace("\ndb", "\n" + CLEAN.partition("\n")[0] + "\ndb"),
    "padded": CLEAN.replace(",", " , ").replace("\n", " ,\n"),
    "other headings, out of order": (
        "Memory (GB),vCPUs,Replicas,Duration,Arrival,Name\n4,2,,,1m,db\n1.5 GB,.5,1200,0:01:30,0,web"
    ),
    "dates": (
        "name,arrive,depart,count,cpus,memory\n"
        "web,2025-01-31T12:00:00Z,2025-01-31 13:01:30+01:00,1200,0.5,1536M\ndb,2025-01-31 12:01,,1,2,4g"
    ),
}


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="t.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return (tmp_path / name).relative_to(tmp_path)

    return write


def nodes_in(path):
    fleet = Fleet()
    fleet.add_file(path, pytest.fail)
    return fleet


@pytest.mark.parametrize("way", SAVED)
def test_a_trace_reads_the_same_however_it_was_saved(save, way):
    assert read_trace(save(SAVED[way]), pytest.fail) == READ


def test_what_is_left_out_is_warned_about(save):
    warnings = []
    arrivals = read_trace(save("name,cpus,lifetime,priorty\na,1,NaN,1\nTotal,1,,\n"), warnings.append)
    assert arrivals == [Arrival(0, {"cpu": 1}, name="a")]
    assert warnings == [
        "t.csv:1: the column 'priorty' is not known, and is left out. Did you mean priority?",
        "t.csv:2: lifetime: 'NaN' is read as an empty cell, here and below",
        "t.csv:3: 'Total' is taken for a row of totals, and is left out",
    ]


def test_the_columns_of_the_public_traces_are_known(save):
    azure = save("arrive_s,batch,vcpus,memory_gb,lifetime_s,count\n300,7,2,3.5,900,5\n")
    assert read_trace(azure, pytest.fail) == [Arrival(300, {"cpu": 2, "memory": 3.5 * GIB}, 900, 5)]
    alibaba = save(
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,qos,pod_phase,"
        "creation_time,deletion_time,scheduled_time\np,1500,2048,1,250,T4|A10,LS,Running,10,100,30\n"
    )
    resources, models = {"cpu": 1.5, "memory": 2 * GIB, "gpu": 0.25}, ("node.labels.model in (T4, A10)",)
    assert read_trace(alibaba, pytest.fail) == [Arrival(10, resources, 70, name="p", constraints=models)]


def test_the_whole_gpu_trace_and_its_nodes_are_read(shared_data):
    folder = shared_data / "traces/openb"
    if not folder.exists():
        pytest.skip("needs data/csv of github.com/hkust-adsl/kubernetes-scheduler-simulator under ORLOP_DATA")
    assert len(read_trace(folder / "openb_pod_list_gpuspec33.csv", pytest.fail)) == 8152
    nodes = nodes_in(folder / "openb_node_list_all_node.csv").nodes.values()
    assert (len(nodes), sum(node.facts.resources.get("gpu", 0) for node in nodes)) == (1523, 6212)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("cpus\n1\n\n-2\n", "t.csv:4: cpus: '-2' is negative"),
        ("CPU\ninf\n", "t.csv:2: CPU: 'inf' is not a number"),
        ("cpus\n1e99\n", "t.csv:2: cpus: '1e99' is too large"),
        ("cpus,memory\n1,16\n", "t.csv:2: memory: '16' has no unit"),
        ("cpus;count\n1;1,200\n", "t.csv:2: count: '1,200' could be a fraction or a whole number"),
        ("cpus,count\n0,5,2\n", "t.csv:2: '2' lies beyond the last column"),
        ("cpus,count\n1,2.5\n", "t.csv:2: count: '2.5' is not a whole number"),
        ("cpus,count\n1,100001\n", "t.csv:2: count: 100001 replicas"),
        ("cpus,gpus\n1,1.5\n", "t.csv:2: gpus: 1.5 is neither"),
        ("cpus,arrive\n1,01/02/2024\n", "t.csv:2: arrive: '01/02/2024' is not a time"),
        ("cpus,arrive\n1,5\n1,2024-01-02\n", "t.csv:3: arrive: '2024-01-02' mixes dates"),
        ("arrive,depart\n9,5\n", "t.csv:2: depart: '5' is before"),
        ("cpus,kind\n1,cron\n", "t.csv:2: kind: 'cron' is not one of"),
        ("cpus,constraints\n1,zone ~ a\n", "t.csv:2: constraints: "),
        ("cpus,vcpus\n1,1\n", "t.csv:1: the columns 'cpus' and 'vcpus' mean the same"),
        ("1,2,3\n", "t.csv:1: '1,2,3' names no known column"),
        ("cpus\n", "t.csv has a header and no rows"),
        ("", "t.csv is empty"),
        (b"PK\3\4\0\0", "t.csv is not a text file"),
    ],
)
def test_a_bad_trace_is_refused_by_line_and_value(save, text, error):
    with pytest.raises(Invalid) as caught:
        read_trace(save(text))
    assert str(caught.value).startswith(error)


def test_nodes_are_the_same_in_csv_yaml_and_json(save):
    csv = "name,count,cpus,memory_gb,zones,label.region,resource.slots\nw,2,8,32,a b,na,5\n"
    yaml = "- {name: w, count: 2, cpus: 8, memory: 32G, zones: [a, b], labels: region=na, resource.slots: 5}"
    one = '{\n\t"name": "w-%d", "resources": {"slots": 5, "cpu": 8.0, "memory": 34359738368}, %s}'
    labels = '"labels": {"region": "na", "zone": "%s"}, "strangers": [{"id": "x"}], "reserved": {"cpu": 1}'
    json = f"[{one % (1, labels % 'a')}, {one % (2, labels % 'b')}]"
    fleet = nodes_in(save(csv))
    assert fleet.nodes["w-2"].facts.labels == {"region": "na", "zone": "b"}
    assert fleet.nodes["w-2"].facts.resources == {"cpu": 8, "memory": 32 * GIB, "slots": 5}
    assert fleet == nodes_in(save(yaml, "n.yaml")) == nodes_in(save(json, "nodes"))


def test_resources_in_yaml_may_be_spelt_as_in_compose(save):
    text = "pools: {p: {overcommit: {cpus: 2}}}\nnodes: [{name: a, resources: {cpus: 4, gpus: 1}}]"
    fleet = nodes_in(save(text, "n.yaml"))
    assert fleet.nodes["a"].facts.resources == {"cpu": 4, "gpu": 1}
    assert fleet.pools["p"].overcommit == {"cpu": 2}


def test_yaml_describes_pools(save):
    text = "pools:\n  gpu: {exclusive: true, overcommit: {cpu: 2}}\nnodes:\n- {name: a, cpus: 1, pool: gpu}"
    pool = nodes_in(save(text, "n.yaml")).pools["gpu"]
    assert (pool.exclusive, pool.overcommit) == (True, {"cpu": 2})


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("- name: a\n  cpus: 2\n  memory: lots\n", "n.yaml:3: memory: 'lots' is not a number"),
        ("- {name: a, cpus: 1}\n- {name: a, cpus: 1}\n", "n.yaml:2: there are two nodes named 'a'"),
        ("- {name: a b, cpus: 1}\n", "n.yaml:1: 'a b' cannot be the name of a node"),
        ("- {name: a}\n", "n.yaml:1: the node has no resources"),
        ("- {cpus: 1, count: 1e9}\n", "n.yaml:1: 1000000000 nodes are asked for"),
        ("- {cpus: 1, cpus: 2}\n", "n.yaml:1: 'cpus' is given twice"),
        ("- {cpus: 1, cores: 2}\n", "n.yaml:1: 'cpus' and 'cores' mean the same"),
        ("- {cpus: 1, gpus: 0.5}\n", "n.yaml:1: "),
        ("- a\n", "n.yaml:1: keys with values are expected"),
        ("- &a {cpus: *a}\n", "n.yaml:1: a plain value is expected"),
        ("nodes: []\npools:\n  p: {strategy: pak}\n", "n.yaml:3: pool p: 'pak' is not a strategy"),
        ("- {cpus: 1\n", "n.yaml:2: "),
    ],
)
def test_a_bad_node_file_is_refused_by_line_and_value(save, text, error):
    with pytest.raises(Invalid) as caught:
        nodes_in(save(text, "n.yaml"))
    assert str(caught.value).startswith(error)


TARGETS = Targets(fleet_of(3, zones="ab").nodes, {"shop/web", "shop/db", "blog/db"})


def test_a_fault_is_refused_when_there_are_no_nodes_to_name(save):
    with pytest.raises(Invalid, match="there is no node a"):
        read_faults(save("1m lose a"), Targets({}, ()))


def test_faults_are_read_from_a_file(save):
    assert read_faults(save("# Two.\r\n90  lose zone=a for 1h # Oh.\r\n\r\n2m kill shop/db.2"), TARGETS) == [
        Fault("90 lose zone=a for 1h", 90, "lose", ("n-1", "n-3"), 3600),
        Fault("2m kill shop/db.2", 120, "kill", service="shop/db", number=2),
    ]


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("1m loose n-1", "Did you mean lose?"),
        ("soon lose n-1", "'soon' is not a duration"),
        ("1m lose n-9", "there is no node n-9"),
        ("1m drain zone=c", "There are a, b."),
        ("1m lose n-1 5m", "[for DURATION]"),
        ("1m kill db", "Write blog/db or shop/db."),
        ("1m scale web=-1", "-1 replicas"),
    ],
)
def test_a_bad_fault_is_refused_by_line_and_value(save, line, error):
    with pytest.raises(Invalid) as caught:
        read_faults(save(f"0 restart-server\n{line}\n", "faults"), TARGETS)
    assert str(caught.value).startswith(f"faults:2: {line!r}: ") and error in str(caught.value)
