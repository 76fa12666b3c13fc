import base64
import json
import os
import signal
import threading
from contextlib import closing

import pytest
from kazoo.exceptions import NoAuthError

from orlop.model.errors import Invalid, NoQuorum
from orlop.model.servers import Member
from orlop.store import base
from orlop.store.backup import Backup
from orlop.store.base import Damaged, Deposed, Term
from orlop.store.zookeeper import journal, replica
from orlop.store.zookeeper import store as store_module
from tests.conftest import ROOT
from tests.support import until

pytestmark = pytest.mark.zookeeper

A, B = Member("a:1", "1"), Member("b:1", "1")


def fill(store, count):
    epoch, last = store.lead()
    for number in range(last + 1, last + 1 + count):
        store.commit(Term(epoch, number), [("task", f"{number:03}", b"%d" % number)])


def test_servers_win_in_the_order_of_their_coming_and_are_told_of_it(open_zookeeper):
    first, second, stirred = open_zookeeper(), open_zookeeper(), threading.Event()
    assert first.look(A) == ([A], True)
    assert second.look(B) == second.look(B) == ([A, B], False)
    second.session.on_change = stirred.set
    first.close()
    assert stirred.wait(20)  # Less than the session's time-out.
    assert second.look(B) == ([B], True)


def test_a_leader_that_has_lost_its_place_cannot_write_even_before_another_leads(
    open_zookeeper, outsider, zk_path
):
    store = open_zookeeper()
    store.lead()
    (name,) = outsider.get_children(f"{zk_path}/servers")
    outsider.delete(f"{zk_path}/servers/{name}")
    with pytest.raises(Deposed):
        store.commit(Term(1, 1), [("task", "a", b"1")])
    assert not store.is_leading and outsider.get_children(f"{zk_path}/log") == []


def test_a_standby_follows_and_so_reads_no_commit_on_winning(open_zookeeper, monkeypatch):
    leader, standby, stirred = open_zookeeper(), open_zookeeper(), threading.Event()
    standby.session.on_change = stirred.set
    fill(leader, 3)
    assert stirred.wait(60)
    standby.follow()
    monkeypatch.delattr(journal, "writes_of")
    assert (standby.lead(), standby.load("task")) == (Term(2, 3), [b"1", b"2", b"3"])


def test_snapshots_keep_the_log_short_and_serve_whoever_fell_behind(
    open_zookeeper, outsider, zk_path, monkeypatch
):
    monkeypatch.setattr(replica, "_MOST_LOG_ENTRIES", 10)
    leader, behind = open_zookeeper(), open_zookeeper()
    fill(leader, 2)
    behind.follow()
    outsider.create(f"{zk_path}/parts/{3:016}-of-a-commit-that-failed")
    leader.commit(Term(1, 3), [("task", "001", None)])
    fill(leader, 8)
    until(lambda: not outsider.get_children(f"{zk_path}/log") + outsider.get_children(f"{zk_path}/parts"))
    fill(leader, 2)
    for store in (behind, open_zookeeper()):
        store.lead()
        assert store.load("task") == [b"%d" % number for number in (2, *range(4, 14))]


def test_a_commit_that_is_deposed_between_its_parts_leaves_nothing(
    open_zookeeper, outsider, zk_path, monkeypatch
):
    old, new = open_zookeeper(), open_zookeeper()
    old.lead()
    transact = old.session.transact

    def then_lose(transaction):
        results = transact(transaction)
        new.lead()
        return results

    monkeypatch.setattr(old.session, "transact", then_lose)
    with pytest.raises(Deposed):
        old.commit(Term(1, 1), [("task", "a", b"1"), ("content", "large", os.urandom(2**21))])
    assert len(outsider.get_children(f"{zk_path}/parts")) == 1
    assert (new.lead().sequence, new.dump()) == (0, [])


def test_a_silent_ensemble_ends_the_term_and_is_named(open_zookeeper, ensemble):
    store = open_zookeeper(timeout_s=2)
    epoch, _ = until(lambda: leads(store))
    ensemble.members[0].process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Deposed):
            store.commit(Term(epoch, 1), [("task", "a", b"1")])
        assert not store.is_leading
        until(lambda: not store.session.is_connected)
        with pytest.raises(NoQuorum, match=f"ZooKeeper at zk://{ensemble.hosts}.* has no quorum"):
            store.look(A)
    finally:
        ensemble.members[0].process.send_signal(signal.SIGCONT)
    until(lambda: leads(store))


