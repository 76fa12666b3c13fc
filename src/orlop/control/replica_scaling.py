"""Sets a service's replicas by what its tasks use. Samples are not stored.

It grows to the least that it has wanted of late, and shrinks to the most that it has wanted in its window, so
neither a spike nor a lull moves it.
"""

import math
from collections import deque
from collections.abc import Mapping

from msgspec.structs import replace

from orlop.control.findings import Use
from orlop.control.roster import Roster
from orlop.control.state import State
from orlop.control.tasks import is_ready
from orlop.model.node import Usage
from orlop.model.records import Service
from orlop.model.spec import ServiceSpec
from orlop.model.units import format_duration

_JUDGED_EVERY_S = 5.0
_STALE_S = 30.0
_RISE_S = 15.0
_TOLERANCE = 0.1


def within_bounds(spec: ServiceSpec, replicas: int) -> int:
    rule = spec.autoscale
    return min(max(replicas, rule.min_replicas), rule.max_replicas) if rule else replicas


def note_usage(state: State, node: str, samples: Mapping[str, Usage]) -> None:
    for task_id, usage in samples.items():
        task = state.tasks.get(task_id)
        is_sound = all(0 <= amount < 2**60 for amount in (usage.cpu, usage.memory_bytes))
        if task and task.node == node and is_sound and state.spec(state.services[task.service]).autoscale:
            use = state.findings.uses.setdefault(task.service, Use())
            use.samples[task_id] = (state.now, usage)
            state.agenda.wake_at(max(state.now, use.judged_at + _JUDGED_EVERY_S), task.service)


def adjust(state: State, roster: Roster) -> None:
    """A step of the reconcile."""
    service, spec = roster.service, roster.spec
    if spec.autoscale is None:
        state.findings.uses.pop(service.id, None)
        return
    use, wanted = state.findings.uses.get(service.id), within_bounds(spec, service.replicas)
    why = "to be within its bounds"
    if use and wanted == service.replicas and state.now >= use.judged_at + _JUDGED_EVERY_S:
        wanted, why = _judge(state, roster, use), f"because {use.summary}"
    if wanted != service.replicas:
        state.put(replace(service, replicas=wanted))
        state.record("scaled", f"scaled from {service.replicas} to {wanted} {why}", service.id)


def _judge(state: State, roster: Roster, use: Use) -> int:
    service, rule, now = roster.service, roster.spec.autoscale, state.now
    assert rule
    ready = {task.id for task in (roster.slots | roster.retiring).values() if is_ready(state, task)}
    use.samples = {key: s for key, s in use.samples.items() if key in ready and s[0] + _STALE_S > now}
    if not use.samples:
        return service.replicas
    if use.judged_at + _STALE_S < now:
        use.wishes.clear()  # Nothing is known of the time in between.
    if not use.wishes:
        use.wishes.append((now, service.replicas))
    use.judged_at = now
    use.wishes.append((now, within_bounds(roster.spec, _wish(roster, use))))
    while use.wishes[1][0] < now - rule.window_s:
        use.wishes.popleft()
    rising = min(_since(use.wishes, now - min(_RISE_S, rule.window_s)))
    if rising > service.replicas:
        return min(rising, max(2 * service.replicas, service.replicas + 4))
    if service.rollout.state == "rolling" and roster.retiring:
        return service.replicas  # An update's tasks share the load, which then looks lighter than it is.
    return min(service.replicas, max(_since(use.wishes, now - rule.window_s)))


def _since(wishes: deque[tuple[float, int]], time: float) -> list[int]:
    return [count for at, count in wishes if at >= time]


def _wish(roster: Roster, use: Use) -> int:
    """A task without a sample counts as idle when growing, and as at its target when shrinking."""
    spec, replicas, samples = roster.spec, roster.service.replicas, [u for _, u in use.samples.values()]
    assert spec.autoscale
    totals = {"cpu": sum(u.cpu for u in samples), "memory": float(sum(u.memory_bytes for u in samples))}
    wishes, parts = [], []
    for name, target in spec.autoscale.targets.items():
        share = totals[name] / spec.task.allotted(name)
        needed = share / target
        parts.append(f"{share / len(samples):.0%} of their {name} (target {target:.0%})")
        if needed > replicas * (1 + _TOLERANCE):
            wishes.append(math.ceil(needed - 1e-9))
        else:
            needed += max(0, replicas - len(samples))
            wishes.append(math.ceil(needed - 1e-9) if needed < replicas * (1 - _TOLERANCE) else replicas)
    use.summary = f"its tasks use {' and '.join(parts)}"
    return max(wishes)


def details(state: State, service: Service) -> list[str]:
    rule, use = state.spec(service).autoscale, state.findings.uses.get(service.id)
    if rule is None:
        return []
    line = f"autoscales from {rule.min_replicas} to {rule.max_replicas} replicas: "
    if not (use and use.wishes and use.judged_at + _STALE_S > state.now):
        return [f"{line}no task has reported its use of late, so it stays as it is"]
    wish = use.wishes[-1][1]
    if wish < service.replicas:
        return [f"{line}{use.summary}; it shrinks once that has held for {format_duration(rule.window_s)}"]
    is_capped = service.replicas == rule.max_replicas
    return [f"{line}{use.summary}" + "; it is at its maximum" * is_capped]
