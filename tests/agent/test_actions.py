"""The agent's own work around a real driver: hooks, the cap on actions, and what it says of a failure."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from orlop.agent.config import Config
from orlop.agent.drivers.process import ProcessDriver
from orlop.agent.identity import Identity
from orlop.agent.machine import Gpu, Machine
from orlop.agent.node import Node
from orlop.model.spec import File, Hook, RestartPolicy
from orlop.model.wire import Assignment, Bundle, Fence, Orders
from tests.control.harness import service

FENCE = Fence("cluster", "incarnation", 1, 1)
GPUS = tuple(Gpu(index, f"GPU-{index}abc", "T4", 0) for index in range(2))
ONCE = RestartPolicy("no")


async def wait_for(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@asynccontextmanager
async def node_in(folder, **settings):
    identity = Identity("n", "owner", "0" * 40, "127.0.0.1:1", "", address="127.0.0.1")
    machine = Machine("n", "id", "linux/amd64", 2, 2**30, GPUS)
    node = Node(Config(folder, drivers=("process",), **settings), identity, machine, None)
    await node.look_around()
    work = asyncio.create_task(node.run())
    try:
        yield node
    finally:
        node.obey(Orders(FENCE, whole=True))
        await wait_for(lambda: not node.supervisor.tasks)
        work.cancel()
        await node.close()


def assign(node, script, count=1, devices=(), contents=None, **fields):
    spec = service("web", driver="process", image="", command=("sh", "-c", script), **fields)
    tasks = tuple(
        Assignment(f"t{slot}", "r", "process", slot, devices=devices) for slot in range(1, count + 1)
    )
    node.obey(Orders(FENCE, True, tasks, bundles={"r": Bundle("app", spec, contents or {})}))


async def failure_of(node):
    await wait_for(lambda: node.supervisor.tasks["t1"].finished)
    return node.supervisor.tasks["t1"].status


async def test_a_task_is_told_its_gpus_and_its_templates_are_filled_in(tmp_path):
    async with node_in(tmp_path) as node:
        environment = {"WHO": "{{.Service.Name}}.{{ .Task.Slot }}@{{.Node.Hostname}} {{.Other}}"}
        assign(
            node,
            'echo "$CUDA_VISIBLE_DEVICES $WHO"; exit 1',
            devices=(1,),
            environment=environment,
            restart=ONCE,
        )
        assert (await failure_of(node)).last_output == "GPU-1abc app_web.1@n {{.Other}}"
        assert (node.facts().resources["gpu"], node.facts().labels) == (2, {"gpu.model": "T4"})


async def test_a_secret_is_kept_out_of_the_output_that_is_stored(tmp_path):
    async with node_in(tmp_path) as node:
        files = (File("key", "/key", "id", secret=True),)
        assign(
            node, 'echo "bad key $(cat key)"; exit 1', files=files, contents={"id": b"s3cret\n"}, restart=ONCE
        )
        assert (await failure_of(node)).last_output == "bad key [secret]"


async def test_hooks_run_after_the_start_and_before_the_stop(tmp_path):
    def hook(word):
        return (Hook(("sh", "-c", f"echo {word} >> {tmp_path}/marks")),)

    async with node_in(tmp_path) as node:
        assign(node, "exec sleep 600", post_start=hook("started"), pre_stop=hook("stopping"))
        await wait_for(lambda: node.supervisor.tasks["t1"].status.state == "running")
        assert (tmp_path / "marks").read_text() == "started\n"
    assert (tmp_path / "marks").read_text() == "started\nstopping\n"


async def test_a_failing_post_start_hook_fails_the_start(tmp_path):
    async with node_in(tmp_path) as node:
        assign(node, "exec sleep 600", post_start=(Hook(("sh", "-c", "echo no; exit 4")),), restart=ONCE)
        assert "post_start hook exited with 4: no" in (await failure_of(node)).message


@pytest.mark.parametrize(
    ("secret", "said"),
    [
        (b"s3cret", "[secret]"),
        (b"x" * 500, "[secret]"),
        (b"two  spaces", "[secret]"),
        (b"x" * 100_000 + b"\nlast line", "[secret]"),
        (b"word\npassword", "[secret] [secret]"),
    ],
    ids=["short", "longer than is shown", "spaced", "longer than is kept", "one within another"],
)
async def test_a_secret_is_kept_out_of_what_a_failing_hook_said(tmp_path, secret, said):
    async with node_in(tmp_path) as node:
        files, hooks = (File("key", "/key", "id", secret=True),), (Hook(("sh", "-c", "cat key; exit 4")),)
        assign(node, "exec sleep 600", files=files, contents={"id": secret}, post_start=hooks, restart=ONCE)
        assert (await failure_of(node)).message.endswith(f"exited with 4: {said}")


@pytest.mark.parametrize(("cap", "most"), [(2, 2), (0, 6)])
async def test_the_cap_on_concurrent_actions(tmp_path, monkeypatch, cap, most):
    at_once, seen, start = set(), [], ProcessDriver.start

    async def watched_start(driver, launch):
        at_once.add(launch.task_id)
        seen.append(len(at_once))
        await wait_for(lambda: len(seen) >= most)
        started = await start(driver, launch)
        at_once.remove(launch.task_id)
        return started

    monkeypatch.setattr(ProcessDriver, "start", watched_start)
    async with node_in(tmp_path, max_actions=cap) as node:
        assign(node, "exec sleep 600", count=6)
        await wait_for(lambda: all(task.status.state == "running" for task in node.supervisor.tasks.values()))
    assert max(seen) == most


async def test_an_import_that_a_crash_cut_short_is_deleted(tmp_path):
    (tmp_path / "written/incoming-x/out").mkdir(parents=True)
    (tmp_path / "written/kept").mkdir()
    async with node_in(tmp_path):
        assert [path.name for path in (tmp_path / "written").iterdir()] == ["kept"]


@pytest.mark.parametrize(("least", "problem"), [(2**60, "low on disk"), (1, "")])
async def test_a_node_low_on_disk_says_so(tmp_path, least, problem):
    async with node_in(tmp_path, min_free_disk_bytes=least) as node:
        assert node.facts().problem == problem