def leads(store):
    try:
        return store.lead()
    except (NoQuorum, Deposed):
        return None


def test_a_standby_stops_at_a_format_that_it_cannot_read(open_zookeeper):
    leader, standby = open_zookeeper(), open_zookeeper()
    leader.lead()
    leader.convert(Term(1, 1), [], base.FORMAT + 1)
    for attempt in (standby.follow, standby.lead):
        with pytest.raises(Invalid, match="Upgrade Orlop"):
            attempt()
    leader.commit(Term(1, 2), [])


@pytest.mark.parametrize("harm", ["delete", "flip", "swap", "head"])
def test_damage_is_named_and_never_skipped(open_zookeeper, outsider, zk_path, harm):
    fill(open_zookeeper(), 3)
    path = f"{zk_path}/log/{2:016}"
    data = outsider.get(path)[0]
    match harm:
        case "delete":
            outsider.delete(path)
        case "flip":
            outsider.set(path, data[:-6] + bytes([data[-6] ^ 1]) + data[-5:])
        case "swap":
            outsider.set(path, outsider.get(f"{zk_path}/log/{1:016}")[0])
        case "head":
            outsider.set(f"{zk_path}/head", b"")
    with pytest.raises(Damaged, match=f"{zk_path} is damaged.*orlop restore"):
        open_zookeeper()


def test_a_path_in_other_use_is_left_alone(open_zookeeper, outsider, zk_path):
    outsider.create(f"{zk_path}/brokers", makepath=True)
    with pytest.raises(Invalid, match="not an Orlop store"):
        open_zookeeper()
    assert outsider.get_children(zk_path) == ["brokers"]


def test_a_login_closes_every_node_to_all_others(open_zookeeper, ensemble, outsider, tmp_path):
    (tmp_path / "login").write_text("orlop:p@ss:w/rd\n")
    store = open_zookeeper(ensemble.url(f"/private?auth={tmp_path}/login"))
    store.lead()
    store.claim_keys("mark")
    store.commit(Term(1, 1), [("content", "large", os.urandom(600_000))])
    paths = ["/private"]
    for path in paths:
        paths += [f"{path}/{name}" for name in store.session.client.get_children(path)]
        with pytest.raises(NoAuthError):
            outsider.get(path)
    assert len(paths) > 10
    assert open_zookeeper(f"zk://orlop:p%40ss:w%2Frd@{ensemble.hosts}/private").lead() == Term(2, 1)
    for login, said in (("", "no login"), ("orlop:wrong@", "the user orlop")):
        with pytest.raises(Invalid, match=said) as refusal:
            open_zookeeper(f"zk://{login}{ensemble.hosts}/private")
        assert "wrong" not in str(refusal.value)


def test_tls_carries_commits_and_trusts_only_the_right_certificate(
    open_zookeeper, ensemble, zk_path, monkeypatch
):
    def url(host="127.0.0.1", ca=ensemble.server_pem):
        return f"zk+tls://{host}:{ensemble.tls_port}{zk_path}?ca={ca}&cert={ensemble.client_pem}"

    store, value = open_zookeeper(url()), os.urandom(1_200_000)
    store.lead()
    store.commit(Term(1, 1), [("content", "large", value)])
    assert open_zookeeper(url()).load("content") == [value]
    monkeypatch.setattr(store_module, "_CONNECT_S", 2)
    with pytest.raises(NoQuorum, match=r"self.signed certificate"):
        open_zookeeper(url(ca=ensemble.client_pem))


@pytest.mark.parametrize("number", range(1, base.FORMAT + 1))
def test_the_layout_of_each_format_still_reads(open_zookeeper, outsider, zk_path, number):
    fixture = ROOT / "tests/formats" / str(number)
    for path, data in json.loads((fixture / "zookeeper.json").read_text()).items():
        outsider.create(zk_path + path, base64.b64decode(data), makepath=True)
    store = open_zookeeper()
    with closing(Backup(fixture / "backup.tar")) as same:
        assert (store.format, sorted(store.dump())) == (number, sorted(same.records))
