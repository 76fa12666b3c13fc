"""One checker for each invariant. Each keeps its own account, and does not ask control for a verdict."""

from collections import Counter

from orlop.control.tasks import is_lost, slot_key
from orlop.model.records import Intent, Node, Pool, Revision, Service, Task, Volume
from orlop.model.records import Machine as MachineRecord
from orlop.model.status import Desired, TaskState
from tests.faults.clock import Violation
from tests.faults.workload import APP, NEVER_TWICE


class Checker:
    def __init__(self, run):
        self.run, self.tables = run, run.store.tables

    def fail(self, message):
        raise Violation(self.name, message)

    def stored(self, state, changes):
        """A commit has reached the store, whether or not anybody will hear of that."""

    def started(self, machine, task):
        """A task has begun to run."""

    def spec(self, of):
        return self.tables[Revision][of.revision].spec


class Capacity(Checker):
    """No node is overcommitted, in the store or in what really runs there."""

    name = "capacity"

    def stored(self, state, changes):
        for node in {after.node for kind, _, _, after in changes if kind is Task and after and after.node}:
            self._check(node, [t for t in self.tables[Task].values() if t.node == node and not t.finished])

    def started(self, machine, task):
        self._check(machine.name, [self.tables[Task][k] for k in machine.running() if k in self.tables[Task]])

    def _check(self, name, tasks):
        used, specs = Counter(), [self.spec(task).task for task in tasks]
        for task, spec in zip(tasks, specs, strict=True):
            used["cpu"] += spec.reservations.get("cpu", 0)
            used.update({("gpu", device): min(1, spec.reservations["gpu"]) for device in task.devices})
            used.update(("port", port.published) for port in spec.ports if port.fixed)
        for resource, amount in used.items():
            if amount > (self.tables[Node][name].facts.resources["cpu"] if resource == "cpu" else 1):
                self.fail(f"{name} has {amount} of {resource} taken, by {[task.id for task in tasks]}")


class Writes(Checker):
    """No acknowledged write is lost, no refused one is applied, and readers see only what is stored."""

    name = "writes"

    def __init__(self, run):
        super().__init__(run)
        self._possible = {}  # The last acknowledged value, and then those whose fate is open.

    def submitted(self, effects):
        """Returns what to call with the answer."""
        entries = {key: [value] for key, value in effects.items()}
        for key, entry in entries.items():
            self._possible.setdefault(key, [None]).append(entry)

        def answered(outcome):
            for key, entry in entries.items():
                possible = self._possible[key]
                index = next((index for index, other in enumerate(possible) if other is entry), None)
                if index is not None and outcome != "unknown":
                    del possible[slice(index) if outcome == "acknowledged" else index]
            self._check(entries)

        return answered

    def stored(self, state, changes):
        names = {key.rpartition("/")[2] for kind, key, _, _ in changes if kind is Service or kind is Node}
        self._check([key for key in self._possible if key[1] in names])

    def settled(self, state):
        for kind, table in self.tables.items():
            if (held := state._tables[kind][0]) != table:
                key = next(key for key in held | table if held.get(key) != table.get(key))
                self.fail(f"readers see {held.get(key)}, but the store has {table.get(key)}")
        if list(state.events) != sorted(state.events):
            self.fail("readers see events out of order")

    def _check(self, keys):
        for key in keys:
            possible, found = self._possible[key], self._read(*key)
            if found is not None and possible[0] is not None and [found] not in possible:
                self.fail(f"the {key[0]} of {key[1]} is {found}, and not one of {possible}")

    def _read(self, field, name):
        """None where there is nothing left to read."""
        if field in ("availability", "zone"):
            node = self.tables[Node].get(name)
            return node and (node.availability if field == "availability" else node.all_labels["zone"])
        service = self.tables[Service].get(f"{APP}/{name}")
        if service is None:
            return Intent.REMOVED if field == "intent" else None
        if field != "spec":
            return getattr(service, field)
        # Rollbacks and restarts make revisions too, and those have a note.
        revisions = {r.number: r for r in self.tables[Revision].values() if r.service == service.id}
        number = max(revisions)
        while number in revisions and revisions[number].note:
            number -= 1
        return revisions[number].spec.labels["write"] if number in revisions else None


class Budget(Checker):
    """Updates and drains never take more of a service's slots out of service than its parallelism."""

    name = "budget"

    def __init__(self, run):
        super().__init__(run)
        self._taken_down = {}  # By service, the slots whose serving task we stopped, and that have none yet.

    def stored(self, state, changes):
        stopped = {}
        for kind, _, before, after in changes:
            if kind is Task and before and after and after.leaving and not before.leaving:
                stopped.setdefault(after.service, []).append(after)
            elif kind is Task and not after and before.node + before.held_on not in ("", *state.nodes):
                # Its node has been given up, so from here on the gap is not of our making.
                self._taken_down.get(before.service, set()).discard(slot_key(before))
        for key in {*stopped, *self._taken_down}:
            service = state.services.get(key)
            if service and service.intent is Intent.RUNNING and not state.spec(service).mode.is_job:
                self._check(state, service, [task for task in stopped.get(key, ()) if _is_ours(state, task)])
            else:
                self._taken_down.pop(key, None)

    def _check(self, state, service, stopped):
        policy, tasks = state.spec(service).update, state.tasks_of[service.id]
        # A file that says to go on after a failure has chosen to bear the gap that it leaves.
        goes_on = policy.failure_action == "continue"
        down = {
            slot_key(t) for t in tasks if t.desired is Desired.RUN and not (goes_on and t.status.failures)
        }
        down -= {slot_key(t) for t in tasks if goes_on and t.id in service.rollout.failed_tasks}
        down -= {slot_key(task) for task in tasks if not task.leaving and _serves(task)}
        newly = down & set(map(slot_key, stopped))
        taken = self._taken_down[service.id] = down & self._taken_down.get(service.id, set()) | newly
        if newly:
            self.run.note("slot taken down")
        if newly and len(taken) > policy.parallelism > 0:
            self.fail(
                f"we took down slots {sorted(taken)} of {service.id}, which allows {policy.parallelism}"
            )
        if not taken:
            del self._taken_down[service.id]


