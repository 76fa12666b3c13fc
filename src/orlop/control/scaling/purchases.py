"""A purchase is committed before the provider hears of it, and repeated under one key until it is answered.

ordering ──answer──► answered ──boot time-out──► deleted, and machines that never joined are released
    └──no clear answer, three times──► abandoned: whatever later turns up under its key is released
"""

import math
from collections.abc import Sequence

from msgspec.structs import replace

from orlop.control.planner import Buy
from orlop.control.state import State
from orlop.model import machines
from orlop.model.errors import Forbidden, OrlopError
from orlop.model.machines import Order, Refused, SoldOut
from orlop.model.node import NodeFacts
from orlop.model.records import Machine, Node, Purchase, Shortage, Supplier, Token
from orlop.model.scaling import ZONE
from orlop.model.units import format_amount, format_duration, format_number

_MOST_ATTEMPTS = 3
_RETRY_S = 5.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 15.0, 600.0
_ABANDONED_KEPT_S = 86_400
_GRACE_S = 60.0  # After the server starts, since no machine could join while it was away.


def supplier(state: State, pool: str) -> Supplier:
    return state.suppliers.get(pool) or Supplier(pool)


def title(purchase: Purchase) -> str:
    if not purchase.type:
        return f"{format_number(purchase.slots)} slots"
    return f"{purchase.type} in {purchase.zone}" if purchase.zone else purchase.type


def begin(state: State, buy: Buy) -> None:
    key = state.new_id()
    name = f"{buy.pool[:40]}-{key[-6:]}"
    while name in state.nodes or name in state.machines:
        name = f"{buy.pool[:40]}-{state.random.getrandbits(24):06x}"
    purchase = Purchase(
        f"{state.cluster.id[:8]}-{key}",
        buy.pool,
        name,
        buy.type,
        buy.zone,
        dict(buy.labels),
        dict(buy.given),
        buy.slots,
        buy.reason,
        state.now,
        buy.boot_timeout_s,
        dict(buy.planned),
        buy.replaces,
    )
    state.put(purchase)
    state.record(
        "buying", f"the pool {buy.pool} buys {title(purchase)} {buy.reason}", node=name * bool(buy.type)
    )


def prepare(state: State, key: str, token_id: str) -> Order | None:
    """Stores a join token for one attempt. Its secret is not kept, so each attempt has its own."""
    purchase = state.purchases.get(key)
    if purchase is None or purchase.state != "ordering":
        return None
    scaling = state.pools[purchase.pool].scaling
    assert scaling
    kind = next((kind for kind in scaling.types if kind.name == purchase.type), None)
    if bool(purchase.type) != bool(scaling.types) or (purchase.type and kind is None):
        _abandon(state, purchase)  # The settings have changed under it.
        return None
    note = f"for {purchase.name}, until it has joined"
    state.put(
        Token(token_id, "join", "", 0, purchase.pool, "worker", created_at=state.now, note=note, purchase=key)
    )
    state.put(replace(purchase, tokens=(*purchase.tokens, token_id)))
    specs = [state.spec(state.services[name]).task for name in purchase.planned if name in state.services]
    return Order(
        key,
        purchase.name,
        type=kind,
        labels=purchase.given | ({ZONE: purchase.zone} if purchase.zone else {}),
        slots=purchase.slots,
        cpus=specs[0].reservations.get("cpu", 0) if specs else 0,
        image=specs[0].image if specs else "",
        service_ids=tuple(purchase.planned),
    )


def answered(state: State, key: str, bought: Sequence[machines.Machine]) -> None:
    purchase = state.purchases.get(key)
    if purchase is None or purchase.state != "ordering":
        return
    if not bought:
        failed(state, key, Refused("the provider named no machine"))
        return
    early = [machine for machine in state.machines_of[key] if not machine.handle]
    if len(bought) == len(early) == 1:
        state.put(replace(early[0], handle=bought[0].name))  # Even if it joined under another name.
    else:
        unsized = [each for each in bought if each.slots is None]
        share = max(0, purchase.slots - sum(each.slots or 0 for each in bought)) / max(1, len(unsized))
        for each in bought:
            _note_machine(state, purchase, each.name, share if each.slots is None else each.slots)
        for machine in early:
            if not state.machines[machine.id].handle:
                state.delete(machine)  # The provider does not own to it, so it could not release it.
    state.put(replace(purchase, state="answered", since=state.now))


