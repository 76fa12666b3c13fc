import json
from collections import Counter

import pytest

from tests.local.harness import free_port, is_alive
from tests.mesos.real import PROGRAMS, Site, launching, shell_task
from tests.public.test_manual import blocks, run
from tests.support import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def site():
    with Site() as site:
        site.server = site.add_server()
        site.open_up(site.server, ["a", "b"])
        yield site


@pytest.mark.parametrize("client", ["pymesos", "avmesos"])
def test_a_client_that_others_wrote_runs_100_tasks_and_kills_one(peers, site, client):
    ran = site.folder / f"{client}.ran"
    tasks = [shell_task(f"tâche {number}", f'echo "$MESOS_TASK_ID" >> {ran}') for number in range(100)]
    path = site.write(f"{client}.json", json.dumps([shell_task("victim", "exec sleep 600"), *tasks]))
    program = site.python(
        PROGRAMS / f"on_{client}.py", site.server.mesos, "ann", site.token, path, PYTHONPATH=peers
    )
    ended = {name: state for name, (state, _) in json.loads(program.communicate()[0]).items()}
    assert ended == {"victim": "TASK_KILLED"} | {task["name"]: "TASK_FINISHED" for task in tasks}
    assert sorted(ran.read_text().splitlines()) == sorted(task["name"] for task in tasks)
    assert Counter(task.state for task in site.client.tasks(f"mesos-{client}")) == {
        "completed": 100,
        "stopped": 1,
    }
    assert site.client.frameworks() == []


def test_a_frameworks_task_is_in_ps_logs_and_why_and_ends_with_its_framework(site, start):
    task = shell_task("web", 'echo "in $MESOS_SANDBOX as $WHO"; exec sleep 600')
    task["command"]["environment"] = {"variables": [{"name": "WHO", "value": "me"}]}
    framework = {"name": "My Shop", "user": ""}
    driver = start(site.server.mesos, framework, launching([task]), principal="ann", secret=site.token)
    assert driver.sched.wait_for("statusUpdate")[0]["state"] == "TASK_RUNNING"
    (listed,) = site.json("mesos", "ls")
    assert (listed["app"], listed["tasks"], listed["reserved"]["cpu"]) == ("mesos-my-shop", 1, 0.25)
    (shown,) = site.ps("mesos-my-shop", "running")
    output = until(lambda: site.orlop("logs", "-p", "mesos-my-shop", "web").stdout)
    assert f"in {site.folder}/{shown['node']}/" in output and " as me" in output
    assert "the framework My Shop launched it" in site.orlop("why", "-p", "mesos-my-shop", "web").stdout
    site.orlop("mesos", "rm", listed["id"])
    assert driver.sched.wait_for("error") == ("Framework has been removed",)
    driver.sched.wait_for("registered", 2)
    driver.stop()
    driver.join()
    until(lambda: not is_alive(shown["pid"]))


def test_a_kills_own_grace_period_reaches_the_agent(site, start):
    sign = site.folder / "deaf"
    patient = {"grace_period": {"nanoseconds": 3600 * 10**9}}
    waiting = [shell_task("deaf", f"trap '' TERM; touch {sign}; exec sleep 600", kill_policy=patient)]
    driver = start(site.server.mesos, deeds=launching(waiting), principal="ann", secret=site.token)
    until(sign.exists)
    # The drivers' killTask has no argument for it.
    driver._call("KILL", task_id={"value": "deaf"}, kill_policy={"grace_period": {"nanoseconds": 10**8}})
    assert driver.sched.wait_for("statusUpdate", 2)[0]["state"] == "TASK_KILLED"
    driver.stop()
    driver.join()


class Gates:
    """Commands that note each time they are run, and end only when the test lets them."""

    def __init__(self, site):
        self._site = site
        self._ran = site.folder / "ran"
        self._opened = set()

    def commands(self, copy, count):
        wait = "until [ -e {0}/go-{1} -o -e {0}/go-all ]; do sleep 0.1; done"
        names = [f"{copy}{number}" for number in range(count)]
        return [f"echo {name} >> {self._ran}; {wait.format(self._site.folder, name)}" for name in names]

    def ran(self):
        return self._ran.read_text().split() if self._ran.exists() else []

    def waiting(self, copy=""):
        return [name for name in self.ran() if name.startswith(copy) and name not in self._opened]

    def open(self, *names):
        self._opened.update(names)
        for name in names:
            self._site.write(f"go-{name}", "")

    def pass_turns(self, count):
        """Ends the tasks of whichever copy has more, one by one. Returns x's part of the 8 after each."""
        parts = []
        for _ in range(count):
            until(lambda: len(self.waiting()) == 8, "a full cluster")
            self.open(max(self.waiting("x"), self.waiting("y"), key=len)[0])
            until(lambda: len(self.waiting()) == 8, "a full cluster")
            parts.append(len(self.waiting("x")))
        return parts


def test_two_copies_of_the_example_share_fairly_and_run_each_command_once_across_kill_9(site):
    gates, server = Gates(site), site.server
    queues = {copy: gates.commands(copy, 40) for copy in "xy"}

    def both_are_subscribed():
        return [each.subscribed for each in site.client.frameworks()] == [True, True]

    copies = [site.example(server.mesos, "x", queues["x"])]
    until(lambda: len(gates.waiting("x")) == 8, "the first copy to fill the cluster")
    copies.append(site.example(server.mesos, "y", queues["y"]))
    until(both_are_subscribed)
    # One turn in hand, since for a moment an offer of idle memory counts towards a share too.
    parts = gates.pass_turns(7)
    assert 4 in parts[:5] and set(parts[4:]) <= {3, 4, 5}, parts

    server.kill()
    gates.open(*gates.waiting("y")[:3])  # These end while there is no server to hear of it.
    server.start("listening")
    until(lambda: len(gates.waiting()) == 8 and both_are_subscribed(), "the copies to come back")
    parts = gates.pass_turns(5)
    assert 4 in parts and parts[-1] in (3, 4, 5), parts

    # And again in full flow, with launches, updates and acknowledgements on their way.
    gates.open("all")
    until(lambda: len(gates.ran()) > 40)
    server.kill()
    server.start("listening")

    for copy, commands in zip(copies, queues.values(), strict=True):
        assert sorted(copy.communicate()[0].splitlines()) == sorted(
            f"TASK_FINISHED\t{line}" for line in commands
        )
        assert copy.returncode == 0
    assert sorted(gates.ran()) == sorted(f"{copy}{number}" for copy in "xy" for number in range(40))
    assert site.client.frameworks() == []


def test_the_manuals_first_commands():
    script = blocks("docs/mesos.md", "sh")
    for port in ("7400", "5050"):
        script = script.replace(port, str(free_port()))
    with Site() as site:
        # Their output goes to a file, or a failure would leave this waiting on the daemons' open pipes.
        output = run(site, "sh", "-c", 'sh -ec "$0" > output 2>&1; cat output', script)
    assert output.count("TASK_FINISHED") == 3 and "| one second later" in output, output
