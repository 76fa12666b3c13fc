import asyncio
import json
import subprocess
import sys

import psutil
import pytest
from msgspec.structs import replace

from orlop.model.errors import Invalid, Unavailable
from orlop.model.scaling import Scaling
from orlop.providers import Account, Machine, Refused, SoldOut
from orlop.providers.registry import open_provider
from tests.providers.contract import TYPE, ProviderContract, listed, new_order
from tests.support import until

# A cloud of files. Each spawn makes one more machine, and a destroy is silent about a missing one.
CLOUD = {
    "spawn_command": "mkdir -p {pool} && echo {key} > {pool}/m$$ && echo m$$",
    "destroy_command": "for n in {nodes}; do rm {pool}/$n && echo $n; done; true",
}
LIST = {"list_command": 'for f in {pool}/*; do [ ! -f "$f" ] || echo "${f##*/} $(cat $f)"; done'}
AWKWARD = "a b; echo > ran $(echo > ran) `echo > ran` '\" * {slots} \\ é\n$HOME"


@pytest.fixture
def provider_with(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def provider_with(pool="a", directory="state", **settings):
        return open_provider(Scaling("command", CLOUD | settings), Account("c1", pool, tmp_path / directory))

    return provider_with


def lines(path):
    return path.read_text().splitlines() if path.exists() else []


class TestContract(ProviderContract):
    @pytest.fixture(params=[{}, LIST], ids=["from its own record", "with list_command"])
    def connect(self, request, provider_with):
        return lambda pool: provider_with(pool, **request.param)


async def test_galaxys_placeholders_and_output(provider_with, tmp_path):
    provider = provider_with(
        spawn_command="echo {slots} {cpus} {image} {service_ids} {service_count} > told;"
        "echo ' a:4  b'; echo c:.5"
    )
    order = new_order(type=None, slots=2.5, cpus=0.5, image="repo/x:1", service_ids=("s1", "s2"))
    machines = [Machine("a", order.key, 4), Machine("b", order.key), Machine("c", order.key, 0.5)]
    assert await provider.buy(order) == await provider.machines() == machines
    assert lines(tmp_path / "told") == ["3 0.5 repo/x:1 s1,s2 2"]


@pytest.mark.parametrize(
    "command",
    [
        "printf %s {image} > told",
        'printf %s "{image}" > told',
        "printf %s '{image}' > told",
        """printf %s "$(printf %s '{image}')" > told""",
        """printf %s "$(printf %s {image})" > told""",
        """: "it's" \\' ; printf %s {image} > told""",
        ("sh", "-c", 'printf %s "$1" > told', "sh", "{image}"),
        ("sh", "-c", 'printf %s "$ORLOP_IMAGE" > told'),
    ],
)
async def test_a_value_arrives_whole_and_is_never_run(provider_with, tmp_path, command):
    with pytest.raises(Refused):
        await provider_with(spawn_command=command).buy(new_order(image=AWKWARD))
    assert (tmp_path / "told").read_text() == AWKWARD
    assert not (tmp_path / "ran").exists()


async def test_braces_sums_and_lists_of_nodes(provider_with, tmp_path):
    provider = provider_with(
        spawn_command="""echo '{{x}} {"a": {"b": 1}}' ${NOPE-d} ${{NOPE-e}} $(({slots} * 2)) > told;"""
        "echo a b c",
        destroy_command=("sh", "-c", 'echo $# >> told; echo "$1" stranger', "sh", "{nodes}"),
    )
    await provider.buy(new_order())
    assert await provider.release(["a", "b"]) == ["a"]
    assert [machine.name for machine in await provider.machines()] == ["b", "c"]
    assert lines(tmp_path / "told") == ['{x} {"a": {"b": 1}} d e 4', "2"]


@pytest.mark.parametrize(
    ("command", "error", "said", "runs"),
    [
        ("true", Refused, "named no node", 1),
        ("echo quota; exit 2", SoldOut, "not now: quota", 1),
        ("echo 'Created it!'", Refused, "'it!' cannot be the name", 1),
        ("echo a:many", Refused, "number of slots", 1),
        ("echo bad {join_token} >&2; exit 1", Unavailable, "exited 1: bad TOKEN", 3),
        ("kill -9 $$", Unavailable, "signal 9", 3),
    ],
)
async def test_each_answer_has_its_meaning(provider_with, tmp_path, command, error, said, runs):
    provider = provider_with(
        spawn_command=f"echo {{slots}} >> runs; {command}",
        command_retries="2",
        command_retry_wait="0",
        command_failure_command="echo {failed_command} >> failures; false",
    )
    with pytest.raises(error, match=said):
        await provider.buy(new_order())
    assert len(lines(tmp_path / "runs")) == runs
    reported = [f"echo 2 >> runs; {command.replace('{join_token}', 'TOKEN')}"] * (error is Unavailable)
    assert lines(tmp_path / "failures") == reported
    assert await provider.machines() == []


async def test_a_failed_order_can_be_tried_again(provider_with):
    provider, order = provider_with(spawn_command="[ -f once ] && echo a || ! touch once"), new_order()
    with pytest.raises(Unavailable):
        await provider.buy(order)
    assert await provider.buy(order) == [Machine("a", order.key)]


async def test_a_command_that_hangs_is_ended_with_its_children(provider_with, tmp_path):
    provider = provider_with(spawn_command="sleep 600 & echo $! > pid; wait", command_timeout="0.3")
    with pytest.raises(Unavailable, match="did not end in"):
        await provider.buy(new_order())
    for pid in map(int, lines(tmp_path / "pid")):
        until(lambda pid=pid: not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie")


async def test_a_daemon_that_a_command_leaves_holds_nothing_up(provider_with, tmp_path):
    provider, order = provider_with(spawn_command="sleep 600 & echo $! > pid; echo a"), new_order()
    try:
        assert await provider.buy(order) == await provider.buy(order) == [Machine("a", order.key)]
    finally:
        psutil.Process(int((tmp_path / "pid").read_text())).kill()


BUYER = """
import asyncio, json, pathlib, sys
from orlop.providers import Account, Order
from orlop.providers.command import CommandProvider
provider = CommandProvider(json.loads(sys.argv[1]), Account("c1", "a", pathlib.Path("state")))
asyncio.run(provider.buy(Order("k", "n")))
"""


async def test_the_answer_of_a_command_whose_caller_was_killed_is_found(provider_with, tmp_path):
    settings = CLOUD | {"spawn_command": "echo >> runs; until [ -f go ]; do sleep 0.02; done; echo a"}
    with subprocess.Popen([sys.executable, "-c", BUYER, json.dumps(settings)]) as buyer:
        until(lambda: lines(tmp_path / "runs"))
        buyer.kill()
    provider = provider_with(**settings)
    repeated = asyncio.create_task(provider.buy(replace(new_order(), key="k")))
    await asyncio.sleep(0)
    (tmp_path / "go").touch()
    assert await repeated == await provider.machines() == [Machine("a", "k")]
    assert len(lines(tmp_path / "runs")) == 1


async def test_list_command_finds_what_a_failed_attempt_or_another_server_bought(provider_with, tmp_path):
    failing = {"spawn_command": CLOUD["spawn_command"] + "; false", "command_retry_wait": "0"} | LIST
    order = new_order()
    first = await provider_with(**failing, command_retries="1").buy(order)
    assert await provider_with(**failing, directory="elsewhere").buy(order) == first
    assert len(list((tmp_path / "a").iterdir())) == 1


@pytest.mark.parametrize("command", ["false", "echo no such login"])
async def test_a_listing_that_fails_is_not_an_empty_one(provider_with, command):
    with pytest.raises(Unavailable, match="list_command"):
        await provider_with(list_command=command).machines()


async def test_a_failed_destroy_forgets_nothing_and_a_name_can_come_back(provider_with, tmp_path):
    provider = provider_with(
        spawn_command="echo a", destroy_command="echo {nodes}; [ -f may ] && echo >> runs"
    )
    await provider.buy(order := new_order())
    with pytest.raises(Unavailable, match="destroy_command exited 1"):
        await provider.release(["a"])
    assert await listed(provider) == [("a", order.key)]
    (tmp_path / "may").touch()
    for _ in range(2):
        assert await provider.release(["a"]) == await provider.release(["a"]) == ["a"]
        await provider.buy(new_order())
    assert len(lines(tmp_path / "runs")) == 2


async def test_a_type_may_have_its_own_spawn_command(provider_with):
    kind = replace(TYPE, settings={"spawn_command": ["echo", "{type}-{zone}"]})
    [machine] = await provider_with().buy(new_order(type=kind, labels={"zone": "x"}))
    assert machine.name == "t3.small-x"


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"spawn_command": None}, "spawn_command is missing"),
        ({"destroy_command": " "}, "destroy_command is empty"),
        ({"spawn_command": "spawn {slot}"}, "Did you mean slots"),
        ({"destroy_command": "destroy {image}"}, "no placeholder {image}"),
        ({"spawn_command": "spawn\xa0{slots}"}, "no-break space"),
        ({"spawn_command": "spawn 'x"}, "no closing quotation"),
        ({"spawn_command": "sudo bash -lc 'spawn {image}'"}, "another shell"),
        ({"spawn_command": ["sh", "-c", "spawn {image}"]}, "ORLOP_IMAGE"),
        ({"spawn_command": "eval spawn {labels}"}, "another shell"),
        ({"command_timeout": "0"}, "command_timeout is 0"),
        ({"command_retries": "-1"}, "command_retries"),
    ],
)
def test_bad_settings_are_refused_on_loading(provider_with, settings, named):
    with pytest.raises(Invalid, match=named):
        provider_with(**settings)