def _note_machine(state: State, purchase: Purchase, name: str, slots: float) -> None:
    known = state.machines.get(name)
    if known and known.purchase == purchase.id:
        state.put(replace(known, handle=name))
    elif known or name in state.nodes:
        # Were it taken for ours, it would be destroyed for not having joined.
        state.record("warning", f"the provider of {purchase.pool} named {name}, which is taken", node=name)
        pause(state, purchase, f"it was given the name {name}, which is taken")
    else:
        state.put(replace(_machine(state, purchase, name), handle=name, slots=slots))


def _machine(state: State, purchase: Purchase, name: str) -> Machine:
    p = purchase
    return Machine(name, p.pool, p.id, "booting", state.now, p.reason, p.type, p.slots, p.given, p.replaces)


def failed(state: State, key: str, error: OrlopError) -> None:
    purchase = state.purchases.get(key)
    if purchase is None or purchase.state != "ordering":
        return
    is_clear, attempts = isinstance(error, SoldOut | Refused), purchase.attempts + 1
    if not is_clear and attempts < _MOST_ATTEMPTS:
        retry_at = state.now + _RETRY_S * attempts
        state.put(replace(purchase, attempts=attempts, retry_at=retry_at, trouble=str(error)))
        return
    state.record("not-bought", f"the pool {purchase.pool} could not buy {title(purchase)}: {error}")
    wanted = {name: state.services[name].revision for name in purchase.planned if name in state.services}
    if isinstance(error, Refused) and wanted:
        found = supplier(state, purchase.pool)
        kept = {name: revision for name, revision in found.refused.items() if revision in state.revisions}
        state.put(replace(found, refused=kept | wanted))
    else:
        pause(state, purchase, f"it is sold out ({error})" if isinstance(error, SoldOut) else str(error))
    # A clear no is about this attempt. One before it, or one that a crash cut short, may have bought.
    (close if is_clear and len(purchase.tokens) <= 1 else _abandon)(state, purchase)


def pause(state: State, purchase: Purchase, cause: str) -> None:
    """Sets this type in this zone aside, twice as long each time in a row. Others are bought meanwhile."""
    found, key = supplier(state, purchase.pool), f"{purchase.type}/{purchase.zone}"
    before = found.shortages.get(key)
    if before and before.until > state.now:
        return  # The other orders of one burst fail too, and count as one.
    for_s = min(2 * before.for_s, _LONGEST_PAUSE_S) if before else _FIRST_PAUSE_S
    what = title(purchase) if purchase.type else f"the provider of {purchase.pool}"
    shortage = Shortage(
        state.now + for_s, for_s, f"{what} is set aside for {format_duration(for_s)}: {cause}"
    )
    state.put(replace(found, shortages=found.shortages | {key: shortage}))


def went_well(state: State, purchase: Purchase) -> None:
    found, key = supplier(state, purchase.pool), f"{purchase.type}/{purchase.zone}"
    if key in found.shortages and found.shortages[key].until <= state.now:
        state.put(replace(found, shortages={k: v for k, v in found.shortages.items() if k != key}))


def close(state: State, purchase: Purchase) -> None:
    _revoke_tokens(state, purchase)
    state.delete(purchase)


def _abandon(state: State, purchase: Purchase) -> None:
    _revoke_tokens(state, purchase)
    state.put(replace(purchase, state="abandoned", since=state.now, tokens=(), planned={}))


def _revoke_tokens(state: State, purchase: Purchase) -> None:
    for token_id in purchase.tokens:
        if token_id in state.tokens:
            state.delete(state.tokens[token_id])


