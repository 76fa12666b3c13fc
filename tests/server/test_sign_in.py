import asyncio
import json
import re
import time

from orlop.client import Client
from orlop.control import sign_ins
from orlop.server.dashboard import _files


async def trade(server, code):
    status, body = await server.request("POST", "/v1/sign-ins/session", code)
    return status, json.loads(body)


async def user_with_session(server, **token):
    await server.call("create_user", "ann")
    ann = Client(token=await server.call("create_token", "ann", **token))
    _, session = await trade(server, await asyncio.to_thread(ann.sign_in_code))
    return ann, session


async def test_a_code_works_once_even_in_a_race_and_for_nothing_else(server):
    code = await server.call("sign_in_code")
    assert (await server.request("GET", "/v1/nodes", code))[0] == 403
    answers = await asyncio.gather(*(trade(server, code) for _ in range(5)))
    assert sorted(status for status, _ in answers) == [200, 401, 401, 401, 401]
    (session,) = (body for status, body in answers if status == 200)
    assert (await server.request("GET", "/v1/nodes", session["token"]))[0] == 200
    stored = b"".join(path.read_bytes() for path in server.directory.glob("store.db*"))
    assert all(secret[6:].encode() not in stored for secret in (code, session["token"]))


async def test_a_code_expires(server, monkeypatch):
    monkeypatch.setattr(sign_ins, "CODE_LIFE_S", -1)
    status, problem = await trade(server, await server.call("sign_in_code"))
    assert (status, problem["message"]) == (401, "the token has expired")


async def test_a_session_has_no_more_rights_or_time_than_its_token_and_ends_with_it(server):
    ann, session = await user_with_session(server, ttl_s=100)
    assert session["expires_at"] <= time.time() + 100
    assert (await server.request("GET", "/v1/users", session["token"]))[0] == 403
    assert (await server.request("POST", "/v1/sign-ins", session["token"]))[0] == 403

    (own,) = (token for token in await asyncio.to_thread(ann.tokens) if token.id != session["id"])
    await server.call("revoke_token", own.id)
    assert (await server.request("GET", "/v1/me", session["token"]))[0] == 401


async def test_codes_do_not_pile_up_or_push_out_a_session(server):
    ann, session = await user_with_session(server)
    for _ in range(sign_ins.MOST_FOR_A_TOKEN + 3):
        await asyncio.to_thread(ann.sign_in_code)
    assert len(await asyncio.to_thread(ann.tokens)) == 1 + sign_ins.MOST_FOR_A_TOKEN
    assert (await server.request("GET", "/v1/me", session["token"]))[0] == 200


async def test_only_the_dashboards_own_files_are_served(server):
    assert (await server.request("GET", "/ui/main.js"))[1].startswith(b"//")
    for name in ("..%2F__init__.py", "..%2F..%2Faccess.py", "__init__.py", "%00"):
        assert (await server.request("GET", f"/ui/{name}"))[0] == 404
    unchanged = {"If-None-Match": _files()["main.js"].tag}
    assert await server.request("GET", "/ui/main.js", headers=unchanged) == (304, b"")


def test_the_files_name_no_other_site():
    addresses = {found for file in _files().values() for found in re.findall(rb"\w+://[^\s\"']+", file.body)}
    assert addresses == {b"http://www.w3.org/2000/svg"}  # A namespace, which is never fetched.
