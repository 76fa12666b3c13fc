"""Why a pool did or did not grow, and why each of its nodes stays. It reads the planner's last decision."""

from orlop.control.planner import Verdict
from orlop.control.planner.demand import NOT_ADDED
from orlop.control.requests import open_pools
from orlop.control.scaling import healer
from orlop.control.scaling.purchases import supplier, title
from orlop.control.scaling.releases import machine_of, why_kept
from orlop.control.state import State
from orlop.model.records import Machine, Node, NodeState, Pool, Service
from orlop.model.units import format_duration, format_number, plural
from orlop.model.views import Why

_MOST_NODES = 50


def why_pool(state: State, pool: Pool) -> Why:
    members = [node for node in state.nodes.values() if node.pool == pool.id]
    if pool.scaling is None:
        summary = f"has {plural(len(members), 'node')}, and neither grows nor shrinks: it has no provider"
        return Why(f"pool {pool.id}", summary, [], [])
    found, machines = supplier(state, pool.id), list(state.machines_in[pool.id])
    ordering = [p for p in state.purchases_in[pool.id] if p.state == "ordering"]
    coming = sum(not p.joins for p in ordering) + sum(machine.state == "booting" for machine in machines)
    going = sum(machine.state in ("draining", "releasing") for machine in machines)
    summary = f"has {plural(len(members), 'node')}"
    summary += f", {coming} on the way" * bool(coming) + f", {going} being released" * bool(going)
    summary += f"; its provider is {pool.scaling.provider}"
    groups = [group for group in state.findings.decision.groups if group.pool == pool.id]
    details = [line for group in groups for line in _group(group, len(groups) > 1, bool(coming))]
    details += [shortage.cause for shortage in found.shortages.values() if shortage.until > state.now]
    for purchase in ordering[:_MOST_NODES]:
        details.append(f"ordering {title(purchase)} {purchase.reason}{_trouble(purchase.trouble)}")
    details += [f"{m.id} {_on_its_way(state, m)}" for m in machines if m.id not in state.nodes][:_MOST_NODES]
    details += [f"{node.id} {standing(state, node)}" for node in members[:_MOST_NODES]]
    if len(members) > _MOST_NODES:
        details.append(f"{_MOST_NODES} of its nodes are shown; `orlop why NODE` explains any")
    if found.strays:
        details.append(f"the provider has machines that this store does not know: {', '.join(found.strays)}")
    return Why(f"pool {pool.id}", summary, details, [])


def _group(group: Verdict, is_one_of_many: bool, is_growing: bool) -> list[str]:
    name = f"the group {', '.join(group.constraints)}" if group.constraints else "the pool"
    name = "the rest of the pool" if is_one_of_many and not group.constraints else name
    counts = {"used": group.used, "on the way": group.coming, "waited for": group.waiting}
    line = f"{name} has {format_number(group.slots)} slots"
    line += "".join(f", {format_number(count)} {what}" for what, count in counts.items() if count)
    idle = () if is_growing else ("does not grow: no work waits for it, and its minimums are met",)
    return [line, *(f"  it {note}" for note in (group.notes or idle)[:20])]


def _trouble(text: str) -> str:
    return f"; it is tried again, after: {text}" if text else ""


def _on_its_way(state: State, machine: Machine) -> str:
    if machine.state == "booting":
        waited = format_duration(max(0, state.now - machine.since))
        return f"was bought {machine.bought}, and has been booting for {waited}"
    return f"is being released, because {machine.reason}{_trouble(machine.trouble)}"


def standing(state: State, node: Node) -> str:
    """Completes "node a ...". It is empty for a node that has nothing to do with any provider."""
    machine, scaling = machine_of(state, node), state.pools[node.pool].scaling
    if machine is None:
        return "stays, because no provider made it" if scaling else ""
    if machine.state in ("draining", "releasing"):
        return _on_its_way(state, machine)
    why = why_kept(state, node)
    if not why and scaling and node.state is NodeState.LOST and machine.state != "dead":
        why = "heal is off"
        if scaling.heal:
            why = (
                f"the healer waits {format_duration(scaling.heal_after_s)}, longer if most nodes are lost, "
                f"and gives up on at most {healer.MOST_HEALED} nodes in {format_duration(healer.WINDOW_S)}"
            )
    return (
        f"stays, because {why or state.findings.decision.staying.get(node.id) or 'it has only just changed'}"
    )


def lack_of_room(state: State, service: Service) -> str:
    """Why a task that will not queue should give up. Empty while a node may yet be bought for it."""
    if service.waiting and service.supply.startswith(NOT_ADDED):
        return f"{service.waiting}; {service.supply}"
    return (
        "" if any(pool.scaling for pool in open_pools(state.pools, state.spec(service))) else service.waiting
    )


def node_details(state: State, node: Node) -> list[str]:
    machine, lines = machine_of(state, node), []
    if machine and machine.state in ("joined", "dead"):
        age = format_duration(max(0, state.now - machine.joined_at))
        lines.append(
            f"joined {age} ago{f' as a {machine.type}' * bool(machine.type)}, bought {machine.bought}"
        )
    if text := standing(state, node):
        lines.append(f"it {text}")
    if avoided := state.findings.avoided_until(node.id, state.now):
        lines.append(
            f"avoided for another {format_duration(avoided - state.now)}: tasks keep failing to start"
        )
    return lines
