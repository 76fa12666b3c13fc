from pathlib import Path

import pytest
from click.testing import CliRunner

from orlop.cli.swarm import _read, autoscale
from orlop.model.errors import Invalid
from orlop.model.scaling import Group

EVERY_KEY = """
containers:
  plain: {type: docker}
  ie:
    type: docker_swarm
    host: [a.test:2375, unix:///x.sock]
    image: busybox
    cpus: 0.5
    node_prefix: ie-
    service_create_image_constraint: yes
    manager_conf:
      service_wait_count_limit: 1
      service_wait_time_limit: 7
      slots_min_limit: 4
      slots_max_limit: 9223372036854775807
      slots_min_spare: 2
      node_idle_limit: 60
      limits:
        - {constraints: [node.labels._galaxy_image==a:1], slots_max_limit: 3, node_idle_limit: 5}
      spawn_wait_time: 90
      spawn_command: spawn {slots}
      destroy_command: destroy {nodes}
      command_failure_command: mail {failed_command}
      command_retries: 2
      command_retry_wait: 1
      terminate_when_idle: no
      pid_file: "{xdg_data_home}/x.pid"
      log_file: /var/log/x.log
      log_level: debug
      log_format: "%(name)s %(message)s"
      log_environment_variables: [USER_EMAIL]
"""
POOL = "provider: command\nsettings: {spawn_command: a, destroy_command: b}\n"


@pytest.fixture
def read(tmp_path):
    def read(text, entry=None):
        (tmp_path / "conf.yml").write_text(text)
        return _read(tmp_path / "conf.yml", entry)

    return read


def test_every_key_of_galaxys_is_honoured(read, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", "/data")
    settings = read(EVERY_KEY)
    scaling = settings.scaling
    assert (scaling.slot, scaling.wait_count, scaling.wait_time_s) == ({"cpu": 0.5}, 1, 7)
    assert (scaling.min_slots, scaling.spare_slots, scaling.idle_time_s, scaling.boot_timeout_s) == (
        4,
        2,
        60,
        90,
    )
    assert scaling.groups == (
        Group(("node.labels._galaxy_image==a:1",), min_slots=3, max_slots=3, spare_slots=2, idle_time_s=5),
    )
    assert "slots_min_limit for node.labels._galaxy_image==a:1 is above" in settings.warnings[0]
    assert scaling.settings["command_failure_command"] == "mail {failed_command}"
    assert (scaling.settings["command_retries"], scaling.settings["command_retry_wait"]) == (2, 1)
    assert settings.engines == ("tcp://a.test:2375", "unix:///x.sock")
    assert (settings.counted, settings.remove_finished, settings.terminate_when_idle) == (
        "ie-",
        "galaxy_",
        False,
    )
    assert (settings.pid_file, settings.log_file) == (Path("/data/x.pid"), Path("/var/log/x.log"))
    assert (settings.log_level, settings.log_variables) == ("DEBUG", ("USER_EMAIL",))


def test_galaxys_defaults(read):
    settings = read("manager_conf:")
    scaling = settings.scaling
    assert (scaling.wait_count, scaling.wait_time_s, scaling.idle_time_s, scaling.boot_timeout_s) == (
        0,
        5,
        120,
        30,
    )
    assert settings.terminate_when_idle and settings.cannot_release and len(settings.warnings) == 2


def test_work_is_moved_only_if_the_file_asks(read):
    assert not read(POOL).scaling.consolidate
    assert read(POOL + "consolidate: true").scaling.consolidate


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("manager_conf:\n  slots_min_limt: 1", "conf.yml:2: .*Did you mean slots_min_limit"),
        ("manager_conf: {slots_min_spare: 1}\nservice_create_cpus_constraint: true", "under limits"),
        ("manager_conf: {limits: [{constraints: [disk==ssd]}]}", "unknown attribute"),
        ("manager_conf: {spawn_command: 'a {nodes}'}", "conf.yml: .*no placeholder {nodes}"),
        ("manager_conf: {log_level: loud}", "log_level"),
        ("manager_conf: {log_format: '%(nope)s'}", "log_format"),
        ("manager_conf: {}\ncpus: 0", "amount of 0"),
        ("manager_conf: {}\nmanaged: false", "managed is false"),
        ("containers: {a: {type: docker_swarm}, b: {type: docker_swarm}}", "Choose from a, b"),
        ("containers: [a]", "must be a mapping"),
        ("provider: local\ntypes: [{name: a, resources: {cpu: 1}}]", "cannot join a Swarm"),
        (POOL + "min_slots: 5\nmax_slots: 4", "above its max_slots"),
        ("- a", "must be a mapping"),
    ],
)
def test_a_bad_file_is_refused_on_loading(read, text, said):
    with pytest.raises(Invalid, match=said):
        read(text)


def test_an_engine_that_is_not_there_is_named(tmp_path):
    (tmp_path / "pool.yaml").write_text(POOL)
    flags = [
        "-f",
        tmp_path / "pool.yaml",
        "--dir",
        tmp_path,
        "--engine",
        f"unix://{tmp_path}/none",
        "--dry-run",
    ]
    error = CliRunner().invoke(autoscale, list(map(str, flags))).exception
    assert str(error).startswith(f"cannot use the engine at unix://{tmp_path}/none")