def admit(state: State, token: Token, node: Node) -> Node:
    """Uses up a bought machine's token. Returns its node, with the labels that it was bought for."""
    purchase = state.purchases.get(token.purchase)
    booting = [machine for machine in state.machines_of[token.purchase] if machine.state == "booting"]
    uses = 1 if purchase and purchase.type else math.ceil(purchase.slots if purchase else 0)
    if purchase is None or not (booting if purchase.state == "answered" else purchase.joins < uses):
        raise Forbidden("this join token has been used", "It was made for one purchase of machines.")
    machine = next((each for each in booting if each.id == node.id), booting[0] if booting else None)
    if node.id in state.machines and state.machines[node.id] is not machine:
        raise Forbidden(f"the name {node.id} is that of another machine")
    if machine and machine.id != node.id:
        if len(booting) > 1:
            names = ", ".join(each.id for each in booting[:10])
            raise Forbidden(f"this join token is for {names}", "Start the agent with one of those as --name.")
        state.delete(machine)
    machine = machine or _machine(state, purchase, node.id)
    state.put(
        replace(machine, id=node.id, state="joined", since=state.now, joined_at=state.now, token=node.token)
    )
    state.put(replace(purchase, joins=purchase.joins + 1))
    state.agenda.newcomers.append(node.id)
    _warn_if_smaller(state, purchase, node)
    keep_sample(state, purchase.pool, purchase.type, node.facts)
    return replace(node, labels=dict(purchase.labels))


def keep_sample(state: State, pool: str, type: str, facts: NodeFacts) -> None:
    """What a type has turned out to be must outlast its nodes, or the same mistake would be bought again."""
    found = supplier(state, pool)
    sample = NodeFacts(
        platform=facts.platform,
        resources=facts.resources,
        drivers=facts.drivers,
        engine_labels=facts.engine_labels,
    )
    state.put(
        replace(
            found, samples=found.samples | {type: sample}, sampled_at=found.sampled_at | {type: state.now}
        )
    )


def _warn_if_smaller(state: State, purchase: Purchase, node: Node) -> None:
    scaling = state.pools[purchase.pool].scaling
    for kind in (
        scaling.types if scaling and purchase.type not in supplier(state, purchase.pool).samples else ()
    ):
        for name, amount in kind.resources.items() if kind.name == purchase.type else ():
            if (real := node.facts.resources.get(name, 0)) < amount:
                message = (
                    f"{kind.name} has {format_amount(name, real)} {name}, not {format_amount(name, amount)}"
                )
                state.record("warning", f"{message}; purchases now count on that", node=node.id)


def expire(state: State, up_since: float) -> float:
    """Returns when to look again."""
    next_at = math.inf
    for purchase in list(state.purchases.values()):
        if purchase.state == "ordering":
            continue
        due = purchase.since + _ABANDONED_KEPT_S
        if purchase.state == "answered":
            due = max(
                purchase.since + purchase.boot_timeout_s, up_since + min(purchase.boot_timeout_s, _GRACE_S)
            )
        if due > state.now:
            next_at = min(next_at, due)
            continue
        for machine in [machine for machine in state.machines_of[purchase.id] if machine.state == "booting"]:
            cause = f"did not join in {format_duration(purchase.boot_timeout_s)}"
            state.put(replace(machine, state="releasing", since=state.now, reason=f"it {cause}"))
            state.record("not-joined", f"the machine {cause}, and is released", node=machine.id)
            pause(state, purchase, f"{machine.id} {cause}")
        close(state, purchase)
    return next_at


def listed(state: State, pool: str, found: Sequence[machines.Machine]) -> None:
    """Only a machine under the key of a purchase that we gave up is ours to release. Others are reported."""
    if pool not in state.pools:
        return
    handles = {machine.handle or machine.id: machine for machine in state.machines_in[pool]}
    strays = []
    for each in found:
        purchase = state.purchases.get(each.key)
        if purchase and purchase.state == "ordering":
            continue
        if known := handles.get(each.name):
            if not known.handle:
                state.put(replace(known, handle=each.name))  # It joined, though the order was never answered.
        elif (
            purchase and purchase.state == "abandoned" and not (purchase.joins or each.name in state.machines)
        ):
            machine = _machine(state, purchase, each.name)
            state.put(replace(machine, state="releasing", handle=each.name, reason="its order was given up"))
            state.record("not-joined", "the machine's order was given up, so it is released", node=each.name)
        else:
            strays.append(each.name)
    before = supplier(state, pool)
    if before.strays != (strays := sorted(strays)[:100]):
        state.put(replace(before, strays=strays))
