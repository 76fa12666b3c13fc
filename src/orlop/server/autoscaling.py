"""The duty that runs the planner off the event loop, and makes the calls to providers that are committed."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
from msgspec.structs import replace

from orlop.control.core import Plan
from orlop.control.scaling import purchases
from orlop.control.scaling.autoscaler import Autoscaler, think
from orlop.control.scaling.errands import Errand, Errands, Outcome, note_outcome
from orlop.control.scaling.survey import Survey
from orlop.model.errors import OrlopError, Unavailable
from orlop.model.machines import Order
from orlop.model.records import Machine, Pool, Purchase
from orlop.pki.tokens import Ticket, hash_secret, new_secret
from orlop.pki.trust import is_loopback, split_address
from orlop.providers import Account
from orlop.providers.registry import open_provider
from orlop.server.context import Context
from orlop.server.writer import Writer

_RETRY_S = 1.0
_AFTER_A_BUG_S = 30.0
_LONGEST_CALL_S = 3600.0  # Providers have time-outs of their own. This is for one that forgets to.
_MOST_SLICES = 1_000
_REST_PER_WORK = 4  # So that deciding takes at most a fifth of the server's time.

log = structlog.get_logger()


async def autoscale(server: Context) -> None:
    async with asyncio.TaskGroup() as group:
        group.create_task(_keep_deciding(server))
        group.create_task(_keep_calling(server, group))


async def _sleep(awake: asyncio.Event, until: Callable[[], float]) -> None:
    while (left := until() - time.time()) > 0:
        awake.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(min(left, 60)):
                await awake.wait()


async def _keep_deciding(server: Context) -> None:
    writer, awake = server.writer, asyncio.Event()
    scaler = Autoscaler(writer.control.state)

    def committed(plan: Plan) -> None:
        scaler.follow(plan.changes)
        if scaler.due_at < math.inf:
            awake.set()

    def reloaded() -> None:
        nonlocal scaler
        scaler = Autoscaler(writer.control.state)
        awake.set()

    writer.on_commit.append(committed)
    writer.on_reload.append(reloaded)
    while True:
        await _sleep(awake, lambda: scaler.due_at)
        try:
            await asyncio.sleep(_REST_PER_WORK * await _decide(server, scaler))
        except Unavailable:
            scaler.try_again(_RETRY_S)
        except Exception:
            log.exception("a bug was met in the autoscaler; please report it")
            scaler.try_again(0)
            await asyncio.sleep(_AFTER_A_BUG_S)


async def _decide(server: Context, scaler: Autoscaler) -> float:
    """Returns how long the planner took."""
    writer = server.writer
    hosts = (split_address(address)[0] for address in server.addresses.split(","))
    writer.control.state.findings.servers = frozenset(host for host in hosts if not is_loopback(host))
    await writer.write(scaler.tend)
    if scaler.is_planning:
        await catch_up(writer, scaler.surveyor)
    question = await writer.read(scaler.survey)
    if question is None:
        return 0
    began = time.monotonic()
    answer = await asyncio.to_thread(think, question)
    took_s = time.monotonic() - began
    await writer.write(partial(scaler.act, answer=answer))
    return took_s


async def catch_up(writer: Writer, survey: Survey) -> None:
    """In slices, with heartbeats and requests answered in between."""
    for _ in range(_MOST_SLICES):
        if await writer.read(survey.catch_up):
            return
        await asyncio.sleep(0.001)


async def _keep_calling(server: Context, group: asyncio.TaskGroup) -> None:
    writer, errands, awake = server.writer, Errands(), asyncio.Event()

    def look_again() -> None:
        errands.next_at = 0
        awake.set()

    def committed(plan: Plan) -> None:
        if any(change.kind in (Purchase, Machine, Pool) for change in plan.changes):
            look_again()

    async def see_through(errand: Errand) -> None:
        await _see_through(server, errand)
        errands.finished(errand)
        look_again()

    writer.on_commit.append(committed)
    writer.on_reload.append(look_again)
    while True:
        try:
            for errand in await writer.read(errands.take):
                group.create_task(see_through(errand))
        except Unavailable:
            errands.next_at = time.time() + _RETRY_S
        await _sleep(awake, lambda: errands.next_at)


async def _see_through(server: Context, errand: Errand) -> None:
    order = None
    if errand.kind == "buy" and not (order := await _prepare(server, errand)):
        return
    outcome = await _call(server, errand, order)
    while True:
        try:
            await server.writer.write(partial(note_outcome, errand=errand, outcome=outcome))
            return
        except Unavailable:
            await asyncio.sleep(_RETRY_S)
        except Exception:
            log.exception("a bug was met in the autoscaler; please report it", pool=errand.pool)
            await asyncio.sleep(_AFTER_A_BUG_S)
            return


async def _prepare(server: Context, errand: Errand) -> Order | None:
    secret = new_secret()
    try:
        order = await server.writer.write(
            partial(purchases.prepare, key=errand.key, token_id=hash_secret(secret))
        )
    except Unavailable:
        await asyncio.sleep(_RETRY_S)
        return None
    return order and replace(order, join_token=str(Ticket(secret, server.fingerprint, server.addresses)))


async def _call(server: Context, errand: Errand, order: Order | None) -> Outcome:
    account = Account(
        server.writer.control.state.cluster.id, errand.pool, server.config.directory / "providers"
    )
    try:
        provider = await asyncio.to_thread(open_provider, errand.scaling, account)  # It may import boto3.
        async with asyncio.timeout(_LONGEST_CALL_S):
            if order:
                return await provider.buy(order)
            if errand.kind == "list":
                return await provider.machines()
            for name in errand.missing:
                with suppress(OrlopError):
                    await provider.report_missing(name)
            return await provider.release(errand.handles)
    except OrlopError as error:
        log.warning("a provider failed", pool=errand.pool, call=errand.kind, cause=str(error))
        return error
    except TimeoutError:
        return Unavailable("the provider did not answer in time")
    except Exception as error:  # A plug-in is other people's code.
        log.exception("a provider met a bug", pool=errand.pool, call=errand.kind)
        return Unavailable(f"the provider met a bug ({type(error).__name__}), which is in the server's log")
