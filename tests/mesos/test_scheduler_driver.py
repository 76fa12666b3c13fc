import socket
import subprocess
import sys
import threading
from itertools import pairwise

import pytest

from orlop import mesos
from orlop.mesos import MesosError, MesosSchedulerDriver, Scheduler, scheduler
from orlop.mesos.address import Address, parse_address
from orlop.mesos.recordio import frame
from tests.local.harness import free_port
from tests.mesos.recorder import event, named
from tests.support import until

HEARTBEAT = {"type": "HEARTBEAT"}
STATUS = {"task_id": named("t"), "agent_id": named("a"), "state": "TASK_RUNNING", "uuid": "dXVpZA=="}
TASK = {"task_id": named("t"), "agent_id": named("a"), "name": "t"}


def subscribed(start, master, **options):
    driver = start(master.address, **options)
    driver.sched.wait_for("registered")
    return driver


def fail(*_):
    raise ZeroDivisionError


def test_importing_it_loads_no_more_of_orlop_and_works_on_any_thread():
    program = """
import signal, sys, threading
thread = threading.Thread(target=__import__, args=("orlop.mesos",))
thread.start(), thread.join()
assert signal.getsignal(signal.SIGINT) is before
print(*sys.modules)"""
    program = f"import signal; before = signal.getsignal(signal.SIGINT){program}"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split()
    assert {name.split(".")[1] for name in loaded if name.startswith("orlop.")} == {"mesos"}
    assert not {"kazoo", "numpy", "aiohttp", "msgspec"} & set(loaded)


def test_data_goes_to_base64_and_back():
    assert mesos.encode_data(b"\xff" * 60) == "/" * 80
    assert mesos.decode_data("/" * 80) == b"\xff" * 60


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("m", Address("m", 5050)),
        ("m:1", Address("m", 1)),
        ("//m:1/api/v1/scheduler", Address("m", 1)),
        ("http://m:1/api/v1/scheduler", Address("m", 1)),
        ("https://m", Address("m", 443, True)),
        ("[::1]:2", Address("::1", 2)),
        ("::1", Address("::1", 5050)),
    ],
)
def test_addresses(text, address):
    assert parse_address(text) == address


def test_a_redirect_cannot_turn_tls_off():
    assert parse_address("http://m:1", tls=True).tls


@pytest.mark.parametrize("uri", ["", "m:port", "ftp://m", "a b", "zk://", "m:1,"])
def test_a_bad_master_is_refused_at_the_start(uri):
    driver = MesosSchedulerDriver(Scheduler(), {}, uri)
    with pytest.raises(ValueError, match="address"):
        driver.start()
    assert driver.aborted


def test_a_callback_that_raises_ends_nothing_and_its_update_is_not_acknowledged(start, master, caplog):
    driver = subscribed(start, master, deeds=dict.fromkeys(("registered", "statusUpdate", "error"), fail))
    master.send(event("UPDATE", status=STATUS), event("ERROR", message="m"), HEARTBEAT)
    driver.sched.wait_for("processHeartBeat")
    assert driver.connected
    assert master.types() == ["SUBSCRIBE"]
    assert "the callback statusUpdate raised" in caplog.text


@pytest.mark.parametrize("end", [lambda d: d.abort(), lambda d: d.stop(failover=True), lambda d: sys.exit(3)])
def test_nothing_but_a_stop_without_failover_tears_down(start, master, end):
    driver = subscribed(start, master, deeds={"processHeartBeat": end})
    master.send(HEARTBEAT)
    try:
        driver.join()
    except SystemExit as exit:
        assert exit.code == 3
    assert (master.types(), driver.framework_id, driver.aborted) == (["SUBSCRIBE"], "F", True)
    until(lambda: not master.open_streams)


def test_stop_tears_down_and_forgets_the_id_so_that_the_driver_can_start_afresh(start, master):
    framework = {"name": "n", "user": "u"}
    driver = subscribed(start, master, framework=framework)
    assert framework["id"] == named("F")
    driver.stop()
    driver.join()
    assert master.calls[1] == {"type": "TEARDOWN", "framework_id": named("F")}
    driver.start()
    driver.sched.wait_for("registered", 2)
    assert master.calls[2] == master.calls[0]


