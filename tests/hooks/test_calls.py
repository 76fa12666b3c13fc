"""Each kind of hook, called for real."""

import asyncio
import json
import re

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from orlop.model.errors import Invalid, OrlopError
from orlop.model.hook_rules import check_hook
from orlop.model.hooks import HookCall, HookSpec, HookTask
from orlop.server.hook_calls import check_callable, make
from tests.local.harness import is_alive
from tests.support import until

ODD = "$(touch x); 'é\"\n"
TASK = HookTask(
    "t1", "shop", "web", 2, "docker", "nginx", "ann", {"odd": ODD}, "default", "a", "192.0.2.1", "", ()
)
CALL = HookCall("create", "h", "t1.h.create", "t1", TASK, {"token": ODD})


def shell(script, *arguments, **fields):
    return HookSpec(("sh", "-c", script, "sh", *map(str, arguments)), **fields)


async def test_a_command_gets_json_and_variables_but_not_the_servers_token(tmp_path, monkeypatch):
    monkeypatch.setenv("ORLOP_TOKEN", "ours")
    await make(
        shell('cat >"$1/in"; echo "$ORLOP_EVENT $ORLOP_SLOT [$ORLOP_TOKEN]" >"$1/env"', tmp_path), CALL
    )
    told = json.loads((tmp_path / "in").read_text())
    assert (told["task"]["labels"], told["settings"], told["key"]) == ({"odd": ODD}, {"token": ODD}, CALL.key)
    assert (tmp_path / "env").read_text() == "create 2 []\n"


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("echo first; echo last >&2; exit 3", "it exited with 3: last$"),
        ("head -c 3000000 /dev/zero | tr '\\0' x; printf '\\n\\377end'; exit 1", "it exited with 1: .end$"),
        ("kill -TERM $$", "signal 15|exited with 143"),
    ],
)
async def test_a_failing_command_gives_its_last_line(script, cause):
    with pytest.raises(OrlopError) as raised:
        await make(shell(script), CALL)
    assert re.search(cause, raised.value.message)
    assert len(raised.value.hint) <= 4096


async def test_a_command_that_times_out_is_killed_with_what_it_started(tmp_path):
    with pytest.raises(OrlopError, match="timed out after 1s"):
        await make(shell('sleep 600 & echo $! >"$1/pid"; wait', tmp_path, timeout_s=1), CALL)
    until(lambda: not is_alive(int((tmp_path / "pid").read_text())))


async def test_a_command_is_over_when_it_exits_whatever_holds_its_output_open():
    await make(shell("sleep 600 &", timeout_s=200), CALL)


async def test_a_webhook_is_posted_once_with_its_key_and_headers_and_follows_no_redirect():
    seen = []

    async def answer(request):
        seen.append((request.path, request.headers, await request.json()))
        if request.path == "/slow":
            await asyncio.sleep(600)
        status = int(request.path[1:])
        return web.Response(status=status, text="not\ntoday" * (status > 204), headers={"Location": "/200"})

    async with RawTestServer(answer, host="127.0.0.1") as server:
        url = str(server.make_url("/"))
        await make(HookSpec(url=f"{url}204", headers={"Authorization": "Bearer x"}), CALL)
        for status in (307, 503):
            with pytest.raises(OrlopError, match=f"it answered {status}: not today"):
                await make(HookSpec(url=f"{url}{status}"), CALL)
        assert [path for path, _, _ in seen] == ["/204", "/307", "/503"]
        with pytest.raises(OrlopError, match="timed out"):
            await make(HookSpec(url=f"{url}slow", timeout_s=0.1), CALL)
    _, headers, body = seen[0]
    assert (headers["Idempotency-Key"], headers["Authorization"]) == (CALL.key, "Bearer x")
    assert body["settings"] == {"token": ODD}
    with pytest.raises(OrlopError, match="cannot be reached") as raised:
        await make(HookSpec(url=f"{url}private-path"), CALL)
    assert "private-path" not in raised.value.message


async def test_a_python_hook_is_found_by_entry_point_or_by_name(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("async def fail(call):\n    raise KeyError(call['task']['app'])\nx = 1")
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[orlop.hooks]\nfailing = mine:fail")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(OrlopError, match="it exited with 1: KeyError: 'shop'"):
        await make(HookSpec(python="failing"), CALL)
    await check_callable(HookSpec(python="mine:fail"))
    for name, cause in {
        "other": "it has failing",
        "mine:x": "not a function",
        "yours:x": "No module",
    }.items():
        with pytest.raises(Invalid, match=cause):
            await check_callable(HookSpec(python=name))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "exactly one"),
        ({"command": ("true",), "python": "a"}, "exactly one"),
        ({"command": ("true",), "timeout_s": 0}, "time-out"),
        ({"command": ("true",), "timeout_s": float("nan")}, "time-out"),
        ({"command": ("true", "\0")}, "NUL"),
        ({"command": ("true",), "headers": {"A": "b"}}, "only a webhook"),
        ({"command": ("true",), "drivers": ("lxc",)}, "not a driver"),
        ({"command": ("true",), "settings": {"a": "b" * 70_000}}, "64 KiB"),
        ({"command": ("./hook",)}, "relative path"),
        ({"command": ("/no/such/hook",)}, "has no program"),
        ({"python": "a b"}, "neither"),
        ({"url": "ftp://hooks.test"}, "URL is wrong"),
        ({"url": "http://hooks.test:http/"}, "URL is wrong"),
        ({"url": "http://ann:secret@hooks.test"}, "no password"),
        ({"url": "http://hooks.test", "headers": {"A": "b\r\nC: d"}}, "line break"),
        ({"url": "http://hooks.test", "headers": {"Content-Length": "1"}}, "not a header"),
    ],
)
async def test_a_hook_that_could_not_work_is_refused(fields, cause):
    with pytest.raises(Invalid, match=cause):
        check_hook("h", HookSpec(**fields))
        await check_callable(HookSpec(**fields))
