"""What a task's file names must not lead the agent beyond what the task may have."""

import hashlib
from types import SimpleNamespace

import pytest

from orlop.agent.network.resolver import _is_outside
from orlop.agent.projects import Projects
from orlop.model.errors import CouldNotStart
from orlop.model.spec import Mount
from tests.drivers.contract import chunks, tar_of


async def test_a_subpath_cannot_lead_to_the_records_beside_a_project_folder(tmp_path):
    tar = tar_of({"root/note": b"shipped"})
    projects, blob = Projects(tmp_path, lambda _: chunks(tar)), hashlib.sha256(tar).hexdigest()
    root = await projects.path_of("app", Mount("project", "/data", "data", blob=blob), is_trial=False)
    (root / "up").symlink_to("..")
    with pytest.raises(CouldNotStart, match="leads out"):
        await projects.path_of(
            "app", Mount("project", "/up", "data", blob=blob, subpath="up"), is_trial=False
        )


@pytest.mark.parametrize(
    ("server", "is_outside"), [("::ffff:127.0.0.1", False), ("::ffff:10.9.0.1", False), ("2001:db8::1", True)]
)
def test_a_dns_server_is_judged_alike_when_written_as_ipv6(server, is_outside):
    assert _is_outside(SimpleNamespace(range="10.9.0.0/16"), server) is is_outside
