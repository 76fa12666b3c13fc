"""The lab itself. Faults that it only pretended to inject would make other tests pass for nothing."""

from pathlib import Path

import psutil
import pytest

from tests.lab import Lab
from tests.support import until

pytestmark = [pytest.mark.docker, pytest.mark.slow]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def serve(lab, host):
    """Starts a web server, and returns its URL and pid."""
    container = host.docker("run", "-d", "-p", "8080:80", lab.image, "httpd", "-f", "-h", "/www")
    url = f"http://{host.address}:8080/"
    until(lambda: lab.hub.get(url) == "hello\n", url)
    return url, host.inspect(container)["State"]["Pid"]


def test_faults_are_real_and_a_failed_test_leaves_nothing():
    pids = set()
    with pytest.raises(ZeroDivisionError), Lab(["docker", "podman"]) as lab:
        for host in lab.hosts:
            assert host.run(["hostname"]).stdout.strip() == host.name
            url, pid = serve(lab, host)

            host.cut_off()
            assert lab.hub.get(url, timeout_s=0.3) is None
            host.heal()
            until(lambda url=url: lab.hub.get(url), "the healed host")

            sleeper = host.popen(["sleep", "600"])
            host.power_cycle()
            assert (sleeper.poll(), is_alive(pid)) == (-9, False)
            assert host.docker("ps", "-q") == ""
            assert host.docker("ps", "-aq") != ""

            pids |= {serve(lab, host)[1], *host.pids()}
        pids |= lab.hub.pids()
        raise ZeroDivisionError

    assert [pid for pid in pids if is_alive(pid)] == []
    assert not lab.directory.exists()
    assert lab.directory.name not in Path("/proc/mounts").read_text()
    for depth in ("", "*/"):
        assert list(Path("/sys/fs/cgroup").glob(f"{depth}{lab.directory.name}*")) == []
