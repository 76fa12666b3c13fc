import asyncio
import json

import pytest

from orlop.control import views
from orlop.server import slices
from tests.control.harness import service
from tests.hooks.test_rules import Hooked
from tests.network.simulated import Networked, on

TASKS = 40
LISTINGS = ["tasks", "tasks?node=a", "tasks?limit=30", "services", "apps/shop/services/web", "snapshot"]


@pytest.fixture
def all_is_long(monkeypatch):
    def shrink():
        monkeypatch.setattr(views, "_FEW", 0)
        monkeypatch.setattr(slices, "_SLICE_S", -1)  # One piece a slice.

    return shrink


@pytest.mark.parametrize("path", LISTINGS)
async def test_a_long_answer_lets_commits_in_and_is_still_of_one_commit(server, all_is_long, path):
    async with server.node("a"):
        await server.deploy("shop", service("web", TASKS, cpu=0.1), service("db", 2, cpu=1))
        _, expected = await server.request("GET", f"/v1/{path}", server.token)
        all_is_long()
        turn, waiting = server.context.slicing, asyncio.Event()
        await turn.acquire()
        server.context.slicing = Announcing(turn, waiting)
        answer = asyncio.create_task(server.request("GET", f"/v1/{path}", server.token))
        await asyncio.wait_for(waiting.wait(), 10)
        await server.deploy("shop", service("web", 3, cpu=2, image="v2"))
        await server.call("remove", "shop", ["db"])
        turn.release()
        assert await answer == (200, expected)
        assert (await server.request("GET", f"/v1/{path}", server.token))[1] != expected


class Announcing:
    """A lock that tells when it is asked for."""

    def __init__(self, lock, asked):
        self._lock, self._asked = lock, asked

    async def __aenter__(self):
        self._asked.set()
        await self._lock.acquire()

    async def __aexit__(self, *_):
        self._lock.release()


async def test_the_loop_goes_round_between_slices_however_many_answers_are_being_made(all_is_long):
    all_is_long()
    rounds, made_in, turn = 0, [], asyncio.Lock()

    def numbers():
        for number in range(TASKS):
            made_in.append(rounds)
            yield number

    async def answer():
        whole = {"name": "x", "none": iter(()), "groups": iter([{"numbers": numbers()}])}
        return json.loads(b"".join([part async for part in slices.json_in_slices(whole, turn)]))

    answers = asyncio.gather(answer(), answer(), answer())
    while not answers.done():
        rounds += 1
        await asyncio.sleep(0)
    assert len(set(made_in)) == 3 * TASKS
    assert await answers == 3 * [{"name": "x", "none": [], "groups": [{"numbers": list(range(TASKS))}]}]


async def test_the_client_reads_a_long_answer(server, all_is_long):
    await server.deploy("shop", service("web", TASKS))
    expected = await server.call("tasks")
    all_is_long()
    assert len(expected) == TASKS and await server.call("tasks") == expected


def test_a_long_list_of_tasks_shows_addresses_and_hooks(all_is_long):
    def listed(cluster):
        return list(views.task_views(cluster.state, cluster.state.services.values()))

    networked, hooked = Networked(2), Hooked(1, "slow")
    networked.up(service("box", driver="vm", networks=on("app")), service("web", networks=on("app")))
    hooked.submit(service("web"))
    tasks = listed(networked) + listed(hooked)
    assert tasks[0].ip and tasks[1].ip and "hook slow" in tasks[2].message
    all_is_long()
    assert listed(networked) + listed(hooked) == tasks
