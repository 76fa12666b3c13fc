"""Which of the committed hook calls to make now. None of this is stored, and its clock never jumps.

Calls are limited for each hook, and retries have a smaller allowance of their own, so a hook that hangs for
some tasks takes no turn from another hook, and in the long run none from other tasks.
"""

import heapq
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from orlop.control.hook_runs import Step, next_step
from orlop.control.state import Change, State
from orlop.model.records import HookRun, TaskHook

# A command that has outlived its server is killed this long after its time-out.
OVERRUN_S = 1.0

_MOST_FIRST_TRIES = 16
_MOST_RETRIES = 4
_FIRST_BACK_OFF_S = 1.0
_LONGEST_BACK_OFF_S = 60.0


class Call(NamedTuple):
    step: Step
    run: HookRun
    hook: TaskHook


class _Lane(NamedTuple):
    hook: str
    is_retry: bool

    @property
    def width(self) -> int:
        return _MOST_RETRIES if self.is_retry else _MOST_FIRST_TRIES


class HookQueue:
    def __init__(self, state: State, now: float) -> None:
        self._unsorted = dict.fromkeys(run.id for run in state.hook_runs.values() if run.ahead)
        self._lanes: dict[_Lane, dict[str, dict[str, Step]]] = {}  # By service, and then by run.
        self._busy: dict[str, Call] = {}
        self._load = Counter[tuple[_Lane, str]]()  # By service, and in all under the empty name.
        self._resting: dict[str, tuple[Step, float]] = {}
        self._alarms: list[tuple[float, str]] = []
        self._clearing: dict[tuple[str, int | str], dict[str, None]] = {}  # By slot, its destroy calls.
        self.take_over(state, now)

    def take_over(self, state: State, now: float) -> None:
        """For a state that has just been loaded."""
        self._inherited, self._inherited_at = set(state.hook_runs), now
        self._clearing.clear()
        self.notice(Change(HookRun, run.id, None, run) for run in state.hook_runs.values())

    @property
    def next_due(self) -> float:
        return self._alarms[0][0] if self._alarms else float("inf")

    def notice(self, changes: Iterable[Change]) -> bool:
        """Takes a commit, and says whether it had anything to do with hooks."""
        is_news = False
        for kind, key, before, after in changes:
            if kind is HookRun:
                self._unsorted[key] = None
                self._note_clearing(before or after, after)
            elif kind is TaskHook:
                # It may have been mended.
                for step, _ in [rest for rest in self._resting.values() if rest[0].hook == key]:
                    del self._resting[step.run]
                    self._unsorted[step.run] = None
            is_news = is_news or kind is HookRun or kind is TaskHook
        return is_news

    def take(self, state: State, now: float) -> list[Call]:
        """The calls to begin. The state must be the committed one."""
        while self._alarms and self._alarms[0][0] <= now:
            self._unsorted[heapq.heappop(self._alarms)[1]] = None
        unsorted, self._unsorted = self._unsorted, {}
        for run_id in unsorted:
            self._sort(state, run_id, now)
        calls = [call for lane in self._lanes for call in self._take_from(state, lane)]
        self._lanes = {lane: services for lane, services in self._lanes.items() if services}
        return calls

    def finished(self, call: Call, error: str, now: float) -> None:
        """For a call whose outcome has been committed."""
        del self._busy[call.run.id]
        lane = _Lane(call.hook.id, call.run.failures > 0)
        self._load -= Counter([(lane, ""), (lane, call.run.service)])
        self._unsorted[call.run.id] = None
        if error:
            wait_s = min(_FIRST_BACK_OFF_S * 2 ** min(call.run.failures, 10), _LONGEST_BACK_OFF_S)
            self._resting[call.run.id] = call.step, now + wait_s

    def _note_clearing(self, run: HookRun, after: HookRun | None) -> None:
        slot = _slot(run)
        if after and after.event == "destroy" and not after.failures:
            self._clearing.setdefault(slot, {})[run.id] = None
        elif slot in self._clearing:
            self._clearing[slot].pop(run.id, None)
            if not self._clearing[slot]:
                del self._clearing[slot]

    def _sort(self, state: State, run_id: str, now: float) -> None:
        run = state.hook_runs.get(run_id)
        step = next_step(run) if run else None
        if run is None or step is None:
            self._resting.pop(run_id, None)
        elif run_id not in self._busy:
            if (time := self._not_before(state, step)) > now:
                heapq.heappush(self._alarms, (time, run_id))
            else:
                lane = self._lanes.setdefault(_Lane(step.hook, run.failures > 0), {})
                lane.setdefault(run.service, {})[run_id] = step

    def _not_before(self, state: State, step: Step) -> float:
        rested, time = self._resting.get(step.run, (None, 0.0))
        time = time if rested == step else 0.0
        if step.event == "destroy" and step.run in self._inherited:
            # A call that the last leader made may still be at work, and must not land after this one.
            return max(time, self._inherited_at + state.hooks[step.hook].spec.timeout_s + OVERRUN_S)
        return time

    def _take_from(self, state: State, lane: _Lane) -> list[Call]:
        services, calls, visited = self._lanes[lane], [], []
        for service, steps in services.items():
            if self._load[lane, ""] >= lane.width:
                break
            visited.append(service)
            calls += self._take_of_service(state, lane, service, steps)
        for service in visited:
            if steps := services.pop(service):
                services[service] = steps  # To the back of the lane.
        return calls

    def _take_of_service(self, state: State, lane: _Lane, service: str, steps: dict[str, Step]) -> list[Call]:
        calls, spent = [], []
        for run_id, step in steps.items():
            if self._load[lane, ""] >= lane.width or self._load[lane, service] >= lane.width // 2:
                break
            run = state.hook_runs.get(run_id)
            if run and next_step(run) == step and run_id not in self._busy:
                # What a slot's last task had is given back before the next asks for the same.
                if step.event == "create" and _slot(run) in self._clearing:
                    continue
                calls.append(call := Call(step, run, state.hooks[step.hook]))
                self._busy[run_id] = call
                self._load.update([(lane, ""), (lane, service)])
            spent.append(run_id)
        for run_id in spent:
            del steps[run_id]
        return calls


def _slot(run: HookRun) -> tuple[str, int | str]:
    return run.service, run.task.slot or run.task.node