def test_a_program_that_stops_its_driver_and_ends_at_once_still_tears_down(master):
    program = f"""
import time, orlop.mesos as m
driver = m.MesosSchedulerDriver(m.Scheduler(), {{}}, "{master.address}")
driver.start()
while not driver.connected: time.sleep(0.01)
driver.stop()"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert master.types() == ["SUBSCRIBE", "TEARDOWN"]


def test_one_drivers_credentials_never_go_out_with_anothers_calls(start, new_master):
    masters = new_master(), new_master()
    for master, login in zip(masters, ({"principal": "é", "secret": "s"}, {}), strict=True):
        subscribed(start, master, **login).reviveOffers()
    assert [[h["Authorization"] for h in m.headers] for m in masters] == [["Basic w6k6cw=="] * 2, [None] * 2]


@pytest.mark.parametrize("location", ["//{}/api/v1/scheduler", "{}", "http://{}/api/v1/scheduler"])
def test_it_follows_a_redirect_and_goes_back_once_that_master_dies(start, master, new_master, location):
    leader = new_master()
    master.answers["SUBSCRIBE"] = [(307, {"Location": location.format(leader.address)})]
    driver = subscribed(start, master)
    assert driver.master == leader.address
    leader.close()
    driver.sched.wait_for("reregistered")
    assert driver.sched.names() == ["registered", "disconnected", "reregistered"]
    assert (
        master.calls[-1]["framework_id"]
        == master.calls[-1]["subscribe"]["framework_info"]["id"]
        == named("F")
    )


def test_it_tries_each_of_several_masters(start, master):
    driver = start(f"127.0.0.1:{free_port()},{master.address}")
    assert driver.sched.wait_for("registered")[1]["port"] == master.port


def test_it_pauses_longer_after_each_failure_and_even_in_a_loop_of_redirects(start, master):
    master.answers["SUBSCRIBE"] = [(503, {}), None, (307, {}), *[(307, {"Location": master.address})] * 6]
    subscribed(start, master)
    gaps = [later - earlier for earlier, later in pairwise(master.times)]
    assert all(
        gap >= 0.75 * least
        for gap, least in zip([*gaps[:3], gaps[-1]], (0.02, 0.04, 0.08, 0.16), strict=True)
    )


def test_it_gives_up_after_its_time_out(start):
    driver = start(f"127.0.0.1:{free_port()}", timeout=0.1)
    with pytest.raises(MesosError, match=r"no subscription could be made in 0\.1 s"):
        driver.join()


def test_a_refused_subscription_ends_the_driver_with_the_masters_words(start, master):
    master.answers["SUBSCRIBE"] = [(401, {})]
    driver = start(master.address)
    with pytest.raises(MesosError, match="401 it was refused"):
        driver.join()
    assert driver.sched.heard == [("error", "401 it was refused")]


def test_a_master_that_accepts_and_never_answers_is_left(start, master, monkeypatch):
    monkeypatch.setattr(scheduler, "_CALL_TIMEOUT_S", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        start(f"127.0.0.1:{mute.getsockname()[1]},{master.address}").sched.wait_for("registered")


def test_missed_heartbeats_bring_a_new_subscription_even_while_a_record_trickles_in(start, master):
    master.greeting["subscribed"]["heartbeat_interval_seconds"] = 0.04
    driver = subscribed(start, master)
    first = master.streams[0]
    first.put(b"1000000\n")
    until(lambda: first.put(b" ") or "reregistered" in driver.sched.names())


def test_what_is_not_an_event_is_skipped(start, master):
    driver = subscribed(start, master)
    junk = [b"{", b"[]", b"\xff", b'{"type": 1}', b"{}", b"[" * 100_000]
    master.send(*map(frame, junk), {"type": "NEW", "new": {}}, {"type": "UPDATE"}, event("UPDATE", status=[]))
    master.send({"type": "OFFERS", "offers": []}, event("OFFERS", offers=[1]), event("SUBSCRIBED"), HEARTBEAT)
    driver.sched.wait_for("processHeartBeat")
    assert driver.sched.names() == ["registered", "processHeartBeat"]


@pytest.mark.parametrize("damage", [[b"junk\n"], [b"99999999999\n"], [b"20\n{", None]])
def test_broken_framing_brings_a_new_subscription(start, master, damage):
    driver = subscribed(start, master)
    master.send(*damage)
    driver.sched.wait_for("reregistered")
    until(lambda: master.open_streams == 1)


def test_optional_fields_may_be_absent_and_versions_may_be_odd(start, new_master):
    master = new_master(version="1.4.0-rc1")
    driver = subscribed(start, master)
    master.send(event("FAILURE"), event("FAILURE", executor_id=named("e")))
    assert driver.sched.wait_for("executorLost") == (named("e"), {}, None)
    assert driver.sched.heard[0][2] == {"hostname": "127.0.0.1", "port": master.port, "version": "1.4.0-rc1"}


def test_a_master_on_ipv6(start, new_master):
    try:
        master = new_master("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    subscribed(start, master).killTask(named("t"))
    assert master.types() == ["SUBSCRIBE", "KILL"]


def test_calls_made_between_subscriptions_go_out_first_on_the_next(start, master):
    def while_away(driver):
        driver.killTask(named("k"))
        driver.declineOffer(named("o"))
        driver.launchTasks(named("o"), [TASK])

    deeds = {"disconnected": while_away, "reregistered": lambda driver, _: driver.reviveOffers()}
    subscribed(start, master, deeds=deeds)
    master.send(None)
    master.wait_for("REVIVE")
    assert master.types() == ["SUBSCRIBE", "SUBSCRIBE", "KILL", "RECONCILE", "REVIVE"]
    assert master.calls[3]["reconcile"] == {"tasks": [{"task_id": named("t"), "agent_id": named("a")}]}
    assert master.headers[2]["Mesos-Stream-Id"] == "stream-2"


@pytest.mark.parametrize("answer", [None, (503, {}), (403, {})])
def test_a_launch_that_may_have_arrived_is_asked_about_and_never_repeated(start, master, answer):
    master.answers["ACCEPT"] = [answer]
    driver = subscribed(start, master)
    driver.launchTasks(named("o"), [TASK])
    driver.sched.wait_for("reregistered")
    assert master.types() == ["SUBSCRIBE", "ACCEPT", "SUBSCRIBE", "RECONCILE"]
    until(lambda: master.open_streams == 1)


def test_the_old_stream_stays_open_until_the_new_is_there_lest_the_failover_time_out_begin(start, master):
    driver = subscribed(start, master)
    master.answers |= {"KILL": [None], "SUBSCRIBE": [(503, {})] * 1000}
    driver.killTask(named("t"))
    master.wait_for("SUBSCRIBE", 4)
    assert master.open_streams == 1


def test_a_kept_call_that_fails_again_is_kept_again(start, master):
    master.answers["KILL"] = [None, None]
    driver = subscribed(start, master)
    driver.killTask(named("t"))
    master.wait_for("KILL", 3)
    until(lambda: driver.connected)


def test_a_refused_call_raises_and_the_subscription_stands(start, master):
    master.answers["KILL"] = [(400, {})]
    driver = subscribed(start, master)
    with pytest.raises(MesosError, match="refused KILL: 400 it was refused") as caught:
        driver.killTask(named("t"))
    driver.killTask(named("t"))
    assert (caught.value.status, master.types()) == (400, ["SUBSCRIBE", "KILL", "KILL"])


def test_a_slow_callback_holds_up_no_call(start, master):
    release = threading.Event()
    driver = subscribed(start, master, deeds={"processHeartBeat": lambda _: release.wait()})
    master.send(*[HEARTBEAT] * 300)
    driver.sched.wait_for("processHeartBeat")
    driver.killTask(named("t"))
    release.set()
    driver.sched.wait_for("processHeartBeat", 300)


def test_a_removed_framework_starts_again_without_its_id(start, master):
    greeting, master.greeting = master.greeting, event("ERROR", message="Framework has been removed")
    driver = start(master.address, {"id": named("old")})
    driver.sched.wait_for("error")
    master.greeting = greeting
    master.send(None)
    assert driver.sched.wait_for("registered")[0] == named("F")
    assert "framework_id" not in master.calls[1]


def test_a_driver_that_another_took_over_from_ends_without_a_fight(start, master):
    driver = subscribed(start, master)
    master.send(event("ERROR", message="Framework failed over"), None)
    with pytest.raises(MesosError, match="taken over"):
        driver.join()
    assert (master.types(), driver.sched.names()) == (["SUBSCRIBE"], ["registered", "error", "disconnected"])
