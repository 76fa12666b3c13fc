"""Users, tokens and contexts, from the command line."""

import pytest

from tests.local.harness import sleeper

pytestmark = pytest.mark.slow


def test_a_user_from_being_added_to_being_removed(cluster):
    token = cluster.orlop("user", "add", "ann", "--quota", "cpu=1").stdout
    cluster.orlop("login", "--name", "work", input=f"\ufeff{token.strip()}\r\n")
    assert (cluster.home / "contexts.json").stat().st_mode & 0o777 == 0o600
    contexts = {found["name"]: (found["user"], found["current"]) for found in cluster.json("context", "ls")}
    assert contexts == {"local": ("", False), "work": ("ann", True)}

    path = cluster.file("shop", worker=sleeper(2, 0.5))
    assert "only an admin may have: the process driver" in cluster.orlop("up", "-f", path, check=1).stderr
    allow = "pool", "update", "default", "--allow-privileged"
    assert "needs the role admin" in cluster.orlop(*allow, check=1).stderr
    cluster.orlop(*allow, env={"ORLOP_CONTEXT": "local"})
    cluster.orlop("up", "-f", path)
    assert "cpu=1/1" in cluster.orlop("user", "ls").stdout

    cluster.orlop("context", "use", "local")
    assert "ann owns" in cluster.orlop("user", "rm", "ann", check=1).stderr
    cluster.orlop("user", "give", "admin", "shop")
    cluster.orlop("user", "rm", "ann")
    refused = cluster.orlop("ps", env={"ORLOP_CONTEXT": "work"}, check=1)
    assert "does not know this token" in refused.stderr
    cluster.orlop("logout", "work")
    assert token.strip() not in (cluster.home / "contexts.json").read_text()


def test_a_bad_token_or_a_damaged_file_changes_nothing(local):
    assert "not an Orlop token" in local.orlop("login", input="nonsense", check=2).stderr
    assert not local.home.exists()
    local.home.mkdir()
    for text, cause in {'{"version": 2, "logins": 0}': "a newer Orlop", "{": "is damaged"}.items():
        (local.home / "contexts.json").write_text(text)
        assert cause in local.orlop("ps", check=2).stderr
    (local.home / "contexts.json").unlink()
