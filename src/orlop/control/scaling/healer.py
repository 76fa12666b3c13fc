"""Gives up on a provider's lost node. The planner then buys what the pool lacks, and releases the machine."""

import math

from msgspec.structs import replace

from orlop.control.scaling.purchases import supplier
from orlop.control.scaling.releases import why_kept
from orlop.control.state import State
from orlop.model.records import NodeState
from orlop.model.units import format_duration

MOST_HEALED = 3
WINDOW_S = 300.0
_DOUBT_S = 1800.0  # The least wait while most nodes are silent, since the fault may then be ours.


def heal(state: State, lost_at: dict[str, float], up_since: float) -> float:
    """Returns when to look again. `lost_at` has every lost node."""
    for back in [m for m in state.machines.values() if m.state == "dead" and m.id not in lost_at]:
        state.put(replace(back, state="joined", since=state.now))
    next_at = math.inf
    is_doubted = len(state.nodes) >= 3 and 2 * len(lost_at) > len(state.nodes)
    for name, since in lost_at.items():
        machine, node = state.machines.get(name), state.nodes.get(name)
        if not (machine and node) or machine.state != "joined" or node.state is not NodeState.LOST:
            continue
        scaling = state.pools[machine.pool].scaling
        if not (scaling and scaling.heal) or why_kept(state, node):
            continue
        wait_s = max(scaling.heal_after_s, _DOUBT_S * is_doubted)
        recent = sorted(time for each in state.suppliers.values() for time in each.healed_at)[-MOST_HEALED:]
        turn = recent[0] + WINDOW_S if len(recent) == MOST_HEALED else 0
        due = max(since + wait_s, up_since + 2 * scaling.heal_after_s, turn)
        if due > state.now:
            next_at = min(next_at, due)
            continue
        found = supplier(state, machine.pool)
        state.put(replace(found, healed_at=(*found.healed_at, state.now)[-MOST_HEALED:]))
        state.put(replace(machine, state="dead", since=state.now))
        message = f"the node has been lost for {format_duration(state.now - since)}, and is given up on"
        state.record("healing", message, node=name)
    return next_at
