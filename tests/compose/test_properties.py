"""What holds for every key, and for any input."""

import json
import random
import shutil
from contextlib import suppress
from copy import deepcopy
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orlop.compose import ComposeError, load_project, scalars, schema, syntax, translate
from orlop.compose.extension import SERVICE_EXTENSION
from orlop.compose.problems import Report
from orlop.compose.shapes import List, Record, Table
from orlop.model.spec import Deployment
from tests.compose.support import ENVIRON, EVERY_KEY, load

SEEDED = settings(derandomize=True, deadline=None, database=None)
ODD = [None, "", [], {}, [None], [{}], {"a": None}, -1, 0, 1.5, 10**30, True, "a", "${", "\0", "-1s", "web"]


ALREADY_SO = {
    "configs.settings.name",  # These two name objects in an engine, where Orlop makes none.
    "secrets.password.name",
    "models.llm.context_size",  # The warning is at the service that uses the model.
    "models.llm.name",
    "models.llm.runtime_flags",
    "networks.back.attachable",  # Every network is.
    "services.db.deploy.resources.reservations.devices[0].driver",  # Counted GPUs are NVIDIA's.
    "services.migrate.profiles",  # One of them is active.
}


def plain(node):
    if isinstance(node.value, dict):
        return {key: plain(item) for key, item in node.value.items()}
    if isinstance(node.value, list):
        return [plain(item) for item in node.value]
    return str(node.value) if isinstance(node.value, scalars.Timestamp) else node.value


@pytest.fixture
def sample(folder):
    shutil.copytree(EVERY_KEY, folder, dirs_exist_ok=True)
    return plain(syntax.parse(Path("compose.yaml").read_text(), "", Report())[0])


def outcome(document):
    Path("compose.yaml").write_text(json.dumps(document))
    project = load_project(environ=ENVIRON)
    translation = translate(project, local=False)
    warned = {warning.place.key for warning in (*project.warnings, *translation.warnings)}
    return translation.deployment, translation.builds, warned


def keys_of(shape, value, path=()):
    """The path of each key that is written, with the record that knows it."""
    if isinstance(shape, Record) and isinstance(value, dict):
        for key in value.keys() & shape.fields.keys():
            yield (*path, key), shape
            yield from keys_of(shape.fields[key], value[key], (*path, key))
    elif isinstance(shape, Table) and isinstance(value, dict):
        for name, item in value.items():
            yield from keys_of(shape.entry, item, (*path, name))
    elif isinstance(shape, List) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from keys_of(shape.item, item, (*path, index))


def parent_of(path, document):
    for key in path[:-1]:
        document = document[key]
    return document


def dotted(path):
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)[1:]


def test_the_sample_has_every_key_of_a_service(sample):
    records = (schema.SERVICE, schema.BUILD, schema.SERVICE.fields["deploy"], SERVICE_EXTENSION)
    written = {(id(record), path[-1]) for path, record in keys_of(schema.FILE, sample)}
    unwritten = [key for record in records for key in record.fields if (id(record), key) not in written]
    assert unwritten == ["provider"]  # Which cannot be deployed.


@pytest.mark.slow
def test_no_key_is_ignored_in_silence(sample):
    """Without any one key, the deployment must differ, unless that key is warned about."""
    whole = outcome(sample)
    silent = []
    for path, _ in keys_of(schema.FILE, sample):
        if not any(dotted(path[:length]) in whole[2] for length in range(1, len(path) + 1)):
            document = deepcopy(sample)
            del parent_of(path, document)[path[-1]]
            with suppress(ComposeError):
                if outcome(document) == whole:
                    silent.append(dotted(path))
    assert set(silent) == ALREADY_SO


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_odd_values_give_a_valid_deployment_or_errors_with_places(sample, seed):
    chance = random.Random(seed)
    paths = sorted((path for path, _ in keys_of(schema.FILE, sample)), key=dotted)
    for path in chance.sample(paths, 50):
        document = deepcopy(sample)
        parent_of(path, document)[path[-1]] = chance.choice(ODD)
        try:
            deployment = outcome(document)[0]
        except ComposeError as error:
            assert all(problem.place.line and problem.place.key for problem in error.problems)
        else:
            assert msgspec.json.decode(msgspec.json.encode(deployment), type=Deployment) == deployment


def test_the_printed_yaml_loads_as_the_same_project(sample):
    project = load_project(environ=ENVIRON)
    again = load(project.to_yaml())
    assert again.config() == project.config()
    assert translate(again, local=False).builds == translate(project, local=False).builds


@SEEDED
@given(st.text() | st.text("0123456789.:_-+exoTn \n", max_size=10))
def test_printed_text_reads_back_as_the_same_text(text):
    [document] = syntax.parse(syntax.dump({text: [text]}), "", Report())
    assert plain(document) == {text: [text]}


@SEEDED
@given(
    st.lists(st.sampled_from([*"[]{},\"'|>#?\t\n\0é", ": ", "- ", "\n  ", "&a ", "*a", "<<", "!!int ", "a"]))
)
def test_any_text_gives_nodes_or_an_error_with_a_line(pieces):
    try:
        syntax.parse("".join(pieces), "file", Report())
    except ComposeError as error:
        assert all(problem.place.line for problem in error.problems)