def _serves(task):
    return task.status.state is TaskState.RUNNING and task.status.health in ("", "healthy")


def _is_ours(state, task):
    """Preemption and a drain that may stop pinned tasks are the operator's choice, and have no budget."""
    is_chosen = task.cause.startswith("preempted") or (
        "drain" in task.cause and state.nodes[task.node].stop_pinned
    )
    return _serves(task) and not (is_lost(state, task) or is_chosen)


class NeverTwice(Checker):
    """Judged by what really runs, on machines that the server can reach or not."""

    name = "never-twice"

    def __init__(self, run):
        super().__init__(run)
        self._slots = {}  # By task.

    def started(self, machine, task):
        if task.service not in NEVER_TWICE:
            return
        slot = self._slots[task.id] = (task.service, task.slot)
        for other in self.run.machines.values():
            for key in other.running():
                if key != task.id and self._slots.get(key) == slot:
                    self.fail(f"{slot} runs as {key} on {other.name}, and as {task.id} on {machine.name}")


class Orders(Checker):
    """No agent obeys a leader older than one it has obeyed, or stops a task that the store wants run."""

    name = "orders"

    def __init__(self, run):
        super().__init__(run)
        self.latest = {}

    def obeyed(self, machine, orders):
        term = (orders.fence.epoch, orders.fence.sequence)
        if term < self.latest.get(machine.name, term):
            self.fail(f"{machine.name} obeyed {term} after {self.latest[machine.name]}")
        self.latest[machine.name] = term
        for key, task in machine.tasks.items():
            wanted = self.tables[Task].get(key)
            if task.desired is not Desired.RUN and wanted and not wanted.leaving:
                self.fail(f"{machine.name} is stopping {key}, which should run")


class Hooks(Checker):
    """Create calls come in order and before the start, and nothing comes after a destroy call."""

    name = "hooks"

    def __init__(self, run):
        super().__init__(run)
        self.registered = set()  # What the outside world has, as pairs of a run and a hook.
        self._destroyed = set()
        self._origins = {}  # By a task that resumes a guest, the task that created it.

    def run_of(self, task_id):
        return self._origins.get(task_id, task_id)

    def stored(self, state, changes):
        for kind, key, _, after in changes:
            if kind is Task and after and after.resumes:
                self._origins.setdefault(key, self.run_of(after.resumes))

    def acted(self, call):
        step, task = call.step, call.run.task
        entry = (step.run, step.hook)
        if step.event == "destroy":
            if task.service in NEVER_TWICE and step.run in map(self.run_of, self._running()):
                self.fail(f"{step.key} came while the task runs")
            self.registered.discard(entry)
            self._destroyed.add(entry)
        elif step.run in self._origins:
            self.fail(f"{step.key} was made for a guest that is only resumed")
        elif entry in self._destroyed:
            self.fail(f"{step.key} came after the destroy call")
        elif step.event == "create":
            standing = self.run.standing_hooks
            self._check_created(
                step.run, standing[: standing.index(step.hook)] if step.hook in standing else ()
            )
            self.registered.add(entry)

    def started(self, machine, task):
        self._check_created(self.run_of(task.id), self.run.standing_hooks)

    def _running(self):
        return (key for machine in self.run.machines.values() for key in machine.running())

    def _check_created(self, run, names):
        for name in names:
            if (run, name) not in self.registered and (run, name) not in self._destroyed:
                self.fail(f"{run} went on without the create call of {name}")


class Machines(Checker):
    """The autoscaler keeps to its limit, and destroys neither data nor work that it has not moved."""

    name = "machines"

    def bought(self, made):
        # One that is given up on is paid for until the provider has been got to release it.
        known = [
            record for record in self.tables[MachineRecord].values() if record.state in ("booting", "joined")
        ]
        most = self.tables[Pool][made.pool].scaling.max_nodes
        if len({made.name, *(record.id for record in known)}) > most:
            self.fail(
                f"{made.name} was bought beside {[record.id for record in known]}, with a limit of {most}"
            )

    def released(self, machine):
        node = self.tables[Node].get(machine.name)
        for volume in self.tables[Volume].values():
            if volume.node == machine.name and volume.pinned:
                self.fail(f"{machine.name} was destroyed with the data {volume.name}")
        record = self.tables[MachineRecord].get(machine.name)
        # The healer destroys the machine of a lost node whatever it runs, and its node stays until then.
        # One that has lost its engine cannot stop what it was told to, and that has long been replaced.
        is_wanted = any(
            machine.agent.facts.drivers
            or key not in machine.tasks
            or machine.tasks[key].desired is Desired.RUN
            for key in machine.running()
        )
        if is_wanted and not (node and record and record.state == "releasing"):
            self.fail(f"{machine.name} was destroyed while it ran {machine.running()}")
